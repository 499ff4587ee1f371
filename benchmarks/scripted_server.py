"""A Chat Completions server that asks for tool calls, then says what it was sent. Prints its address.

It is a process of its own, so that its CPU is not counted as the client's. It asks for 100 calls until
`PUT /v1/script` says otherwise, and `GET /v1/tally` tells what it has been sent since then.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from pydantic_core import from_json, to_json

from benchmarks.overhead.task import STEPS, lookup_sync

__all__ = ["STEPS"]


@dataclass
class Script:
    steps: int = STEPS
    latency: float = 0.0
    answers: bool = True
    """If not, a run's last request is left waiting."""

    tally: Counter[str] = field(default_factory=Counter)
    questions: set[bytes] = field(default_factory=set)
    waiting: int = 0

    def count(self, body: dict[str, Any], results: list[str]) -> None:
        tally = self.tally
        tally["requests"] += 1
        tally["streamed_requests"] += bool(body.get("stream"))
        tally["requests_offering_the_tool"] += any(
            tool["function"]["name"] == "lookup" for tool in body.get("tools", ())
        )
        tally["tool_calls_sent"] += sum(len(message.get("tool_calls") or ()) for message in body["messages"])
        tally["results_sent"] += len(results)
        tally["result_bytes_sent"] += sum(map(len, results))
        tally["right_results"] += results[-1:] == [lookup_sync(f"item-{len(results) - 1}")]
        if len(results) == self.steps:
            self.questions.add(to_json([m["content"] for m in body["messages"] if m["role"] == "user"]))
            tally["runs"] = len(self.questions)
            tally["conversation_bytes"] = len(to_json(body["messages"]))


class Server:
    def __init__(self) -> None:
        self.script = Script()

    async def set_script(self, request: web.Request) -> web.Response:
        self.script = Script(**await request.json())
        return web.json_response({})

    async def get_tally(self, request: web.Request) -> web.Response:
        return web.json_response(self.script.tally)

    async def complete(self, request: web.Request) -> web.Response:
        script, tally = self.script, self.script.tally
        sent = await request.read()
        tally["last_request_at"] = arrived = time.time()
        tally.setdefault("first_request_at", arrived)
        body = from_json(sent)
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        script.count(body, results)
        tally["request_bytes"] += len(sent)
        response = reply(body, message_after(results, script.steps), prompt_tokens=len(sent) // 4)
        del body  # freeing a long history is the server's work too
        tally["server_seconds"] += time.time() - arrived
        script.waiting += 1
        tally["most_at_once"] = max(tally["most_at_once"], script.waiting)
        if len(results) >= script.steps and not script.answers:
            await asyncio.Event().wait()
        if script.latency:
            await asyncio.sleep(script.latency)
        script.waiting -= 1
        return response


def message_after(results: list[str], steps: int) -> dict[str, Any]:
    if len(results) >= steps:
        return {"role": "assistant", "content": f"{len(results)} results, {sum(map(len, results))} bytes"}
    function = {"name": "lookup", "arguments": f'{{"key": "item-{len(results)}"}}'}
    call = {"id": f"call_{len(results)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def reply(body: dict[str, Any], message: dict[str, Any], prompt_tokens: int) -> web.Response:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 10, "total_tokens": prompt_tokens + 10}
    head = {"id": f"chatcmpl-{time.time_ns()}", "created": int(time.time()), "model": body["model"]}
    finish = "stop" if message["content"] else "tool_calls"
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        whole = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
        return web.Response(body=to_json(whole), content_type="application/json")
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas(message)]
    chunks += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": usage},
    ]
    head["object"] = "chat.completion.chunk"
    frames = b"".join(b"data: " + to_json(head | chunk) + b"\n\n" for chunk in chunks)
    return web.Response(body=frames + b"data: [DONE]\n\n", content_type="text/event-stream")


def deltas(message: dict[str, Any]) -> list[dict[str, Any]]:
    """A call's arguments come four characters at a time."""
    if message["content"]:
        return [message]
    (call,) = message["tool_calls"]
    arguments = call["function"]["arguments"]
    opening = {**call, "index": 0, "function": {"name": "lookup", "arguments": ""}}
    return [{"role": "assistant", "tool_calls": [opening]}] + [
        {"tool_calls": [{"index": 0, "function": {"arguments": arguments[at : at + 4]}}]}
        for at in range(0, len(arguments), 4)
    ]


def main() -> None:
    backlog = 4_096  # hundreds connect at once, and one that finds the queue full waits a second
    listener = socket.create_server(("127.0.0.1", 0), backlog=backlog)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    server = Server()
    application = web.Application(client_max_size=100_000_000)
    application.router.add_post("/v1/chat/completions", server.complete)
    application.router.add_put("/v1/script", server.set_script)
    application.router.add_get("/v1/tally", server.get_tally)
    web.run_app(
        application, sock=listener, backlog=backlog, print=None, access_log=None, handler_cancellation=True
    )


if __name__ == "__main__":
    main()
