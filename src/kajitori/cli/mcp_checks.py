"""`kajitori mcp tools | scan | accept | pin | login | logout`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kajitori.cli.mcp_consent import confirm, says_yes
from kajitori.cli.terminal import say, show, show_json, show_table
from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.mcp import first_use, scanning
from kajitori.mcp.catalog import INSTRUCTIONS, Definition, saved_definitions
from kajitori.mcp.client import Servers
from kajitori.mcp.jsonfile import read_json
from kajitori.mcp.pins import Change
from kajitori.mcp.scanning import visible
from kajitori.mcp.tools import conduct

USUAL_FILES = ("mcp.json", ".mcp.json", ".vscode/mcp.json", ".cursor/mcp.json")


async def tools(arguments: Namespace) -> int:
    async with _servers("tools", arguments.config, arguments.server) as mcp:
        rows = []
        for name, definitions in (await mcp.definitions(user=arguments.user)).items():
            server = mcp._connection(name).server
            rows += [
                {"id": server.name_of(tool), "server": name, "effect": conduct(server, each)[0], **each}
                for tool, each in definitions.items()
                if tool != INSTRUCTIONS
            ]
    if arguments.json:
        show_json(rows)
    elif rows:
        show_table([(r["id"], r["effect"], shorten(visible(r.get("description", "")), 70)) for r in rows])
    else:
        say("There are no tools.")
    return 0


async def scan(arguments: Namespace) -> int:
    servers: dict[str, dict[str, Definition]] = {}
    for path in arguments.files or [None]:
        for name, definitions in (await _definitions(path, arguments)).items():
            if servers.setdefault(name, definitions) != definitions:
                servers[f"{name} ({path})"] = definitions
    findings = scanning.scan(servers)
    if arguments.json:
        show_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            show(f"{finding.kind}  {finding}")
    count = sum(name != INSTRUCTIONS for definitions in servers.values() for name in definitions)
    say(f"{_some(len(findings), 'finding')} in {_some(count, 'tool')} of {_some(len(servers), 'server')}.")
    return int(bool(findings))


async def accept(arguments: Namespace) -> int:
    waiting = [
        each for each in await first_use.waiting() if each[0].name in (arguments.server or [each[0].name])
    ]
    changes: list[Change] = []
    accepted: list[Change] = []
    for server, ours in waiting:
        # A server has pins for each key or folder that it was used with, and one answer serves them all.
        if unseen := [change for change in ours if change not in changes]:
            (say if arguments.json else show)(visible(f"The server {server.name} ({server.place})\n"))
            changes += unseen
            accepted += _reviewed(unseen, arguments)
        if agreed := [change for change in ours if change in accepted]:
            await first_use.accept(server, agreed)
    if not changes:
        say("Nothing waits in this journal. For servers with a lock file, use `kajitori mcp pin FILE`.")
    if accepted:
        say(f"Accepted {_some(len(accepted), 'change')}.")
    return _concluded(changes, accepted, arguments)


async def pin(arguments: Namespace) -> int:
    # Either flag comes from someone who vouches for the folder's file, as a project's CI does.
    named = arguments.config or (_usual_file() if arguments.yes or arguments.check else None)
    async with _servers("pin", named, arguments.server, arguments.lock) as mcp:
        changes = await mcp.changes(user=arguments.user)
    accepted: list[Change] = []
    for server in mcp.servers:
        accepted += _reviewed([change for change in changes if change.server == server], arguments)
    is_locked = mcp.lock is not None and mcp.lock.exists()
    if accepted or not (changes or is_locked or arguments.check):
        mcp.pin(accepted)
        what = _some(len(accepted), "change") if is_locked else "the pins"
        say(f"Wrote {what} to {mcp.lock}.")
    elif not changes:
        say(f"Nothing differs from {mcp.lock if is_locked else 'the pins in the journal'}.")
    return _concluded(changes, accepted, arguments)


async def login(arguments: Namespace) -> int:
    async with Servers(arguments.config or _usual_file(), servers=[arguments.server]) as mcp:
        await mcp.login(arguments.server, user=arguments.user)
        count = len(await mcp.list_tools(arguments.server, user=arguments.user))
    if arguments.json:
        show_json({"server": arguments.server, "logged_in": True, "tools": count})
    say(f"Logged in to {arguments.server}, which has {_some(count, 'tool')}.")
    return 0


async def logout(arguments: Namespace) -> int:
    mcp = Servers(arguments.config or _usual_file(), servers=[arguments.server])
    await mcp.logout(arguments.server, user=arguments.user)
    if arguments.json:
        show_json({"server": arguments.server, "logged_in": False})
    say(f"Logged out of {arguments.server}.")
    return 0


def _servers(command: str, named: str | None, only: list[str] | None, lock: str | None = None) -> Servers:
    """Those of the named file, or of this folder's once a person has agreed to them."""
    mcp = Servers(file := named or _usual_file(), lock=lock, servers=only)
    if not named:
        confirm(command, file, [mcp._connection(name).server for name in mcp.servers])
    return mcp


def _usual_file() -> str:
    if found := next((name for name in USUAL_FILES if Path(name).is_file()), None):
        return found
    raise UsageError(
        f"This folder has none of {', '.join(USUAL_FILES)}. Name the file that lists the servers."
    )


async def _definitions(named: str | None, arguments: Namespace) -> dict[str, dict[str, Definition]]:
    path, only = Path(named or _usual_file()), arguments.server
    if (saved := saved_definitions(read_json(path), path.stem)) is None:
        async with _servers("scan", named, only) as mcp:
            return await mcp.definitions(user=arguments.user)
    if missing := [name for name in only or () if name not in saved]:
        raise UsageError(f"{path} has no server {missing[0]!r}. It has: {', '.join(saved)}.")
    return {name: saved[name] for name in only or saved}


def _reviewed(changes: list[Change], arguments: Namespace) -> list[Change]:
    """Shows one server's changes, and gives those that are accepted."""
    accepted: list[Change] = []
    # New tools are accepted together. A change, or a finding, is decided by itself.
    plain = [change for change in changes if change.kind != "changed" and not change.findings]
    for group in filter(None, [plain, *([change] for change in changes if change not in plain)]):
        for change in group:
            (say if arguments.json else show)(_described(change))
        accepted += group if _accepts(group, arguments) else []
    return accepted


def _concluded(changes: list[Change], accepted: list[Change], arguments: Namespace) -> int:
    if arguments.json:
        show_json([_data(change, change in accepted) for change in changes])
    if left := len(changes) - len(accepted):
        say(
            f"{_some(left, 'change')} not accepted. To decide, run this in a terminal with no --yes or --check."
        )
    return int(left > 0)


def _described(change: Change) -> str:
    heading = visible(f"{change.server}: {change.tool!r} is {change.kind}")
    return "\n".join([heading, change.diff, *(f"! {finding}" for finding in change.findings), ""])


def _accepts(group: list[Change], arguments: Namespace) -> bool:
    is_flagged = any(change.findings for change in group)
    if arguments.check or arguments.yes:
        return not arguments.check and not is_flagged
    what = f"these {len(group)} changes" if group[1:] else "this change"
    return says_yes(f"Accept {what}{', although the scan flags it' if is_flagged else ''}? [y/N] ")


def _data(change: Change, accepted: bool) -> dict[str, Any]:
    said = {"server": change.server, "tool": change.tool, "kind": change.kind, "diff": change.diff}
    return {**said, "findings": [asdict(finding) for finding in change.findings], "accepted": accepted}


def _some(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"
