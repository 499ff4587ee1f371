"""A person's answer on its way to the code that asked, which may get what a guard keeps out of the journal."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic_core import from_json

from kajitori.core.events import Decision
from kajitori.core.typed import Codec
from kajitori.durable.concealing import concealed, user_of
from kajitori.durable.execution import Outcome
from kajitori.durable.function_step import FunctionStep
from kajitori.journal.sealing import unseal

if TYPE_CHECKING:
    from kajitori.durable.execution import Execution

TYPED = ".typed"
"""Follows the id of a pause, in the key of a recorded `Typed`."""


class Typed(TypedDict):
    """An answer or the arguments of an edit, which a guard has changed."""

    step: str
    screened: Any
    sealed: str
    in_tool: bool
    """Otherwise it is for a workflow, whose steps and output would journal the real value."""


class Question(FunctionStep):
    _shown: Any = None

    async def accepted(self, decision: Decision, codec: Codec) -> Any:
        """The answer, for the step's function to return. Raises `ValueError` if it does not fit."""
        typed: Typed | None = self.execution.recorded.values.get(f"{decision.pause}{TYPED}")
        if typed is None:
            return _decoded(codec, decision.result)
        if not typed["in_tool"]:
            with contextlib.suppress(ValueError):  # its type may have no room for a placeholder
                return _decoded(codec, decision.result)
        try:
            answer = _decoded(codec, await as_typed(self.execution, typed))
        except ValueError:  # whose words would quote the real value
            raise ValueError(f"{decision.result!r} is not of the type that was asked for.") from None
        self._shown = decision.result
        return answer

    async def _concealed(self, outcome: Outcome) -> Outcome:
        return await concealed(self.execution, outcome, self._shown if "result" in outcome.data else None)


async def as_typed(execution: Execution, typed: Typed) -> Any:
    return await unseal(typed["sealed"], user_of(execution))


def _decoded(codec: Codec, given: Any) -> Any:
    """What was typed at a terminal is text, and may be JSON."""
    try:
        return codec.decode(codec.accept(given))
    except ValueError:
        with contextlib.suppress(ValueError):
            if isinstance(given, str):
                return codec.decode(codec.accept(from_json(given)))
        raise
