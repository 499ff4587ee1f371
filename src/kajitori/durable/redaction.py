"""This module keeps what a guard hides out of the journal, while the code that needs it still gets it whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, cast

from kajitori.core.events import creation
from kajitori.core.secrets import mask_data
from kajitori.journal.sealing import Unreadable, seal, unseal

if TYPE_CHECKING:
    from kajitori.durable.execution import Execution, Outcome
    from kajitori.events import EndData, EndEvent

_FOR_CODE = ("result", "snapshot", "error")
_given: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("kajitori_stand_ins", default=())


async def concealed(execution: Execution, outcome: Outcome, shown: Any = None) -> Outcome:
    """Returns a step's end as it is journalled. `shown` stands for a result that the guards have seen already."""
    data: Mapping[str, Any] = outcome.data
    whole = {name: data[name] for name in _FOR_CODE if name in data}
    if shown is not None:
        visible = {"result": shown}
    elif execution.hide is None or (visible := await execution.hide(whole)) == whole:
        return outcome
    rest = {name: value for name, value in data.items() if name not in whole}
    token = await seal(mask_data(whole, restorable=True), user_of(execution))
    return outcome._replace(data=cast("EndData", {**rest, **visible, "concealed": token}))


async def revealed(execution: Execution, ended: EndEvent) -> EndEvent:
    """Returns a step's end unsealed. Raises `Unreadable` only for a result: an error's handler can do without."""
    if "concealed" not in ended.data:
        return ended
    try:
        whole: Any = {**ended.data, **await unseal(ended.data["concealed"], user_of(execution))}
        return replace(ended, data=whole)
    except Unreadable:
        if "error" in ended.data:
            return ended
        raise


def user_of(execution: Execution) -> str:
    return creation(execution.log.events)["user"]


class Typed(TypedDict):
    """This is an answer or the arguments of an edit, which a guard has changed."""

    step: str
    screened: Any
    sealed: str
    in_tool: bool  # or else for a workflow, whose steps and output would journal the real value


async def as_typed(execution: Execution, typed: Typed) -> Any:
    return await unseal(typed["sealed"], user_of(execution))


def remember_placeholders(real: Any, screened: Any) -> None:
    """Remembers, in this task and those made from it, that each `screened` string stands for its `real` counterpart."""
    if isinstance(real, str) and isinstance(screened, str) and real and real != screened:
        pairs = {**dict(_given.get()), real: screened}
        _given.set(tuple(sorted(pairs.items(), key=lambda pair: -len(pair[0]))))
    elif isinstance(real, Mapping) and isinstance(screened, Mapping):
        remember_placeholders(list(real.values()), [screened.get(name) for name in real])
    elif isinstance(real, list) and isinstance(screened, list):
        for pair in zip(real, screened, strict=False):
            remember_placeholders(*pair)


@contextmanager
def marking(values: Mapping[str, str]) -> Iterator[None]:
    """Lets a mark such as `[NAME]` stand for each of these values, which are given by placeholder."""
    token = _given.set(_given.get())
    remember_placeholders(list(values.values()), [f"[{name[1:].rpartition('_')[0]}]" for name in values])
    try:
        yield
    finally:
        _given.reset(token)


def forget_placeholders() -> None:
    """Forgets the remembered values, when a task goes on to its next call."""
    _given.set(())


def with_placeholders(text: str) -> str:
    for real, screened in _given.get():
        text = text.replace(real, screened)
    return text
