"""The local model through kajitori, beside the same loaded runtime asked directly."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from itertools import pairwise
from typing import Any
from unittest import mock

from benchmarks.command import Figures
from benchmarks.overhead.arena import Arena, Invalid
from benchmarks.overhead.samples import Sizes, interleaved, ratio, spread
from kajitori import Agent, Budget, ModelSettings, runs, tool
from kajitori.core import paths
from kajitori.models.local import runtime, weights

HUNT = "Find the coin. Open box 1 first."
STORY = "Without opening any box, tell a long story about the sea."
BOXES = {1: "No coin. Now open box 7.", 7: "No coin. Now open box 4.", 4: "The coin is here."}


@tool(effect="read")
def open_box(number: int) -> str:
    """Open a box."""
    return BOXES.get(number, "No coin. Now open box 1.")


def measure(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    if not runtime.is_installed():
        return {"local_skipped": "xllamacpp is not installed"}
    if not weights.DEFAULT.path.exists():
        return {"local_skipped": "the model is not downloaded: run `python -m kajitori.models.local`"}
    variables = arena.variables(arena.new_home()) | {"KAJITORI_CACHE": str(paths.cache())}
    with mock.patch.dict(os.environ, variables, clear=True):
        try:
            return asyncio.run(_measure(sizes.local_tokens, repeats))
        finally:
            runtime.stop_all()


async def _measure(tokens: int, repeats: int) -> Figures:
    server = await runtime.start(weights.DEFAULT.path)
    return await _rereading(server) | await _speed(server, tokens, repeats)


async def _rereading(server: runtime.Runtime) -> Figures:
    counts: list[dict[str, int]] = []
    stream = server.stream

    async def tapped(body: bytes) -> AsyncIterator[dict[str, Any]]:
        async with contextlib.aclosing(stream(body)) as events:
            async for event in events:
                if event.get("stop"):
                    counts.append(event["timings"])
                yield event

    settings = ModelSettings(max_output_tokens=60)
    agent = Agent("hunt", model="local", tools=[open_box], settings=settings, budget=Budget(steps=5))
    with mock.patch.object(server, "stream", tapped):
        run = await agent.run(HUNT)
    epochs = sum(event.kind == "epoch" for event in await runs.events(run.id))
    if run.usage.tool_calls < 2 or epochs != 1:
        raise Invalid(
            f"The local run has {run.usage.tool_calls} tool calls and {epochs} epochs. "
            "The measure needs several calls in one epoch."
        )
    return {"local_steps": run.usage.steps, "local_tool_calls": run.usage.tool_calls} | reread(counts)


def reread(counts: list[dict[str, int]]) -> Figures:
    """From the runtime's counts for each request: `cache_n` reused, `prompt_n` evaluated, `predicted_n` written.

    Each prompt starts with the one before, so whatever of that was not reused has been evaluated again.
    """
    prompt = reply = 0
    for before, after in pairwise(counts):
        had = before["cache_n"] + before["prompt_n"]
        prompt += max(had - after["cache_n"], 0)
        # The last token of a reply is written but never evaluated.
        reply += max(had + before["predicted_n"] - 1 - max(after["cache_n"], had), 0)
    evaluated = sum(count["prompt_n"] for count in counts)
    return {
        "local_prompt_tokens_evaluated": evaluated,
        "local_prompt_tokens_reused": sum(count["cache_n"] for count in counts),
        "local_prompt_tokens_evaluated_twice": prompt,
        "local_share_evaluated_twice": prompt / evaluated,
        "local_reply_tokens_evaluated_again": reply,
    }


async def _speed(server: runtime.Runtime, tokens: int, repeats: int) -> Figures:
    """A tool is on offer, so kajitori pays for its grammar, as well as for streaming and the journal."""
    settings = ModelSettings(max_output_tokens=tokens)
    agent = Agent("story", model="local", tools=[open_box], settings=settings, budget=Budget(steps=1))
    first = await agent.run(STORY)  # leaves the prompt in the runtime's cache, for both
    prompt = json.loads(await runs.request(first.id, 1))["prompt"]

    async def kajitori() -> int:
        return (await agent.run(STORY)).usage.output_tokens

    async def bare() -> int:
        request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "cache_prompt": True}
        return (await server.post("/completion", request))["tokens_predicted"]

    cases, rates = {"kajitori": kajitori, "bare": bare}, defaultdict(list)
    for name in interleaved(cases, repeats):
        began = time.perf_counter()
        if (written := await cases[name]()) != tokens:
            raise Invalid(f"{name} did not do the same work: it wrote {written} tokens, not {tokens}.")
        rates[name].append(tokens / (time.perf_counter() - began))
    return (
        {"local_tokens": tokens, "local_repeats": repeats}
        | spread("local_kajitori_tokens_per_second", rates["kajitori"])
        | spread("local_bare_tokens_per_second", rates["bare"])
        | ratio("local_ratio_to_bare", rates["kajitori"], rates["bare"])
    )
