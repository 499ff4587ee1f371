"""`kajitori mcp` checks, pins and logs in to MCP servers, or is one."""

from __future__ import annotations

import json
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori.core.errors import UsageError
from kajitori.core.labels import Trust
from kajitori.core.text import shorten
from kajitori.terminal.console import say, says_yes, show, show_json, show_table
from kajitori.terminal.flags import Commands, Parser, add_command, count
from kajitori.terminal.wording import counted

if TYPE_CHECKING:
    from kajitori.mcp.catalog import Definition
    from kajitori.mcp.client import Servers
    from kajitori.mcp.config import Server
    from kajitori.mcp.pins import Change


USUAL_FILES = ("mcp.json", ".mcp.json", ".vscode/mcp.json", ".cursor/mcp.json")


def configure(parser: Parser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _add_checks(commands)

    serve_parser = add_command(commands, "serve", serve, "offer agents and workflows as an MCP server")
    serve_parser.add_argument(
        "agents", nargs="*", metavar="FILE.py[:NAME]", help="what to offer (default: the assistant)"
    )
    serve_parser.add_argument(
        "--dir", metavar="FOLDER", help="files that the agents may list, search and read"
    )
    serve_parser.add_argument(
        "--model", action="append", help="such as local or openai/<model>; repeat for fallbacks"
    )
    serve_parser.add_argument("--user", help="whose runs they are")
    serve_parser.add_argument("--trust-input", action="store_true", help="label what clients send as trusted")
    serve_parser.add_argument(
        "--port", type=count, metavar="N", help="speak streamable HTTP there (default: stdio)"
    )
    serve_parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs KAJITORI_MCP_TOKEN")


def _add_checks(commands: Commands[Parser]) -> None:
    config = "the mcpServers JSON (default: mcp.json, .mcp.json, .vscode/mcp.json or .cursor/mcp.json)"
    tools_parser = add_command(commands, "tools", tools, "list each server's tools and their effects")
    scan_parser = add_command(commands, "scan", scan, "look for hidden instructions in definitions")
    scan_parser.add_argument(
        "files", nargs="*", metavar="FILE", help=f"saved tools, a lock file, or {config}"
    )
    accept_parser = add_command(commands, "accept", accept, "show what runs have withheld, and accept it")
    pin_parser = add_command(commands, "pin", pin, "show what changed, and accept it into the lock file")
    pin_parser.add_argument(
        "--lock", metavar="FILE", help="the lock file (default: NAME.lock.json beside NAME.json)"
    )
    for command in (accept_parser, pin_parser):
        answer = command.add_mutually_exclusive_group()
        answer.add_argument("--yes", action="store_true", help="accept all but what the scan flags")
        answer.add_argument("--check", action="store_true", help="accept nothing; exit 1 if anything differs")
    for command in (tools_parser, pin_parser):
        command.add_argument("config", nargs="?", metavar="FILE", help=config)
    user = "whose login to use (default: the default user's)"
    for command in (tools_parser, scan_parser, pin_parser):
        command.add_argument("--user", help=user)
    for command in (tools_parser, scan_parser, accept_parser, pin_parser):
        command.add_argument(
            "--server", action="append", metavar="NAME", help="only this one; may be repeated"
        )
    for name, handler, summary in (
        ("login", login, "log in to a remote server"),
        ("logout", logout, "forget a server's tokens"),
    ):
        command = add_command(commands, name, handler, summary)
        command.add_argument("server", metavar="SERVER", help="its name in the file")
        command.add_argument("--user", help="whose login it is (default: the default user's)")
        command.add_argument("config", nargs="?", metavar="FILE", help=config)


async def tools(arguments: Namespace) -> int:
    from kajitori.mcp.catalog import INSTRUCTIONS
    from kajitori.mcp.scanning import visible
    from kajitori.mcp.tools import classify

    async with _servers("tools", arguments.config, arguments.server) as mcp:
        rows = []
        for name, definitions in (await mcp.definitions(user=arguments.user)).items():
            server = mcp.config_of(name)
            rows += [
                {"id": server.name_of(tool), "server": name, "effect": classify(server, each)[0], **each}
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
    from kajitori.mcp import scanning
    from kajitori.mcp.catalog import INSTRUCTIONS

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
    say(
        f"{counted(len(findings), 'finding')} in {counted(count, 'tool')} of {counted(len(servers), 'server')}."
    )
    return int(bool(findings))


async def accept(arguments: Namespace) -> int:
    from kajitori.mcp import first_use
    from kajitori.mcp.scanning import visible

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
        say(f"Accepted {counted(len(accepted), 'change')}.")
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
        what = counted(len(accepted), "change") if is_locked else "the pins"
        say(f"Wrote {what} to {mcp.lock}.")
    elif not changes:
        say(f"Nothing differs from {mcp.lock if is_locked else 'the pins in the journal'}.")
    return _concluded(changes, accepted, arguments)


async def login(arguments: Namespace) -> int:
    async with _servers("login", arguments.config or _usual_file(), [arguments.server]) as mcp:
        await mcp.login(arguments.server, user=arguments.user)
        count = len(await mcp.list_tools(arguments.server, user=arguments.user))
    if arguments.json:
        show_json({"server": arguments.server, "logged_in": True, "tools": count})
    say(f"Logged in to {arguments.server}, which has {counted(count, 'tool')}.")
    return 0


async def logout(arguments: Namespace) -> int:
    mcp = _servers("logout", arguments.config or _usual_file(), [arguments.server])
    await mcp.logout(arguments.server, user=arguments.user)
    if arguments.json:
        show_json({"server": arguments.server, "logged_in": False})
    say(f"Logged out of {arguments.server}.")
    return 0


def _servers(command: str, named: str | None, only: list[str] | None, lock: str | None = None) -> Servers:
    """Returns the servers of the named file, or of this folder's once a person has agreed to them."""
    from kajitori.mcp.client import Servers

    mcp = Servers(file := named or _usual_file(), lock=lock, servers=only)
    if not named:
        confirm(command, file, [mcp.config_of(name) for name in mcp.servers])
    return mcp


def _usual_file() -> str:
    if found := next((name for name in USUAL_FILES if Path(name).is_file()), None):
        return found
    raise UsageError(
        f"This folder has none of {', '.join(USUAL_FILES)}. Name the file that lists the servers."
    )


async def _definitions(named: str | None, arguments: Namespace) -> dict[str, dict[str, Definition]]:
    from kajitori.mcp.catalog import saved_definitions
    from kajitori.mcp.config import read_json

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
            f"{counted(left, 'change')} not accepted. To decide, run this in a terminal with no --yes or --check."
        )
    return int(left > 0)


def _described(change: Change) -> str:
    from kajitori.mcp.scanning import visible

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


def confirm(command: str, file: str, servers: Sequence[Server]) -> None:
    """Raises unless a person at a terminal has seen all that would be started or sent, and has said yes."""
    if not servers:
        return
    is_watched = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    say(f"This folder's {file} has these servers. A program runs with your rights.")
    for server in servers:
        say(f"  {_word(server.name)}")
        for line in _described_server(server, hides_keys=not is_watched):
            say(f"    {line}")
    if not (is_watched and says_yes("Start these programs and contact these addresses? [y/N] ")):
        again = shlex.join(["kajitori", "mcp", command, file])
        raise UsageError(
            f"Nothing was started or contacted. If you trust the file, name it, before any options: {again}"
        )


def _described_server(server: Server, *, hides_keys: bool) -> Iterator[str]:
    """Describes a server.

    A person sees the file's own text whole, since a command could be dressed up as a key. A log does not.
    """
    from kajitori.mcp.config import OAuth
    from kajitori.mcp.redaction import KeyRedactor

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
    """Puts a word on one line, and with no long blank to push the rest out of sight."""
    from kajitori.mcp.scanning import visible

    text = re.sub(r"[\t\n\r]", lambda match: json.dumps(match[0])[1:-1], visible(text))
    text = re.sub(r"\s{9,}", lambda match: f"[{len(match[0]):,} spaces]", text)
    return shlex.quote(text) if re.search(r"[\s'\"]|^$", text) else text


async def serve(arguments: Namespace) -> int:
    from kajitori.cli.programs import program_for
    from kajitori.mcp.server import AgentServer, stdio
    from kajitori.network.http import is_loopback

    if arguments.port is None:
        if not is_loopback(arguments.host):
            raise UsageError("--host goes with --port. Without them the server speaks on stdin and stdout.")
        if sys.stdin.isatty():
            say("Waiting for an MCP client on stdin. For HTTP, add --port 8000. Ctrl-C ends it.")
        stdio.claim()  # before the user's code is imported, since that may print
    programs = [program_for(spec, arguments.dir) for spec in dict.fromkeys(arguments.agents or [None])]
    trust: Trust = "trusted" if arguments.trust_input else "untrusted"
    server = AgentServer(*programs, user=arguments.user, model=arguments.model, trust=trust)
    for program in programs:
        kajitori.current_runtime().check_start(program, {"model": arguments.model})
    if arguments.port is None:
        await server.run_stdio_async()
    else:
        on_ready = (lambda url: show_json({"url": url}, indent=None)) if arguments.json else None
        await server.run_streamable_http_async(host=arguments.host, port=arguments.port, on_ready=on_ready)
    return 0
