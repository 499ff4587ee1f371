"""An agent's context holds its folds of the journal and its hooks, and is the `RunContext` that hooks get."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from kajitori.agent.additions import Additions
from kajitori.agent.output import Answers
from kajitori.agent.turns import Turns
from kajitori.context.budget import ContextBudget, describe_change, trimming
from kajitori.context.engine import own_tools
from kajitori.context.guidance.structured import Prompt
from kajitori.context.parts import READ_RESULT
from kajitori.context.projection import Projection, epoch_from_data, epoch_to_data
from kajitori.context.recorder import Recorder, billed
from kajitori.context.summary import markdown
from kajitori.control.gate import Action
from kajitori.core import threads
from kajitori.core.capability import Capability, Notice
from kajitori.core.errors import UsageError
from kajitori.core.events import Event, EventKind, Purpose, creation, implied_purpose
from kajitori.core.labels import Label
from kajitori.core.messages import Message, Text, ToolCall, ToolResult
from kajitori.core.model import Epoch, ModelSettings, Profile
from kajitori.core.text import dump, mend
from kajitori.core.tools import Labelled, Reach, Tool
from kajitori.core.usage import Usage
from kajitori.durable.execution import Ending
from kajitori.durable.keys import fitting_key, is_typed
from kajitori.durable.scope import current
from kajitori.runtime.admission import admit, typed_edit
from kajitori.runtime.guarding import guards_of, inherited, issued_below
from kajitori.runtime.steering import notice_data
from kajitori.tools.toolset import Toolset

if TYPE_CHECKING:
    from kajitori.agent.agent import Agent
    from kajitori.events import CompactionData, MessageData, NoteData
    from kajitori.runtime.attempt import Attempt


_LEAST_RESULT_TOKENS = 200
_RULES_SHARE = 0.15
_TAIL_ON_REQUEST = 0.02  # of the room: little more than the last exchange
_ADDING = (
    *("before_run", "before_model", "after_model", "on_model_error"),
    *("before_tool", "before_approval", "after_tool", "before_finish"),
)
Hook = Callable[..., Any]


class Hooks:
    """This lists each hook's implementations, in order. One that nobody overrides costs nothing."""

    def __init__(
        self, capabilities: Sequence[Capability], around: Callable[[Hook], Hook] | None = None
    ) -> None:
        """`around` wraps each hook that may add to the context."""
        self._capabilities, self._around = capabilities, around

    def __getattr__(self, name: str) -> list[Callable[..., Any]]:
        default = getattr(Capability, name)
        bound = [getattr(capability, name) for capability in self._capabilities]
        found = [method for method in bound if getattr(method, "__func__", None) is not default]
        if self._around and name in _ADDING:
            found = list(map(self._around, found))
        setattr(self, name, found)
        return found


def message_data(message: Message, reason: str, purpose: Purpose = "") -> MessageData:
    data: MessageData = {"message": message.to_data(), "reason": reason}
    if purpose != implied_purpose(reason):
        data["purpose"] = purpose
    return data


class AgentContext:
    def __init__(self, agent: Agent[Any], attempt: Attempt, projection: Projection) -> None:
        """Takes the `projection` of the earlier turns, and goes on with it."""
        self.agent, self.attempt, self.log, self.execution = agent, attempt, attempt.log, attempt.execution
        self.run_id, self.user, self.thread, self.deps = (
            attempt.log.run_id,
            attempt.user,
            attempt.thread,
            attempt.deps,
        )
        self.guards, self.inherited = guards_of(agent, attempt.parent), inherited(agent, attempt.parent)
        self.hooks = (
            Hooks([*agent.use, *self.inherited], self._additions.after) if self.guards else agent.hooks
        )
        self.models = attempt.models
        self.input = Message.from_data(creation(self.log.events)["message"])
        self.turns = Turns(self.log.events)
        self.replies_at_start = self.turns.replies
        self.projection = projection
        for event in self.log.events:
            projection.apply(event)
        self.log.fold(self.turns.apply, but=["gate.decided", "model.started", "tool.started"])
        self.log.fold(self.projection.apply, but=["gate.decided"])
        self.context_budget = ContextBudget(
            agent.engine, self.projection, self.log, self.models, attempt.meter.reserve_and_ask
        )
        self.profile = self._sized_profile()
        self.toolset = Toolset(())
        self.answers = agent.typed_output and Answers(agent.typed_output, agent.codec, self.execution)
        self.instructions = ""
        # What `call` and `finish` have asked for, and why, by key, until it is journalled.
        self.asked_for: dict[str, tuple[ToolCall | Text, str]] = {}
        self.approved: set[str] = set()  # the ids of the calls that a person has let through
        self._offer: object = None
        self._summary_reason = ""
        self.must_call_in: int | None = None  # the turn for which a hook has required a tool call

    @cached_property
    def _additions(self) -> Additions:
        return Additions(self)

    def _sized_profile(self) -> Profile:
        """One result may take a quarter of the room at most, so that several fit."""
        profile, chosen = self.attempt.profile, self.agent.engine.result_tokens
        tokens = chosen or min(
            profile.result_tokens, max(_LEAST_RESULT_TOKENS, self.context_budget.room(0.25))
        )
        return profile if tokens == profile.result_tokens else replace(profile, result_tokens=tokens)

    @property
    def messages(self) -> Sequence[Message]:
        return tuple(self.projection.messages)

    @property
    def events(self) -> Sequence[Event]:
        return self.log.events

    @property
    def earlier(self) -> Sequence[Event]:
        return self.attempt.earlier.events_now()

    @property
    def is_replay(self) -> bool:
        return self.attempt.is_replay

    @property
    def labels(self) -> Sequence[Label]:
        return tuple(self.attempt.state.labels)

    @property
    def usage(self) -> Usage:
        return self.attempt.meter.spent

    @property
    def room(self) -> int:
        return self.context_budget.room()

    @property
    def turn(self) -> int:
        return self.turns.replies

    @property
    def notes(self) -> Mapping[str, Any]:
        return MappingProxyType(self.projection.notes)

    def note(self, name: str, value: Any, *, label: Label | None = None) -> None:
        encoded = dump([name, value])
        data: NoteData = {"name": name, "value": from_json(encoded)[1]}
        if label:
            data["labels"] = [label.to_data()]
        self._write_once("note", encoded.decode(), data)

    def add(
        self,
        text: str,
        *,
        reason: str,
        label: Label | Sequence[Label] = (),
        pin: bool | str = False,
        derived_from: Sequence[str] = (),
        purpose: Purpose = "",
    ) -> None:
        given = [label] if isinstance(label, Label) else label or [Label(f"capability:{reason}")]
        labels = [each.to_data() for each in given]
        data = message_data(Message("user", (Text(mend(text)),)), reason, purpose)
        data["labels"] = labels
        if pin:
            data["pin"] = pin
        if derived_from:
            data["derived_from"] = sorted(set(derived_from))
        name = "derived" if derived_from else "message"
        if not self.guards or purpose == "guard":
            self._write_once("message", text, data, name)
        elif (key := self._key(name, mend(text).encode())) not in self.turns.written:
            self._additions.hold(key, data)

    def call(self, tool: str, arguments: dict[str, Any], *, reason: str) -> None:
        encoded = dump(arguments)
        if (key := self._key("call", tool.encode() + encoded)) not in self.turns.written:
            self.asked_for[key] = ToolCall("", tool, from_json(encoded)), reason

    def finish(self, text: str, *, reason: str) -> None:
        # The key leaves out the text, so a hook cannot answer again and again without a step being counted.
        if (key := self._key("finish", b"")) not in self.turns.written:
            self.asked_for[key] = Text(mend(text)), reason

    def compact(self, summary: str, *, keep_last: int, reason: str) -> None:
        if not summary.strip() or keep_last < 0:
            raise UsageError("compact() needs a summary, and a keep_last of zero or more.")
        going = [part for part in self.projection.parts[: self.projection.cut_for(keep_last)] if not part.pin]
        said = self.context_budget.own_words(Recorder(self.log, "", self.attempt.noticed), going)
        text = "\n\n".join(filter(None, [mend(summary), markdown(None, said)]))
        data: CompactionData = {"summary": text, "said": said, "keep_last": keep_last, "reason": reason}
        self._write_once("compaction", summary, data)

    def charge(self, usage: Usage, *, reason: str) -> None:
        self.log.append("charge", "", {"usage": billed(usage), "reason": reason})

    def trim(self, upto: str, *, reason: str, log: Labelled | None = None, replaces: bool = False) -> None:
        data: Any = trimming(self.projection, upto, self.context_budget.room(_RULES_SHARE))
        if log:
            data |= {"log": mend(log.value), "labels": [log.label.to_data()], "replaces": replaces}
        self._write_once("compaction", f"{upto} {log.value if log else ''}", data | {"reason": reason})

    def require_call(self) -> None:
        self.must_call_in = self.turns.replies

    def summarise(self, reason: str) -> None:
        self._summary_reason = reason

    async def screen(self, name: str, text: str) -> str:
        call, result = ToolCall("", name, {}), ToolResult("", name, mend(text))
        for hook in self.hooks.after_tool:
            result = await hook(self, call, result) or result
        return result.text

    async def ask(self, name: str, reason: str, arguments: dict[str, Any]) -> bool:
        plain = from_json(encoded := dump(arguments))
        action = Action(name, plain, "write", self.labels, Reach(doubt=reason), chosen_by="code")
        return (await admit(self.attempt, self._key(name, encoded), action)).refusal is None

    def is_approved(self, call: ToolCall) -> bool:
        if call.id in self.approved:
            return True
        # An execution that only asks whether the call has happened has not taken it through the gate.
        recorded = self.execution.recorded
        key = self._key_of(call) if recorded.approvals else ""
        return key in recorded.approvals and key in recorded.steps and self._was_let_through(key)

    def tool_of(self, call: ToolCall) -> Tool[..., Any] | None:
        return self.toolset.by_name.get(call.name)

    async def edits(self, call: ToolCall) -> dict[str, Any]:
        key, found = self._key_of(call), dict[str, Any]()
        for name, typed in list(self.execution.recorded.values.items()):
            if is_typed(name) and typed["step"] == key:
                given = await typed_edit(self.execution, typed)
                # An edit that was refused, or changed by a later one, is not in the call.
                found |= {
                    name: given[name]
                    for name, screened in typed["screened"].items()
                    if name in given and call.arguments.get(name) == screened
                }
        return found

    async def issued_below(self, names: Sequence[str]) -> set[str]:
        steps = self.execution.recorded.within((current.get() or self.execution.root).key)
        return await issued_below(self.attempt.journal, self.user, steps, names)

    def _key_of(self, call: ToolCall) -> str:
        return next((key for key, each in self.turns.pending.items() if each.id == call.id), "")

    def _was_let_through(self, key: str) -> bool:
        decided = (
            each for each in reversed(self.log.events) if each.kind == "pause.decided" and each.step == key
        )
        return any(each.data["decision"]["choice"] in ("approve", "edit") for each in decided)

    def notice(self, text: str | Notice, *, warning: bool = False) -> None:
        """`text` may also be one of the notices of a `Screened`."""
        told = Notice(text=text, warning=warning) if isinstance(text, str) else text
        self.log.append("notice", "", notice_data(told))

    def stop(self, reason: str) -> None:
        self.execution.halt(Ending("stopped", reason, "capability", spares="steps"))

    def pause(self, reason: str) -> None:
        pause = self.execution.pause("hold", "", self.agent.name, reason, len(self.log.events))
        self.execution.halt(Ending("paused", reason, pauses=[pause], spares="steps"))

    def say(self, text: str, reason: str, *, reopens: bool = False) -> None:
        """Adds the harness's own word to the model. One that `reopens` sets aside the answer that it has given."""
        message = Message("user", (Text(mend(text)),)).to_data()
        self.log.append("message", "", {"message": message, "reason": reason, "reopens": reopens})

    def with_unique_ids(self, message: Message) -> Message:
        """Providers leave ids blank, or use `call_0` on every turn. A result is found by its call's id."""
        taken, parts, renamed = self.projection.result_sizes, [], False
        seen: set[str] = set()
        for part in message.parts:
            if isinstance(part, ToolCall):
                number = len(taken) + len(seen)
                while not part.id or part.id in taken or part.id in seen:
                    number += 1
                    part, renamed = replace(part, id=f"call_{number}"), True
                seen.add(part.id)
            parts.append(part)
        return Message(message.role, tuple(parts)) if renamed else message

    async def compute_instructions(self) -> None:
        """Computes them once for each attempt: a text that changed from call to call would cost the cache every
        time.
        """
        given: Any = self.agent.instructions
        if (
            callable(given) and self.execution.is_rehearsal
        ):  # which asks no model, and may lack the run's deps
            given = ""
        elif callable(given):
            with self.execution.scope("instructions"):
                given = await threads.call(given, self)
        if not isinstance(given, str | Prompt):
            raise UsageError(f"Instructions are a string or a Prompt; the function returned {given!r:.80}.")
        if self.guards and isinstance(given, Prompt) and given.data and not self.execution.is_rehearsal:
            with self.execution.scope("data"):
                given = replace(given, data=await self._additions.screened_data(given.data))
        self.instructions = given if isinstance(given, str) else given.render()

    def refresh(self) -> None:
        """Gathers the instructions and tools, and starts an epoch if they are not those of the last call."""
        agent = self.agent
        tools = [*agent.tools, *[tool for hook in self.hooks.tools for tool in hook(self)]]
        own = [*own_tools(self.projection, self.profile, bool(tools))]
        texts = [self.instructions, *dict.fromkeys(hook(self) for hook in self.hooks.instructions)]
        overrides = self.attempt.settings
        if (offer := (tools, own, texts, overrides)) == self._offer:
            return
        self._offer = offer
        self.toolset = Toolset(tools, [*own, self.answers.tool] if self.answers else own)
        instructions = mend("\n\n".join(text.strip() for text in texts if text and text.strip()))
        settings = ModelSettings(**{**agent.settings.to_data(), **overrides})
        before, specs = self.projection.epoch, self.toolset.specs
        if {spec.name for spec in specs} == {spec.name for spec in before.tools}:
            # The same tools in another order would cost the cache.
            order = [spec.name for spec in before.tools]
            specs = tuple(sorted(specs, key=lambda spec: order.index(spec.name)))
        data = from_json(dump(epoch_to_data(Epoch(instructions, specs, settings))))
        if self.turns.has_epoch and data == epoch_to_data(before):
            return  # otherwise each turn of a thread records its own, to stay whole if another is deleted
        change = describe_change(before, epoch_from_data(data)) if self.projection.sent else ""
        if change and self.projection.estimate >= self.profile.cache_minimum:
            self.notice(f"The prompt cache starts again, because {change}.")
        if origins := {tool.origin for tool in tools if tool.origin}:
            data["labels"] = [label.to_data() for label in sorted(origins, key=repr)]
        data["change"] = change
        self.log.append("epoch", "", data)

    async def fit(self, key: str) -> None:
        """Brings the context within its budget for the model call of this key."""
        if self.guards:
            await self._additions.flush()
        if self.attempt.is_replay:
            self.attempt.refit(key)
            self.profile = self._sized_profile()
            self.refresh()
            return
        if reason := self._summary_reason:
            self._summary_reason = ""
            await self.context_budget.compact(self.fit_recorder(key), _TAIL_ON_REQUEST, reason)
            await self.attempt.meter.admit_spending()
        while True:
            recorded = len(self.log.events)
            # The steps that the budget leaves bound what pruning can earn, unless a later turn goes on earning.
            await self.context_budget.fit(
                self.fit_recorder(key), None if self.thread else self.attempt.meter.steps_left
            )
            if self.projection.has_hidden and READ_RESULT not in self.toolset.own:
                self.refresh()  # which adds the tool that reads it, and so a little more to fit
            if recorded == len(self.log.events):
                break
            await self.attempt.meter.admit_spending()  # which a summary may have used up
        self.profile = self._sized_profile()

    def fit_recorder(self, key: str) -> Recorder:
        return Recorder(self.log, fitting_key(key), self.attempt.noticed)

    def _write_once(
        self, kind: EventKind, identity: str, data: MessageData | NoteData | CompactionData, name: str = ""
    ) -> None:
        if (key := self._key(name or kind, mend(identity).encode())) not in self.turns.written:
            self.log.append(kind, key, data)

    def _key(self, name: str, identity: bytes) -> str:
        scope = current.get()
        if scope is None or scope.execution is not self.execution:
            raise UsageError("The context can be changed only from a hook, while the run is at work.")
        return scope.key_for(name, identity)
