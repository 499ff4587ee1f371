"""`kajitori audit-log` prints and verifies the sealed record of who did what."""

from __future__ import annotations

from argparse import Namespace
from datetime import datetime
from pathlib import Path

import kajitori
from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.text import decode
from kajitori.terminal.console import say, show, show_json
from kajitori.terminal.flags import Parser, set_handler

MAX_LOG_BYTES = 1_000_000_000


def configure(command: Parser) -> None:
    set_handler(command, audit_log)
    command.add_argument("run", nargs="?", metavar="ID", help="one run and its sub-agents (default: all)")
    command.add_argument("--user", help="only this user's runs")
    command.add_argument("--since", metavar="DATE", help="only from this date on")
    command.add_argument("--verify", metavar="FILE", help="check a log that was printed earlier")


async def audit_log(arguments: Namespace) -> int:
    journal = kajitori.current_runtime().journal
    if arguments.verify:
        return _verify(arguments.verify, await journal.key(), arguments.json)
    try:
        since = datetime.fromisoformat(arguments.since).astimezone() if arguments.since else None
    except (ValueError, OverflowError):
        raise UsageError(
            f"--since takes a date or a time, such as 2026-12-01; got {arguments.since!r}."
        ) from None
    run_id = (await journal.find(arguments.run, deleted=True)).id if arguments.run else None
    log = await kajitori.runs.audit_log(run_id, user=arguments.user, since=since)
    for entry in log.entries:
        show_json(entry, indent=None)
    for problem in log.tampering:
        say(problem)
    return 1 if log.tampering else 0


def _verify(name: str, key: bytes, as_json: bool) -> int:
    from kajitori.control.audit import first_changed

    try:
        if Path(name).stat().st_size > MAX_LOG_BYTES:
            raise UsageError(
                f"A log may be {MAX_LOG_BYTES // 10**9} GB at most. Write it in parts, with --since."
            )
        lines = decode(own_files.read_bytes(name)).split("\n")
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{name} is not UTF-8, UTF-16 or cp932 text.") from None
    changed = first_changed(lines, key)
    if as_json:
        show_json({"intact": changed is None, "first_changed": changed})
    elif changed is None:
        show(f"{name} is as it was written.")
    else:
        show(f"Entry {changed} of {name} is changed or missing, or the log is another journal's.")
    return 0 if changed is None else 1
