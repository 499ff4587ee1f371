"""Asks before the servers of a file that nobody named are reached: a folder may have come from anyone."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from kajitori.cli.terminal import read_line, say
from kajitori.core.errors import UsageError
from kajitori.mcp.config import OAuth, Server
from kajitori.mcp.redaction import KeyRedactor
from kajitori.mcp.scanning import visible


def confirm(command: str, file: str, servers: Sequence[Server]) -> None:
    """Raises unless a person at a terminal has seen all that would be started or sent, and has said yes."""
    if not servers:
        return
    is_watched = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    say(f"This folder's {file} has these servers. A program runs with your rights.")
    for server in servers:
        say(f"  {_word(server.name)}")
        for line in _described(server, hides_keys=not is_watched):
            say(f"    {line}")
    if not (is_watched and says_yes("Start these programs and contact these addresses? [y/N] ")):
        again = shlex.join(["kajitori", "mcp", command, file])
        raise UsageError(
            f"Nothing was started or contacted. If you trust the file, name it, before any options: {again}"
        )


def says_yes(question: str) -> bool:
    return (read_line(question) or "").lower() in ("y", "yes", "ｙ", "はい")


def _described(server: Server, *, hides_keys: bool) -> Iterator[str]:
    """A person sees the file's own text whole, since a command could be dressed up as a key. A log does not."""
    entry, keys = server.entry, KeyRedactor(server)
    oauth = entry.oauth.model_dump(exclude_none=True) if isinstance(entry.oauth, OAuth) else {}
    parts = {
        "runs": [entry.command, *entry.args] if entry.command else [],
        "in the folder": [entry.cwd] if entry.cwd else [],
        "with": [f"{name}={value}" for name, value in entry.env.items()],
        "contacts": [entry.url] if entry.url else [],
        "with the headers": [f"{name}: {value}" for name, value in entry.headers.items()],
        "logs in with": [f"{name}={value}" for name, value in oauth.items()],
    }
    for heading, words in parts.items():
        if words:
            yield f"{heading}: {_line([keys.hide_all(word) for word in words] if hides_keys else words)}"
        expanded = [server.expand(word, strict=False) for word in words]
        if heading in ("runs", "contacts") and expanded != words:  # the folder's `.env` may have set them
            yield f"which is now: {_line([keys.hide_all(word) for word in expanded])}"
    if names := dict.fromkeys(server.variables()):
        yield f"is sent your variables: {', '.join(map(_word, names))}"


def _line(words: Sequence[str]) -> str:
    return " ".join(map(_word, words))


def _word(text: str) -> str:
    """On one line, and with no long blank to push the rest out of sight."""
    text = re.sub(r"[\t\n\r]", lambda match: json.dumps(match[0])[1:-1], visible(text))
    text = re.sub(r"\s{9,}", lambda match: f"[{len(match[0]):,} spaces]", text)
    return shlex.quote(text) if re.search(r"[\s'\"]|^$", text) else text
