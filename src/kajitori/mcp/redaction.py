"""This module keeps the keys that a server was given out of whatever it says back."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from kajitori.control.guards.secrets import find_secrets
from kajitori.control.guards.spans import merged, replaced
from kajitori.core.json_strings import map_strings
from kajitori.mcp.config import OAuth, Server

HIDDEN = "[key]"
_SHORTEST = 6  # a shorter value would be found in ordinary words
_KEY_NAME = re.compile(
    r"(?:key|token|secret|pass(?:word|wd|phrase)?|auth(?:orization)?|credentials?|cookie|(?<![a-z])(?:pat|sig))"
    r"(?![a-z]|[_-](?:file|path|dir|url|type|mode|method))",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/@:\s]{0,200}:([^/@\s]{1,500})@")


class KeyRedactor:
    def __init__(self, server: Server) -> None:
        self._values: list[str] = []
        for value in _keys(server):
            self.add(value)

    def add(self, value: str) -> None:
        if len(value) >= _SHORTEST and value not in self._values:
            spellings = {*self._values, value, quote(value, errors="replace"), json.dumps(value)[1:-1]}
            self._values = sorted(spellings, key=len, reverse=True)

    def hide(self, data: Any) -> Any:
        """Returns text or JSON data, without this server's keys."""
        return map_strings(data, self._hidden, keys=True) if self._values else data

    def _hidden(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        return text

    def hide_all(self, text: str) -> str:
        """Also hides whatever else looks like a key, for errors and logs, where a false alarm costs little."""
        text = self.hide(text)
        return replaced(text, merged(find_secrets(text)), lambda span: HIDDEN)


def _keys(server: Server) -> Iterator[str]:
    entry = server.entry
    url, *args = (server.expand(each, strict=False) for each in (entry.url, *entry.args))
    named = [
        *((name, server.expand(value, strict=False)) for name, value in (entry.env | entry.headers).items()),
        *((name, os.environ.get(name, "")) for name in server.variables()),
        *((flag, value) for flag, value in itertools.pairwise(args) if re.fullmatch(r"--?[\w-]+", flag)),
        *((match[1], match[2]) for arg in args if (match := re.fullmatch(r"([\w-]+)[=:] ?(.+)", arg))),
        *parse_qsl(url.partition("?")[2]),
    ]
    if isinstance(entry.oauth, OAuth):
        named.append(("secret", server.expand(entry.oauth.client_secret or "", strict=False)))
    for name, value in named:
        if _KEY_NAME.search(name):
            yield re.sub(r"(?i)^(bearer|basic|token) ", "", value.strip())
    for text in (url, *args, *(value for _, value in named)):
        yield from (text[span.start : span.end] for span in find_secrets(text))
        for password in _PASSWORD_IN_URL.findall(text):
            yield from (password, unquote(password))
