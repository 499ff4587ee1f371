"""The flags of `kajitori db`."""

import argparse
import re
import unicodedata

from kajitori.cli.flags import Commands, Parser, add_command

_HOUR = 3_600
_SECONDS = {
    **dict.fromkeys(("h", "hour", "hours", "時間"), _HOUR),
    **dict.fromkeys(("d", "day", "days", "日", "日間"), 24 * _HOUR),
    **dict.fromkeys(("w", "week", "weeks", "週", "週間"), 7 * 24 * _HOUR),
}


def add_db(root: "Commands[Parser]") -> None:
    db = root.add_parser("db", help="copy, back up and prune the store")
    commands = db.add_subparsers(metavar="COMMAND", required=True)

    copy = add_command(commands, "copy", "db:copy", "copy a SQLite store into an empty PostgreSQL database")
    copy.description = "Copy a SQLite store, whole, into an empty PostgreSQL database."
    copy.add_argument(
        "source", nargs="?", metavar="SOURCE", help="a home folder or its journal.db (default: KAJITORI_HOME)"
    )
    copy.add_argument("--to", metavar="URL", help="(default: KAJITORI_DB)")

    backup = add_command(commands, "backup", "db:backup", "write the store and its keys to a new file")
    backup.add_argument("path", metavar="PATH", help="a file that does not exist yet")

    prune = add_command(commands, "prune", "db:prune", "remove old finished runs, and free their space")
    prune.add_argument(
        "--older-than",
        type=duration,
        required=True,
        metavar="AGE",
        help="the time since a run's last event, such as 12h, 30d or 8w",
    )
    prune.add_argument("--dry-run", action="store_true", help="only count what would go")


def duration(text: str) -> int:
    """In seconds. There is no `m`, which some take for minutes and others for months."""
    match = re.fullmatch(r"([0-9]{1,5}) ?(\D+)", unicodedata.normalize("NFKC", text).strip().lower())
    if not match or match[2] not in _SECONDS:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is not a whole number of hours, days or weeks. Write it as 12h, 30d or 8w"
        )
    return int(match[1]) * _SECONDS[match[2]]
