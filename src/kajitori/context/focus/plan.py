"""This module keeps a long run's task in the model's view.

With `Plan`, the model numbers its steps before it acts, and marks them as it goes. `Reminders` says the goal again
at the end of the context, where a model attends most.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from kajitori.context.focus import checklist
from kajitori.context.focus.checklist import Checklist, Step
from kajitori.context.focus.plan_file import Edit, read_plan_file, write_plan_file
from kajitori.context.guidance.markup import escape
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import StepFailed, ToolError, UsageError
from kajitori.core.labels import Label, Sensitivity
from kajitori.core.messages import ToolCall, ToolResult
from kajitori.core.prompts import prompt
from kajitori.core.text import fitting
from kajitori.core.tools import Tool
from kajitori.durable.steps import step
from kajitori.tools.define import tool
from kajitori.tools.toolset import KeepsNames

_TITLES_SHOWN = 30
_DONE_SHOWN = 5  # of a plan that is too long to show whole
_DETAILS_TOKENS = 1_500
_STATE, _SENT_BACK, _STOPS = "plan", "plan.sent_back", "plan.stops"
_GOAL_TOKENS = 200
_LAST_REMINDER = "reminders.last"


@dataclass(frozen=True, slots=True)
class _State:
    plan: Checklist = field(default_factory=Checklist)
    digest: str = ""  # of the file, as the run last saw it
    edited: bool = False  # the file has held text that the run did not write

    @classmethod
    def from_data(cls, data: dict[str, Any] | None) -> _State:
        if data is None:
            return cls()
        steps = tuple(Step(**each) for each in data["plan"]["steps"])
        return cls(Checklist(steps, data["plan"]["details"]), data["digest"], data["edited"])


class Plan(KeepsNames):
    """Gives an agent `set_plan` and `finish_step`, and refuses its other tool calls until it has a plan.

    Args:
        file: Also keep the plan in this Markdown file. Checkboxes that are already there are the plan.
    """

    def __init__(self, file: str | os.PathLike[str] | None = None) -> None:
        self._file = None if file is None else os.path.abspath(os.path.expanduser(file))
        # As writes they run alone, so a read in the same reply comes wholly before or after them.
        description = prompt(__file__, "set_plan with a file" if self._file else "set_plan")
        self._set = tool(name="set_plan", description=description, idempotent=True, keeps_placeholders=True)(
            _set_plan
        )
        self._finish = tool(name="finish_step", idempotent=True, keeps_placeholders=True)(_finish_step)
        self.named_tools = (self._set, self._finish)

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self.named_tools

    def instructions(self, ctx: RunContext) -> str:
        return prompt(__file__, "planning")

    async def before_model(self, ctx: RunContext) -> None:
        if ctx.turn and not self._file:
            return
        before = _state(ctx)
        after = await self._reread(ctx, self._file, before) if self._file else before
        if not after.plan.open and not (ctx.turn and before.plan.steps):
            after = replace(after, plan=Checklist())  # it was finished before this run began
        if not ctx.turn and ctx.notes.get(_SENT_BACK):
            ctx.note(_SENT_BACK, None)
        if after != before:
            self._show(ctx, before, after)
            ctx.note(_STATE, {"now": asdict(after)})

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> None:
        # A call before the first reply is not the model's: a capability made it.
        if ctx.turn and call.name != self._set.name and not _state(ctx).plan.steps:
            raise ToolError(prompt(__file__, "plan first", name=call.name))

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        if result.is_error or call.name not in (self._set.name, self._finish.name):
            return None
        # After a crash this runs again, and must start from where it started the first time.
        noted = ctx.notes.get(_STATE, {})
        is_repeat = noted.get("call") == call.id
        before = _State.from_data(noted.get("before" if is_repeat else "now"))
        try:
            after = await self._apply(self._edit(call, before.plan), before)
        except ToolError as error:
            return replace(result, text=str(error), is_error=True)
        if not is_repeat:
            self._show(ctx, before, after)
            ctx.note(_STATE, {"now": asdict(after), "call": call.id, "before": asdict(before)})
        return replace(result, text=f"{result.text} Steps left: {len(after.plan.open)}.")

    async def before_finish(self, ctx: RunContext, output: Any) -> None:
        numbers = _state(ctx).plan.open
        if numbers and ctx.notes.get(_SENT_BACK) in (None, ctx.turn):
            ctx.note(_SENT_BACK, ctx.turn)
            raise ToolError(prompt(__file__, "steps open", numbers=", ".join(map(str, numbers))))

    def _edit(self, call: ToolCall, plan: Checklist) -> Edit:
        if call.name == self._set.name:
            steps = self._set.validate(call.arguments)["steps"]
            # Only a file has room for details.
            return Edit(
                tuple(each if self._file else " ".join(each.split()) for each in steps), not plan.steps
            )
        number = self._finish.validate(call.arguments)["number"]
        if not 1 <= number <= len(plan.steps):
            raise ToolError(f"The steps are numbered from 1 to {len(plan.steps)}.")
        *earlier, title = (each.title for each in plan.steps[:number])
        return Edit(tick=(title, earlier.count(title)))

    async def _apply(self, edit: Edit, state: _State) -> _State:
        if not self._file:
            return _State(checklist.read(edit.apply(state.plan.to_markdown())))
        try:
            found = await step(write_plan_file, self._file, state.digest, edit, idempotent=True, key="plan")
        except StepFailed as refusal:
            raise ToolError(f"The plan file was not changed. {refusal}") from None
        if found.plan is None:
            raise ToolError(f"The plan file was not changed. {found.problem}")
        return _State(found.plan, found.digest, state.edited or found.edited)

    async def _reread(self, ctx: RunContext, file: str, state: _State) -> _State:
        # With a new key after each stop, resuming reads the mended file and not the recorded problem.
        stops = ctx.notes.get(_STOPS, 0)
        found = await step(read_plan_file, file, state.digest, effect="read", key=stops)
        if found.problem:
            ctx.note(_STOPS, stops + 1)
            ctx.stop(f"The plan file {file} cannot be used. {found.problem} Mend it, then resume the run.")
        return state if found.plan is None else _State(found.plan, found.digest, edited=True)

    def _show(self, ctx: RunContext, before: _State, after: _State) -> None:
        if after.plan == before.plan:
            return
        file = [Label(f"plan:{self._file}", trust="untrusted")] if after.edited else []
        label = _derived_label(file[0].source if file else "plan", [*ctx.labels, *file])
        tokens = min(_DETAILS_TOKENS, ctx.profile.result_tokens)
        ctx.add(_view(after.plan, tokens), reason="plan", label=label, pin="plan")
        if (progress := _progress(after.plan)) and progress != _progress(before.plan):
            ctx.notice(progress)


class Reminders(Capability):
    """Restates the run's input, and the current step of its `Plan`, after each `every` replies of the model."""

    def __init__(self, every: int = 15) -> None:
        if not isinstance(every, int) or every < 1:
            raise UsageError(f"every= is a number of model replies, 1 or more; got {every!r}.")
        self._every = every

    async def before_model(self, ctx: RunContext) -> None:
        # `add` alone would not do: by the time that a run resumes, its plan may be at another step.
        place = [ctx.run_id, ctx.turn]
        if not ctx.turn or ctx.turn % self._every or ctx.notes.get(_LAST_REMINDER) == place:
            return
        goal, plan = ctx.input.text.strip(), _state(ctx).plan
        parts = [prompt(__file__, "reminder", goal=escape(_bounded(goal, _GOAL_TOKENS)))] if goal else []
        if plan.open:
            number = plan.open[0]
            title = escape(plan.steps[number - 1].title)
            parts.append(prompt(__file__, "reminder step", number=number, total=len(plan.steps), title=title))
        if parts:
            label = _derived_label("reminder", ctx.labels)
            ctx.add("\n".join(parts), reason="reminder", purpose="reminder", label=label)
            ctx.note(_LAST_REMINDER, place)


async def _set_plan(steps: list[str]) -> str:
    return "The plan is set."  # by `after_tool`, since a tool cannot reach the run's notes


async def _finish_step(number: int) -> str:
    """Mark a step as done."""
    return f"Step {number} is done."


def _state(ctx: RunContext) -> _State:
    return _State.from_data(ctx.notes.get(_STATE, {}).get("now"))


def _progress(plan: Checklist) -> str:
    total = len(plan.steps)
    if not plan.open:
        return f"[Done {total}/{total}]" if total else ""
    return f"[Step {plan.open[0]}/{total}] {plan.steps[plan.open[0] - 1].title}"


def _view(plan: Checklist, details_tokens: int) -> str:
    if not (total := len(plan.steps)):
        return prompt(__file__, "no plan")
    number = plan.open[0] if plan.open else total
    start = max(0, min(number - 1 - _DONE_SHOWN, total - _TITLES_SHOWN))
    lines, phase = ["…"] if start else [], ""
    for each, shown in enumerate(plan.steps[start : start + _TITLES_SHOWN], start + 1):
        if shown.phase != phase:
            lines.append(f"# {(phase := shown.phase)}")
        lines.append(f"{each}. [{'x' if shown.done else ' '}] {shown.title}")
    if start + _TITLES_SHOWN < total:
        lines.append("…")
    now = prompt(__file__, "now", number=number, total=total) if plan.open else prompt(__file__, "all done")
    if plan.details:
        details = escape(_bounded(plan.details, details_tokens))
        now = f"{prompt(__file__, 'details', number=number, details=details)}\n{now}"
    return prompt(__file__, "plan", steps=escape("\n".join(lines)), now=now)


def _bounded(text: str, tokens: int) -> str:
    """Returns the start and the end of a long text, where the request tends to be."""
    if fitting(text, tokens) == len(text):
        return text
    half = tokens // 2
    end = len(text) - fitting(text[: -half * 4 : -1], half)
    return f"{text[: fitting(text, half)]}\n[…]\n{text[end:]}"


def _derived_label(source: str, read: Sequence[Label]) -> Label:
    """Returns the worst of the labels that a model has read, since its words may repeat any of it."""
    untrusted = any(label.trust == "untrusted" for label in read)
    sensitivity = max({label.sensitivity for label in read}, key=get_args(Sensitivity).index)
    return Label(source, "untrusted" if untrusted else "trusted", sensitivity)
