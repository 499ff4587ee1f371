"""This file is checked and never run. A type checker must flag the lines marked BUG, and no others."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Literal, TypeVar, assert_type

from kajitori import ask_person, step, tool

T = TypeVar("T")


def price(sku: str, count: int = 1) -> int:
    return count


async def send(to: str, body: str, *, urgent: bool = False) -> str:
    return body


def post(*, payload: dict[str, Any]) -> int:
    return 1


async def store(payload: dict[str, Any]) -> int:
    return 1


async def fetch(url: str) -> Any:
    return url


def total(*amounts: float) -> float:
    return sum(amounts)


def mean(amounts: list[float]) -> float:
    return 1


def first(items: list[T]) -> T:
    return items[0]


def choose(mode: Literal["a", "b"], limit: int | None, tags: list[str]) -> bool:
    return True


@tool(effect="read")
def look(order: str) -> str:
    """Looks an order up."""
    return order


async def valid(
    payload: dict[str, Any],
    later: Callable[[str], Awaitable[int]],
    key: str | None,
    effect: Literal["read"] | None,
) -> None:
    assert_type(await step(price, "x"), int)
    assert_type(await step(price, sku="x", count=2), int)
    assert_type(await step(send, "a", body="b", urgent=True), str)
    assert_type(await step(price, "x", effect="read"), int)
    assert_type(await step(price, "x", 2, key=1, retries=2, retry_wait=0.1), int)
    assert_type(await step(send, "a", "b", effect="send", timeout=5, reconcile=send), str)
    assert_type(await step(send, "a", "b", urgent=True, effect="send"), str)
    assert_type(await step(send, "a", body="b", effect="send", key="k"), str)
    assert_type(await step(send, to="a", body="b", timeout=5), str)
    assert_type(await step(send, to="a", body="b", key=key), str)
    assert_type(await step(send, "a", body="b", idempotent=True), str)
    assert_type(await step(price, sku="x", retries=1, retry_wait=2), int)
    assert_type(await step(post, payload=payload, effect="send"), int)
    assert_type(await step(store, payload), int)
    assert_type(await step(store, payload, effect="send"), int)
    assert_type(await step(total, 1, 2.5, 3, 4, effect="read"), float)
    assert_type(await step(choose, "a", None, ["x"], effect="read"), bool)
    assert_type(await step(look, "1"), str)
    assert_type(await step(look, "1", key="k"), str)
    assert_type(await step(later, "x", effect="read"), int)
    assert_type(await step(lambda: price("x"), returns=int), int)
    assert_type(await step(lambda: send("a", "b"), effect="send"), str)
    assert_type(await step(functools.partial(send, "a"), "b", effect="send"), str)
    assert_type(await asyncio.create_task(step(send, "a", "b")), str)
    assert_type(await asyncio.gather(*(step(price, sku, effect="read") for sku in "ab")), list[int])
    (await step(fetch, "x")).anything()
    (await step(fetch, "x", effect="read")).anything()
    (await step(fetch, url="x")).anything()
    (await step(fetch, "x", key=1)).anything()
    (await step(fetch, url="x", effect="read")).anything()
    assert_type(key or await step(send, "a", "b", effect="send"), str)
    assert_type(await step(mean, [1], effect="read"), float)
    await step(first, [1], effect="read")
    await step(abs, -1, effect="read")
    await step(price, "x", effect=effect)
    await step(lambda sku: price(sku), "x", key=1)
    await step(lambda sku: price(sku), "x", effect="read")
    await step(lambda sku: price(sku), "x")
    await step(choose, "a", None, ["x"], key=1)
    assert_type(await ask_person("Why?"), str)
    assert_type(await ask_person("Go on?", bool, expires=60), bool)
    assert_type(await ask_person("Which?", list[int]), list[int])
    await ask_person("Which?", Literal["a", "b"])
    await ask_person("How many?", int | None)


async def mistaken() -> None:
    wrong = await step(price, 123)  # BUG
    wrong.upper()  # BUG
    await step(price)  # BUG
    await step(price, skuu="x")  # BUG
    await step(send, "a", bodyy="b")  # BUG
    (await step(price, "x")).upper()  # BUG
    (await step(send, "a", "b", effect="send")).bit_length()  # BUG
    await step(price, 123, effect="read")  # BUG
    await step(price, 123, key="k")  # BUG
    await step(price, 123, timeout=5)  # BUG
    await step(price, 123, count=2, effect="read")  # BUG
    await step(send, "a", 2, effect="send", timeout=5)  # BUG
    await step(choose, "a", 1, "tag", effect="read")  # BUG
    await step(look, 1)  # BUG
    await step(price, "x", effect="reed", key="k")  # BUG
    await step(price, "x", effect="read", timeout=timedelta(1))  # BUG
    await step(price("x"))  # BUG
    (await ask_person("Go on?", bool)).upper()  # BUG
