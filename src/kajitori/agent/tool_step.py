"""A tool call is a step with a fixed order: hooks rewrite, validate, gate, restore placeholders, execute."""

from __future__ import annotations

import asyncio
import re
import time
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, cast

from pydantic_core import from_json

from kajitori.agent.context import AgentContext
from kajitori.agent.output import FINAL_ANSWER
from kajitori.context.parts import READ_RESULT, holds_a_stub
from kajitori.control.gate import NOWHERE, Action
from kajitori.control.provenance import was_seen
from kajitori.core.error_kinds import Fate, fate_of, is_network_error
from kajitori.core.error_reports import log_error
from kajitori.core.errors import JournalError, ToolError
from kajitori.core.events import Decision, Event, PastEffect, Pause, listed
from kajitori.core.labels import Label
from kajitori.core.messages import ToolCall, ToolResult, part_to_data
from kajitori.core.prompts import prompt
from kajitori.core.secrets import of_environment
from kajitori.core.text import dump, fitting, mend, shorten
from kajitori.core.tools import Effect, Labelled, Reach, Tool, ToolContext
from kajitori.durable.execution import Outcome, Plan
from kajitori.durable.recovery import Reconciler, settled_at_once
from kajitori.durable.scope import Scope, current
from kajitori.runtime.admission import admit, with_defaults
from kajitori.runtime.children import labels_of_children
from kajitori.runtime.run import effects_of
from kajitori.tools.define import to_error, to_result

if TYPE_CHECKING:
    from kajitori.events import LabelJson, ToolFinishedData, ToolStartedData

RETRY_WAITS = (0.25, 1.0)
_NUMBER = re.compile(r"-?[0-9]{1,20}\.[0-9]{1,8}|-?[0-9]{1,20}")
_BETWEEN_WORDS = re.compile(r"\W+")


class ToolStep:
    def __init__(self, run: AgentContext, key: str, call: ToolCall) -> None:
        self.run, self.key, self.call = run, key, call
        self.tool = run.toolset.by_name.get(call.name)
        self.effect: Effect = self.tool.effect if self.tool else "read"
        self.repeatable = self.tool.repeatable if self.tool else True
        self.is_own = call.name in run.toolset.own
        self.is_answer = self.is_own and call.name == FINAL_ANSWER
        self._edited: ToolCall | None = None
        self._scope: Scope | None = None
        self.reconciler: Reconciler | None = None
        if self.tool and self.tool.reconcile and not self.repeatable:
            self.reconciler = Reconciler(self._look_up, self._accept, self.tool.timeout)

    @property
    def only_delegates(self) -> bool:
        return self.tool is not None and self.tool.width is not None

    async def begin(self) -> Plan | Outcome:
        try:
            tool, call, arguments = await self._admit()
        except ToolError as error:
            if error.__cause__:
                self._log(error.__cause__, "A check before the tool")
            return _finished(self._data(to_error(self.call, error)))
        data: ToolStartedData = {"id": call.id, "name": call.name, "arguments": call.arguments}
        return Plan("tool.started", data, lambda: self._work(tool, call, arguments))

    def settle(self, decision: Decision) -> Outcome:
        text = prompt(__file__, decision.choice, note=decision.note).strip()
        if decision.result is not None:
            text += f"\n{to_result(self.call, decision.result).text}"
        data = self._data(ToolResult(self.call.id, self.call.name, text, (), decision.choice == "failed"))
        if decision.choice == "happened":
            arguments = self.run.execution.recorded.steps[self.key].arguments
            why = "a person has said that the same call has happened already"
            data["unsettled"] = [{"name": self.call.name, "arguments": arguments, "why": why}]
        return _finished(data)

    async def _admit(self) -> tuple[Tool[..., Any], ToolCall, dict[str, Any]]:
        run, call = self.run, self.call
        tool = run.toolset.require(call.name)
        if call.malformed is not None:
            raise ToolError(f"The arguments are not one valid JSON object: {shorten(call.malformed, 200)}")
        if self.is_answer and run.turns.any_failed:
            raise ToolError(prompt(__file__, "not yet"))
        if run.projection.has_hidden and holds_a_stub(call.arguments):
            raise ToolError(prompt(__file__, "copied a stub", tool=READ_RESULT))
        if self.is_own:
            return tool, call, tool.validate(call.arguments)
        # A marker would take the place of the real value, as in a settings file that is written back, or a link.
        acts = tool.effect != "read" and not self.only_delegates
        if acts and (marker := of_environment().marker_in(dump(call.arguments))):
            raise ToolError(prompt(__file__, "copied a secret", marker=marker))
        call = await self._rewritten(run.hooks.before_tool, call)
        action = await self._action(tool, call.arguments)
        admitted = await admit(run.attempt, self.key, action, self)
        if admitted.refusal:
            raise ToolError(admitted.refusal)
        if admitted.by_a_person:
            run.approved.add(call.id)
        if admitted.action is not action:
            call = ToolCall(call.id, call.name, admitted.action.arguments)
            self._edited = call if admitted.is_edited else None
        return tool, call, await self._restored(tool, call, admitted.action.values)

    async def _restored(self, tool: Tool[..., Any], call: ToolCall, values: dict[str, Any]) -> dict[str, Any]:
        if (restored := await self._rewritten(self.run.hooks.restore, call)) is call:
            return values
        try:
            return _validated(tool, restored)
        except ToolError:  # whose words would quote the real values
            raise ToolError("The arguments are invalid once their placeholders are restored.") from None

    async def edited(self, arguments: dict[str, Any]) -> Action:
        return await self._action(self.run.toolset.require(self.call.name), arguments)

    async def before_approval(self, pause: Pause) -> None:
        with self.run.execution.scope("before_approval"):
            for hook in self.run.hooks.before_approval:
                await hook(self.run, pause)

    async def _action(self, tool: Tool[..., Any], arguments: dict[str, Any]) -> Action:
        attempt = self.run.attempt
        values = _validated(tool, ToolCall(self.call.id, self.call.name, arguments))
        reach = await self._reach(tool, values) if tool.reach else NOWHERE
        if tool.effect != "read" and (doubt := self._doubt(tool, values, reach)):
            reach = replace(reach, doubt=doubt)
        action = Action(
            tool.name, arguments, tool.effect, attempt.state.labels, reach, values=values, tool=tool
        )
        if reach.destination and (url := action.bare_url):
            is_seen = await was_seen(url, [above.provenance for above in attempt.line])
            return replace(action, url_was_seen=is_seen)
        return action

    async def _reach(self, tool: Tool[..., Any], values: dict[str, Any]) -> Reach:
        assert tool.reach is not None
        try:
            return await tool.reach(values)
        except ToolError:
            raise
        except Exception as error:
            raise ToolError(f"{tool.name} was not run: {to_error(self.call, error).text}") from error

    async def _rewritten(self, hooks: list[Any], call: ToolCall) -> ToolCall:
        """A hook changes the arguments. The tool stays the one that the call was scheduled as."""
        for hook in hooks:
            with self.run.execution.scope(f"{hook.__name__}.{hooks.index(hook)}"):
                if changed := await hook(self.run, call):
                    if changed.name != call.name:
                        raise ToolError("A hook tried to turn this call into a call of another tool.")
                    call = ToolCall(call.id, call.name, from_json(dump(changed.arguments)))
        return call

    def _doubt(self, tool: Tool[..., Any], values: dict[str, Any], reach: Reach) -> str:
        """What the agents above know counts too, or a second sub-agent would repeat what the first did."""
        for attempt in self.run.attempt.line:
            if isinstance(attempt.context, AgentContext):
                for earlier, why in reversed(attempt.context.projection.unsettled):
                    if is_repeat(earlier, tool, values, reach.chosen_in):
                        return why
            for name, arguments in attempt.state.created.data.get("tried", ()):
                earlier = ToolCall("", name, arguments)
                if is_repeat(earlier, tool, values, reach.chosen_in) and not is_part_of_a_try(tool, reach):
                    return "an earlier try has made the same call, and its effect was not undone"
        return ""

    async def _work(self, tool: Tool[..., Any], call: ToolCall, arguments: dict[str, Any]) -> Outcome | None:
        try:
            value = await self._execute(tool, arguments)
        except JournalError:
            raise
        except (Exception, SystemExit) as error:
            return await self._raised(tool, call, error)
        return await self._returned(tool, call, value)

    async def _raised(self, tool: Tool[..., Any], call: ToolCall, error: BaseException) -> Outcome | None:
        execution, result = self.run.execution, to_error(call, error)
        self._log(error)
        if self._scope:
            await self._scope.end_try()
        fate = "failed" if tool.effect == "read" else fate_of(error, execution.failures.by_id)
        if fate == "unknown" and not tool.repeatable:
            execution.recorded.steps[self.key].failure = f"{type(error).__name__}."
            return None
        if fate == "doubtful" and self.reconciler and (found := await settled_at_once(self.reconciler)):
            return found
        if tool.idempotent and not (self._scope and self._scope.is_key_used):
            fate = "failed"  # otherwise it relies on its key, and another call has another
        if done := await self._inner_effects():
            fate, told = "doubtful", prompt(__file__, "done already", effects=listed(done))
            result = replace(result, text=f"{result.text}\n{told}")
        data = await self._shown(call, result, tool.label)
        if fate != "failed":
            self._unsettle(data, call, fate)
        _unsettle_inside(data, done)
        return _finished(data)

    async def _inner_effects(self) -> list[PastEffect]:
        recorded = self.run.execution.recorded
        return await effects_of(self.run.attempt.journal, recorded, recorded.within(self.key))

    def _unsettle(self, data: ToolFinishedData, call: ToolCall, fate: Fate) -> None:
        """Makes the model's repeat of the call wait for a person. The error is quoted as the hooks have left it."""
        error = data["text"].partition("\n")[2] if self._edited else data["text"]
        why = f"the same call may have happened already, before it failed with: {shorten(error, 500)}"
        data["fate"], data["unsettled"] = fate, [{"name": call.name, "arguments": call.arguments, "why": why}]

    async def _look_up(self, started: Event) -> Any:
        assert self.tool and self.tool.reconcile and started.kind == "tool.started"
        call, self._scope = replace(self.call, arguments=started.data["arguments"]), current.get()
        values = await self._restored(self.tool, call, _validated(self.tool, call))
        return await self.tool.reconcile.invoke(values, self._context)

    async def _accept(self, found: Any) -> Outcome:
        assert self.tool is not None
        return await self._returned(self.tool, self.call, found)

    async def _returned(self, tool: Tool[..., Any], call: ToolCall, value: Any) -> Outcome:
        value, label = (value.value, value.label) if isinstance(value, Labelled) else (value, tool.label)
        try:
            result = to_result(call, value)
        except Exception as error:
            self._log(error, "Showing the result of")
            result = to_error(
                call, f"The tool ran, and its result cannot be shown: {to_error(call, error).text}"
            )
        data = await self._shown(call, result, label)
        # The model is shown an error, though it has run.
        if data.get("is_error") and not tool.repeatable:
            self._unsettle(data, call, "doubtful")
        if tool.effect != "read" and self.key in self.run.execution.recorded.inside:
            _unsettle_inside(data, [each for each in await self._inner_effects() if not each.certain])
        return _finished(data)

    async def _shown(self, call: ToolCall, result: ToolResult, label: Label) -> ToolFinishedData:
        if self.is_own:
            return self._data(result)
        # Before the hooks, whose own sub-agents have no part in the result.
        labels = [label.to_data()] if label else []
        labels += labels_of_children(self.run.execution.recorded, self.key)
        try:
            if self.run.hooks.after_tool and self._scope:
                self._scope.has_returned = True
            for hook in self.run.hooks.after_tool:
                result = await hook(self.run, call, result) or result
        except Exception as error:
            self._log(error, "A hook after the tool")
            why = str(error) if isinstance(error, ToolError) else f"a hook raised {type(error).__name__}"
            result = to_error(call, f"The tool ran, and its result is withheld: {why}")
        if self._edited:
            note = prompt(__file__, "edited", arguments=dump(self._edited.arguments).decode())
            result = replace(result, text=f"{note}\n{result.text}")
        data = self._data(result, labels)
        for hook in self.run.hooks.condense:
            try:
                if (condensed := hook(self.run, call, result)) is not None:
                    data["condensed"] = mend(condensed)
            except Exception as error:  # the tool has run, and its result is shown the usual way
                self._log(error, "A hook after the tool")
        return data

    async def _execute(self, tool: Tool[..., Any], arguments: dict[str, Any]) -> Any:
        waits = list(RETRY_WAITS) if tool.repeatable else []
        scope = self._scope = current.get()
        assert scope is not None
        scope.timeout = tool.timeout
        while True:
            limit = asyncio.timeout(tool.timeout)
            try:
                async with limit:
                    return await tool.invoke(arguments, self._context)
            except Exception as error:
                if limit.expired():
                    raise TimeoutError(f"{tool.name} timed out after {tool.timeout:g} seconds") from None
                if not (waits and is_network_error(error)):
                    raise
                self._log(error)
                self.run.execution.reopen(self.run.execution.failures.behind(error, self.key))
            await asyncio.sleep(waits.pop(0))
            await scope.next_try()  # so that steps inside the tool are not done twice
            scope.tried_at = time.time()

    def _log(self, error: BaseException, what: str = "The tool") -> None:
        log_error(error, f"{what} {self.call.name}", self.run.run_id, self.key)

    def _context(self) -> ToolContext[Any]:
        run = self.run
        assert self._scope is not None
        deps, key = run.projection if self.is_own else run.deps, self._scope.idempotency_key()
        return ToolContext(run.run_id, run.user, run.thread, key, deps, run.profile, labels=run.labels)

    def _data(self, result: ToolResult, labels: Sequence[LabelJson] = ()) -> ToolFinishedData:
        text, part = mend(result.text), dict(part_to_data(result))
        del part["type"]
        data = cast("ToolFinishedData", part | {"id": self.call.id, "name": self.call.name, "text": text})
        if labels:
            data["labels"] = list(labels)
        if self.is_answer:
            data["answer"] = True
        # Recorded, so that the model is shown the same text whichever model or release resumes the run.
        if not self.is_own and (shown := fitting(text, self.run.profile.result_tokens)) < len(text):
            data["shown"] = shown
        return data


def _unsettle_inside(data: ToolFinishedData, effects: Sequence[PastEffect]) -> None:
    """A sub-agent's calls are guarded from its caller, and from the caller's next sub-agent."""
    for each in effects:
        why = f"the same call {'has' if each.certain else 'may have'} happened already, in {data['name']}"
        data.setdefault("unsettled", []).append({"name": each.name, "arguments": each.arguments, "why": why})


def _finished(data: ToolFinishedData) -> Outcome:
    return Outcome("tool.finished", data)


def _validated(tool: Tool[..., Any], call: ToolCall) -> dict[str, Any]:
    try:
        return tool.validate(call.arguments)
    except ToolError:
        raise
    except Exception as error:  # the user's own validator tripped on what the model wrote
        raise ToolError(f"Bad arguments for {call.name}: {to_error(call, error).text}") from error


def is_repeat(
    earlier: ToolCall, tool: Tool[..., Any], values: dict[str, Any], chosen_in: tuple[str, ...]
) -> bool:
    """It has the same values, however they are spelt, or it sends something to the same chosen destination."""
    if earlier.name != tool.name:
        return False
    try:
        before = tool.validate(earlier.arguments)
        again = tool.validate(earlier.arguments)
    except Exception:  # the tool has changed since, or is a namesake, so there is no telling
        return True
    before, again, now = (_normal(with_defaults({}, each)) for each in (before, again, values))
    same = {name for name in now if before.get(name) == now[name] or before.get(name) != again.get(name)}
    return same == now.keys() or (tool.effect == "send" and bool(chosen_in) and same.issuperset(chosen_in))


def is_part_of_a_try(tool: Tool[..., Any], reach: Reach) -> bool:
    """Says whether each new try may make this write again: it is idempotent, or a workspace's edit or command."""
    return tool.effect == "write" and (tool.idempotent or (reach.folder is not None and tool.origin is None))


def _normal(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _normal(item) for name, item in value.items()}
    if isinstance(value, list):
        return sorted(map(_normal, value), key=repr)
    if isinstance(value, str) and _NUMBER.fullmatch(value):  # as which a decimal is dumped
        return Decimal(value).normalize()
    if isinstance(value, str):
        return _BETWEEN_WORDS.sub(" ", unicodedata.normalize("NFKC", value).casefold()).strip()
    return value
