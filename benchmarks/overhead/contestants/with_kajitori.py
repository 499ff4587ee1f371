"""The task in kajitori, whose journal and gate are always on."""

import asyncio
from functools import partial
from typing import Any

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.task import lookup, lookup_sync
from kajitori import Agent, Budget, ContextEngine, Tool, tool


def build(
    given: Tool, steps: int, *, prune: bool = False, window: int | None = None, model: str = "scripted"
) -> Agent:
    """Pruning is off unless asked for, so that the server is sent what the others send it."""
    return Agent(
        "overhead",
        model=f"openai-chat/{model}",
        tools=[given],
        budget=Budget(steps=steps + 2),  # the answer, and one call made again after a crash
        use=[ContextEngine(prune=prune, window=window)],
    )


async def answer(agent: Agent, question: str, stream: bool) -> str:
    if not stream:
        return (await agent.run(question)).output
    async for event in agent.stream(question):
        last = event
    return last.data["output"]


def from_options(*, steps: int, effect: str = "read", sync: bool = False, **others: Any) -> Agent:
    return build(tool(effect=effect, name="lookup")(lookup_sync if sync else lookup), steps, **others)


if __name__ == "__main__":
    asyncio.run(jobs.serve(partial(answer, from_options(**jobs.options()))))
