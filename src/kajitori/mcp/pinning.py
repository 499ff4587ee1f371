"""This module judges what servers list by their pins: a lock file's if there is one, and else the journal's."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.journal.journal import has_journal
from kajitori.mcp import first_use
from kajitori.mcp.catalog import INSTRUCTIONS, Catalog, Definition
from kajitori.mcp.config import Server
from kajitori.mcp.first_use import Identity, Withheld, identity_of
from kajitori.mcp.pins import Change, Lock, Pinned, unpinned
from kajitori.mcp.scanning import Finding, scan, visible

_NAMES_SHOWN = 8
_log = logging.getLogger("kajitori.mcp")


class Pinning:
    def __init__(self, servers: Sequence[Server], file: Path | None, lock: Lock) -> None:
        """Takes the servers and their lock file. `file` is the configuration, unless the servers were made in code."""
        self.lock, self._file = lock, file
        self._servers = {server.name: server for server in servers}
        self._identities: dict[str, Identity] = {}
        self._logged: dict[tuple[str, str], str] = {}

    def locked(self, server: str) -> dict[str, Definition] | None:
        """Returns the server's locked pins, or None if there is no lock file."""
        return None if (pinned := self.lock.read()) is None else pinned.get(server, {})

    async def withheld(
        self,
        server: str,
        catalog: Catalog,
        findings: Sequence[Finding],
        offered: dict[str, Definition] | None,
    ) -> dict[str, str]:
        """Returns why a model is not offered a definition, by name. `offered` is what its run had so far."""
        now = catalog.definitions
        if (locked := self.locked(server)) is not None:
            return {name: why for name in now if (why := unpinned(name, now[name], locked))}
        record = await first_use.meet(self._identity(server), catalog, offered)
        found = _by_tool(server, findings)
        reasons = {
            name: why for name in now if (why := record.objection(name, now[name], found.get(name, ())))
        }
        if reasons or record.withheld:
            await first_use.withhold(
                self._identity(server),
                {name: Withheld(now[name], found.get(name, []), catalog.viewer) for name in reasons},
                lambda name, held: held.viewer != catalog.viewer or not self._allows(server, name),
            )
        return reasons

    async def objection(self, server: str, catalog: Catalog, tool: str, offered: Definition | None) -> str:
        """Returns why a tool may not be called, if it may not. What the scan finds is a matter for a model alone."""
        now = catalog.definitions[tool]
        if (locked := self.locked(server)) is not None:
            return unpinned(tool, now, locked)
        first = offered and catalog.definitions | {tool: offered}
        record = await first_use.meet(self._identity(server), catalog, first)
        if why := record.objection(tool, now):
            held = record.withheld.get(tool)
            if held is None or held.definition != now:
                found = _by_tool(server, scan({server: catalog.definitions})).get(tool, [])
                await first_use.withhold(
                    self._identity(server), {tool: Withheld(now, found, catalog.viewer)}, lambda *_: True
                )
        return why

    def report(self, server: str, why: str, tools: Sequence[str]) -> str:
        """Returns the words for a person. They are logged too, but not again for each run."""
        shown = ", ".join(shorten(visible(name), 64) for name in tools[:_NAMES_SHOWN])
        shown += f" and {len(tools) - _NAMES_SHOWN} more" if tools[_NAMES_SHOWN:] else ""
        text = f"Withheld from the MCP server {server}, as {why}: {shown}. {self._remedy()}"
        if self._logged.get((server, why)) != text:
            self._logged[server, why] = text
            _log.warning("%s", text)
        return text

    async def changes(self, catalogs: dict[str, Catalog]) -> list[Change]:
        findings, changes = scan({name: each.definitions for name, each in catalogs.items()}), []
        for server, catalog in catalogs.items():
            now, found = catalog.definitions, _by_tool(server, findings)
            if (pinned := self.locked(server)) is None:
                pinned = (await first_use.read(self._identity(server), now)).in_force(found, now)
            for name in {**now, **pinned}:
                is_out_of_view = name not in now and (catalog.viewer or not self._allows(server, name))
                if pinned.get(name) != now.get(name) and not is_out_of_view:
                    changes.append(Change(server, name, pinned.get(name), now.get(name), found.get(name, [])))
        return changes

    async def accept(self, changes: Sequence[Change], *, makes_lock: bool = False) -> None:
        if self.lock.read() is not None:
            return self.lock.accept(changes)
        if unknown := [change.server for change in changes if change.server not in self._servers]:
            raise UsageError(f"There is no MCP server {unknown[0]!r} here. Hand its changes to its own Mcp.")
        if makes_lock and self.lock.path:
            self.lock.accept(changes, await self._in_journal())
            if not has_journal():
                return None
        # Also beside a new lock file, since processes elsewhere share the journal and not the file.
        for server in dict.fromkeys(change.server for change in changes):
            await first_use.accept(self._identity(server), [c for c in changes if c.server == server])
        return None

    async def _in_journal(self) -> Pinned:
        records = {name: await first_use.read(self._identity(name)) for name in self._servers}
        findings = scan({name: record.pinned for name, record in records.items()})
        return {name: each.in_force(_by_tool(name, findings), each.pinned) for name, each in records.items()}

    def _allows(self, server: str, name: str) -> bool:
        return name == INSTRUCTIONS or self._servers[server].allows(name)

    def _identity(self, server: str) -> Identity:
        if server not in self._identities:
            self._identities[server] = identity_of(self._servers[server], self._file)
        return self._identities[server]

    def _remedy(self) -> str:
        if self.lock.read() is None:
            return "To see the difference and accept it: kajitori mcp accept"
        if self._file is None:
            return "To accept it, read `await mcp.changes()` and hand them to `await mcp.accept()`."
        is_beside = self.lock.path == self._file.with_name(f"{self._file.stem}.lock.json")
        words = [str(self._file), *(() if is_beside else ("--lock", str(self.lock.path)))]
        return f"To see the difference and accept it: kajitori mcp pin {shlex.join(words)}"


def _by_tool(server: str, findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    found: dict[str, list[Finding]] = {}
    for finding in findings:
        if finding.server == server:
            found.setdefault(finding.tool, []).append(finding)
    return found
