"""The loop asks the model, runs its tool calls and repeats. It learns where it stands from the journal alone."""

from __future__ import annotations

import asyncio
from typing import Any

from kajitori.agent.context import AgentContext, message_data
from kajitori.agent.model_step import ModelStep
from kajitori.agent.output import FINAL_ANSWER
from kajitori.agent.tool_step import ToolStep
from kajitori.core.capability import Screened
from kajitori.core.errors import Blocked, KajitoriError, ToolError
from kajitori.core.labels import Label
from kajitori.core.messages import Message, Text, ToolCall
from kajitori.core.model import Reply
from kajitori.core.prompts import prompt
from kajitori.core.usage import Usage
from kajitori.durable.execution import Ending
from kajitori.durable.keys import BEFORE_RUN, answer_key, before_finish_key, before_model_key, model_call_key
from kajitori.durable.steps import step as recorded_step
from kajitori.journal.sealing import Unreadable
from kajitori.runtime import steering
from kajitori.runtime.admission import lift_hold
from kajitori.runtime.program import to_message

MAX_REJECTIONS = 3
MAX_CONCURRENT_CALLS = 32
_NOT_DONE = object()


async def loop(run: AgentContext) -> Any:
    await lift_hold(run.execution)
    await run.compute_instructions()
    await call_hooks(run, run.hooks.before_run, BEFORE_RUN)
    run.refresh()
    while True:
        if run.turns.pending:
            await run_calls(run)
        elif run.turns.final is None:
            await _ask_model(run)
        elif (output := await _finish(run)) is not _NOT_DONE:
            return output


async def _ask_model(run: AgentContext) -> None:
    key = model_call_key(run.turns.replies + 1)
    await _take_messages(run)
    await _check_progress(run)
    await run.attempt.meter.admit_model_call()
    run.attempt.meter.reserve("steps", [key])
    await call_hooks(run, run.hooks.before_model, before_model_key(key))
    run.refresh()
    if run.asked_for:
        run.attempt.meter.release()  # no model call was needed after all
        await _reply_for_model(run)
    else:
        await run.execution.perform(ModelStep(run, key))


async def _reply_for_model(run: AgentContext) -> None:
    place = next(iter(run.asked_for))
    part, reason = run.asked_for.pop(place)
    if isinstance(part, Text) and run.hooks.after_model:
        with run.execution.scope(place):
            part = Text(await _after_model(run, part.text))
    message = run.with_unique_ids(Message("assistant", (part,)))
    run.log.append("message", place, message_data(message, reason))


async def _after_model(run: AgentContext, text: str) -> str:
    """Calls the hooks in a step, as for a model's reply: a guard may ask a model, which a replay must not do."""

    async def check_answer() -> str:
        reply = Reply(Message("assistant", (Text(text),)), Usage(), "")
        for hook in run.hooks.after_model:
            reply = await hook(run, reply) or reply
        return reply.message.text

    return await recorded_step(check_answer, effect="read", key=text)


async def run_calls(run: AgentContext) -> None:
    """Reads run together, and so do sub-agents. Any other call waits for those before it and holds up the rest."""
    steps = [ToolStep(run, key, call) for key, call in run.turns.pending.items()]
    steps.sort(key=lambda step: step.is_answer)  # an answer is judged once its siblings have run
    batch = steps[:1]
    if not batch[0].is_answer:
        room = await run.attempt.meter.admit_tool_calls(MAX_CONCURRENT_CALLS)
        batch = _together(steps[:room]) or batch
        run.attempt.meter.reserve("tool_calls", [step.key for step in batch])
    if len(batch) == 1:
        await run.execution.perform(batch[0])
    else:
        await asyncio.gather(*map(run.execution.perform, batch))


def _together(steps: list[ToolStep]) -> list[ToolStep]:
    """A read does not join sub-agents that may write, since it may be meant to see what they wrote."""
    if len(steps) == 1:
        return steps
    only_reads, width = steps[0].effect == "read", len(steps)
    batch: list[ToolStep] = []
    delegated = 0
    for step in steps:
        limit = step.tool.width if step.tool else None
        joins = step.effect == "read" if only_reads else limit is not None
        width, delegated = min(width, limit or width), delegated + (limit is not None)
        if step.is_answer or not joins or delegated > width:
            break
        batch.append(step)
    return batch


async def _finish(run: AgentContext) -> Any:
    final, answers = run.turns.final, run.answers
    assert final is not None
    if not isinstance(final, ToolCall) and final.get("stop") == "length":
        if run.turns.replies > run.replies_at_start:
            reason = (
                "The reply was cut off at the output limit. Raise max_output_tokens, or resume to try again."
            )
            await run.execution.end(Ending("stopped", reason, "length"))
        run.say(prompt(__file__, "cut"), "cut", reopens=True)
        return _NOT_DONE
    try:
        if answers:
            output = answers.value(final, answer_key(run.turns.turn))
        else:
            output = None if isinstance(final, ToolCall) else Message.from_data(final["message"]).text
    except ToolError as error:
        text = prompt(__file__, "untyped answer", problem=error, tool=FINAL_ANSWER)
        run.say(text, "invalid answer", reopens=True)
        return _NOT_DONE
    try:
        with run.execution.scope(before_finish_key(run.turns.turn)):
            for hook in run.hooks.before_finish:
                output = output if (changed := await hook(run, output)) is None else changed
    except ToolError as error:
        run.say(str(error), "sent back", reopens=True)
        return _NOT_DONE
    if await run.log.seal():
        return output
    await _take_messages(run)
    return _NOT_DONE


async def _check_progress(run: AgentContext) -> None:
    loops = run.turns.loops
    if loops.verdict == "stop":
        reason = f"The model kept calling {loops.name} with the same arguments and getting the same result."
        await run.execution.end(Ending("stopped", reason, "loop"))
    if loops.verdict == "nudge":
        run.say(prompt(__file__, "repeating", name=loops.name), "repeating")
    if run.turns.rejections > MAX_REJECTIONS:
        raise KajitoriError(
            f"The model gave {run.turns.rejections} invalid answers in a row. "
            f"It was last told: {run.projection.messages[-1].text}"
        )


async def call_hooks(run: AgentContext, hooks: list[Any], place: str) -> None:
    if hooks:
        with run.execution.scope(place):
            for hook in hooks:
                await hook(run)


async def _take_messages(run: AgentContext) -> None:
    for command in [command for command in run.log.inbox.values() if command.kind == "message"]:
        try:
            screened = await _screened_message(run, await steering.opened(command.data))
        except (Blocked, Unreadable) as refusal:
            run.log.append("notice", "", {"text": str(refusal), "warning": True, "command": command.id})
            continue
        for text in screened.notices:
            run.notice(text)
        steering.issue_placeholders(run.attempt, "", screened.message.text)
        labels = [Label("user").to_data(), *(label.to_data() for label in screened.labels)]
        labels += command.data.get("labels", ())
        data = message_data(screened.message, "sent")
        run.log.append("message", "", {**data, "labels": labels, "reopens": True, "command": command.id})


async def _screened_message(run: AgentContext, data: dict[str, Any]) -> Screened:
    message = to_message(data["text"])
    if run.is_replay:
        return Screened(message)
    if "notices" in data:  # the agent's own hooks have seen it
        screened = Screened(message, data["notices"])
    else:
        screened = await run.agent.screen(message, run.user)
    for guards in run.inherited:
        found = await guards.screen_message(screened.message, run.user)
        screened = Screened(
            found.message, [*screened.notices, *found.notices], [*screened.labels, *found.labels]
        )
    return screened
