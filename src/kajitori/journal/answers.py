"""A person's answer on its way to the code that asked, which may get what a guard keeps out of the journal."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic_core import from_json

from kajitori.core.events import Decision
from kajitori.core.typed import Codec
from kajitori.journal import stand_ins
from kajitori.journal.execution import Outcome
from kajitori.journal.function_step import FunctionStep
from kajitori.journal.sealing import unseal

if TYPE_CHECKING:
    from kajitori.journal.execution import Execution

TYPED = ".typed"
"""Follows the id of a pause, in the key of a recorded `Typed`."""


class Typed(TypedDict):
    """An answer or the arguments of an edit, which a guard has changed."""

    step: str
    screened: Any
    sealed: str
    in_tool: bool
    """Otherwise it is for a workflow, whose steps and output would journal the real value."""


@dataclass(frozen=True, slots=True)
class _Sealed:
    typed: Typed


class Question(FunctionStep):
    """Its function returns what `accepted` does."""

    async def answer(self, codec: Codec) -> Any:
        result, record = await self.result(), self.execution.recorded.steps[self.key]
        if record.ended and (token := record.ended.data.get("sealed")):
            stand_ins.remember(real := await as_typed(self.execution, token), record.ended.data["screened"])
            return _decoded(codec, real)
        return result

    def _finished(self, result: Any) -> Outcome:
        if isinstance(result, _Sealed):
            return Outcome(
                "step.finished", {"sealed": result.typed["sealed"], "screened": result.typed["screened"]}
            )
        return super()._finished(result)


async def accepted(execution: Execution, decision: Decision, codec: Codec) -> Any:
    """Raises `ValueError` if the answer does not fit."""
    typed: Typed | None = execution.recorded.values.get(f"{decision.pause}{TYPED}")
    if typed is None:
        return _decoded(codec, decision.result)
    if not typed["in_tool"]:
        with contextlib.suppress(ValueError):  # its type may have no room for a placeholder
            return _decoded(codec, decision.result)
    try:
        _decoded(codec, await as_typed(execution, typed["sealed"]))
    except ValueError:  # whose words would quote the real value
        raise ValueError(f"{decision.result!r} is not of the type that was asked for.") from None
    return _Sealed(typed)


async def as_typed(execution: Execution, token: str) -> Any:
    return await unseal(token, execution.log.events[0].data["user"])


def _decoded(codec: Codec, given: Any) -> Any:
    """What was typed at a terminal is text, and may be JSON."""
    try:
        return codec.decode(codec.accept(given))
    except ValueError:
        with contextlib.suppress(ValueError):
            if isinstance(given, str):
                return codec.decode(codec.accept(from_json(given)))
        raise
