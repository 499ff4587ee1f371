"""`Skills` lists folders in the Agent Skills format, and lets the model load a SKILL.md when it needs one."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from kajitori.context.guidance.markup import document, escape, section
from kajitori.context.guidance.text_files import as_text, report
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import ToolCall, ToolResult, image_type
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, shorten
from kajitori.core.threads import in_thread
from kajitori.core.tools import Labelled, Tool
from kajitori.core.yaml_reader import Content, Doubt, Problem, notices, parse
from kajitori.sandbox.paths import Folder, Unreadable, printable
from kajitori.tools.define import tool

MAX_FILE_BYTES = 1_000_000
_TOOL = "read_skill"
_CALLED = re.compile(rf"{_TOOL}(_\d+)?")  # a second tool of one name is numbered
MAX_SKILLS = 200
MAX_SKILL_BYTES = 100_000
MAX_LISTED_FILES = 50
_MAX_CHARS = {"name": 64, "description": 1_024}
_CONTENTS: dict[object, Content] = {"name": "any", "description": "prose"}
_FILE = "SKILL.md"
_FRONT_MATTER = re.compile(r"(\s*)---[ \t]*(\n.*?)^---[ \t]*$(.*)", re.S | re.M)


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
        description = prompt(__file__, "skill tool")
        self.tools = (
            tool(effect="read", name=_TOOL, description=description, keeps_placeholders=True)(self._read),
        )

    def _read(self, name: str, path: str = "") -> Labelled:
        """
        Args:
            path: A file or folder of the skill. Leave it out to load the skill.
        """
        if not (skill := self.skills.get(name.strip())):
            raise ToolError(f"There is no skill {shorten(name, 80)}. There are: {', '.join(self.skills)}.")
        loaded = prompt(__file__, "skill loaded", name=skill.name)
        value = loaded if _means_the_skill(path) else _file(skill.folder, path)
        return Labelled(value, Label(f"skill:{skill.name}"))


def _means_the_skill(path: object) -> bool:
    return str(path).strip().lower().removeprefix("./") in ("", "skill.md")


def _file(folder: Folder, path: str) -> str | bytes:
    if folder.locate(path).is_folder:
        entries = folder.entries(path)
        return "\n".join(entry.path + "/" * entry.is_folder for entry in entries if entry.status)
    content = folder.read(path, MAX_FILE_BYTES)
    return content if image_type(content) else as_text(path, content)


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    body: str
    folder: Folder

    def files(self) -> list[str]:
        """Returns the first of its other files, nearest first, and the folders that there was no room to open."""
        files: list[str] = []
        folders = [""]
        while folders and len(files) + len(folders) < MAX_LISTED_FILES:
            with contextlib.suppress(Unreadable):  # reading it will say why
                for entry in self.folder.entries(folders.pop(0)):
                    if entry.is_folder and not entry.is_link:
                        folders.append(entry.path)
                    elif entry.status and entry.path.lower() != _FILE.lower():
                        files.append(entry.path)
        names = [*files, *(f"{folder}/" for folder in folders)]
        return names if len(names) <= MAX_LISTED_FILES else [*names[:MAX_LISTED_FILES], "…"]


def find_skills(folders: Sequence[Path]) -> tuple[dict[str, Skill], list[str]]:
    """Returns the skills in order of name, and a sentence on each that was left out or may be misread."""
    skills: dict[str, Skill] = {}
    problems: list[str] = []
    for file in [file for folder in folders for file in _skill_files(folder, problems)]:
        try:
            skill = _skill_in(file, problems)
            if first := skills.get(skill.name):
                if first.folder.root != skill.folder.root:
                    raise Unreadable(_FILE, f"has the name {skill.name}, which {first.folder.root} has taken")
            elif len(skills) == MAX_SKILLS:
                raise Unreadable(_FILE, f"is past the limit of {MAX_SKILLS} skills")
            else:
                skills[skill.name] = skill
        except (Unreadable, UsageError) as error:
            problems.append(f"Skipped the skill in {printable(str(file.parent))}: {error}")
    return dict(sorted(skills.items())), problems


def _skill_files(folder: Path, problems: list[str]) -> list[Path]:
    def inside(parent: Path) -> list[Path]:
        try:
            return sorted(parent / name for name in os.listdir(parent) if not name.startswith("."))
        except NotADirectoryError:
            return []
        except OSError as error:
            problems.append(f"Cannot look for skills in {printable(str(parent))}: {error.strerror}.")
            return []

    def own(paths: list[Path]) -> list[Path]:
        return [path for path in paths if path.name.lower() == _FILE.lower()][:1]

    children = inside(folder)
    files = own(children) or [file for child in children for file in own(inside(child))]
    if not files:
        problems.append(f"There are no skills in {folder}. Each is a folder with a {_FILE} in it.")
    return files


def _skill_in(file: Path, problems: list[str]) -> Skill:
    folder = Folder(file.parent)
    parts = _FRONT_MATTER.match(as_text(_FILE, folder.read(file.name, MAX_SKILL_BYTES)))
    if not parts:
        raise Unreadable(_FILE, "must begin with a name and a description between two lines of ---")
    name, description, doubts = _fields(parts[1] + parts[2])
    problems += notices(printable(str(file)), doubts)
    # A skill may be no more than its description.
    return Skill(name, description, parts[3].strip() or description, folder)


@functools.lru_cache(maxsize=MAX_SKILLS)  # every run reads every skill, and YAML is slow to parse
def _fields(front_matter: str) -> tuple[str, str, list[Doubt]]:
    doubts: list[Doubt] = []
    try:
        fields = parse(front_matter, lambda place: _CONTENTS.get(place[0], "ignored"), doubts)[0]
    except Problem as problem:
        raise Unreadable(_FILE, f"has invalid YAML at line {problem.line}: {problem}".rstrip(".")) from None
    return _field(fields, "name"), _field(fields, "description"), doubts


def _field(fields: object, key: str) -> str:
    value = fields.get(key) if isinstance(fields, dict) else None
    if not isinstance(value, str) or not value.strip():
        raise Unreadable(_FILE, f"needs a line `{key}: some text` in its front matter")
    if len(line := " ".join(value.split())) > _MAX_CHARS[key]:
        raise Unreadable(_FILE, f"has a {key} of {len(line):,} characters; the limit is {_MAX_CHARS[key]:,}")
    return line
