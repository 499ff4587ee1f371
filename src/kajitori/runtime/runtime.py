"""A runtime starts, resumes, steers and replays runs. Every host goes through one, and so does `agent.run`."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, Unpack, cast

from typing_extensions import TypeVar

from kajitori.core.errors import RunBusy, RunNotFound, UsageError
from kajitori.core.events import FINAL, STATUS_AFTER, Decision, Event, Pause
from kajitori.core.labels import representatives
from kajitori.core.model import Model
from kajitori.core.paths import active_journal
from kajitori.core.secrets import mask_data
from kajitori.core.users import DEFAULT_USER
from kajitori.journal.journal import Journal
from kajitori.models import resolve
from kajitori.runtime import commands, entry, opening
from kajitori.runtime.attempt import Attempt, enclosing
from kajitori.runtime.children import run_child
from kajitori.runtime.dispatcher import Dispatcher, LocalDispatcher
from kajitori.runtime.guarding import guards_of
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import (
    Program,
    ResumeOptions,
    RunInput,
    RunOptions,
    check_options,
    resume_options_in,
    to_models,
)
from kajitori.runtime.run import Run, RunState, load

if TYPE_CHECKING:
    from kajitori.durable.execution import CodeStep
    from kajitori.runtime.rehearsal import Conflict
    from kajitori.runtime.replay import Replay

T = TypeVar("T", default=Any)
active_runtime: ContextVar[Runtime | None] = ContextVar("kajitori_runtime", default=None)


class Runtime:
    """A runtime runs agents and workflows in one journal.

    It holds no state of any run, and making one is cheap. Any number of them work side by side in a process.

    Args:
        journal: Where its runs are stored.
        dispatcher: Where they execute. By default that is this process; a `Fleet` hands them to workers.
    """

    def __init__(self, journal: Journal, dispatcher: Dispatcher | None = None) -> None:
        if not isinstance(journal, Journal):
            raise UsageError(
                f"A Runtime takes a Journal, as in Runtime(Journal(folder)); got a {type(journal).__name__}."
            )
        if dispatcher is not None and not hasattr(dispatcher, "route"):
            raise UsageError(f'dispatcher= takes a Fleet, as in Fleet("queue"); got {dispatcher!r:.80}.')
        self.journal, self.dispatcher = journal, dispatcher or LocalDispatcher()

    @contextlib.contextmanager
    def as_current(self) -> Iterator[Runtime]:
        """Makes `agent.run`, `kajitori.runs` and the rest use this runtime, also in tasks that start meanwhile."""
        token = active_runtime.set(self)
        try:
            with self.journal.as_current():
                yield self
        finally:
            active_runtime.reset(token)

    def new_context(self) -> Context:
        """Returns a context for a background task, which has this runtime and nothing else of its caller's."""
        context = Context()
        context.run(active_runtime.set, self)
        context.run(active_journal.set, self.journal)
        return context

    async def run(self, program: Program[T], /, *args: Any, **kwargs: Any) -> Run[T]:
        """Runs until the end, a pause or a limit, and raises `RunFailed`. It takes what `program.run` takes.

        Inside another run, the new one is a sub-agent.
        """
        with self.as_current():
            given, options = _bound(program, args, kwargs)
            if (parent := enclosing()) is None:
                return await (await self._start(program, given, options)).attend()
            if parent.journal != self.journal:
                raise UsageError(
                    f"{program.name} would be a sub-agent of run {parent.log.run_id}, which is in another "
                    "journal. To make it a run of its own, use start(id=...)."
                )
            return await run_child(parent, program, given, options)

    async def start(self, program: Program[T], /, *args: Any, **kwargs: Any) -> RunHandle[T]:
        """Returns as soon as the run is recorded, and leaves it working on this event loop or in the fleet."""
        with self.as_current():
            return await self._start(program, *_bound(program, args, kwargs))

    def stream(self, program: Program[Any], /, *args: Any, **kwargs: Any) -> AsyncIterator[Event]:
        """Yields the events of `run`. The last says how it ended. Closing the stream leaves the run stopped."""
        return self._stream(program, *_bound(program, args, kwargs))

    async def resume(
        self,
        program: Program[T],
        run_id: str,
        decision: commands.Decisions | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Run[T]:
        """Goes on after a crash, a pause, a failure or a limit, in any process. A final run is just returned.

        `decision` answers a pause: a word such as `"approve"`, or `Decision`s that name their pauses.
        """
        return await (await self.start_resume(program, run_id, decision, **options)).attend()

    async def start_resume(
        self,
        program: Program[T],
        run_id: str,
        decision: commands.Decisions | None = None,
        **options: Unpack[ResumeOptions],
    ) -> RunHandle[T]:
        """Resumes a run as `start` starts one, without waiting for it."""
        _check_arguments(program, run_id)
        entry.refuse_while_loading()

        async def decide() -> None:
            if decision is not None:
                await self.decide(run_id, decision, program=program)

        with self.as_current():
            await self.check_resume(program, run_id, options)
            row = await self.journal.row(run_id)
            if (
                heard := await self.dispatcher.resume(self.journal, program, row, options, decide)
            ) is not None:
                return self.handle(run_id, program).listen(options.get("on_event"), heard)
            await self.journal.outwait_dead_owner(run_id)
            return RunHandle(self, run_id, program, await opening.take_over(self, program, run_id, options))

    async def recover(
        self, program: Program[T], run_id: str, seq: int, **options: Unpack[ResumeOptions]
    ) -> RunHandle[T]:
        """Resumes a run in this process if its last event is still `seq`, and else raises `RunBusy`.

        It is for hosts that look for runs to go on with: another may have taken one on to a failure meanwhile.
        """
        with self.as_current():
            attempt = await opening.take_over(self, program, run_id, options)
            if attempt and attempt.log.events[-1].seq != seq:
                attempt.log.release()
                raise RunBusy(f"Run {run_id} has gone on in another process.")
            return RunHandle(self, run_id, program, attempt)

    def handle(self, run_id: str, program: Program[T] | None = None) -> RunHandle[T]:
        """Returns a handle on a run that is at work anywhere. Without its program, the output is plain JSON."""
        _check_arguments(program, run_id, is_optional=True)
        return RunHandle(self, run_id, program)

    async def get(self, run_id: str, program: Program[T] | None = None) -> Run[T]:
        """Returns a run as it stands now. Without its program, the output is plain JSON."""
        _check_arguments(program, run_id, is_optional=True)
        return await load(self.journal, run_id, program.codec if program else None)

    async def cancel(
        self, run_id: str, program: Program[T] | None = None, *, reason: str = commands.CANCELLED
    ) -> Run[T]:
        """Ends a run for good, with its sub-agents, whichever process it is in."""
        _check_arguments(program, run_id, is_optional=True)
        with self.as_current():
            await commands.cancel(self.journal, run_id, reason)
        return await self.get(run_id, program)

    async def send(self, run_id: str, text: str, *, program: Program[Any] | None = None) -> None:
        """Says something to a run, whose model reads it before its next call. Raises `Blocked` if a guard refuses.

        With its `program`, the agent's own hooks see the text now. Otherwise they do when the run takes it.
        """
        _check_arguments(program, run_id, is_optional=True)
        with self.as_current():
            await commands.send(self.journal, run_id, text, program)

    async def decide(
        self,
        run_id: str,
        decision: commands.Decisions,
        *,
        program: Program[Any] | None = None,
        still_open: Sequence[Pause] = (),
    ) -> bool:
        """Answers a pause without resuming the run. It returns False if someone had answered first.

        `still_open` are the pauses of a run that has gone back to work on the answer to another.
        """
        _check_arguments(program, run_id, is_optional=True)
        with self.as_current():
            guards = guards_of(program) if program else None
            is_first = await commands.decide(self.journal, run_id, decision, still_open, guards)
            await self.dispatcher.notify(self.journal, run_id)
        return is_first

    async def fork(
        self,
        run_id: str,
        at: int | None = None,
        *,
        model: str | list[str] | None = None,
        id: str | None = None,
        repeat_effects: bool = False,
    ) -> Run[Any]:
        """Makes a queued run that shares this one's events up to `at`, as `runs.fork` describes."""
        from kajitori.runtime.forking import fork

        overrides = {"model": [each.name for each in to_models(model)]} if model else {}
        return await self.get(await fork(self.journal, run_id, at, id, overrides, repeat_effects))

    async def replay(self, program: Program[Any], run_id: str, *, deps: Any = None) -> Replay:
        """Runs today's code on a run's recorded results, with no network and no effects."""
        from kajitori.runtime.replay import replay

        _check_arguments(program, run_id)
        program.check_is_mine(run_id, (await self.journal.row(run_id)).name)
        with self.as_current():
            return await replay(self, program, run_id, deps)

    async def rehearse(self, program: Program[Any], run_id: str, *, deps: Any = None) -> list[Conflict]:
        """Returns what would go wrong if today's code resumed a run. It has no effects."""
        from kajitori.runtime.rehearsal import rehearse

        with self.as_current():
            return await rehearse(self, program, run_id, deps)

    async def look_ahead(self, attempt: Attempt) -> tuple[bool, dict[str, CodeStep]]:
        """Rehearses the rest of a workflow that is at work, for its step engine."""
        from kajitori.runtime.rehearsal import look_ahead

        return await look_ahead(attempt)

    async def was_cut_short(self, run_id: str) -> bool:
        """Says whether a run has not come to an end or a pause of its own, so that a host may go on with it."""
        state = RunState(await self.journal.events(run_id, only=cast(Any, [*STATUS_AFTER])))
        return state.was_cut_short

    async def can_go_on(self, run: Run[Any]) -> bool:
        """Says whether a run was cut short, or has a pause that has been answered or has expired."""
        if run.status != "paused":
            return await self.was_cut_short(run.id)
        return any([pause.has_expired or await self.journal.answered(pause.id) for pause in run.pauses])

    async def waiting_decisions(self, run_id: str) -> list[Decision]:
        """Returns the answers that a run has not taken yet. No guard has seen their words: do not store those."""
        with self.as_current():
            return await commands.waiting_decisions(self.journal, run_id)

    @property
    def is_inside_a_run(self) -> bool:
        return enclosing() is not None

    def current_models(self) -> list[Model]:
        """Returns the models of the run that the calling code is part of, or else the default one."""
        attempt = enclosing()
        return attempt.models if attempt and attempt.models else [resolve(None)]

    def goes_to_workers(self, program: Program[Any], options: ResumeOptions | None = None) -> bool:
        return self.dispatcher.route(self.journal, program, options or {}) is not None

    def check_start(self, program: Program[Any], options: ResumeOptions) -> None:
        """Raises what `start` would raise about these options, so that a host can refuse them early."""
        opening.check_new(program, cast(RunOptions, options), None)

    async def check_resume(self, program: Program[Any], run_id: str, options: ResumeOptions) -> None:
        """Raises what `resume` would raise at once, so that no decision is spent on a run that cannot go on."""
        check_options(options, ResumeOptions)
        row = await self.journal.row(run_id)
        program.check_is_mine(row.id, row.name)
        if row.parent:
            raise UsageError(f"Run {run_id} is part of run {row.parent}. Resume that one.")
        if row.status not in FINAL:
            await opening.check_is_last_turn(self.journal, row)
            await self.check_fork(program, run_id, options)

    async def check_fork(self, program: Program[Any], run_id: str, options: ResumeOptions) -> None:
        """Raises unless the options bring all that the run was given and did not store."""
        await opening.check_is_equipped(self.journal, program, run_id, options)

    async def _start(self, program: Program[T], given: RunInput, options: RunOptions) -> RunHandle[T]:
        entry.refuse_while_loading()
        journal, run_id = self.journal, options.get("id") or secrets.token_hex(6)
        if inside := enclosing():
            if options.get("id") is None:
                raise UsageError("Inside a run, start() needs an id=, or resuming would start it again.")
            if inside.is_replay:
                return self.handle(run_id, program)
            # The new run is independent, but its input was made from what this run's user has read.
            given = given.extended(representatives(inside.state.labels))
            options = {**options, "user": options.get("user") or await self._user_inside(inside, run_id)}
        opening.check_new(program, options, None)
        if route := self.dispatcher.route(journal, program, options):
            if await journal.submit(run_id, await opening.created_data(program, given, options, None), route):
                await self.dispatcher.notify(journal, run_id)
                return self.handle(run_id, program).listen(options.get("on_event"), {})
        elif attempt := await opening.create(self, program, run_id, given, options):
            return RunHandle(self, run_id, program, attempt)
        return await self._start_again(program, run_id, given, options)

    async def _start_again(
        self, program: Program[T], run_id: str, given: RunInput, options: RunOptions
    ) -> RunHandle[T]:
        """Joins the run that has this id, provided that it is the same one."""
        row, user = await self.journal.row(run_id), options.get("user") or DEFAULT_USER
        if (row.name, row.user) != (program.name, user) or row.parent:
            raise UsageError(f"The id {run_id} belongs to a run of another agent or user. Choose another.")
        first: Any = (await self.journal.events(run_id, upto=1))[0].data
        now = mask_data(await given.data(user), restorable=True)
        if any(first.get(name) != now.get(name) for name in ("message", "arguments", "said")):
            raise UsageError(f"The id {run_id} belongs to a run with another input. Choose another.")
        if await self.dispatcher.is_abandoned(self.journal, row):
            with contextlib.suppress(RunBusy):
                return await self.start_resume(program, run_id, **resume_options_in(options))
        return self.handle(run_id, program)

    async def _user_inside(self, inside: Attempt, run_id: str) -> str:
        with contextlib.suppress(RunNotFound):  # an earlier attempt may have started it as nobody's
            if (await self.journal.row(run_id)).user == DEFAULT_USER:
                return DEFAULT_USER
        return inside.user

    async def _stream(
        self, program: Program[Any], given: RunInput, options: RunOptions
    ) -> AsyncIterator[Event]:
        heard: deque[Event] = deque()
        news = asyncio.Event()
        also = options.get("on_event")

        def hear(event: Event) -> None:
            heard.append(event)
            news.set()
            if also:
                also(event)

        task = asyncio.create_task(self.run(program, given, **{**options, "on_event": hear}))
        task.add_done_callback(lambda _: news.set())
        try:
            while heard or not task.done():
                if heard:
                    yield heard.popleft()
                else:
                    news.clear()
                    await news.wait()
            await task
        finally:
            if task.cancel():
                await asyncio.wait([task])


def _check_arguments(program: object, run_id: object = "", *, is_optional: bool = False) -> None:
    """Refuses the two in each other's place, which is easy: a program that is optional comes last."""
    if not isinstance(run_id, str):
        raise UsageError(
            f"A run's id is a string; got a {type(run_id).__name__}. Check the arguments' order."
        )
    if not (isinstance(program, Program) or (is_optional and program is None)):
        raise UsageError(f"A runtime runs an agent or a workflow; got {program!r:.80}.")


def _bound(program: Program[Any], args: tuple[Any, ...], kwargs: Any) -> tuple[RunInput, RunOptions]:
    """Returns a run's input and its options. A host passes a `RunInput` that it has had the program make."""
    _check_arguments(program)
    is_made = len(args) == 1 and isinstance(args[0], RunInput)
    given, options = (args[0], kwargs) if is_made else program.bind(args, kwargs)
    check_options(options, RunOptions)
    return given, options
