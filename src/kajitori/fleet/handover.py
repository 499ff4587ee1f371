"""Stops a run where another worker can go on with it, leaving no outcome unknown."""

from __future__ import annotations

from kajitori.agent.station import HANDOVER
from kajitori.durable.execution import Execution
from kajitori.runtime.attempt import Attempt


def hand_over(attempt: Attempt) -> None:
    """At the first moment when no effect is under way. A model call is dropped, and made again elsewhere.

    Halting at once would spare an effect too, but not one that has steps or sub-agents still to come inside it.
    """

    def look(_: object = None) -> None:
        if not _is_in_an_effect(attempt.execution):
            attempt.execution.halt(HANDOVER)

    attempt.log.listeners.append(look)
    look()


def _is_in_an_effect(execution: Execution) -> bool:
    steps = execution.recorded.steps
    return any(
        scope.acting and scope.key in steps and steps[scope.key].unknown
        for scope in execution.root.descendants()
    ) or any(map(_is_in_an_effect, execution.children))
