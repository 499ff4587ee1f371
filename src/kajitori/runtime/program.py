"""What agents and workflows have in common: starting a run, and resuming, cancelling or replaying one."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import copy
import os
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack

from kajitori.agent import station, submission
from kajitori.control.gate import Gate, OnAsk, Permissive
from kajitori.core.capability import Capability
from kajitori.core.errors import RunBusy, RunNotFound, UsageError
from kajitori.core.events import FINAL, Event, EventKind
from kajitori.core.labels import representatives
from kajitori.core.model import Model, ModelSettings
from kajitori.core.roundtrip import validated
from kajitori.core.secrets import mask_data
from kajitori.core.tools import Effect
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.core.users import DEFAULT_USER, check_name
from kajitori.durable.arguments import fingerprint
from kajitori.durable.step_index import KEY_VERSION
from kajitori.journal import outbox
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.log import Log
from kajitori.journal.rows import RunRow
from kajitori.models import resolve
from kajitori.runtime import blocking, commands, entry
from kajitori.runtime.attempt import Attempt, OnEvent, enclosing
from kajitori.runtime.children import ChildStep, claim_child
from kajitori.runtime.guarding import guards_of, inherited, screen_input
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.inputs import check_run_id
from kajitori.runtime.meter import check_priced
from kajitori.runtime.run import Run, RunState

if TYPE_CHECKING:
    from kajitori.runtime.replay import Replay

T = TypeVar("T")
_OPTIONS: tuple[EventKind, ...] = ("run.created", "run.started")  # the events that say what a run was given
Models = str | Model | Sequence[str | Model]


class ResumeOptions(TypedDict, total=False):
    deps: Any
    """The caller's own objects, for tools and hooks. They are never stored, so pass them again to resume."""
    budget: Budget | None
    model: Models | None
    settings: ModelSettings | None
    on_event: OnEvent | None


class RunOptions(ResumeOptions, total=False):
    id: str | None
    """Starting a run with an id that exists starts nothing new."""
    user: str | None
    thread: str | None


@dataclass(frozen=True, slots=True)
class Launch:
    """What a run is started with. `data` is async because hooks see the input before it is journalled."""

    identity: Any
    data: Callable[[str], Awaitable[dict[str, Any]]]


@dataclass(frozen=True, slots=True)
class Capped:
    """What the copy that `as_tool` runs was made from, so that a worker can make it again."""

    agent: Runnable[Any]
    tokens: int


class Runnable(abc.ABC, Generic[T]):
    name: str
    budget: Budget
    use: tuple[Capability, ...] = ()
    _gate: Gate | None
    _chosen: list[Model] | None = None
    _clears = False  # whether its output is trusted whatever it has read
    _takes_words = True  # whether its input is for a model, and so for the guards above, and not for code
    _effect: Effect  # the most that a run of it can do
    _capped: Capped | None = None

    def __init__(self, name: str) -> None:
        check_name("A name", name)
        self.name = name
        self._namespace = entry.defining_module()
        self._entry: dict[str, Any] = {}  # set by whoever knows better where this came from

    @property
    def model(self) -> list[Model] | None:
        """The model and fallbacks that it was given, if any, for another agent's `model=`."""
        return self._chosen

    @property
    def output_type(self) -> Any:
        """An annotation under which its output is stored and read back, for a workflow that passes it on."""
        return validated(self._codec.annotation)

    @property
    @abc.abstractmethod
    def _codec(self) -> Codec:
        """Of the output."""

    @abc.abstractmethod
    async def _main(self, attempt: Attempt) -> T: ...

    @abc.abstractmethod
    def _models(self, state: RunState | None, parent: Attempt | None) -> list[Model]: ...

    def _budget(self, state: RunState, parent: Attempt | None) -> Budget:
        """Its own limits for this run, before any that the run was given."""
        return self.budget

    async def resume(
        self, run_id: str, decision: commands.Decisions | None = None, **options: Unpack[ResumeOptions]
    ) -> Run[T]:
        """Go on after a crash, a pause, a failure or a limit, in any process. A final run is just returned.

        `decision` answers a pause: a word such as `"approve"`, or `Decision`s that name their pauses.
        """
        _check_options(options, ResumeOptions)
        entry.refuse_while_loading()
        journal = current_journal()
        row = await journal.row(run_id)
        self._check_is_mine(row.id, row.name)
        if row.parent:
            raise UsageError(f"Run {run_id} is part of run {row.parent}. Resume that one.")
        return await (await self._resume(run_id, options, decision))._own()

    def resume_sync(
        self, run_id: str, decision: commands.Decisions | None = None, **options: Unpack[ResumeOptions]
    ) -> Run[T]:
        return blocking.wait_for(self.resume(run_id, decision, **options))

    async def cancel(self, run_id: str) -> Run[T]:
        """End a run for good, with its sub-agents, whichever process it is in."""
        return await RunHandle[T](current_journal(), run_id, self._codec).cancel()

    async def replay(self, run_id: str, *, deps: Any = None) -> Replay:
        """Run today's code on a run's recorded results, with no network and no effects."""
        from kajitori.runtime.replay import replay

        journal = current_journal()
        self._check_is_mine(run_id, (await journal.row(run_id)).name)
        return await replay(journal, self, run_id, deps)

    def _on_ask(self, on_ask: OnAsk) -> Self:
        """A copy whose gate does that with what needs approval."""
        changed = copy.copy(self)
        changed._gate = (self._gate or Permissive()).extended(on_ask=on_ask)
        return changed

    async def _run(self, launch: Launch, options: RunOptions) -> Run[T]:
        if (parent := enclosing()) is None:
            return await (await self._start(launch, options))._own()
        _check_options(options, RunOptions)
        user, thread = options.get("user") or parent.user, options.get("thread")
        if thread and any((above.user, above.thread) == (user, thread) for above in parent.line):
            raise UsageError(
                f"{self.name} would wait for ever for its turn on thread {thread!r}. Give it another."
            )
        options = {"deps": parent.deps, **options, "user": user}
        self._check(options, parent)

        async def open_child(run_id: str) -> Attempt | Run[Any] | None:
            if parent.is_replay:
                return await parent.open_below(self, run_id, options.get("deps"))
            given = await self._with_more_budget(run_id, options, parent)
            if parent.is_retried:
                from kajitori.agent.spreading import spread

                if run := await spread(self, run_id, launch, given, parent):
                    return run
            created = await self._create(parent.journal, run_id, launch, options, parent)
            return created or await self._take_over(parent.journal, run_id, given, parent)

        identity = fingerprint(self.name, (options.get("id"), launch.identity, user, thread))
        step = ChildStep(parent, self.name, identity, self._effect, open_child, clears=self._clears)
        return await step.result(self._codec)

    async def _with_more_budget(self, run_id: str, options: RunOptions, parent: Attempt) -> RunOptions:
        """A limit that a resume has named also lifts a sub-agent that had stopped at that limit of its own."""
        named: dict[str, Any] = parent.line[-1].state.started.get("overrides", {}).get("budget", {})
        if not named:
            return options
        try:
            state = RunState(await parent.journal.events(run_id))
        except RunNotFound:
            return options
        limit, own = state.ended.get("cause"), _overrides(options).get("budget", {})
        if state.status == "stopped" and limit in named:
            had = getattr(self.budget.changed(own), limit)
            own = {**own, limit: None if had is None or named[limit] is None else max(had, named[limit])}
        return {**options, "budget": Budget(**own)} if own else options

    async def _start(self, launch: Launch, options: RunOptions) -> RunHandle[T]:
        _check_options(options, RunOptions)
        entry.refuse_while_loading()
        if inside := enclosing():
            if (given := options.get("id")) is None:
                raise UsageError("Inside a run, start() needs an id=, or resuming would start it again.")
            if inside.is_replay:
                return RunHandle(inside.journal, given, self._codec)
            launch, options = await _started_inside(inside, launch, options)
        self._check(options, None)
        journal, run_id = current_journal(), options.get("id") or secrets.token_hex(6)
        attempt = None
        if route := self._route(options):
            if await journal.submit(run_id, await self._created(launch, options, None), route):
                await submission.relay(journal, run_id)
                return RunHandle[T](journal, run_id, self._codec)._listen(options.get("on_event"), {})
        else:
            attempt = await self._create(journal, run_id, launch, options, None)
        if attempt is None:
            row = await journal.row(run_id)
            user, first = options.get("user") or DEFAULT_USER, (await journal.events(run_id, upto=1))[0].data
            if (row.name, row.user) != (self.name, user) or row.parent:
                raise UsageError(
                    f"The id {run_id} belongs to a run of another agent or user. Choose another."
                )
            given_now = mask_data(await launch.data(user), restorable=True)
            if any(first.get(name) != given_now.get(name) for name in ("message", "arguments", "said")):
                raise UsageError(f"The id {run_id} belongs to a run with another input. Choose another.")
            if await submission.has_lost_its_process(journal, row):
                with contextlib.suppress(RunBusy):
                    return await self._resume(run_id, options)
        return RunHandle(journal, run_id, self._codec, attempt)

    async def _resume(
        self, run_id: str, options: ResumeOptions, decision: commands.Decisions | None = None
    ) -> RunHandle[T]:
        """Go on with a run, here or in the fleet, without waiting for it."""
        journal = current_journal()
        await self._check_can_resume(journal, run_id, options)
        if journal.database.is_postgres:
            from kajitori.agent.resuming import resume_in_fleet

            if handle := await resume_in_fleet(self, journal, run_id, options, decision):
                return handle
        if decision is not None:
            await commands.decide(journal, run_id, decision, guards=guards_of(self))
        await journal.outwait_dead_owner(run_id)
        return RunHandle(journal, run_id, self._codec, await self._take_over(journal, run_id, options))

    async def _check_can_resume(self, journal: Journal, run_id: str, options: ResumeOptions) -> None:
        """Refuse what cannot go on before a decision is spent on it."""
        if (row := await journal.row(run_id)).status not in FINAL:
            await check_is_last_turn(journal, row)
            await self._check_is_equipped(journal, run_id, options)

    async def _check_is_equipped(self, journal: Journal, run_id: str, options: ResumeOptions) -> None:
        """With all that the run was given and did not store. A fork of it needs the same."""
        state = RunState(await journal.events(run_id, only=_OPTIONS))
        self._check_is_mine(run_id, state.created.data["name"])
        if state.created.data.get("deps") and options.get("deps") is None:
            raise UsageError(
                f"Run {run_id} was started with deps=, which are never stored. Resume it from your own program, "
                "and pass them again."
            )
        state.override(_overrides(options))
        budget = self.budget.changed(state.overrides.get("budget", {}))
        check_priced(_given_models(options) or self._models(state, None), [budget])

    def _code(self) -> Sequence[object]:
        """The functions that it is made of."""
        return ()

    def _goes_to_fleet(self, options: ResumeOptions) -> bool:
        return self._route(options) is not None

    def _route(self, options: ResumeOptions) -> outbox.Route | None:
        queue = outbox.fleet_queue()
        if queue is None or not self._can_travel(options):
            return None
        return outbox.Route(queue, urgent=station.here.get() is not None)

    def _can_travel(self, options: ResumeOptions) -> bool:
        """Whether a worker can have this very program, and all that it is given. A changed copy is no global."""
        if options.get("deps") is not None or _overrides(options).get("model", ()) is None:
            return False
        if at := station.here.get():
            return at.has(self)
        found = entry.locate(self, self._namespace)
        return found is not None and not found.startswith("kajitori.")

    async def _stream(self, launch: Launch, options: RunOptions) -> AsyncIterator[Event]:
        heard: deque[Event] = deque()
        news = asyncio.Event()
        also = options.get("on_event")

        def hear(event: Event) -> None:
            heard.append(event)
            news.set()
            if also:
                also(event)

        task = asyncio.create_task(self._run(launch, {**options, "on_event": hear}))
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

    def _check(self, options: RunOptions, parent: Attempt | None, also: Sequence[Model] = ()) -> None:
        """Refuse what cannot work before anything is recorded."""
        for what in ("user", "thread"):
            if (value := options.get(what)) is not None:
                check_name(f"{what}=", value)
        if (run_id := options.get("id")) is not None and parent is None:
            check_run_id(run_id)
        budget = self.budget.changed(_overrides(options).get("budget", {}))
        budgets = [budget, *(above.budget for above in (parent.meter.line if parent else ()))]
        check_priced([*(_given_models(options) or self._models(None, parent)), *also], budgets)

    async def _created(self, launch: Launch, options: RunOptions, parent: Attempt | None) -> dict[str, Any]:
        user = options.get("user") or DEFAULT_USER
        data = {
            **{
                "name": self.name,
                "user": user,
                "thread": options.get("thread"),
                "seed": secrets.token_hex(16),
                "keys": KEY_VERSION,
            },
            **mask_data(await launch.data(user), restorable=True),
            "overrides": _overrides(options),
        }
        if guards := guards_of(self, parent):
            # For whoever steers it without its code.
            data["guards"] = [each.describe() for each in guards]
        if parent and self._takes_words and guards_of(parent.program, parent.parent):
            data = await screen_input(inherited(self, parent), data, launch.identity, parent)
        if options.get("deps") is not None:
            data["deps"] = True  # so that nobody resumes it without them by accident
        if self._capped:
            data["cap"] = self._capped.tokens
        if parent:
            data["parent"] = parent.log.run_id
            data["labels"] = [*data.get("labels", ()), *representatives(parent.state.labels)]
        else:
            data |= {"entry": entry.locate(self, self._namespace), "cwd": os.getcwd(), **self._entry}
        return data

    async def _create(
        self, journal: Journal, run_id: str, launch: Launch, options: RunOptions, parent: Attempt | None
    ) -> Attempt | None:
        lease = await journal.create(run_id, await self._created(launch, options, parent))
        if lease is None:
            return None
        created = lease.events[-1]  # a fork's own events come after its base's
        attempt = self._attempt(journal, lease, {}, options, parent)
        lease.tell(created)
        return attempt

    async def _take_over(
        self, journal: Journal, run_id: str, options: ResumeOptions, parent: Attempt | None = None
    ) -> Attempt | None:
        """None if the run is final."""
        if (row := await journal.row(run_id)).status in FINAL:
            return None
        await check_is_last_turn(journal, row)
        lease = await (claim_child(parent, run_id) if parent else journal.claim(run_id))
        if lease.events[-1].kind in ("run.completed", "run.cancelled"):
            lease.release()
            return None
        return self._attempt(journal, lease, _overrides(options), options, parent)

    def _attempt(
        self,
        journal: Journal,
        log: Log,
        overrides: dict[str, Any],
        options: ResumeOptions,
        parent: Attempt | None,
    ) -> Attempt:
        try:
            models, deps = _given_models(options), options.get("deps")
            attempt = Attempt(
                journal, log, self, overrides=overrides, models=models, deps=deps, parent=parent
            )
            check_priced(attempt.models, [above.budget for above in attempt.meter.line])
        except BaseException:
            log.release()
            raise
        if listener := options.get("on_event"):
            attempt.watch(listener)
        return attempt

    def _check_is_mine(self, run_id: str, name: str) -> None:
        if name != self.name:
            raise UsageError(f"Run {run_id} is a run of {name!r}, not of {self.name!r}.")


async def _started_inside(inside: Attempt, launch: Launch, options: RunOptions) -> tuple[Launch, RunOptions]:
    """The new run is independent, but its input was made from what this run's user has read."""

    async def data(user: str) -> dict[str, Any]:
        own = await launch.data(user)
        return {**own, "labels": [*own.get("labels", ()), *representatives(inside.state.labels)]}

    user = inside.user
    with contextlib.suppress(RunNotFound):  # an earlier execution may have started it as nobody's
        if (await inside.journal.row(options["id"] or "")).user == DEFAULT_USER:
            user = DEFAULT_USER
    return Launch(launch.identity, data), {**options, "user": options.get("user") or user}


async def check_is_last_turn(journal: Journal, row: RunRow) -> None:
    if row.thread and (later := await journal.later_turns(row)):
        raise UsageError(
            f"The thread of run {row.id} has gone on in run {later[0].id}, which may have done the same work. "
            "Say what is still wanted in a new turn, or fork this run."
        )


def to_models(given: Models) -> list[Model]:
    models = [resolve(model) for model in _listed(given)]
    if not models:
        raise UsageError("The list of models is empty.")
    return models


def _listed(given: Models) -> Sequence[str | Model]:
    return given if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def recorded_models(state: RunState | None, own: Sequence[Model]) -> list[Model]:
    """The models that the run was told to use in place of the program's own, if it was."""
    if state is None or "model" not in state.overrides:
        return []
    if state.overrides["model"]:
        return to_models(state.overrides["model"])
    if [model.name for model in own] != state.started.get("models"):
        raise UsageError(f"Run {state.created.run_id} was given its model as an object. Pass a model again.")
    return list(own)


def _given_models(options: ResumeOptions) -> list[Model] | None:
    return None if (given := options.get("model")) is None else to_models(given)


def _overrides(options: ResumeOptions) -> dict[str, Any]:
    """The options that a later execution keeps. A model can be recorded only if it was given as a string."""
    overrides: dict[str, Any] = {}
    if budget := options.get("budget"):
        overrides["budget"] = budget.named_limits()
    if settings := options.get("settings"):
        overrides["settings"] = settings.to_data()
    if (given := options.get("model")) is not None:
        named = all(isinstance(model, str) for model in _listed(given))
        overrides["model"] = [model.name for model in to_models(given)] if named else None
    return overrides


def _check_options(options: Any, known: Any) -> None:
    if unknown := options.keys() - known.__optional_keys__:
        names = ", ".join(sorted(known.__optional_keys__))
        raise UsageError(f"There is no option {min(unknown)!r}. The options are {names}.")
    for name, kind in (("budget", Budget), ("settings", ModelSettings)):
        if not isinstance(options.get(name), kind | None):
            raise UsageError(f"{name}= takes a {kind.__name__}; got {options[name]!r:.80}.")
