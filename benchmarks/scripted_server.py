"""A Chat Completions server that asks for 100 tool calls, then says what it was sent. Prints its address.

It is a process of its own, so that its CPU is not counted as the client's.
"""

from __future__ import annotations

import socket
from typing import Any

from aiohttp import web
from pydantic_core import from_json, to_json

STEPS = 100


async def complete(request: web.Request) -> web.Response:
    body = from_json(sent := await request.read())
    usage = {"prompt_tokens": len(sent) // 4, "completion_tokens": 10}
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    arguments = f'{{"key": "item-{len(results)}"}}'
    call = {
        "id": f"call_{len(results)}",
        "type": "function",
        "function": {"name": "lookup", "arguments": arguments},
    }
    message: dict[str, Any] = {"role": "assistant", "content": None, "tool_calls": [call]}
    if len(results) == STEPS:
        message = {"role": "assistant", "content": f"{STEPS} results, {sum(map(len, results))} bytes"}
    finish = "stop" if message["content"] else "tool_calls"
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return web.json_response({"model": "scripted", "choices": [choice], "usage": usage})
    deltas = [message]
    if not message["content"]:
        opening = {**call, "index": 0, "function": {"name": "lookup", "arguments": ""}}
        pieces = [
            {"index": 0, "function": {"arguments": arguments[at : at + 4]}}
            for at in range(0, len(arguments), 4)
        ]
        deltas = [{"tool_calls": [piece]} for piece in (opening, *pieces)]
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": usage},
    ]
    frames = b"".join(b"data: " + to_json({"model": "scripted", **chunk}) + b"\n\n" for chunk in chunks)
    return web.Response(body=frames + b"data: [DONE]\n\n", content_type="text/event-stream")


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    application = web.Application()
    application.router.add_post("/v1/chat/completions", complete)
    web.run_app(application, sock=listener, print=None, access_log=None)


if __name__ == "__main__":
    main()
