"""This module pins a server that has no lock file at its first use, in the journal's database."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from kajitori.core.text import mend
from kajitori.journal.database import Connection
from kajitori.journal.journal import current_journal, has_journal
from kajitori.mcp.catalog import INSTRUCTIONS, MAX_TOOLS, Catalog, Definition
from kajitori.mcp.config import Server
from kajitori.mcp.pins import Change, applied
from kajitori.mcp.redaction import KeyRedactor
from kajitori.mcp.scanning import Finding, scan

MAX_VARIANTS = 1_000
_KIN_TRIED = 50
_WORD = re.compile(r"[A-Za-z0-9_+.~%-]{8,}")
_VERSION = re.compile(r"v?[0-9]{1,4}(?:\.[0-9]{1,4})+")
_RANDOM = re.compile(r"[0-9]|[A-Za-z]{16}")
_SCRIPT = re.compile(r"[^\s=]+\.(?:py|[cm]?[jt]s|sh|rb|php|jar|dll)")
_RELEASE = re.compile(r"/releases/[^/\"]+")  # a folder that is new at each deploy
_CONTAINERS = ("docker", "podman")


class Identity(NamedTuple):
    """A server with a new `id` takes over the pins of one of the same `shape`, or else of the same `origin`."""

    id: str
    """Of its name and what it runs or reaches, without the keys that are known to be keys."""
    shape: str
    """The same, also without any word that could be a key."""
    origin: str
    """Of its name and its project. An entry keeps this when it is edited."""
    name: str
    place: str
    """For a person to tell two servers of one name apart."""


def identity_of(server: Server, file: Path | None) -> Identity:
    """Returns a server's identity, as digests. `file` is its configuration, unless it was made in code."""
    entry, keys = server.entry, KeyRedactor(server)

    def plain(text: str) -> str:
        return str(keys.hide(server.expand(text, strict=False)))

    args = list(map(plain, entry.args))
    settings = [f"{name}={plain(value)}" for name, value in sorted((entry.env | entry.headers).items())]
    if entry.url:
        kind = where = [server.destination]
        words = [plain(entry.url), *settings]
    else:
        command = server.expand(entry.command, strict=False)
        program = re.sub(r"[0-9.]*(\.exe)?$", "", os.path.basename(command))  # python3.12 is python
        scripts = [arg for arg in args if _SCRIPT.fullmatch(arg)]
        kind = [program, *(_resolved(script, server.cwd) for script in scripts)]
        where = [program, "" if scripts else _installation(command, program, args, server.cwd)]
        words = [*(_resolved(arg, server.cwd) for arg in args), *settings]
    return Identity(
        _identity_digest(server.name, *where, *words),
        _identity_digest(
            server.name, *where, *(word if os.path.isabs(word) else _masked(word) for word in words)
        ),
        _identity_digest(
            server.name, *([str(file.resolve())] if file else [str(server.cwd.resolve()), *kind])
        ),
        server.name,
        f"{kind[0]}, from {file or server.cwd}",
    )


def _resolved(arg: str, cwd: Path) -> str:
    path = os.path.join(cwd, arg)
    return os.path.normpath(path) if arg and os.path.exists(path) else arg


def _installation(command: str, program: str, args: list[str], cwd: Path) -> str:
    """Returns the folder that decides what code a program with no script runs, if there is such a folder."""
    modules = [name.partition(".")[0] for flag, name in itertools.pairwise(args) if flag == "-m"]
    nearby = [*modules, *(f"{name}.py" for name in modules), *(["node_modules"] if program == "npx" else [])]
    is_task = args[:1] in (["run"], ["start"], ["exec"]) and program not in _CONTAINERS  # as in `uv run`
    if is_task or any(os.path.exists(cwd / name) for name in nearby):
        return str(cwd)
    if os.path.dirname(command):
        return os.path.dirname(os.path.normpath(cwd / command))
    folder = os.path.dirname(shutil.which(command) or "")
    return folder if folder and os.path.exists(os.path.join(folder, os.pardir, "pyvenv.cfg")) else ""


def _masked(text: str) -> str:
    return _WORD.sub(lambda m: "*" if _RANDOM.search(m[0]) and not _VERSION.fullmatch(m[0]) else m[0], text)


def _identity_digest(*parts: str) -> str:
    return sha256(_RELEASE.sub("/releases/*", json.dumps(parts)).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Withheld:
    definition: Definition
    findings: list[Finding]
    viewer: str = ""


@dataclass(frozen=True, slots=True)
class Record:
    pinned: dict[str, Definition]
    accepted: list[str] = field(default_factory=list)
    """By a person, so that what the scan finds in them no longer counts."""
    left_out: list[str] = field(default_factory=list)
    """Listed at the first use, but not allowed by the entry. Each is pinned when an entry first allows it."""
    withheld: dict[str, Withheld] = field(default_factory=dict)
    """As they were last seen, so that they can be shown and accepted without the server."""
    viewers: list[str] = field(default_factory=list)
    """The first two users with a login, as a catalog marks them."""
    variants: dict[str, list[str]] = field(default_factory=dict)
    """Digests of earlier pins, which stay valid once there are two viewers: each may be shown other words."""
    place: str = ""
    is_damaged: bool = False

    def covers(self, name: str, definition: Definition) -> bool:
        if self.pinned.get(name) == definition:
            return True
        return name in self.variants and _digest(definition) in self.variants[name]

    def objection(self, name: str, definition: Definition, findings: Sequence[Finding] = ()) -> str:
        """Returns why a definition is withheld, if it is."""
        if name not in self.pinned:
            return (
                "its pins in the journal are damaged" if self.is_damaged else "it is new since the first use"
            )
        if not self.covers(name, definition):
            return "it has changed since it was pinned"
        if findings and name not in self.accepted:
            return f"the scan flags it ({findings[0].kind})"
        return ""

    def in_force(self, flagged: Collection[str], now: Mapping[str, Definition]) -> dict[str, Definition]:
        """Returns the pins without those that have been withheld from the start, for what the scan finds in them."""
        return {
            name: now[name] if name in now and self.covers(name, now[name]) else each
            for name, each in self.pinned.items()
            if name not in flagged or name in self.accepted or now[name] != each
        }


_RECORD = TypeAdapter(Record)


async def read(server: Identity, now: Mapping[str, Definition] | None = None) -> Record:
    """Pins nothing. `now` is what the server lists, by which an edited entry is recognised."""
    if not has_journal():
        return Record({})
    found = await current_journal().database.submit(
        lambda db: _own(db, server.id) or _inherited(db, server, now)
    )
    return found[0] if found else Record({})


async def meet(server: Identity, catalog: Catalog, offered: dict[str, Definition] | None = None) -> Record:
    """Returns the server's pins, which are made now if it has none: of what a run was `offered` earlier, if it was."""

    def pin(record: Record | None) -> Record:
        record = record or Record(offered or catalog.definitions, left_out=sorted(catalog.left_out))
        viewers = [*filter(None, dict.fromkeys([*record.viewers, catalog.viewer]))][:2]
        allowed = {name: catalog.definitions[name] for name in record.left_out if name in catalog.definitions}
        left_out = [name for name in record.left_out if name not in allowed]
        return replace(record, pinned=allowed | record.pinned, left_out=left_out, viewers=viewers)

    return await _update(server, pin, catalog.definitions)


async def withhold(
    server: Identity, withheld: dict[str, Withheld], keeps: Callable[[str, Withheld], bool]
) -> None:
    """Keeps these for a person to look at, beside those of the earlier ones that it `keeps`."""

    def note(record: Record | None) -> Record:
        record = record or Record({})
        earlier = {name: each for name, each in record.withheld.items() if keeps(name, each)}
        return replace(record, withheld=dict([*(earlier | withheld).items()][-MAX_TOOLS - 1 :]))

    await _update(server, note)


async def accept(server: Identity, changes: Sequence[Change]) -> None:
    def pin(record: Record | None) -> Record:
        record = record or Record({})
        pinned = applied(record.pinned, changes)
        withheld = {
            name: each
            for name, each in record.withheld.items()
            if not any((change.tool, change.after) == (name, each.definition) for change in changes)
        }
        accepted = sorted(pinned.keys() & {*record.accepted, *(change.tool for change in changes)})
        variants = {name: each for name, each in record.variants.items() if name in pinned}
        for name in {change.tool for change in changes} & pinned.keys() & record.pinned.keys():
            old = record.pinned[name]
            if record.viewers[1:] and (name in record.accepted or not scan({server.name: {name: old}})):
                variants[name] = [*variants.get(name, ()), _digest(old)][-MAX_VARIANTS:]
        return replace(
            record, pinned=pinned, variants=variants, accepted=accepted, withheld=withheld, is_damaged=False
        )

    await _update(server, pin, is_accepted=True)


async def waiting() -> list[tuple[Identity, list[Change]]]:
    """Returns what was withheld from any server of this journal, and has not been accepted."""

    def select(db: Connection) -> list[tuple[Identity, list[Change]]]:
        found = []
        for *digests, name, pins in db.execute(
            "SELECT id, shape, origin, name, pins FROM mcp_pins ORDER BY name, id"
        ):
            record, changes = _parsed(pins), []
            for tool, each in record.withheld.items():
                before = None if (pinned := record.pinned.get(tool)) == each.definition else pinned
                changes.append(Change(name, tool, before, each.definition, each.findings))
            if changes:
                found.append((Identity._make([*digests, name, record.place]), changes))
        return found

    return await current_journal().database.submit(select) if has_journal() else []


async def _update(
    server: Identity,
    change: Callable[[Record | None], Record],
    now: Mapping[str, Definition] | None = None,
    *,
    is_accepted: bool = False,
) -> Record:
    """Changes a server's record. Nothing is written unless it differs.
    Writers take turns, so of two first uses one alone is the first."""
    database = current_journal().database

    def write(db: Connection) -> Record:
        before, accepted = _own(db, server.id) or _inherited(db, server, now) or (None, time.time())
        record = replace(change(before), place=server.place)
        db.execute(
            "INSERT INTO mcp_pins VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET pins = excluded.pins, accepted = excluded.accepted",
            (
                *server[:3],
                mend(server.name),
                json.dumps(asdict(record)),
                time.time() if is_accepted else accepted,
            ),
        )
        return record

    own = await database.submit(lambda db: _own(db, server.id))
    if own and change(own[0]) == own[0]:
        return own[0]
    return await database.submit(write, "fsync", about=f"mcp pins {server.name}")


def _own(db: Connection, server_id: str) -> tuple[Record, float] | None:
    row = db.execute("SELECT pins, accepted FROM mcp_pins WHERE id = ?", (server_id,)).fetchone()
    return (_parsed(row[0]), row[1]) if row else None


def _inherited(
    db: Connection, server: Identity, now: Mapping[str, Definition] | None
) -> tuple[Record, float] | None:
    """Returns the record that the server takes over, if any. A new key or an edit of the entry is no first use. An
    entry that now names a whole other server is one."""
    query = (
        "SELECT shape = ?1, pins, accepted FROM mcp_pins WHERE shape = ?1 OR origin = ?2 "
        "ORDER BY 1 DESC, accepted DESC LIMIT ?3"
    )
    for is_alike, pins, accepted in db.execute(query, (server.shape, server.origin, _KIN_TRIED)):
        record = _parsed(pins)
        if is_alike or record.is_damaged or now is None or (record.pinned.keys() & now) - {INSTRUCTIONS}:
            return replace(record, withheld={}), accepted
    return None


def _digest(definition: Definition) -> str:
    return sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()[:32]


def _parsed(pins: str) -> Record:
    """Reads stored pins. What cannot be read pins nothing, so everything is withheld until a person has accepted it."""
    try:
        return _RECORD.validate_python(json.loads(pins))
    except (ValueError, TypeError, RecursionError):
        return Record({}, is_damaged=True)
