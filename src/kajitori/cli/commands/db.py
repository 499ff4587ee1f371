"""`kajitori db` copies, backs up and prunes the store."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import time
import unicodedata
from argparse import Namespace
from datetime import UTC, datetime
from pathlib import Path

from kajitori.core import paths
from kajitori.core.errors import UsageError
from kajitori.terminal.console import say, show, show_json, show_table
from kajitori.terminal.flags import Parser, add_command

_HOUR = 3_600
_SECONDS = {
    **dict.fromkeys(("h", "hour", "hours", "時間"), _HOUR),
    **dict.fromkeys(("d", "day", "days", "日", "日間"), 24 * _HOUR),
    **dict.fromkeys(("w", "week", "weeks", "週", "週間"), 7 * 24 * _HOUR),
}


def configure(parser: Parser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    copy_parser = add_command(commands, "copy", copy, "copy a SQLite store into an empty PostgreSQL database")
    copy_parser.description = "Copy a SQLite store, whole, into an empty PostgreSQL database."
    copy_parser.add_argument(
        "source", nargs="?", metavar="SOURCE", help="a home folder or its journal.db (default: KAJITORI_HOME)"
    )
    copy_parser.add_argument("--to", metavar="URL", help="(default: KAJITORI_DB)")

    backup_parser = add_command(commands, "backup", backup, "write the store and its keys to a new file")
    backup_parser.add_argument("path", metavar="PATH", help="a file that does not exist yet")

    prune_parser = add_command(commands, "prune", prune, "remove old finished runs, and free their space")
    prune_parser.add_argument(
        "--older-than",
        type=duration,
        required=True,
        metavar="AGE",
        help="the time since a run's last event, such as 12h, 30d or 8w",
    )
    prune_parser.add_argument("--dry-run", action="store_true", help="only count what would go")


def duration(text: str) -> int:
    """Parses an age, and returns it in seconds. There is no `m`, which some take for minutes and others for months."""
    match = re.fullmatch(r"([0-9]{1,5}) ?(\D+)", unicodedata.normalize("NFKC", text).strip().lower())
    if not match or match[2] not in _SECONDS:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is not a whole number of hours, days or weeks. Write it as 12h, 30d or 8w"
        )
    return int(match[1]) * _SECONDS[match[2]]


def copy(arguments: Namespace) -> int:
    url = (os.environ.get("KAJITORI_DB", "") if arguments.to is None else arguments.to).strip()
    if "://" in (arguments.source or ""):  # not quoted, since it may hold a password
        raise UsageError("SOURCE is a SQLite store's folder. The database to copy it to goes after --to.")
    if not url.startswith(("postgresql://", "postgres://")):
        raise UsageError("Say where to, with --to or KAJITORI_DB: postgresql://user@host/database")
    _need_driver()
    from kajitori.journal.postgres.copying import copy_store
    from kajitori.search.migration import copy_index

    copied = copy_store(Path(arguments.source or paths.home()).expanduser().absolute(), url, copy_index)
    if arguments.json:
        show_json(copied._asdict())
    else:
        show_table([(table, f"{count:,}") for table, count in copied.rows.items()])
    say(f"Copied {copied.source} to {copied.target}. To use it, set KAJITORI_DB to that database.")
    if copied.unfinished:
        say(
            f"Unfinished runs are now in both stores: {copied.unfinished:,}. "
            "They go on in PostgreSQL. In the source, each would ask before its next effect."
        )
    return 0


def backup(arguments: Namespace) -> int:
    if "://" in arguments.path:
        raise UsageError("PATH is the file to write. KAJITORI_DB says which database is backed up.")
    path = Path(arguments.path).expanduser().absolute()
    if url := os.environ.get("KAJITORI_DB", "").strip():
        _need_driver()
        from kajitori.fleet.local_programs import every_copy
        from kajitori.journal.postgres.backup import dump

        dump(url, path, every_copy("pg_dump"))
        kind, restore = "pg_dump", "pg_restore --no-owner --single-transaction --dbname EMPTY_DATABASE FILE"
    else:
        from kajitori.journal.backup import archive

        archive(paths.home(), path)
        kind, restore = "tar", "tar -xf FILE -C EMPTY_FOLDER, and set KAJITORI_HOME to that folder"
    size = path.stat().st_size
    if arguments.json:
        show_json({"path": str(path), "format": kind, "bytes": size})
    else:
        show(f"Wrote {path}, {_in_units(size)}.")
    say(f"It holds the keys too, so keep it private. To restore it: {restore}")
    return 0


async def prune(arguments: Namespace) -> int:
    from kajitori.journal.journal import current_journal
    from kajitori.memory.pruning import prune_runs

    before = time.time() - arguments.older_than
    pruned = await prune_runs(current_journal(), before, dry_run=arguments.dry_run)
    moment = datetime.fromtimestamp(max(0, before), UTC).isoformat(timespec="seconds")
    if arguments.json:
        show_json({"before": moment, "dry_run": arguments.dry_run, **vars(pruned)})
    else:
        show(
            f"{'Would prune' if arguments.dry_run else 'Pruned'} the finished runs from before {moment}: "
            f"{pruned.runs:,}, with {pruned.events:,} events and {_in_units(pruned.bytes)} of data."
        )
        if pruned.kept:
            show(f"Older runs that stay, as unfinished or tied to a run that stays: {pruned.kept:,}.")
    return 0


def _need_driver() -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise UsageError("PostgreSQL needs an extra: pip install 'kajitori[postgres]'")


def _in_units(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
