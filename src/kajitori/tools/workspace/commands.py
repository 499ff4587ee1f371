"""This module tells which files a shell command names, may write, makes the model read again, changed and printed.

It is a reading of the words and no parser, so every change in scope is copied whatever it says, and the jail holds
a command that seems to write nothing to that.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kajitori.sandbox import tree
from kajitori.sandbox.copies import Copies, Step
from kajitori.sandbox.paths import is_secret_path
from kajitori.sandbox.scope import WriteScope
from kajitori.sandbox.shell import Prediction
from kajitori.sandbox.snapshot import State
from kajitori.tools import file_versions
from kajitori.tools.file_versions import FileAccess
from kajitori.tools.workspace.seen import Seen, shown_in
from kajitori.tools.workspace.writes import MAX_FILE_BYTES

_READ_BYTES = 2 * MAX_FILE_BYTES
_READ_FILES = 200
_MAX_MATCHES = 2_000
_MAX_FOLDERS = 8
_TOKEN = re.compile(r"""[0-9]?>&[0-9](?!\S)|(?:"[^"]*"|'[^']*'|\\.|[^\s;&|<>()"'\\])+|>>|>\|?|[;&|()\n]""")
_QUOTING = re.compile(r""""([^"]*)"|'([^']*)'|\\(.)""")
_IN_CODE = re.compile(r"""["']([^"'\n]{1,255})["']""")
_IN_PLACE = re.compile(r"-[A-Za-z]*i|--in-place")
_EXPANDS = re.compile(r"[$`{~\\]|<[<>]|>&(?![0-9](?!\S))|\*\*|\[[:^]|(^|[\s;&|()])#|(^|[\n;&|()])\s*<")
_KEYWORDS = frozenset(("if", "then", "elif", "else", "fi", "while", "until", "do", "done", "!"))
_ONLY_READ = frozenset(
    ("", "[", "cat", "cmp", "cut", "diff", "du", "echo", "false", "grep", "head", "ls", "nl", "printf", "pwd")
) | {"seq", "sleep", "stat", "tail", "test", "tr", "true", "wc"}
_WRITE_OPERANDS = frozenset(("chmod", "mkdir", "rm", "rmdir", "tee", "touch"))
_PLAIN_SED = re.compile(r"-[inE]+|s([/|#])[^\n;]*\1[gi0-9]*|[0-9,+]+[pd]")


def predict(scope: WriteScope, command: str, seen: Seen | None) -> Prediction:
    """Predicts what a command writes, once the folder has been copied.
    A file that was read again in part is held only from being replaced."""
    reach = _reach_of(command, scope)
    if reach == [] or not (seen and seen.views):
        return Prediction(reach=reach)
    with Copies(scope.root) as kept:
        states = kept.latest()
    stale: set[str] = set()
    behind: set[str] = set()
    prefix = os.path.join(scope.root, "")
    for path, state in states.items():
        view = seen.view(prefix + path.replace("/", os.sep))
        if not (view and state.digest and stat.S_ISREG(state.mode)):
            continue
        if (is_stale := view.version != _version(state)) or view.is_behind:
            for file, content in _contents(scope.root, [path]):
                if not seen.was_quoted(file, content, tree.changed_at(file.stat())):
                    (stale if is_stale else behind).add(path)
    replaced = behind and behind & _operands_of(command, scope).replaced
    return Prediction(stale | replaced, reach, stale | behind)


def changes_by(scope: WriteScope, command: str, steps: list[Step], seen: Seen) -> list[FileAccess]:
    """Returns the changes to journal. A change that the command does not spell out may be a formatter's or the
    user's, so its result is not known."""
    operands, found = _operands_of(command, scope), []
    known = {view.version for view in seen.views.values() if view.is_whole}
    for path, old, new in steps:
        if new and not (new.digest and stat.S_ISREG(new.mode)):
            continue
        change = FileAccess(file=file_versions.name_of(scope.root / path), version=_version(new))
        if new and (path in operands.replaced or (not old and change["version"] in known)):
            found.append(change)
        elif path in operands.amended or seen.knows(change["file"]):
            change["was"] = _version(old)
            change["known"] = path in operands.amended or _version(old) == _version(new)
            found.append(change)
    return found


def reads_by(scope: WriteScope, command: str, output: str) -> list[FileAccess]:
    paths = sorted(path for path in _operands_of(command, scope).named if not is_secret_path(path))
    return list(shown_in(output, _contents(scope.root, paths[:_READ_FILES])))


def is_lost(step: Step) -> bool:
    return step.old is not None and stat.S_ISREG(step.old.mode) and not step.old.digest


def _contents(root: Path, paths: Iterable[str]) -> Iterator[tuple[Path, bytes]]:
    room = _READ_BYTES
    for path in paths:
        with contextlib.suppress(OSError):
            content = tree.read(root, path, min(room, MAX_FILE_BYTES))
            room -= len(content)
            yield root / path, content


def _version(state: State | None) -> str | None:
    return state and (state.digest or b"").hex()


@dataclass(slots=True)
class Operands:
    """`Operands` lists files in scope that exist. `replaced` get a whole new content; `amended` keep some of theirs."""

    named: set[str] = field(default_factory=set)
    replaced: set[str] = field(default_factory=set)
    amended: set[str] = field(default_factory=set)


def _operands_of(command: str, scope: WriteScope) -> Operands:
    found, folders = Operands(), [""]

    def files(*words: str) -> set[str]:
        matches = [
            match for word in set(words) for folder in folders for match in _matches(scope, folder, word)
        ]
        real = [scope.relative(match) for match in matches if os.path.isfile(match)]
        return {path for path in real if path and scope.admits(path)}

    for program, rest, replaced, amended in _simple_commands(command):
        found.named |= files(program, *rest)
        if program == "cd" and rest and len(folders) < _MAX_FOLDERS:
            folders.append(os.path.join(folders[-1], rest[0]))
        elif program == "cp":
            replaced += rest[-1:]
        elif program == "tee" and "-a" not in rest:
            replaced += rest
        elif program in ("tee", "touch") or (program in ("sed", "perl") and any(map(_IN_PLACE.match, rest))):
            amended += rest
        elif program.startswith(("python", "node")) and rest[:1] in (["-c"], ["-e"], ["-"]):
            amended += _IN_CODE.findall(command if rest[0] == "-" else " ".join(rest))
        found.replaced |= files(*replaced)
        found.amended |= files(*amended)
    found.named |= found.replaced | found.amended
    return found


def _reach_of(command: str, scope: WriteScope) -> list[str] | None:
    """Returns the paths at and below which a command of only the standard utilities can write. None is anywhere."""
    if _EXPANDS.search(command) or "\0" in command or sys.platform == "win32":
        return None
    words = []
    for program, rest, replaced, amended in _simple_commands(command):
        words += [*replaced, *amended]
        options = [word for word in rest if word.startswith("-")]
        if program == "sed":
            scripts = [*options, *[word for word in rest if word not in options][:1]]
            if not all(map(_PLAIN_SED.fullmatch, scripts)):
                return None
            words += rest if any(map(_IN_PLACE.match, options)) else []
        elif program in _WRITE_OPERANDS or (program in ("cp", "mv") and {*options} <= {"-r", "-f", "-p"}):
            words += rest
        elif program not in _ONLY_READ:
            return None
    reach = set()
    for word in set(words):
        if len(matches := _matches(scope, "", word)) >= _MAX_MATCHES:
            return None
        for path in (*matches, os.path.join(scope.root, word)):
            folder, name = os.path.split(path)
            # Where it leads, and the link itself.
            for real in (
                os.path.realpath(path),
                os.path.normpath(os.path.join(os.path.realpath(folder), name)),
            ):
                if scope.root.is_relative_to(real):
                    return None
                if real.startswith(prefix := os.path.join(scope.root, "")):
                    reach.add(real.removeprefix(prefix))
    return sorted(reach)


def _simple_commands(command: str) -> Iterator[tuple[str, list[str], list[str], list[str]]]:
    """Yields each program with its arguments, and the files after its `>` and its `>>`."""
    for is_between, group in itertools.groupby(_TOKEN.findall(command), lambda token: token in ";&|()\n"):
        words: list[str] = []
        targets: dict[bool, list[str]] = {False: [], True: []}
        for before, token in itertools.pairwise(["", *(each for each in group if ">&" not in each[:3])]):
            word = _QUOTING.sub(lambda match: match[match.lastindex or 0], token)
            if before.startswith(">"):
                targets[before == ">>"].append(word)
            elif not token.startswith(">") and (words or word not in _KEYWORDS):
                words.append(word)
        if not is_between:
            yield (words or [""])[0], words[1:], targets[False], targets[True]


def _matches(scope: WriteScope, folder: str, word: str) -> list[str]:
    path = os.path.normpath(os.path.join(scope.root, folder, word))
    if not path.startswith(prefix := os.path.join(scope.root, "")) or "\0" in path:
        return []
    if os.path.lexists(path):
        return [path]
    return list(itertools.islice(glob.iglob(glob.escape(prefix) + path.removeprefix(prefix)), _MAX_MATCHES))
