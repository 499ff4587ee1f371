"""This module offers workflows a bounded parallel map."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from kajitori.core.errors import UsageError

A = TypeVar("A")
T = TypeVar("T")
MAX_LIMIT = 1_000


@dataclass(frozen=True, slots=True)
class Mapped(Generic[T]):
    """`parallel_some` gives the results, and the errors of the items that failed."""

    values: list[T]
    """Of the items that succeeded, in the items' order."""
    errors: dict[int, Exception]
    """Of the others, by the item's index."""


async def parallel(function: Callable[[A], Awaitable[T]], items: Iterable[A], *, limit: int = 8) -> list[T]:
    """Returns `function` of each item, `limit` at a time, in the items' order.

    After a failure no further item starts. Those under way are left to finish, since to cancel an effect makes its
    outcome unknown, and then the failure is raised.
    """
    mapped = await _map(function, list(items), limit, goes_on=False)
    for error in mapped.errors.values():
        raise error
    return mapped.values


async def parallel_some(
    function: Callable[[A], Awaitable[T]], items: Iterable[A], *, limit: int = 8
) -> Mapped[T]:
    """Works like `parallel`, but goes on if some fail. If all do, it raises an `ExceptionGroup` of their errors."""
    mapped = await _map(function, list(items), limit, goes_on=True)
    if mapped.errors and not mapped.values:
        errors = list(mapped.errors.values())
        raise ExceptionGroup(f"All {len(errors)} items failed, the first with {errors[0]!r:.300}", errors)
    return mapped


async def _map(function: Callable[[A], Awaitable[T]], items: list[A], limit: int, goes_on: bool) -> Mapped[T]:
    if not (isinstance(limit, int) and 1 <= limit <= MAX_LIMIT):
        raise UsageError(f"limit is a whole number from 1 to {MAX_LIMIT:,}; got {limit!r}.")
    values: dict[int, T] = {}
    errors: dict[int, Exception] = {}
    waiting = enumerate(items)
    misused: list[object] = []

    async def work() -> None:
        while (goes_on or not errors) and not misused and (numbered := next(waiting, None)):
            try:
                if not inspect.isawaitable(started := function(numbered[1])):
                    return misused.append(function)
                # In a task of its own, which is how a resume knows that nothing dealt with its failure.
                values[numbered[0]] = await asyncio.ensure_future(started)
            except Exception as error:
                errors[numbered[0]] = error
        return None

    await asyncio.gather(*(work() for _ in range(min(limit, len(items)))))
    if misused:
        raise UsageError(
            "A parallel map takes an async function. For a plain one: lambda item: step(function, item)."
        )
    return Mapped([values[index] for index in sorted(values)], dict(sorted(errors.items())))
