"""Keeps what a guard would hide out of a step's events, while the code that called the step still gets it whole."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kajitori.core.events import Event
from kajitori.core.secrets import mask_data
from kajitori.journal.sealing import Unreadable, seal, unseal

if TYPE_CHECKING:
    from kajitori.durable.execution import Execution, Outcome

_FOR_CODE = ("result", "snapshot", "error")


async def concealed(execution: Execution, outcome: Outcome, shown: Any = None) -> Outcome:
    """A step's end as it is journalled. `shown` stands for its result, where the guards have seen that already."""
    whole = {name: outcome.data[name] for name in _FOR_CODE if name in outcome.data}
    if shown is not None:
        visible = {"result": shown}
    elif execution.hide is None or (visible := await execution.hide(whole)) == whole:
        return outcome
    rest = {name: value for name, value in outcome.data.items() if name not in whole}
    token = await seal(mask_data(whole, restorable=True), user_of(execution))
    return outcome._replace(data={**rest, **visible, "concealed": token})


async def revealed(execution: Execution, ended: Event) -> Event:
    """Raises `Unreadable`, unless it is an error, whose handler can do without the values."""
    if "concealed" not in ended.data:
        return ended
    try:
        return replace(
            ended, data={**ended.data, **await unseal(ended.data["concealed"], user_of(execution))}
        )
    except Unreadable:
        if "error" in ended.data:
            return ended
        raise


def user_of(execution: Execution) -> str:
    return str(execution.log.events[0].data["user"])
