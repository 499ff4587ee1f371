"""This module tells which files a shell command names, which of those it plainly writes, and whether it can write any
others.

It is a reading of the words and no parser, so every change in scope is copied whatever it says, and the jail holds
a command that seems to write nothing to that.
"""

from __future__ import annotations

import glob
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from kajitori.sandbox.scope import WriteScope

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


@dataclass(slots=True)
class Operands:
    """`Operands` lists files in scope that exist. `replaced` get a whole new content; `amended` keep some of theirs."""

    named: set[str] = field(default_factory=set)
    replaced: set[str] = field(default_factory=set)
    amended: set[str] = field(default_factory=set)


def operands_of(command: str, scope: WriteScope) -> Operands:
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


def reach_of(command: str, scope: WriteScope) -> list[str] | None:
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
