"""This module puts remembered text into a run: once, as a recorded step, inside a tag that it cannot close."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import Any

from kajitori.core.capability import RunContext
from kajitori.core.labels import Label
from kajitori.core.tools import Labelled
from kajitori.durable.steps import step

_OWN_TAG = re.compile(r"<(?=\s*/?\s*(?:working_memory|recalled|observations|transcript)\b)", re.IGNORECASE)


async def once(ctx: RunContext, key: str, show: Callable[[], Awaitable[Label | None]]) -> None:
    """Shows it in a step, so that a resume or a replay has what `show` first added, whatever is remembered since."""

    async def memory() -> Any:
        # On the step too: the label must outlast the text, which is erased with the run that it came from.
        return Labelled(None, label) if (label := await show()) else None

    await step(memory, effect="read", key=key)


def tagged(tag: str, text: str, name: str = "") -> str:
    return f"{opening(tag, name)}\n{defused(text)}\n</{tag}>"


def opening(tag: str, name: str = "") -> str:
    return f'<{tag} name="{name}">' if name else f"<{tag}>"


def defused(text: str) -> str:
    return _OWN_TAG.sub("&lt;", text)
