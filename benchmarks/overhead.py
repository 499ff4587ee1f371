"""Client CPU per step in a 100-step run: kajitori beside a bare loop with one fsynced commit a step."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from benchmarks import command
from benchmarks.scripted_server import STEPS
from kajitori import Agent, Budget, ContextEngine, Tool, tool

QUESTION = "Look everything up."
RESULT_BYTES = 1_000


def lookup_sync(key: str) -> str:
    """Look a key up."""
    return key.ljust(RESULT_BYTES, "x")


async def lookup(key: str) -> str:
    """Look a key up."""
    return lookup_sync(key)


class Arguments(BaseModel):
    key: str


async def bare_loop(url: str, folder: Path, session: aiohttp.ClientSession, *, stream: bool) -> str:
    """The floor: each message encoded once, arguments validated, and one fsynced commit a step."""
    function = {"name": "lookup", "description": lookup.__doc__, "parameters": Arguments.model_json_schema()}
    head = to_json(
        {"model": "scripted", "stream": stream, "tools": [{"type": "function", "function": function}]}
    )
    messages = [to_json({"role": "user", "content": QUESTION})]
    with closing(sqlite3.connect(folder / "bare.db", isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS steps (reply, result)"
        )
        while True:
            body = head[:-1] + b',"messages":[' + b",".join(messages) + b"]}"
            async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
                reply = (
                    await assembled(response)
                    if stream
                    else from_json(await response.read())["choices"][0]["message"]
                )
            if not reply.get("tool_calls"):
                return str(reply["content"])
            (call,) = reply["tool_calls"]
            result = await lookup(Arguments.model_validate_json(call["function"]["arguments"]).key)
            messages += [
                to_json(reply),
                to_json({"role": "tool", "tool_call_id": call["id"], "content": result}),
            ]
            database.execute("INSERT INTO steps VALUES (?, ?)", messages[-2:])


async def assembled(response: aiohttp.ClientResponse) -> dict[str, Any]:
    reply: dict[str, Any] = {"role": "assistant", "content": ""}
    async for line in response.content:
        for choice in from_json(line[6:])["choices"] if line.startswith(b"data: {") else ():
            reply["content"] += choice["delta"].get("content") or ""
            for piece in choice["delta"].get("tool_calls", ()):
                if "id" in piece:
                    reply["tool_calls"] = [piece]
                else:
                    reply["tool_calls"][0]["function"]["arguments"] += piece["function"]["arguments"]
    return reply


async def harness(given: Tool[..., Any], *, stream: bool, prune: bool = False) -> str:
    """Pruning is off unless asked for, so that the server is sent what the bare loop sends it."""
    use = [ContextEngine(prune=prune)]
    agent = Agent(
        "overhead", model="openai-chat/scripted", tools=[given], budget=Budget(steps=STEPS + 1), use=use
    )
    if not stream:
        return (await agent.run(QUESTION)).output
    return str([event async for event in agent.stream(QUESTION)][-1].data["output"])


async def measure(base_url: str, folder: Path, repeats: int) -> command.Figures:
    read = tool(effect="read")(lookup)
    async with aiohttp.ClientSession() as session:
        bare = partial(bare_loop, f"{base_url}/chat/completions", folder, session)
        cases: dict[str, Callable[[], Awaitable[str]]] = {
            "bare": partial(bare, stream=False),
            "kajitori": partial(harness, read, stream=False),
            "bare_streamed": partial(bare, stream=True),
            "streamed": partial(harness, read, stream=True),
            "pruning": partial(harness, read, stream=False, prune=True),
            "effect_tool": partial(harness, tool(effect="write")(lookup), stream=False),
            "sync_tool": partial(harness, tool(effect="read", name="lookup")(lookup_sync), stream=False),
        }
        samples: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(repeats + 1):  # the first round warms up
            for name, case in cases.items():
                began = time.process_time()  # of every thread, so the journal's writer counts
                answer = await case()
                samples[name].append((time.process_time() - began) * 1000 / STEPS)
                expected = f"{STEPS} results, " + (
                    "" if name == "pruning" else f"{STEPS * RESULT_BYTES} bytes"
                )
                if not answer.startswith(expected):
                    raise SystemExit(
                        f"{name} did not do the same work as the others: the server saw {answer}"
                    )
    figures: command.Figures = {"steps": STEPS, "repeats": repeats}
    for name, taken in samples.items():
        figures[f"{name}_cpu_ms_per_step"] = statistics.median(taken[1:])
        if not name.startswith("bare"):
            floor = samples["bare_streamed" if name == "streamed" else "bare"]
            ratios = [ours / theirs for ours, theirs in zip(taken[1:], floor[1:], strict=True)]
            label = "ratio_to_bare" if name == "kajitori" else f"{name}_ratio_to_bare"
            low, figures[label], high = statistics.quantiles(ratios, n=4)
            figures[f"{label}_iqr"] = high - low
    return figures


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--repeats", type=int, default=21, help="interleaved rounds, 2 or more (default: 21)")
    arguments = parser.parse_args()
    server_command = [sys.executable, "-m", "benchmarks.scripted_server"]
    # Beside the checkout, because the system's temporary folder may be in memory, where an fsync is free.
    with (
        tempfile.TemporaryDirectory(prefix=".overhead-", dir=".", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(server_command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            assert server.stdout is not None
            url = server.stdout.readline().strip()
            os.environ.update(KAJITORI_HOME=folder, OPENAI_BASE_URL=url, OPENAI_API_KEY="none")
            figures = asyncio.run(measure(url, Path(folder), max(2, arguments.repeats)))
        finally:
            server.terminate()
    command.report(figures, arguments.json)


if __name__ == "__main__":
    main()
