"""This module keeps ownership as a lease by the database's clock, which others may take once it is not renewed."""

from __future__ import annotations

import math
import os
import secrets
import threading

from kajitori.core.errors import UsageError
from kajitori.journal.database import Connection

DEFAULT_SECONDS = 10.0
_UNTIL = "clock_timestamp() + make_interval(secs => :seconds)"


class Leases:
    """This class holds one process's leases. Each statement is a transaction of its own, and bears repeating."""

    def __init__(self) -> None:
        self.seconds = _seconds()
        self._holder = secrets.token_hex(8)
        self._held: set[str] = set()
        self._mutex = threading.Lock()

    @property
    def held(self) -> list[str]:
        with self._mutex:
            return list(self._held)

    def holds(self, name: str) -> bool:
        return name in self._held

    def reserve(self, name: str) -> bool:
        """Holds a name against this process's other callers, whom the table cannot tell apart, and has it renewed."""
        with self._mutex:
            is_free = name not in self._held
            self._held.add(name)
            return is_free

    def forget(self, name: str) -> None:
        with self._mutex:
            self._held.discard(name)

    def take(self, name: str, connection: Connection) -> bool:
        query = f"""
            INSERT INTO leases VALUES (:name, :holder, {_UNTIL}) ON CONFLICT (name)
            DO UPDATE SET holder = excluded.holder, until = excluded.until
            WHERE leases.holder = excluded.holder OR leases.until < clock_timestamp()
        """
        values = {"name": name, "holder": self._holder, "seconds": self.seconds}
        return bool(connection.execute(query, values).rowcount)

    def confirm(self, name: str, connection: Connection) -> bool:
        query = "SELECT 1 FROM leases WHERE name = ? AND holder = ?"
        return bool(connection.execute(query, (name, self._holder)).fetchone())

    def release(self, name: str, connection: Connection) -> None:
        connection.execute("DELETE FROM leases WHERE name = ? AND holder = ?", (name, self._holder))

    def renew(self, connection: Connection) -> None:
        """Renews the leases, even those that ran out while the server was down, unless someone has taken them."""
        if names := self.held:
            query = f"UPDATE leases SET until = {_UNTIL} WHERE name = ANY(:names) AND holder = :holder"
            connection.execute(query, {"names": names, "holder": self._holder, "seconds": self.seconds})


def is_taken(name: str, connection: Connection) -> bool:
    query = "SELECT 1 FROM leases WHERE name = ? AND until >= clock_timestamp()"
    return bool(connection.execute(query, (name,)).fetchone())


def _seconds() -> float:
    given = os.environ.get("KAJITORI_LEASE_SECONDS", "").strip()
    try:
        seconds = float(given or DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 3_600:
        raise UsageError(f"KAJITORI_LEASE_SECONDS is a number from 1 to 3600; got {given!r:.40}.")
    return seconds
