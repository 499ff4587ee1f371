"""This file is checked and never run. A type checker must flag the lines marked BUG, and no others."""

import functools
from dataclasses import dataclass
from typing import assert_type

from kajitori import Agent, Budget, Journal, Runtime, ToolContext, Workflow, tool, workflow


@dataclass
class Shop:
    name: str


@dataclass
class Refund:
    yen: int


@dataclass
class Escalation:
    team: str


@tool(effect="read")
def stock(ctx: ToolContext[Shop], sku: str) -> str:
    return ctx.deps.name


@tool
def note(text: str) -> None: ...


def plain(amount: int) -> int:
    return amount


@workflow
async def total(prices: list[int], tax: float = 0.1) -> int:
    return sum(prices)


@workflow(budget=Budget(steps=5))
async def greet(name: str) -> str:
    return name


async def agents() -> None:
    assert_type((await Agent().run("hi", deps=object())).output, str)
    assert_type((await Agent(output=Refund | Escalation).run("hi")).output, Refund | Escalation)
    assert_type((await Agent(output=list[Refund], tools=[note, plain]).run("hi")).output, list[Refund])
    assert_type((await Agent(tools=[functools.partial(plain, 1)]).run("hi")).output, str)
    clerk = Agent(tools=[stock], output=Refund)
    await clerk.run("hi", deps=Shop("Kobe"), user="aiko")
    await clerk.run("hi", deps="Kobe")  # BUG
    await clerk.resume("id", "approve", deps=3)  # BUG
    await clerk.resume("id", "yes")  # BUG
    await clerk.run("hi", usr="aiko")  # BUG
    several: Agent[str, Shop] = Agent(tools=[stock, note, plain])
    several.run_sync("hi", deps=Refund(1))  # BUG
    older: Agent[Refund] = clerk
    assert_type((await Runtime(Journal()).run(older, "hi")).output, Refund)


async def workflows() -> None:
    assert_type(await total([1], tax=0.08), int)
    assert_type((await total.run([1], user="aiko")).output, int)
    assert_type(greet.run_sync("Aiko", id="one", budget=Budget()).output, str)
    assert_type((await (await greet.start(name="Aiko")).wait()).output, str)
    await total("12")  # BUG
    await total.run([1], taks=0.08)  # BUG
    greet.run_sync()  # BUG
    await greet.with_options(user="aiko").run(5)  # BUG
    older: Workflow[int] = total
    await older.run([1])


async def events() -> None:
    async for event in Agent().stream("hi"):
        if event.kind == "tool.finished":
            assert_type(event.data["text"], str)
            print(event.data["result"])  # BUG
        elif event.kind == "run.stopped":
            print(event.data["cause"] + 1)  # BUG
