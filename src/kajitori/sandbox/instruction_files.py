"""This module knows the files that tell a later run, or a CI service, what to do.
A model that wrote one would outlive its own limits."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from kajitori.core import own_files
from kajitori.core.text import decode

_NAME = re.compile(
    r"""(?:^|/)(
        (agents|claude|claude\.local|gemini|skill)\.md | \.?mcp\.json | \.claude | \.agents | \.cursor | \.cursorrules
        | \.github | \.gitea | \.forgejo | \.circleci | \.buildkite | jenkinsfile
        | (\.gitlab-ci|\.travis|azure-pipelines|bitbucket-pipelines)\.ya?ml
    )[. ]*(?=/|$)""",
    re.IGNORECASE | re.VERBOSE,
)
_RULES = ("agents.md", "claude.md")
MENTIONED_PATH = r"(?:\\ |/@|[^\s@]){1,255}"
# Wider than what `ProjectRules` imports, since other agents read these files too.
_MENTION = re.compile(rf"(?<![A-Za-z0-9])@({MENTIONED_PATH})")
_MAX_BYTES = 100_000  # of the rules that `ProjectRules` takes
_MAX_FILES = 200


def named_part(path: str) -> str | None:
    """Returns the outermost file or folder of a well-known name that the path is, or is in."""
    return path[: found.end()] if (found := _NAME.search(path)) else None


def reached_from(root: Path) -> set[str]:
    """Returns the paths in the folder to which such names at its top link, or that the rules in force there import."""
    waiting = []
    for folder in (root, *root.parents):
        with contextlib.suppress(OSError):
            waiting += [folder / name for name in sorted(os.listdir(folder)) if _NAME.match(name)]
        if os.path.lexists(folder / ".git"):
            break
    rules = [path for path in waiting if path.name.lower() in _RULES]
    found = {Path(os.path.realpath(path)) for path in waiting}
    for file in rules:
        real = Path(os.path.realpath(file))
        for path in _mentioned(real):
            if path not in found and len(found) < _MAX_FILES:
                found.add(path)
                rules += [path] * (path.suffix.lower() in (".md", ".markdown"))
    inside = [path.relative_to(root).as_posix() for path in found if root in path.parents]
    return {path for path in inside if not named_part(path)}


def _mentioned(file: Path) -> list[Path]:
    """Returns the files that it mentions.
    A mention runs on into punctuation, and in Japanese into the sentence, so each start of it is tried."""
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            return []
        found = _MENTION.findall(decode(own_files.read_bytes(file)))
    except (OSError, UnicodeError):
        return []
    words = {word.replace("\\ ", " ").replace("\\", "/") for word in found}
    starts = [[os.path.join(file.parent, word[:end]) for end in range(len(word), 0, -1)] for word in words]
    return [Path(os.path.realpath(path)) for each in starts for path in filter(os.path.isfile, each)]
