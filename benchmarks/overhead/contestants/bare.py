"""The floor: each message encoded once, arguments validated, and one fsynced commit a step."""

import asyncio
import os
import sqlite3
from functools import partial
from typing import Any

import aiohttp
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.task import lookup

URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"


class Arguments(BaseModel):
    key: str


FUNCTION = {"name": "lookup", "description": lookup.__doc__, "parameters": Arguments.model_json_schema()}


async def run(
    session: aiohttp.ClientSession, journal: sqlite3.Connection | None, question: str, stream: bool
) -> str:
    head = to_json(
        {"model": "scripted", "stream": stream, "tools": [{"type": "function", "function": FUNCTION}]}
    )
    messages = [to_json({"role": "user", "content": question})]
    while True:
        body = head[:-1] + b',"messages":[' + b",".join(messages) + b"]}"
        async with session.post(URL, data=body, headers={"Content-Type": "application/json"}) as response:
            if stream:
                reply = await assembled(response)
            else:
                reply = from_json(await response.read())["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return reply["content"]
        (call,) = reply["tool_calls"]
        result = await lookup(Arguments.model_validate_json(call["function"]["arguments"]).key)
        messages += [to_json(reply), to_json({"role": "tool", "tool_call_id": call["id"], "content": result})]
        if journal:
            journal.execute("INSERT INTO steps VALUES (?, ?)", messages[-2:])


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


async def main() -> None:
    journal = None
    if jobs.options().get("journal", True):
        journal = sqlite3.connect("bare.db", isolation_level=None)
        journal.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS steps (reply, result)"
        )
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await jobs.serve(partial(run, session, journal))


asyncio.run(main())
