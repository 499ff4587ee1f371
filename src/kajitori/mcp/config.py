"""This module reads the usual `mcpServers` JSON, with the keys that say how far each server is believed."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kajitori.control.packet.constraints import label_of
from kajitori.control.packet.spec import McpContext
from kajitori.core import config_values, own_files
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.text import decode
from kajitori.core.tools import Effect
from kajitori.network.http import is_this_machine

MAX_SERVERS = 200
_PREFIX_LENGTH = 24
_NAME_LENGTH = 64
_TYPES = {"streamablehttp": "http", "remote": "http", "local": "stdio"}
# What other clients call the same things.
_ALIASES = {
    "transport": "type",
    "transporttype": "type",
    "serverurl": "url",
    "httpurl": "url",
    "environment": "env",
    "allowedtools": "tools",
    "includetools": "tools",
    "disabledtools": "exclude_tools",
    "scope": "scopes",
}
_OF_OTHER_CLIENTS = {"trust", "autoapprove", "alwaysallow", "auth", "headershelper", "description", "name"}
MAX_FILE_BYTES = 20_000_000
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENTS = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMAS = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _folded(key: object) -> str:
    return re.sub(r"[\s_-]", "", str(key)).lower()


def _usual_spelling(value: Any) -> Any:
    return _TYPES.get(_folded(value), _folded(value)) if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Checks an entry's keys. Another client's key is passed over.
        A misspelling of ours is not, since it would drop a limit."""
        if not isinstance(given, Mapping):
            return given
        names = {_folded(name): name for name in cls.model_fields}
        names |= {alias: name for alias, name in _ALIASES.items() if name in cls.model_fields}
        known = {}
        for key, value in given.items():
            if (folded := _folded(key)) in names:
                if names[folded] in known:
                    raise ValueError(f"{names[folded]} is given twice, once as {key!r}")
                if value is not None:
                    known[names[folded]] = value
            elif folded == "envfile":
                raise ValueError('envFile is not read. Name each variable under "env", as "${NAME}"')
            elif folded not in _OF_OTHER_CLIENTS and (
                close := difflib.get_close_matches(folded[:80], names, 1, 0.8)
            ):
                raise ValueError(f"there is no key {key!r}. Did you mean {names[close[0]]!r}?")
        return known

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"  # its values may be keys

    __str__ = __repr__


class OAuth(_Section):
    scopes: Texts | None = None
    client_id: str | None = None
    client_secret: str | None = None
    issuer: str | None = None
    redirect_uri: str | None = None
    client_metadata_url: str | None = None


class Entry(_Section):
    """`Entry` is one server, as the file has it."""

    type: Annotated[Literal["stdio", "http", "sse"] | None, BeforeValidator(_usual_spelling)] = None
    command: Text = ""
    args: list[Text] = []
    env: dict[str, Text] = {}
    cwd: Text = ""
    url: str = ""
    headers: dict[str, Text] = {}
    oauth: OAuth | bool | None = None
    timeout: float = Field(60.0, gt=0)
    start_timeout: float = Field(60.0, gt=0)
    tools: Texts | None = None
    exclude_tools: Texts = []
    effects: dict[str, Annotated[Effect, BeforeValidator(_usual_spelling)]] = {}
    owner: str | None = None
    trust_level: str | None = None
    sensitivity: str | None = None
    allowed_use: Texts = []
    forbidden_use: Texts = []

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either "command", for a program, or "url", for a remote server')
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f'the type {self.type} needs "{"url" if self.command else "command"}"')
        if max(self.timeout, self.start_timeout) > 3600:
            raise ValueError("a timeout is in seconds, and 3600 at most")
        return self


class Server:
    """`Server` is an entry under its name. Variables are read when it is reached, so a replay needs none of them."""

    def __init__(self, name: str, entry: Entry, folder: Path) -> None:
        self.name, self.entry, self._folder, self._started_in = name, entry, folder, Path.cwd()
        plain = re.sub(r"[^A-Za-z0-9-]+", "_", name).strip("_")
        if not (name.isascii() and plain[:1].isalpha() and len(plain) <= _PREFIX_LENGTH):
            plain = f"{plain[: _PREFIX_LENGTH - 7].strip('_0123456789-') or 'mcp'}_{_short_hash(name)}"
        self.prefix = plain
        """It never holds two underscores in a row or ends in one, so no server can spell another's tool."""

    @cached_property
    def label(self) -> Label:
        words = self.entry.model_dump(include={"trust_level", "sensitivity", "allowed_use", "forbidden_use"})
        return label_of(McpContext(server_id=self.name, **words))

    @property
    def is_vetted(self) -> bool:
        return self.label.trust == "trusted"

    @property
    def cwd(self) -> Path:
        given = self.expand(self.entry.cwd, strict=False)
        return self._folder / given if given else self._started_in

    @property
    def destination(self) -> str:
        """Returns the address without the path, the query and the password, any of which may be a key."""
        match = re.match(r"(\w+://)(?:[^/?#]*@)?([^/?#]*)", self.expand(self.entry.url, strict=False))
        return (match[1] + match[2]).lower() if match else f"mcp:{self.prefix}"

    @property
    def why_no_login(self) -> str:
        """Returns why a user cannot have OAuth tokens for it, or nothing if they may."""
        entry = self.entry
        if entry.command:
            return 'it is a program. Give it its key under "env"'
        if entry.oauth is False or "authorization" in map(str.lower, entry.headers):
            return 'its entry has an Authorization header, or "oauth": false'
        try:
            url = urlsplit(self.expand(entry.url, strict=False).strip())
        except ValueError:
            return "its url cannot be read"
        if url.username or url.password:
            return "its url holds a user name"
        if url.scheme != "https" and not is_this_machine(url.hostname or ""):
            return "its url is plain HTTP, which would expose the token"
        return ""

    def allows(self, tool: str) -> bool:
        wanted = ["*"] if self.entry.tools is None else self.entry.tools
        return _matches(tool, wanted) and not _matches(tool, self.entry.exclude_tools)

    def effect_of(self, tool: str) -> Effect | None:
        """Returns what the file says: by the tool's name, or else by the first glob that matches it."""
        effects = self.entry.effects
        return effects.get(tool) or next((effects[glob] for glob in effects if fnmatchcase(tool, glob)), None)

    def name_of(self, tool: str) -> str:
        name = f"{self.prefix}__{tool}"
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if plain == name and len(name) <= _NAME_LENGTH:
            return name
        return f"{plain[: _NAME_LENGTH - 7]}_{_short_hash(tool)}"

    def expand(self, text: str, *, strict: bool = True) -> str:
        editors = {"workspaceFolder": str(self._started_in), "userHome": os.path.expanduser("~")}
        text = os.path.expanduser(text) if text.startswith("~/") else text
        return config_values.expand(text, f"The MCP server {self.name}" if strict else None, editors)

    def variables(self) -> list[str]:
        """Returns the names of the variables that the entry refers to."""
        return config_values.names_in(self.entry.model_dump_json())


def servers_in(config: Any, where: str, folder: Path, only: Sequence[str] | None = None) -> list[Server]:
    entries = _entries(config, where)
    if missing := [name for name in only or () if name not in entries]:
        raise UsageError(f"{where} has no server {missing[0]!r}. It has: {', '.join(entries) or 'none'}.")
    servers: dict[str, Server] = {}
    for name, given in entries.items():
        if only is not None and name not in only:
            continue
        if _is_disabled(given):
            if only is not None:
                raise UsageError(f"In {where}, the server {name} is disabled. Enable it, or leave it out.")
            continue
        server = Server(name, _entry(given, f"In {where}, the server {name}"), folder)
        if (other := servers.setdefault(server.prefix.lower(), server)) is not server:
            raise UsageError(f"In {where}, the names {other.name!r} and {name!r} are too alike. Rename one.")
    return list(servers.values())


def _entries(config: Any, where: str) -> dict[str, Any]:
    if isinstance(config, Mapping):
        if isinstance(inner := config.get("mcp"), Mapping) and "servers" in inner:  # an editor's settings
            config = inner
        sections = [value for key, value in config.items() if _folded(key) in ("mcpservers", "servers")]
        if not sections and config and all(isinstance(each, Mapping) for each in config.values()):
            sections = [config]
        if len(sections) == 1 and isinstance(sections[0], Mapping):
            if len(sections[0]) > MAX_SERVERS:
                raise UsageError(f"{where} names over {MAX_SERVERS} servers. Split it.")
            return {str(name): entry for name, entry in sections[0].items()}
    raise UsageError(f'{where} should hold one {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')


def _is_disabled(given: Any) -> bool:
    said = (
        {_folded(key): _folded(value) for key, value in given.items()} if isinstance(given, Mapping) else {}
    )
    return said.get("disabled") in ("true", "1", "yes") or said.get("enabled") in ("false", "0", "no")


def _entry(given: Any, where: str) -> Entry:
    try:
        return Entry.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]  # the input may be a key
    place = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    why = "it should be an object" if error["type"] == "model_type" else error["msg"]
    why = why.removeprefix("Value error, ")
    raise UsageError(f"{where}: {place + ': ' if place else ''}{why}{'' if why.endswith('?') else '.'}")


def _matches(tool: str, globs: Sequence[str]) -> bool:
    return any(tool == glob or fnmatchcase(tool, glob) for glob in globs)


def _short_hash(name: str) -> str:
    return blake2b(name.encode(errors="replace"), digest_size=3).hexdigest()


def read_json(path: Path) -> Any:
    """Reads JSON as editors leave it: with a byte-order mark, comments and trailing commas."""
    try:
        with open(path, "rb", opener=own_files.opener) as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES // 10**6} MB")
        text = decode(content).replace("\r\n", "\n").replace("\r", "\n")
        return json.loads(_LAST_COMMAS.sub(_blank, _COMMENTS.sub(_blank, text)), object_pairs_hook=_once_each)
    except OSError as error:
        why = str(error.strerror)
    except UnicodeError:
        why = "it is not UTF-8, UTF-16 or cp932 text"
    except json.JSONDecodeError as error:
        why = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        why += r". Write each backslash of a path twice: C:\\Users" if "escape" in error.msg else ""
    except RecursionError:
        why = "it is nested too deeply"
    except ValueError as error:
        why = str(error)
    raise UsageError(f"Cannot read {path}: {why}.")


def _blank(match: re.Match[str]) -> str:
    """Returns blanks of the same shape, so that an error names the right line and column."""
    return match[0] if match[0].startswith('"') else re.sub(".", " ", match[0])


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and not key.startswith(("//", "_")):  # which people use for comments
            raise ValueError(f"the key {key!r:.80} appears twice in one object. Remove one")
        found[key] = value
    return found
