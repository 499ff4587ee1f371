"""`Skills` lists SKILL.md folders by name and description, and lets the model load one when it needs it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any
from weakref import WeakKeyDictionary

from kajitori.context.guidance.markup import document, escape, section
from kajitori.context.guidance.skill_files import Skill, find_skills
from kajitori.context.guidance.text_files import as_text, report
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import ToolCall, ToolResult, image_type
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, shorten
from kajitori.core.threads import in_thread
from kajitori.core.tools import Labelled, Tool
from kajitori.sandbox.paths import Folder
from kajitori.tools.define import tool

MAX_FILE_BYTES = 1_000_000
_TOOL = "read_skill"
_CALLED = re.compile(rf"{_TOOL}(_\d+)?")  # a second tool of one name is numbered


class Skills(Capability):
    """Gives an agent the skills in `folders`. Each folder is one skill, or holds a folder for each."""

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        if not folders:
            raise UsageError('Skills needs a folder, such as Skills(".claude/skills").')
        self._folders = [Folder(folder).root for folder in folders]
        # One reading for each execution, and gone with it: an edit must not change a run's cached prefix.
        self._catalogs: WeakKeyDictionary[RunContext, _Catalog] = WeakKeyDictionary()

    async def before_run(self, ctx: RunContext) -> None:
        skills, problems = await in_thread(find_skills, self._folders)
        if skills:
            self._catalogs[ctx] = _Catalog(skills)
        report(ctx, "skills", problems)

    def instructions(self, ctx: RunContext) -> str | None:
        return catalog.listing if (catalog := self._catalogs.get(ctx)) else None

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return catalog.tools if (catalog := self._catalogs.get(ctx)) else ()

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        """Puts a skill's text into a pinned message of its own, since a result may be pruned."""
        if result.is_error or not _CALLED.fullmatch(call.name) or not (catalog := self._catalogs.get(ctx)):
            return None
        skill = catalog.skills.get(str(call.arguments.get("name")).strip())
        if not skill or not _means_the_skill(call.arguments.get("path") or ""):
            return None
        files = await in_thread(skill.files)
        # Nothing is awaited from here on, so two calls in one reply cannot both add it.
        name, version = f"skill:{skill.name}", blake2b(skill.body.encode(), digest_size=8).hexdigest()
        if ctx.notes.get(name) != version:
            listed = prompt(__file__, "skill files", files=", ".join(files)) if files else ""
            text = document("skill", f"{skill.body}\n\n{listed}".strip(), name=skill.name)
            # Pinned text can never be pruned, so too much of it would leave no room to work in.
            if (tokens := estimate_tokens(text)) > ctx.room // 2:
                refusal = f"{skill.name} has about {tokens:,} tokens, over half of the room that is left."
                return replace(result, text=refusal, is_error=True)
            ctx.add(text, reason="skill", purpose="skill", label=Label(name), pin=name)
            ctx.note(name, version)
        return None


class _Catalog:
    """A catalog holds the skills as one execution found them."""

    def __init__(self, skills: dict[str, Skill]) -> None:
        self.skills = skills
        lines = "\n".join(escape(f"- {skill.name}: {skill.description}") for skill in skills.values())
        self.listing = f"{prompt(__file__, 'skills')}\n{section('skills', lines)}"
        self.tools = (
            tool(
                effect="read", name=_TOOL, description=prompt(__file__, "skill tool"), keeps_placeholders=True
            )(self._read),
        )

    def _read(self, name: str, path: str = "") -> Labelled:
        """
        Args:
            path: A file or folder of the skill. Leave it out to load the skill.
        """
        if not (skill := self.skills.get(name.strip())):
            raise ToolError(f"There is no skill {shorten(name, 80)}. There are: {', '.join(self.skills)}.")
        value = (
            prompt(__file__, "skill loaded", name=skill.name)
            if _means_the_skill(path)
            else _file(skill.folder, path)
        )
        return Labelled(value, Label(f"skill:{skill.name}"))


def _means_the_skill(path: object) -> bool:
    return str(path).strip().lower().removeprefix("./") in ("", "skill.md")


def _file(folder: Folder, path: str) -> str | bytes:
    if folder.locate(path).is_folder:
        entries = folder.entries(path)
        return "\n".join(entry.path + "/" * entry.is_folder for entry in entries if entry.status)
    content = folder.read(path, MAX_FILE_BYTES)
    return content if image_type(content) else as_text(path, content)
