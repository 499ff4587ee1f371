"""Holds the server's runs apart from any request, and takes up those that can go on."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any
from weakref import WeakValueDictionary

from kajitori.agent.handle import RunHandle
from kajitori.agent.run import RunState
from kajitori.agent.runnable import Launch, ResumeOptions, RunOptions
from kajitori.core.errors import KajitoriError, RunBusy
from kajitori.core.events import Event, Pause
from kajitori.core.text import dump
from kajitori.journal.execution import INTERRUPTED
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store
from kajitori.server import queries
from kajitori.server.catalog import Catalog, Program
from kajitori.server.errors import Refusal
from kajitori.server.limits import Slots
from kajitori.server.live import Live

PREFIX = "web-"  # how a server knows the runs that are its to resume, forks included
SWEEP_SECONDS = 1.0
POLL_SECONDS = 0.1
_GRACE = 5.0  # seconds that a shutdown gives an effect to finish
_OURS = re.compile(rf"{PREFIX}[0-9a-f]{{16,}}")
_log = logging.getLogger("kajitori.server")


async def run_id_for(user: str, key: object = None) -> str:
    """The same for the same user and key. No client picks an id, so none can learn which ids are taken."""
    if key is None:
        return PREFIX + secrets.token_hex(8)
    secret = await Store().key()
    return PREFIX + blake2b(dump([user, key]), digest_size=10, key=secret, person=b"run id").hexdigest()


@dataclass(slots=True)
class _Resting:
    """A run as its event `seq` left it. `program` is None if it is not for this server to resume."""

    seq: int
    user: str
    program: Program | None
    pauses: list[Pause] | None

    def is_due(self, answered: set[str]) -> bool:
        return self.program is not None and (
            self.pauses is None or any(pause.has_expired or pause.id in answered for pause in self.pauses)
        )


class Supervisor:
    def __init__(self, catalog: Catalog, runs: Slots) -> None:
        self.live: dict[str, Live] = {}
        self.is_closing = False
        self._catalog, self._slots = catalog, runs
        self._handles: set[RunHandle[Any]] = set()
        self._resting: dict[str, _Resting] = {}
        # Interrupted by their own code while this server was up. Resuming them would go round for ever.
        self._gave_up: set[str] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._sweeper: asyncio.Task[None] | None = None
        self._swept = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        self.is_closing = False
        await self.open()
        try:
            yield
        finally:
            await self._close()

    async def open(self) -> None:
        """Also called at each request, since a mounted app is told of no start."""
        if not self.is_closing and (self._sweeper is None or self._sweeper.done()):
            self._swept = asyncio.Event()
            self._sweeper = asyncio.create_task(self._keep_sweeping(), context=contextvars.Context())
        await self._swept.wait()  # or a new turn could overtake the one that was interrupted

    def interrupt(self) -> None:
        """Start nothing more, and stop each run once its effects under way have finished."""
        self.is_closing = True
        for handle in self._handles:
            _halt(handle)
        for live in self.live.values():
            live.wake()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def check_room(self, user: str) -> None:
        if self.is_closing:
            raise Refusal(503, "closing", "The server is shutting down. Try again once it is back.")
        self._slots.check(user)

    async def start(self, program: Program, launch: Launch, options: RunOptions) -> None:
        """With the id of a run that exists, this only checks that the input is the same."""
        user = str(options["user"])
        if await queries.lookup(str(options["id"])) is None:
            self.check_room(user)
        await self._attend(user, lambda live: program._start(launch, {**options, "on_event": live.hear}))

    async def resume(self, program: Program, run_id: str, user: str, options: ResumeOptions) -> None:
        """Raises `RunBusy` if it is at work already."""

        async def take_over(live: Live) -> RunHandle[Any]:
            store = Store()
            runner = await program._take_over(store, run_id, {**options, "on_event": live.hear})
            return RunHandle(store, run_id, program._codec, runner)

        self.check_room(user)
        await self._attend(user, take_over)

    async def is_at_work(self, row: RunRow) -> bool:
        """In any process, or about to be in this one."""
        store = Store()
        if row.id in self.live or await store.is_owned(row.id):
            return True
        if self.is_closing or row.parent or row.imported or not _OURS.fullmatch(row.id):
            return False
        resting = await self._rest_of(row.id, await store.last_seq(row))
        return resting.is_due(await queries.decisions_waiting()) or await store.is_owned(row.id)

    async def settled(self, row: RunRow) -> None:
        """Returns once the run has ended or paused, or the server is closing."""
        while (row.id in self.live or not self.is_closing) and await self.is_at_work(row):
            live = self.live.get(row.id)
            await (live.news.wait() if live else asyncio.sleep(POLL_SECONDS))

    async def _attend(self, user: str, begin: Callable[[Live], Awaitable[RunHandle[Any]]]) -> None:
        live, task = Live(), None
        self._slots.take(user)
        try:
            task = (handle := await begin(live))._task
        finally:
            if task is None:
                self._slots.release(user)
        if task is None:
            return

        def let_go(_: object) -> None:
            self._slots.release(user)
            self._handles.discard(handle)
            ending = handle._runner.execution.ending if handle._runner else None
            if ending and ending.cause == INTERRUPTED.cause and not self.is_closing:
                self._gave_up.add(handle.id)
            if self.live.get(handle.id) is live:
                del self.live[handle.id]
            live.wake()

        self.live[handle.id] = live
        self._handles.add(handle)
        task.add_done_callback(let_go)
        if self.is_closing:
            _halt(handle)

    async def _keep_sweeping(self) -> None:
        complaint = ""
        while not self.is_closing:
            try:
                await self._sweep()
            except KajitoriError as error:
                if str(error) != complaint:
                    _log.warning("Cannot look for runs to resume: %s", complaint := str(error))
            finally:
                self._swept.set()
            await asyncio.sleep(SWEEP_SECONDS)

    async def _sweep(self) -> None:
        store, unfinished = Store(), await queries.unfinished(PREFIX)
        answered = await queries.decisions_waiting() if unfinished else set()
        self._resting = {run: each for run, each in self._resting.items() if run in unfinished}
        for run_id, seq in unfinished.items():
            if not _OURS.fullmatch(run_id) or await store.is_owned(run_id):
                continue
            try:
                resting = await self._rest_of(run_id, seq)
                if resting.program and resting.is_due(answered) and await self._is_still_at(run_id, seq):
                    options = self._catalog.changes(resting.program)
                    await self.resume(resting.program, run_id, resting.user, options)
            except (RunBusy, Refusal):
                continue  # someone else was quicker, or there is no room until a later sweep
            except KajitoriError as error:
                self._resting[run_id] = _Resting(seq, "", None, None)
                _log.warning("Run %s is not resumed: %s", run_id, error)

    async def _is_still_at(self, run_id: str, seq: int) -> bool:
        """It may have gone on to fail or to stop at a limit since the sweep began."""
        store = Store()
        return await store.last_seq(await store.row(run_id)) == seq

    async def _rest_of(self, run_id: str, seq: int) -> _Resting:
        if (known := self._resting.get(run_id)) and known.seq == seq:
            return known
        store = Store()
        row = await store.row(run_id)
        state = RunState(await store.events(run_id, after=seq - 1, upto=seq))
        is_cut_off = not state.ended or state.ended.get("cause") == INTERRUPTED.cause
        is_cut_off = is_cut_off and run_id not in self._gave_up
        pauses = [Pause(**pause) for pause in state.ended["pauses"]] if state.status == "paused" else None
        program = self._catalog.program_of((await created_of(row)).data) if is_cut_off or pauses else None
        resting = self._resting[run_id] = _Resting(seq, row.user, program, pauses)
        return resting

    async def _close(self) -> None:
        self.interrupt()
        if self._sweeper:
            await asyncio.wait([self._sweeper], timeout=POLL_SECONDS)
            self._sweeper.cancel()
        if tasks := [handle._task for handle in self._handles if handle._task]:
            await asyncio.wait(tasks, timeout=_GRACE)
            if left := [task for task in tasks if task.cancel()]:
                await asyncio.wait(left)


async def created_of(row: RunRow) -> Event:
    """A fork's own first event comes after those of its base."""
    seq = row.base_seq or 0
    return (await Store().events(row.id, after=seq, upto=seq + 1))[0]


def _halt(handle: RunHandle[Any]) -> None:
    if handle._runner:
        handle._runner.execution.halt(replace(INTERRUPTED, spares="effects"))
