"""This module has a connection to PostgreSQL that takes the SQL that SQLite takes."""

from __future__ import annotations

import itertools
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.conninfo import conninfo_to_dict

from kajitori.core.errors import UsageError
from kajitori.journal.database import Connection

SCHEMA = "kajitori"
# Without these, a machine that vanishes would be waited for until the system gives up, after a quarter of an hour.
_DEFAULTS = {
    "application_name": "kajitori",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_SESSION = f"""
    SELECT set_config('search_path', '{SCHEMA}, ' || current_setting('search_path'), false);
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET default_transaction_isolation = 'read committed'; SET extra_float_digits = 3; SET jit = off
"""
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|--.*|::|\?\d*|:[a-z_]\w*|\buser\b""")
_ESCAPE = "\uffff"  # not a character, so hardly any text has one
_KEPT_SECONDS = 3_600
_SWEEP = f"""
    DELETE FROM receipts WHERE writer IN (
        SELECT writer FROM receipts WHERE at < now() - interval '{_KEPT_SECONDS} s' FOR UPDATE SKIP LOCKED
    );
"""


class Receipt(NamedTuple):
    """A receipt is a row that is part of a commit, and shows whether that took place when its answer was lost.

    `pg_xact_status` would not do: after a crash, the server may give a lost transaction's number to another.
    """

    writer: str
    number: int
    time: float

    @property
    def statements(self) -> str:
        """Returns the SQL that records it. A connection's first also clears away those of long silent connections."""
        return (
            f"{_SWEEP if self.number == 1 else ''}"
            f"INSERT INTO receipts VALUES ('{self.writer}', {self.number}, now()) "
            "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
        )

    def was_committed(self, connection: Connection) -> bool | None:
        """Checks once its transaction has ended. Returns None if it is so old that it may have been cleared away."""
        query = "SELECT 1 FROM receipts WHERE writer = ? AND number = ?"
        if connection.execute(query, (self.writer, self.number)).fetchone():
            return True
        return False if time.time() - self.time < _KEPT_SECONDS / 2 else None


class PostgresConnection:
    is_postgres = True

    def __init__(self, url: str) -> None:
        settings: dict[str, Any] = {**_DEFAULTS, **settings_of(url), "client_encoding": "utf8"}
        self.raw = psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **settings)
        self.raw.adapters.register_dumper(str, _TextDumper)
        self.raw.adapters.register_loader("text", _TextLoader)
        self.raw.execute(_SESSION)
        self._writer, self._writes = secrets.token_hex(12), 0

    def execute(self, sql: str, values: Any = (), /) -> psycopg.Cursor[Any]:
        query, names = _translated(sql)
        return self.raw.execute(query, _ordered(values, names) or None)

    def executemany(self, sql: str, values: Iterable[Any], /) -> psycopg.Cursor[Any]:
        (query, names), cursor = _translated(sql), self.raw.cursor()
        cursor.executemany(query, (_ordered(each, names) for each in values))
        return cursor

    def begin(self, about: str, idle_seconds: float, receipt: Receipt | None = None) -> None:
        """Begins a transaction in its turn. If this process freezes in it, the server ends it and frees the turn."""
        lock = int.from_bytes(
            blake2b(about.encode(errors="replace"), digest_size=8, person=b"kajitori").digest(), signed=True
        )
        self.raw.execute(
            f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = {int(idle_seconds * 1000)}; "
            f"SELECT pg_advisory_xact_lock('{lock}'::bigint); {receipt.statements if receipt else ''}",
            prepare=False,
        )

    def next_receipt(self) -> Receipt:
        self._writes += 1
        return Receipt(self._writer, self._writes, time.time())

    def close(self) -> None:
        self.raw.close()


def settings_of(url: str) -> dict[str, Any]:
    """Parses the URL. No error quotes it, since it may hold a password."""
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        settings = None
    if settings is None or _is_misread(settings):
        raise UsageError(
            "The PostgreSQL URL cannot be read. Check its host, port and options, and write any @ / % or space "
            "in its password as %40 %2F %25 or %20."
        )
    return settings


def _is_misread(settings: dict[str, Any]) -> bool:
    """Checks whether part of a password may have been taken for a host, port or database, which messages show."""
    host, port, name = (str(settings.get(part, "")) for part in ("host", "port", "dbname"))
    try:
        for each in host.split(","):
            if not each.startswith("/"):
                each.encode("idna")  # as looking it up will
    except UnicodeError:
        return True
    return "@" in host + name or not re.fullmatch(r"[0-9]{0,5}(,[0-9]{0,5})*", port)


def address_of(url: str) -> str:
    settings = settings_of(url)
    port = f":{settings['port']}" if "port" in settings else ""
    return f"postgresql://{settings.get('host', '')}{port}/{settings.get('dbname', '')}"


def describe(error: psycopg.Error) -> str:
    """Returns the error's first line only. The details quote the row, and so perhaps a user's text."""
    return (error.diag.message_primary or str(error) or type(error).__name__).splitlines()[0].rstrip(".")


@lru_cache(maxsize=1_000)
def _translated(sql: str) -> tuple[bytes, tuple[str, ...]]:
    """Numbers the parameters, and quotes `user`, which PostgreSQL would silently take for the login's name."""
    numbers = itertools.count(1)
    names: dict[str, int] = {}

    def translate(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] == "?":
            return f"${token[1:] or next(numbers)}"
        if token[0] == ":" and token != "::":
            return f"${names.setdefault(token[1:], len(names) + 1)}"
        return '"user"' if token == "user" else token

    return _TOKEN.sub(translate, sql).encode(), tuple(names)


def _ordered(values: Any, names: tuple[str, ...]) -> Any:
    return [values[name] for name in names] if isinstance(values, Mapping) else values


class _TextDumper(Dumper):
    """This dumper escapes NUL, which PostgreSQL's text cannot hold."""

    def dump(self, obj: str) -> bytes:
        return obj.replace(_ESCAPE, f"{_ESCAPE}1").replace("\0", f"{_ESCAPE}0").encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return str(data, "utf-8").replace(f"{_ESCAPE}0", "\0").replace(f"{_ESCAPE}1", _ESCAPE)
