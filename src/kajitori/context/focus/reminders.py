"""`Reminders` says a long run's goal again at the end of the context, where a model attends most."""

from __future__ import annotations

from kajitori.context.focus.plan import current_plan
from kajitori.context.focus.restating import bounded, derived_label
from kajitori.context.guidance.markup import escape
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.core.prompts import prompt

_GOAL_TOKENS = 200
_LAST = "reminders.last"


class Reminders(Capability):
    """Restates the run's input, and the current step of its `Plan`, after each `every` replies of the model."""

    def __init__(self, every: int = 15) -> None:
        if not isinstance(every, int) or every < 1:
            raise UsageError(f"every= is a number of model replies, 1 or more; got {every!r}.")
        self._every = every

    async def before_model(self, ctx: RunContext) -> None:
        # `add` alone would not do: by the time that a run resumes, its plan may be at another step.
        place = [ctx.run_id, ctx.turn]
        if not ctx.turn or ctx.turn % self._every or ctx.notes.get(_LAST) == place:
            return
        goal, plan = ctx.input.text.strip(), current_plan(ctx)
        parts = [prompt(__file__, "reminder", goal=escape(bounded(goal, _GOAL_TOKENS)))] if goal else []
        if plan.open:
            number = plan.open[0]
            title = escape(plan.steps[number - 1].title)
            parts.append(prompt(__file__, "reminder step", number=number, total=len(plan.steps), title=title))
        if parts:
            ctx.add(
                "\n".join(parts),
                reason="reminder",
                purpose="reminder",
                label=derived_label("reminder", ctx.labels),
            )
            ctx.note(_LAST, place)
