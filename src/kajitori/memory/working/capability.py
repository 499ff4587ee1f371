"""`WorkingMemory` shows a run the note, and gives the agent the tool that updates it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label, joined
from kajitori.core.model import ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, fitting, shorten
from kajitori.core.tools import Labelled, Tool, ToolContext
from kajitori.memory import showing
from kajitori.memory.working import notes
from kajitori.memory.working.changes import as_text, sections
from kajitori.memory.working.notes import DEFAULT_NAME, Contents, Key, Note
from kajitori.memory.working.shapes import Template, Typed
from kajitori.search.words import key_terms, rarity, terms
from kajitori.tools.define import CompactSchema, tool, validated

_PROMPTS = showing.__file__
_MOST_TOKENS = 4_000
_TAG = "working_memory"
_NOTHING_NEW = "The memory has that already. If a list should hold it twice, give it twice."


class WorkingMemory(Capability):
    """Keeps a note that lasts, which the model is shown without asking and changes one field at a time.

    Args:
        shape: A Markdown template or a pydantic model. By default, a short profile of the user.
        scope: Whose note it is: the `user`'s, across threads, or one `thread`'s. A run with no thread, such as a
            fork, then has its own.
        name: Agents that use the same name share the note. The tool is `update_<name>`.
    """

    def __init__(
        self,
        shape: str | type[BaseModel] | None = None,
        *,
        scope: Literal["user", "thread"] = "user",
        name: str = DEFAULT_NAME,
    ) -> None:
        if scope not in ("user", "thread"):
            raise UsageError(f"scope is user or thread; got {scope!r}.")
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,50}", name)):
            raise UsageError(f"A note's name is 1 to 50 ASCII letters, digits, _ and -; got {name!r:.80}.")
        self._shape: Template | Typed
        if isinstance(shape, type) and issubclass(shape, BaseModel):
            self._shape, description = Typed(shape), prompt(_PROMPTS, "update model")
        elif isinstance(shape, str | None):
            self._shape = Template(prompt(_PROMPTS, "default template") if shape is None else shape)
            description = prompt(_PROMPTS, "update template", hints=self._shape.hints)
        else:
            raise UsageError(
                f"Working memory takes a Markdown template or a pydantic class; got {shape!r:.80}."
            )
        self._scope, self._name = scope, name
        arguments = self._shape.arguments
        update = replace(
            tool(name=f"update_{name}", idempotent=True, keeps_placeholders=True)(self._update),
            spec=ToolSpec(
                f"update_{name}", description, arguments.model_json_schema(schema_generator=CompactSchema)
            ),
            validate=lambda given: {
                "given": validated(arguments.model_validate_json, given, "Nothing was saved")
            },
        )
        read = tool(
            name=f"read_{name}",
            description=prompt(_PROMPTS, "read entries"),
            effect="read",
            keeps_placeholders=True,
        )(self._read)
        self._tools = (update, read) if self._shape.has_entries else (update,)

    async def get(self, user: str, thread: str | None = None, *, version: int | None = None) -> Note:
        return await notes.read(self._key(user, thread), version)

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self._tools

    def instructions(self, ctx: RunContext) -> str:
        return prompt(_PROMPTS, "working memory instructions", tool=self._tools[0].name)

    async def before_run(self, ctx: RunContext) -> None:
        key = self._key(ctx.user, ctx.thread or ctx.run_id)

        async def show() -> Label | None:
            tokens = min(_MOST_TOKENS, ctx.profile.result_tokens * 2)
            note = await notes.contents(key)
            view = _view(note, ctx.input.text, tokens)
            name = "" if self._name == DEFAULT_NAME else self._name
            text = showing.tagged(_TAG, prompt(_PROMPTS, "working memory", note=view or "(nothing)"), name)
            opening = showing.opening(_TAG, name)
            given = [
                each.text for each in ctx.messages if each.role == "user" and each.text.startswith(opening)
            ]
            if given[-1:] == [text] or not (given or view):
                return None
            label, runs = note.label, [source.run for source in note.sources if source.run]
            ctx.add(
                text,
                reason="working memory",
                purpose="working memory",
                label=label,
                pin=f"memory {self._name}",
                derived_from=runs,
            )
            return label

        await showing.once(ctx, f"note {self._name}", show)

    def _key(self, user: str, thread: str | None) -> Key:
        if self._scope == "thread" and not thread:
            raise UsageError("This working memory belongs to a thread. Pass thread=.")
        return Key(user, self._name, thread or "" if self._scope == "thread" else "")

    async def _update(self, context: ToolContext[Any], given: Any) -> Labelled:
        key = self._key(context.user, context.thread or context.run_id)
        label = joined(context.labels, "memory")
        try:
            changes = self._shape.changes(given)
            saved = await notes.write(
                key, changes, label, run=context.run_id, step=context.step_key, check=self._shape.check
            )
        except UsageError as error:
            raise ToolError(str(error)) from None
        if not saved.differs and changes and all(change.how == "clear" for change in changes):
            raise ToolError("Nothing was removed: the memory has no such field or value.")
        if saved.replaced:  # so that a model which meant to add can put it back
            return Labelled(
                f"Saved. It replaces: {shorten(as_text(saved.replaced), 300)}", _quoted(saved.before)
            )
        if changes and not saved.differs:
            return Labelled(_NOTHING_NEW, Label("memory"))
        return Labelled("Saved." if changes else "Nothing was saved: the update is empty.", Label("memory"))

    async def _read(self, context: ToolContext[Any], query: str) -> Labelled:
        note = await notes.contents(self._key(context.user, context.thread or context.run_id))
        return Labelled(
            _view(note, query, context.profile.result_tokens) or "The memory is empty.", _quoted(note)
        )


def _quoted(note: Contents) -> Label:
    """Names a note's label for the memory, so that the gate takes no URL in it for one that came from outside."""
    return replace(note.label, source="memory")


def _view(note: Contents, query: str, tokens: int) -> str:
    """Returns the whole note if it fits, or else the entries that the query speaks of, the newest, and other names."""
    # Two entries may have one name, so each is known by its number too.
    entries = {
        (at, *path): notes.markdown(path, fields) for at, (path, fields) in enumerate(sections(note.data))
    }
    if estimate_tokens(whole := "\n".join(entries.values())) <= tokens:
        return whole
    asked = set(key_terms(query[:4_000]))
    matched = {path: asked.intersection(terms(text)) for path, text in entries.items()}
    weights = {term: rarity(sum(term in each for each in matched.values()), len(entries)) for term in asked}
    scores = {path: sum(map(weights.__getitem__, found)) for path, found in matched.items()}
    # Of equals, the newest comes first.
    ranked = sorted(entries, key=lambda path: (len(path) < 3, scores[path]))[::-1]
    shown, room = {}, tokens * 4 // 5
    for path in ranked:
        text = entries[path][: fitting(entries[path], tokens // 2)]
        if (cost := estimate_tokens(text)) <= room:
            shown[path], room = text, room - cost
    names = ", ".join(as_text(path[-1]) for path in entries if path[1:] and path not in shown)
    rest = prompt(_PROMPTS, "other entries", names=names[: fitting(names, tokens // 5)]) if names else ""
    return "\n".join([*(shown[path] for path in entries if path in shown), rest]).strip()
