"""This module backs up a PostgreSQL store with `pg_dump`, so that the usual tools can inspect and restore it."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from kajitori.core.errors import JournalError, UsageError
from kajitori.journal.backup import new_file
from kajitori.journal.postgres.connection import SCHEMA, PostgresConnection, address_of, describe, settings_of


def dump(url: str, path: Path, programs: Sequence[Path]) -> None:
    """Dumps our schema at one moment, keys included, by the first of the `programs` that is new enough."""
    major, has_vectors = _look_at(url)
    program = next((each for each in programs if _major_of(each) >= major), None)
    if program is None:
        found = f"{programs[0]} is older" if programs else "there is none on PATH"
        raise UsageError(
            f"A backup of this server needs pg_dump {major} or later, and {found}. Install PostgreSQL's "
            "client programs, or fetch them: python -m kajitori.fleet.local"
        )
    # Anyone on the machine can read a command line.
    settings = {name: value for name, value in settings_of(url).items() if not name.endswith("password")}
    environment = dict(os.environ)
    if password := settings_of(url).get("password"):
        environment["PGPASSWORD"] = password
    command = [
        *(str(program), "--format=custom", "--no-password", "--no-comments", "--no-privileges"),
        f"--schema={SCHEMA}",
        *(f"--exclude-table-data={SCHEMA}.{table}" for table in ("leases", "receipts", "original")),
        *(["--extension=vector"] if has_vectors else []),
        f"--dbname={make_conninfo(**{'connect_timeout': 10, **settings})}",
    ]
    with new_file(path) as draft:
        done = subprocess.run(
            [*command, f"--file={draft}"], env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0] or "pg_dump was ended"
            raise JournalError(f"Cannot back up {address_of(url)}: {cause}. Nothing was written.")


def _look_at(url: str) -> tuple[int, bool]:
    """Returns the server's major version, and whether the database has pgvector. A backup migrates nothing."""
    try:
        with contextlib.closing(PostgresConnection(url)) as connection:
            if not connection.execute("SELECT 1 FROM pg_tables WHERE schemaname = ?", (SCHEMA,)).fetchone():
                raise UsageError(f"There is no journal in {address_of(url)} to back up. Check KAJITORI_DB.")
            vectors = connection.execute("SELECT 1 FROM pg_extension WHERE extname = 'vector'").fetchone()
            return connection.raw.info.server_version // 10_000, bool(vectors)
    except psycopg.Error as error:
        raise JournalError(f"Cannot back up {address_of(url)}: {describe(error)}.") from None


def _major_of(program: Path) -> int:
    try:
        version = subprocess.check_output([program, "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return 0
    return int(match[0]) if (match := re.search(r"\d+", version)) else 0
