"""A tool call as a step, in its fixed order: hooks rewrite, validate, gate, restore placeholders, execute."""

from __future__ import annotations

import asyncio
from typing import Any

from pydantic_core import from_json

from kajitori.agent.admission import refusal
from kajitori.agent.conversation import Conversation
from kajitori.agent.output import FINAL_ANSWER
from kajitori.context.parts import READ_RESULT, holds_a_stub
from kajitori.control.gate import Action
from kajitori.core.causes import is_network_error, is_timeout
from kajitori.core.errors import JournalError, ToolError
from kajitori.core.events import Decision
from kajitori.core.labels import Label
from kajitori.core.messages import ToolCall, ToolResult, part_to_data
from kajitori.core.prompts import prompt
from kajitori.core.text import dump, fitting, mend, shorten
from kajitori.core.tools import Effect, Labelled, Tool, ToolContext
from kajitori.journal.execution import Outcome, Plan
from kajitori.journal.scope import current
from kajitori.tools.results import to_error, to_result

RETRY_WAITS = (0.25, 1.0)


class ToolStep:
    def __init__(self, run: Conversation, key: str, call: ToolCall) -> None:
        self.run, self.key, self.call = run, key, call
        self.tool = run.toolset.by_name.get(call.name)
        self.effect: Effect = self.tool.effect if self.tool else "read"
        self.repeatable = self.tool.repeatable if self.tool else True
        self.is_own = call.name in run.toolset.own
        self.is_answer = self.is_own and call.name == FINAL_ANSWER

    async def begin(self) -> Plan | Outcome:
        try:
            tool, call, arguments = await self._admit()
        except ToolError as error:
            return self._outcome(to_error(self.call, error))
        data = {"id": call.id, "name": call.name, "arguments": call.arguments}
        return Plan("tool.started", data, lambda: self._work(tool, call, arguments))

    def settle(self, decision: Decision) -> Outcome:
        text = prompt(__file__, decision.choice, note=decision.note).strip()
        if decision.result is not None:
            text += f"\n{to_result(self.call, decision.result).text}"
        return self._outcome(ToolResult(self.call.id, self.call.name, text, (), decision.choice == "failed"))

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
        call = await self._rewritten(run.hooks.before_tool, call)
        arguments = _validated(tool, call)
        action = Action(tool.name, call.arguments, tool.effect, run.runner.state.labels, tool.destination)
        if reason := await refusal(run.execution, run.agent._gate, self.key, action, self._doubt()):
            raise ToolError(reason)
        restored = await self._rewritten(run.hooks.restore, call)
        if restored is not call:
            try:
                arguments = _validated(tool, restored)
            except ToolError:  # whose words would quote the real values
                raise ToolError("The arguments are invalid once their placeholders are restored.") from None
        return tool, call, arguments

    async def _rewritten(self, hooks: list[Any], call: ToolCall) -> ToolCall:
        """A hook changes the arguments. The tool stays the one that the call was scheduled as."""
        for hook in hooks:
            with self.run.execution.scope(f"{hook.__name__}.{hooks.index(hook)}"):
                if changed := await hook(self.run, call):
                    if changed.name != call.name:
                        raise ToolError("A hook tried to turn this call into a call of another tool.")
                    call = ToolCall(call.id, call.name, from_json(dump(changed.arguments)))
        return call

    def _doubt(self) -> str:
        for earlier in self.run.projection.unsettled:
            if (earlier.name, earlier.arguments) == (self.call.name, self.call.arguments):
                return "the same call in an earlier turn has an unknown outcome"
        return ""

    async def _work(self, tool: Tool[..., Any], call: ToolCall, arguments: dict[str, Any]) -> Outcome | None:
        label = tool.label
        try:
            value = await self._execute(tool, arguments)
            if isinstance(value, Labelled):
                value, label = value.value, value.label
            result = to_result(call, value)
        except JournalError:
            raise
        except (Exception, SystemExit) as error:
            if not tool.repeatable and is_timeout(error):
                return None
            result = to_error(call, error)
        if self.is_own:
            return self._outcome(result)
        try:
            for hook in self.run.hooks.after_tool:
                result = await hook(self.run, call, result) or result
        except Exception as error:
            why = str(error) if isinstance(error, ToolError) else f"a hook raised {type(error).__name__}"
            result = to_error(call, f"The tool ran, and its result is withheld: {why}")
        return self._outcome(result, label)

    async def _execute(self, tool: Tool[..., Any], arguments: dict[str, Any]) -> Any:
        waits = list(RETRY_WAITS) if tool.repeatable else []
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
            await asyncio.sleep(waits.pop(0))
            scope = current.get()
            assert scope is not None
            scope.rewind()  # so that steps inside the tool are not done twice

    def _context(self) -> ToolContext[Any]:
        run = self.run
        deps = run.projection if self.is_own else run.deps
        return ToolContext(run.run_id, run.user, run.thread, f"{run.run_id}/{self.key}", deps, run.profile)

    def _outcome(self, result: ToolResult, label: Label | None = None) -> Outcome:
        data = part_to_data(result)
        del data["type"]
        text = mend(result.text)
        data.update(id=self.call.id, name=self.call.name, text=text)
        if label:
            data["labels"] = [label.to_data()]
        if self.is_answer:
            data["answer"] = True
        # Recorded, so that the model is shown the same text whichever model or release resumes the run.
        if not self.is_own and (shown := fitting(text, self.run.profile.result_tokens)) < len(text):
            data["shown"] = shown
        return Outcome("tool.finished", data)


def _validated(tool: Tool[..., Any], call: ToolCall) -> dict[str, Any]:
    try:
        return tool.validate(call.arguments)
    except ToolError:
        raise
    except Exception as error:  # the user's own validator tripped on what the model wrote
        raise ToolError(f"Bad arguments for {call.name}: {to_error(call, error).text}") from error
