"""A worker reads in the outbox what is asked for a run, and writes what became of that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from kajitori.journal.journal import Journal
from kajitori.journal.outbox import PENDING
from kajitori.journal.rows import RunRow

_WAIT = "greatest(0.05, extract(epoch FROM wake_at - now()))::float8"


@dataclass(frozen=True, slots=True)
class Ticket:
    asked: int
    is_due: bool
    wait: float | None
    """The seconds to the deadline of a run that is not due, by the database's clock."""
    resume_seq: int | None
    overrides: dict[str, Any]
    tries: int
    all_tries: int


class Tickets:
    """Each change is one statement, which the server orders by itself."""

    def __init__(self, journal: Journal) -> None:
        self._database = journal.database

    async def read(self, run_id: str) -> Ticket | None:
        """Returns None if the run has left the fleet, or was deleted."""
        query = f"""
            SELECT asked, {PENDING}, CASE WHEN wake_at IS NOT NULL THEN {_WAIT} END, resume_seq, overrides,
                tries, all_tries
            FROM outbox WHERE run = ?
        """
        for asked, is_due, wait, resume_seq, overrides, *tries in await self._rows(query, run_id):
            return Ticket(asked, is_due, wait, resume_seq, from_json(overrides or b"{}"), *tries)
        return None

    async def count_try(self, run_id: str, change: int = 1) -> None:
        query = """
            UPDATE outbox SET tries = greatest(0, tries + ?2), all_tries = greatest(0, all_tries + ?2),
                lacked_at = NULL
            WHERE run = ?1 RETURNING run
        """
        await self._rows(query, run_id, change)

    async def note_progress(self, run_id: str) -> None:
        await self._rows("UPDATE outbox SET tries = 0 WHERE run = ? RETURNING run", run_id)

    async def lacked_for(self, run_id: str) -> float:
        """Notes that this worker lacks the run's code, and returns for how many seconds all have."""
        query = """
            UPDATE outbox SET lacked_at = coalesce(lacked_at, now()) WHERE run = ?
            RETURNING extract(epoch FROM now() - lacked_at)::float8
        """
        return float(next((seconds for (seconds,) in await self._rows(query, run_id)), 0))

    async def leased_for(self, run_id: str) -> float:
        """Returns the seconds until its owner's lease runs out, unless that is renewed."""
        query = "SELECT extract(epoch FROM until - clock_timestamp())::float8 FROM leases WHERE name = ?"
        return float(max([0, *(seconds for (seconds,) in await self._rows(query, run_id))]))

    async def rest(self, run_id: str, asked: int, wait: float | None) -> None:
        """What was asked up to `asked` is dealt with. Whatever was asked since then stays due."""
        query = """
            UPDATE outbox SET served = ?2, tries = 0, all_tries = 0, lacked_at = NULL,
                wake_at = now() + make_interval(secs => ?3::float8),
                check_at = CASE WHEN asked > ?2 THEN check_at ELSE now() + make_interval(secs => ?3 + ?4) END,
                resume_seq = CASE WHEN asked > ?2 THEN resume_seq END,
                overrides = CASE WHEN asked > ?2 THEN overrides END
            WHERE run = ?1 AND served <= ?2 RETURNING run
        """
        await self._rows(query, run_id, asked, wait, self._database.lease_seconds)

    async def wake_next_turn(self, row: RunRow) -> None:
        """It has been put off while this one was at work."""
        query = f"""
            UPDATE outbox SET asked = asked + 1, check_at = now() WHERE run = (
                SELECT runs.id FROM runs JOIN outbox ON outbox.run = runs.id
                WHERE user = ? AND thread = ? AND n > ? AND status = 'queued' AND {PENDING} ORDER BY n LIMIT 1
            ) RETURNING run
        """
        await self._rows(query, row.user, row.thread, row.n)

    async def halted(self, run_ids: list[str]) -> dict[str, Any]:
        """Returns the sub-agents that their parents have stopped, with what is to be spared."""
        query = "SELECT run, halt FROM outbox WHERE run = ANY(?) AND halt IS NOT NULL"
        return dict(await self._rows(query, run_ids))

    async def note_polling(self, queue: str) -> None:
        """Notes this, so that whoever waits for a run can tell that there is a worker."""
        query = """
            INSERT INTO fleet_queues (queue, polled_at) VALUES (?, now())
            ON CONFLICT (queue) DO UPDATE SET polled_at = now() RETURNING queue
        """
        await self._rows(query, queue)

    async def _rows(self, query: str, *values: Any) -> list[Any]:
        return await self._database.submit(lambda connection: connection.execute(query, values).fetchall())
