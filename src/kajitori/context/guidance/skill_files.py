"""This module finds skill folders and reads their SKILL.md, in the Agent Skills format."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kajitori.context.guidance.text_files import as_text
from kajitori.core.errors import UsageError
from kajitori.core.yaml_reader import Content, Doubt, Problem, notices, parse
from kajitori.sandbox.paths import Folder, Unreadable, printable

MAX_SKILLS = 200
MAX_SKILL_BYTES = 100_000
MAX_LISTED_FILES = 50
_MAX_CHARS = {"name": 64, "description": 1_024}
_CONTENTS: dict[object, Content] = {"name": "any", "description": "prose"}
_FILE = "SKILL.md"
_FRONT_MATTER = re.compile(r"(\s*)---[ \t]*(\n.*?)^---[ \t]*$(.*)", re.S | re.M)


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
            skill = _read(file, problems)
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


def _read(file: Path, problems: list[str]) -> Skill:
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
