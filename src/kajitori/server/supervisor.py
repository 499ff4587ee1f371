"""This module holds the server's runs apart from any request, and takes up those that can go on.

A run that goes to the fleet is only submitted here: holding it and taking it up are the workers' job.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from kajitori.core.errors import KajitoriError, RunBusy
from kajitori.core.events import STATUS_AFTER, Decision, Event, Pause
from kajitori.core.text import dump
from kajitori.core.users import holder_of
from kajitori.defaults import HostRuntime, current_runtime, in_own_runtime
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import ResumeOptions, RunInput, RunOptions
from kajitori.runtime.run import RunState
from kajitori.server import queries
from kajitori.server.catalog import Catalog, Served
from kajitori.server.errors import ApiError
from kajitori.server.limits import too_many

PREFIX = "web-"  # how a server knows the runs that are its to resume, forks included
SWEEP_SECONDS = 1.0
POLL_SECONDS = 0.1
_GRACE = 5.0  # seconds that a shutdown gives an effect to finish
_OURS = re.compile(rf"{PREFIX}[0-9a-f]{{16,}}")
_log = logging.getLogger("kajitori.server")
if TYPE_CHECKING:
    from kajitori.events import ProgressData


@dataclass(slots=True, eq=False)
class Draft:
    """A draft is one try of a model call, as far as it has come. It follows the event `after`."""

    step: str
    after: int
    deltas: list[tuple[str, str]] = field(default_factory=list)  # each with its kind and text


class LiveRun:
    """This class keeps what the journal lacks of a run, once for all streams, so a slow one makes nothing pile up.

    Each mapping is by the id of the run or of one of its sub-agents.
    """

    def __init__(self) -> None:
        self.seqs: dict[str, int] = {}
        self.drafts: dict[str, Draft] = {}
        self.progress: ProgressData | None = None
        self.news = asyncio.Event()  # set at the next change, and then replaced

    def hear(self, event: Event) -> None:
        run = event.run_id
        if event.seq:
            self.seqs[run] = event.seq
        if event.kind in ("model.started", "reset"):
            self.drafts[run] = Draft(event.step, self.seqs.get(run, 0))
        elif event.kind in ("text.delta", "reasoning.delta"):
            draft = self.drafts.setdefault(run, Draft(event.step, self.seqs.get(run, 0)))
            draft.deltas.append((event.kind, event.data["text"]))
        elif event.kind == "model.finished" or event.kind in STATUS_AFTER:
            self.drafts.pop(run, None)
        self.progress = event.data if event.kind == "progress" else None
        self.wake()

    def wake(self) -> None:
        news, self.news = self.news, asyncio.Event()
        news.set()


async def run_id_for(user: str, key: object = None) -> str:
    """Returns the same id for the same user and key. No client picks an id, so none can learn which are taken."""
    if key is None:
        return PREFIX + secrets.token_hex(8)
    secret = await current_journal().key()
    return PREFIX + blake2b(dump([user, key]), digest_size=10, key=secret, person=b"run id").hexdigest()


@dataclass(slots=True)
class _IdleRun:
    """An idle run is as its event `seq` left it. `program` is None if it is not for this server to resume."""

    seq: int
    user: str
    program: Served | None
    pauses: list[Pause] | None

    def is_due(self, answered: set[str]) -> bool:
        return self.program is not None and (
            self.pauses is None or any(pause.has_expired or pause.id in answered for pause in self.pauses)
        )


class Supervisor:
    def __init__(self, catalog: Catalog, most_runs: int, runtime: HostRuntime) -> None:
        self.runtime = runtime
        self.live: dict[str, LiveRun] = {}
        self.is_closing = False
        self._catalog, self._most_runs = catalog, most_runs
        self._held: list[tuple[str, str]] = []  # the user and id of each run at work here, or being submitted
        self._handles: set[RunHandle[Any]] = set()
        self._idle: dict[str, _IdleRun] = {}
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
        """Starts sweeping. Each request calls this too, since a mounted app is told of no start."""
        if not self.is_closing and (self._sweeper is None or self._sweeper.done()):
            self._swept = asyncio.Event()
            self._sweeper = asyncio.create_task(self._keep_sweeping(), context=contextvars.Context())
        await self._swept.wait()  # or a new turn could overtake the one that was interrupted

    def interrupt(self) -> None:
        """Starts nothing more, and stops each run once its effects under way have finished."""
        self.is_closing = True
        for handle in self._handles:
            handle.interrupt()
        for live in self.live.values():
            live.wake()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def check_room(self, user: str, run_id: str) -> None:
        if self.is_closing:
            raise ApiError(503, "closing", "The server is shutting down. Try again once it is back.")
        # Ours first: a run that is submitted during the query is then in one of the two.
        holder = holder_of(user)
        busy = {run for whose, run in self._held if holder_of(whose) == holder}
        busy |= await queries.due_in_fleet(PREFIX, holder)
        if len(busy - {run_id}) >= self._most_runs:
            raise too_many(self._most_runs, "runs")

    async def start(self, program: Served, given: RunInput, options: RunOptions) -> None:
        """With the id of a run that exists, this only checks that the input is the same."""
        user, run_id = str(options["user"]), str(options["id"])

        async def begin(live: LiveRun) -> RunHandle[Any]:
            hear = None if current_runtime().goes_to_workers(program, options) else live.hear
            return await current_runtime().start(program, given, **{**options, "on_event": hear})

        await self._attend(user, run_id, begin, needs_room=await current_journal().lookup(run_id) is None)

    async def resume(
        self,
        program: Served,
        run_id: str,
        user: str,
        options: ResumeOptions,
        *,
        at: int | None = None,
        decision: Decision | None = None,
    ) -> None:
        """Raises `RunBusy` if it is at work here or in another server, or its last event is no longer `at`."""

        async def begin(live: LiveRun) -> RunHandle[Any]:
            runtime = current_runtime()
            if runtime.goes_to_workers(program, options):
                return await runtime.start_resume(program, run_id, decision, **options)
            heard: ResumeOptions = {**options, "on_event": live.hear}
            if at is None:
                return await runtime.start_resume(program, run_id, decision, **heard)
            return await runtime.recover(program, run_id, at, **heard)

        await self._attend(user, run_id, begin, needs_room=True)

    async def is_at_work(self, row: RunRow) -> bool:
        """Says whether the run is at work in any process, or about to be in this one."""
        journal = current_journal()
        if row.id in self.live or await journal.is_owned(row.id):
            return True
        if self.is_closing or row.parent or row.imported or not _OURS.fullmatch(row.id):
            return False
        if await journal.in_fleet(row.id):
            return False
        idle = await self._idle_run(row.id, await journal.last_seq(row))
        return idle.is_due(await journal.decisions_waiting()) or await journal.is_owned(row.id)

    async def settled(self, row: RunRow) -> None:
        """Returns once the run has ended or paused, or the server is closing."""
        if row.id not in self.live and await current_journal().in_fleet(row.id):
            await self._outwait_workers(row.id)
        while (row.id in self.live or not self.is_closing) and await self.is_at_work(row):
            live = self.live.get(row.id)
            await (live.news.wait() if live else asyncio.sleep(POLL_SECONDS))

    async def _outwait_workers(self, run_id: str) -> None:
        """All the requests that wait so share one poll."""
        rested = asyncio.create_task(current_runtime().handle(run_id).at_rest())
        try:
            while not (rested.done() or self.is_closing):
                await asyncio.wait([rested], timeout=POLL_SECONDS)
        finally:
            rested.cancel()
        if rested.done():
            rested.result()

    async def _attend(
        self,
        user: str,
        run_id: str,
        begin: Callable[[LiveRun], Awaitable[RunHandle[Any]]],
        *,
        needs_room: bool,
    ) -> None:
        live, handle = LiveRun(), None
        self._held.append((user, run_id))  # before any wait, so that requests at once see each other
        try:
            if needs_room:
                await self.check_room(user, run_id)
            handle = await begin(live)
        finally:
            if not (handle and handle.is_local):
                self._held.remove((user, run_id))
        if not handle.is_local:
            return

        def let_go() -> None:
            self._held.remove((user, run_id))
            self._handles.discard(handle)
            if handle.was_interrupted and not self.is_closing:
                self._gave_up.add(handle.id)
            if self.live.get(handle.id) is live:
                del self.live[handle.id]
            live.wake()

        self.live[handle.id] = live
        self._handles.add(handle)
        handle.when_done(let_go)
        if self.is_closing:
            handle.interrupt()

    async def _keep_sweeping(self) -> None:
        last_error = ""
        while not self.is_closing:
            try:
                await self._sweep()
            except KajitoriError as error:
                if str(error) != last_error:
                    _log.warning("Cannot look for runs to resume: %s", last_error := str(error))
            finally:
                self._swept.set()
            await asyncio.sleep(SWEEP_SECONDS)

    @in_own_runtime
    async def _sweep(self) -> None:
        journal, unfinished = current_journal(), await queries.unfinished(PREFIX)
        answered = await journal.decisions_waiting() if unfinished else set()
        self._idle = {run: each for run, each in self._idle.items() if run in unfinished}
        for run_id, seq in unfinished.items():
            known = self._idle.get(run_id)
            if not _OURS.fullmatch(run_id) or (known and known.seq == seq and not known.is_due(answered)):
                continue
            try:
                if run_id in self.live or await journal.is_owned(run_id):
                    continue
                idle = await self._idle_run(run_id, seq)
                if idle.program and idle.is_due(answered):
                    options = self._catalog.changes(idle.program)
                    await self.resume(idle.program, run_id, idle.user, options, at=seq)
            except (RunBusy, ApiError):
                continue  # someone else was quicker, or there is no room until a later sweep
            except KajitoriError as error:
                await journal.lookup(run_id)  # an outage ends the sweep here, and is not held against the run
                self._idle[run_id] = _IdleRun(seq, "", None, None)
                _log.warning("Run %s is not resumed: %s", run_id, error)

    async def _idle_run(self, run_id: str, seq: int) -> _IdleRun:
        if (known := self._idle.get(run_id)) and known.seq == seq:
            return known
        journal = current_journal()
        row = await journal.row(run_id)
        last = await journal.events(run_id, after=seq - 1, upto=seq)
        state = RunState(last)
        is_cut_off = state.was_cut_short and run_id not in self._gave_up
        pauses = state.pauses if state.status == "paused" else None
        program = self._catalog.program_of(await journal.created(row)) if is_cut_off or pauses else None
        idle = self._idle[run_id] = _IdleRun(seq, row.user, program, pauses)
        return idle

    @in_own_runtime
    async def _close(self) -> None:
        self.interrupt()
        if self._sweeper:
            await asyncio.wait([self._sweeper], timeout=POLL_SECONDS)
            self._sweeper.cancel()
        await asyncio.gather(*(handle.stop(_GRACE) for handle in self._handles))
