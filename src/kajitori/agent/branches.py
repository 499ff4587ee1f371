"""`branch` holds a sub-agent part-way, and makes forks of its journal that go on from there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, TypeVar

from kajitori.agent.agent import Agent
from kajitori.agent.context import AgentContext
from kajitori.control.gate import Action, Gate, Governing
from kajitori.core.capability import RunContext
from kajitori.core.errors import UsageError
from kajitori.core.events import Event, PastEffect, StopCause
from kajitori.core.messages import Message, ToolCall, ToolResult, result_from_data
from kajitori.core.text import dump, shorten
from kajitori.durable.execution import Ending
from kajitori.durable.step_index import StepIndex
from kajitori.journal.journal import Journal
from kajitori.runtime.attempt import enclosing
from kajitori.runtime.program import Input, RunInput, to_message
from kajitori.runtime.run import Run, RunState, effects_of

T = TypeVar("T")
_HELD: StopCause = "branch"
_HELD_AT_EFFECT: StopCause = "branch effect"
_SHOWN_CHARACTERS = 1_000


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn is one reply of the model. `results` are by the id of their call; a call that has not run has none."""

    text: str
    calls: tuple[ToolCall, ...]
    results: dict[str, ToolResult]

    def __str__(self) -> str:
        """Returns the words, then `tool(arguments) -> result` for each call, each cut to 1,000 characters."""
        lines = [shorten(self.text.strip(), _SHOWN_CHARACTERS)] if self.text.strip() else []
        for call in self.calls:
            arguments = shorten(call.malformed or dump(call.arguments).decode(), _SHOWN_CHARACTERS)
            result = self.results.get(call.id)
            outcome = f" -> {shorten(result.text, _SHOWN_CHARACTERS)}" if result else ""
            lines.append(f"{call.name}({arguments}){outcome}")
        return "\n".join(lines)


Until = Callable[[Sequence[Turn]], str | None]


@dataclass(frozen=True, slots=True)
class Branch(Generic[T]):
    """A branch is a sub-agent's run as `branch` left it."""

    run: Run[T]
    turns: tuple[Turn, ...]
    """From the input on, those that it shares with its base included."""
    held: str
    """Why `branch` held it. Empty if it has answered, or has stopped at a limit of its own."""
    wanted: tuple[ToolCall, ...]
    """The calls that have not run, if it is held before one that does more than read."""
    _seq: int = field(repr=False, compare=False)

    def fork_point(self) -> list[Any]:
        """Returns the run and the event from which its forks go on."""
        return [self.run.id, self._seq]


async def branch(
    agent: Agent[T],
    start: Input | Branch[T],
    *,
    say: str = "",
    replies: int | None = None,
    until: Until | None = None,
    read_only: bool = False,
    after: Sequence[Branch[Any]] = (),
) -> Branch[T]:
    """Runs an agent inside a workflow, from an input or as a fork of a held branch. Raises `RunFailed`.

    Args:
        say: A message that the model reads before its next reply. Forks of one branch differ by it.
        replies: Hold it after this many more replies, once their tool calls have run.
        until: Asked before each model call, with the turns so far. Return a reason to hold it there.
        read_only: Hold it before a call of a tool that does more than read.
        after: Earlier tries at the same task. A repeat of one of their effects waits for a person.
    """
    if (parent := enclosing()) is None:
        raise UsageError("branch() works inside a run: call it from a @workflow.")
    if not isinstance(agent, Agent):
        raise UsageError(f"branch() takes an Agent; got {agent!r:.80}.")
    if replies is not None and not (isinstance(replies, int) and replies >= 0):
        raise UsageError(f"replies= is a whole number, zero or more; got {replies!r:.80}.")
    if not isinstance(say, str):
        raise UsageError(f"say= takes a string; got {say!r:.80}.")
    if not (isinstance(after, Sequence) and all(isinstance(each, Branch) for each in after)):
        raise UsageError(f"after= takes a list of branches; got {after!r:.80}.")
    origin = _fork(agent, start, parent.user) if isinstance(start, Branch) else agent.input_from(start)

    async def data(user: str) -> dict[str, Any]:
        created = await origin.data(user)
        if tried := [effect for each in after for effect in await _effects(parent.journal, each)]:
            created = {**created, "tried": [[effect.name, effect.arguments] for effect in tried]}
        if not say.strip():
            return created
        screened = await agent.screen(to_message(say), user)
        labels = [*created.get("labels", ()), *(label.to_data() for label in screened.labels)]
        return {**created, "say": screened.message.text, "labels": labels}

    holding = agent.with_capability(_Hold(replies, until, read_only))
    holding = holding.replace(effect="read" if read_only else agent.effect)
    run = await parent.runtime.run(holding, RunInput((origin.identity, say, replies, read_only), data))
    events = await parent.journal.events(run.id)
    turns, cause = _turns(events), RunState(events).ended.get("cause")
    last = turns[-1:] if cause == _HELD_AT_EFFECT else ()
    wanted = tuple(call for turn in last for call in turn.calls if call.id not in turn.results)
    return Branch(run, turns, run.reason if cause in (_HELD, _HELD_AT_EFFECT) else "", wanted, len(events))


async def _effects(journal: Journal, tried: Branch[Any]) -> list[PastEffect]:
    recorded = StepIndex(await journal.events(tried.run.id))
    return await effects_of(journal, recorded, recorded.steps.values())


def _fork(agent: Agent[T], base: Branch[T], user: str) -> RunInput:
    agent.check_is_mine(base.run.id, base.run.name)
    if not base.held:
        raise UsageError(
            f"Branch {base.run.id} is {base.run.status} and not held, so nothing can go on from it. "
            "Fork the branch before it."
        )
    if base.run.user != user:
        raise UsageError(f"Branch {base.run.id} belongs to another user.")

    async def data(user: str) -> dict[str, Any]:
        return {"fork": base.fork_point()}

    return RunInput(base.run.id, data)


class _Hold(Governing):
    """It decides from the journal alone, so a branch that is entered again is held at the same place."""

    def __init__(self, replies: int | None, until: Until | None, read_only: bool) -> None:
        self._replies, self._until, self._read_only = replies, until, read_only

    def govern(self, gate: Gate) -> Gate:
        # The gate also binds what no hook of this run sees: steps and sub-agents inside a tool.
        return gate.extended(veto=_unless_read) if self._read_only else gate

    async def before_model(self, ctx: RunContext) -> None:
        assert isinstance(ctx, AgentContext)
        created = ctx.attempt.state.created
        own = sum(event.kind == "model.finished" for event in ctx.events[created.seq :])
        if self._until and (reason := self._until(_turns(ctx.events))):
            await _hold(ctx, str(reason), _HELD)
        if self._replies is not None and own >= self._replies:
            await _hold(ctx, f"It is held after reply {ctx.turn}.", _HELD)
        if not own and "say" in created.data:
            ctx.add(created.data["say"], reason="branch")

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> None:
        assert isinstance(ctx, AgentContext)
        if self._read_only and (effect := ctx.toolset.require(call.name).effect) != "read":
            await _hold(ctx, f"It is held before {call.name}, whose effect is {effect}.", _HELD_AT_EFFECT)


async def _hold(run: AgentContext, reason: str, cause: StopCause) -> NoReturn:
    await run.execution.end(Ending("stopped", reason, cause, spares="steps"))


def _unless_read(action: Action) -> str | None:
    return None if action.effect == "read" else "this branch may only read"


def _turns(events: Iterable[Event]) -> tuple[Turn, ...]:
    turns: list[Turn] = []
    for event in events:
        if event.kind in ("model.finished", "message") and event.data["message"]["role"] == "assistant":
            message = Message.from_data(event.data["message"])
            turns.append(Turn(message.text, tuple(message.calls), {}))
        elif event.kind == "tool.finished":
            turns[-1].results[event.data["id"]] = result_from_data(event.data)
    return tuple(turns)
