"""Which files a shell command names, and which of those it plainly writes.

It is a reading of the words and no parser. A miss costs the model one more read; nothing is allowed by it that
cannot be undone.
"""

from __future__ import annotations

import glob
import itertools
import os
import re
from dataclasses import dataclass, field

from kajitori.sandbox.scope import WriteScope

_MAX_MATCHES = 2_000
_MAX_FOLDERS = 8
_TOKEN = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|[^\s;&|<>()"'\\])+|>>|>\|?|[;&|()\n]""")
_QUOTING = re.compile(r""""([^"]*)"|'([^']*)'|\\(.)""")
_IN_CODE = re.compile(r"""["']([^"'\n]{1,255})["']""")
_IN_PLACE = re.compile(r"-[A-Za-z]*i|--in-place")


@dataclass(frozen=True, slots=True)
class Operands:
    """Paths in scope, of files that exist. `replaced` get a whole new content; `amended` keep some of theirs."""

    named: set[str] = field(default_factory=set)
    replaced: set[str] = field(default_factory=set)
    amended: set[str] = field(default_factory=set)


def operands_of(command: str, scope: WriteScope) -> Operands:
    found, folders = Operands(), [""]

    def files(*words: str) -> set[str]:
        return {path for word in words for folder in folders for path in _files(scope, folder, word)}

    tokens = _TOKEN.findall(command)
    for is_between, group in itertools.groupby(tokens, lambda token: token in ";&|()\n"):
        if is_between:
            continue
        words: list[str] = []
        for before, token in itertools.pairwise(["", *group]):
            word = _QUOTING.sub(lambda match: match[match.lastindex or 0], token)
            if before.startswith(">"):
                (found.amended if before == ">>" else found.replaced).update(files(word))
            elif not token.startswith(">"):
                words.append(word)
        program, *rest = words or [""]
        found.named.update(files(*words))
        if program == "cd" and rest and len(folders) < _MAX_FOLDERS:
            folders.append(os.path.join(folders[-1], rest[0]))
        elif program == "cp":
            found.replaced.update(files(*rest[-1:]))
        elif program == "tee" and "-a" not in rest:
            found.replaced.update(files(*rest))
        elif program in ("tee", "touch") or (program in ("sed", "perl") and any(map(_IN_PLACE.match, rest))):
            found.amended.update(files(*rest))
        elif program.startswith(("python", "node")) and rest[:1] in (["-c"], ["-e"], ["-"]):
            found.amended.update(files(*_IN_CODE.findall(command if rest[0] == "-" else " ".join(rest))))
    found.named.update(found.replaced, found.amended)
    return found


def _files(scope: WriteScope, folder: str, word: str) -> list[str]:
    path = os.path.normpath(os.path.join(scope.root, folder, word))
    if not path.startswith(prefix := os.path.join(scope.root, "")) or "\0" in path:
        return []
    matches = [path]
    if not os.path.lexists(path):
        pattern = glob.escape(prefix) + path.removeprefix(prefix)
        matches = list(itertools.islice(glob.iglob(pattern), _MAX_MATCHES))
    real = [scope.relative(match) for match in matches if os.path.isfile(match)]
    return [path for path in real if path and scope.admits(path)]
