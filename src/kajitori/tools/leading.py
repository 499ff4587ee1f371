"""This module leads a small model through the steps that a stronger one takes by itself.

Left alone, a small model answers without searching and slips into English. Given an edit, it prints the mended code and
tells the user to paste it; made to call a tool at once, it edits without thinking.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError
from kajitori.core.events import Event, harness_cause
from kajitori.core.messages import Message, Text, ToolCall
from kajitori.core.model import Reply
from kajitori.core.prompts import prompt
from kajitori.core.text import fitting
from kajitori.core.tools import Tool
from kajitori.sandbox.scope import WriteScope
from kajitori.search.words import is_japanese, key_terms

_FIRST_QUERY_TOKENS = 100  # the model reads the query again, as part of the call
_FIRST_FILES = 3
_ASKED = "leading.asked to apply"  # a note, which marks the message after it
_KEPT_CHARACTERS = 1_000  # of a reply that ran into the output limit


@dataclass(frozen=True, slots=True)
class EditJob:
    """An edit job is a change that a run must make to the files in a scope."""

    goal: str
    scope: WriteScope
    is_unchanged: Callable[[RunContext], bool]


class Leading(Capability):
    """This capability leads a model whose profile is `small`, and leaves any other alone.

    A capability that gives a model a job, such as `Files` or `Packet`, holds one and passes its hooks on to it.

    Args:
        search: The tool that is called with the user's words before the model first speaks.
        files: The files that are read for it first.
        edit: The change that it is asked to state in words, and then made to apply.
        unneeded: The tools that it is not offered. It pays for each, and is led astray by those it does not need.
        call_first: Its first reply must be a tool call, since nobody would read its words.
    """

    def __init__(
        self,
        *,
        search: str | None = None,
        files: Sequence[str] = (),
        edit: EditJob | None = None,
        unneeded: Collection[str] = (),
        call_first: bool = False,
    ) -> None:
        self._search, self._files, self._edit = search, files[:_FIRST_FILES], edit
        self._unneeded, self._call_first = unneeded, call_first

    def prompt(self, ctx: RunContext, beside: str, section: str, **values: object) -> str:
        """Returns a section of a `prompts.md`, or its shorter twin, whose name ends in `for a small model`."""
        return prompt(beside, f"{section} for a small model" if ctx.profile.small else section, **values)

    def offered(self, ctx: RunContext, tools: Sequence[Tool[..., Any]]) -> Sequence[Tool[..., Any]]:
        return [each for each in tools if each.name not in self._unneeded] if ctx.profile.small else tools

    async def before_run(self, ctx: RunContext) -> None:
        if not ctx.profile.small:
            return
        if self._search and key_terms(query := _first_query(ctx.input.text)):
            ctx.call(self._search, {"query": query}, reason="a small model answers without searching")
        for path in () if ctx.turn else self._files:
            ctx.call("read_file", {"path": path}, reason="a small model edits without reading")

    async def before_model(self, ctx: RunContext) -> None:
        if not ctx.profile.small:
            return
        if (self._call_first and not ctx.turn) or (self._edit and _was_just_asked(ctx)):
            ctx.require_call()
        if ctx.turn or ctx.messages[-1].role != "tool":
            return
        # It has just been shown the files or the search results, and heeds only what it is asked last.
        if self._edit:
            text = prompt(__file__, "think first", goal=self._edit.goal)
            ctx.add(text, reason="a small model edits without thinking")
        elif self._search and is_japanese(ctx.input.text):
            ctx.add(prompt(__file__, "in Japanese", question=_first_query(ctx.input.text)), reason="language")

    async def after_model(self, ctx: RunContext, reply: Reply) -> Reply | None:
        if not (self._edit and ctx.profile.small):
            return None
        if len(reply.message.calls) > 1 and _was_just_asked(ctx):
            # Told of two tools, it makes the change with one and then writes a stray file with the other.
            return replace(reply, message=Message("assistant", (reply.message.calls[0],)))
        # One that has begun to repeat itself has said its piece by then, and the job need not stop for it.
        if reply.stop != "length" or reply.message.calls:
            return None
        said = "\n".join(dict.fromkeys(reply.message.text.split("\n")[:-1]))[:_KEPT_CHARACTERS]
        return replace(reply, message=Message("assistant", (Text(said or "…"),)), stop="end")

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> None:
        """Refuses to overwrite a file with less than half of its size."""
        if not (self._edit and ctx.profile.small and call.name == "write_file"):
            return
        scope, path, content = self._edit.scope, call.arguments.get("path"), call.arguments.get("content")
        if isinstance(path, str) and isinstance(content, str) and not scope.refusal(path):
            file = scope.root / scope.relative(path)
            if file.is_file() and len(content.encode()) * 2 < file.stat().st_size:
                raise ToolError(prompt(__file__, "too short", path=path))

    async def before_finish(self, ctx: RunContext, output: Any) -> None:
        """Asks for the edit once between two rounds of checks, so that a job which needs no change can still end."""
        if self._edit and ctx.profile.small and not _request_to_apply(ctx) and self._edit.is_unchanged(ctx):
            ctx.note(_ASKED, ctx.turn)
            raise ToolError(prompt(__file__, "only words"))


def _request_to_apply(ctx: RunContext) -> Event | None:
    """Returns the message that last sent the model back, if that was to apply its change."""
    request, is_marked = None, False
    for event in ctx.events:
        if event.kind == "note" and event.data["name"] == _ASKED:
            is_marked = True
        elif event.kind == "message" and harness_cause(event.data) == "sent back":
            request, is_marked = event if is_marked else None, False
    return request


def _was_just_asked(ctx: RunContext) -> bool:
    said = (event for event in reversed(ctx.events) if event.kind in ("message", "model.finished"))
    return (request := _request_to_apply(ctx)) is not None and request is next(said)


def _first_query(text: str) -> str:
    """Returns the user's words: of a long message, the start and the end, where the question tends to be."""
    text = text.strip()
    if fitting(text, _FIRST_QUERY_TOKENS) < len(text):
        half = _FIRST_QUERY_TOKENS // 2
        text = f"{text[: fitting(text, half)]} {text[-fitting(text[: -half * 4 : -1], half) :]}"
    return " ".join(text.split())
