"""What the generated workflows are made of: clients of the service, tools, and a model that repeats its calls."""

from __future__ import annotations

import asyncio
import json
import urllib.request
from contextvars import ContextVar
from dataclasses import dataclass, replace
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urlencode

from kajitori import Agent, Decision, Gate, RunFailed, StepFailed, Tool, step_deadline, tool
from kajitori.core.model import Request
from kajitori.testing import ScriptedModel, call


@dataclass(frozen=True, slots=True)
class Job:
    """One start or resume of a case's run. A fault comes at the event of that number."""

    name: str
    source: str
    port: int
    number: int
    patience: float
    decisions: tuple[Decision, ...] = ()
    checks_first: bool = False
    fault: str = ""
    fault_at: int = 0


class StatusError(Exception):
    def __init__(self, status_code: int) -> None:
        super().__init__(f"The service answered {status_code}")
        self.status_code = status_code


job: ContextVar[Job] = ContextVar("job")
GATE = Gate(ask=["publish"], allow=["pay", "pay_checked"])
HANDLED = (OSError, EOFError, StatusError, KeyError, StepFailed, RunFailed, ExceptionGroup)
_OPENER = urllib.request.OpenerDirector()  # with no proxies
for _handler in ("HTTPHandler", "HTTPRedirectHandler", "HTTPErrorProcessor", "HTTPDefaultErrorHandler"):
    _OPENER.add_handler(getattr(urllib.request, _handler)())


def patience() -> float:
    return job.get().patience


async def compose(topic: str) -> str:
    return f"A draft on {topic}"


async def send(ref: str, text: str) -> str:
    return (await _request(job.get().port, _path("send", ref, text)))["receipt"]


async def deliver(ref: str, text: str) -> str:
    return await send(ref, text)


async def publish(ref: str, text: str) -> str:
    return await send(ref, text)


async def find(ref: str, text: str) -> str | None:
    return (await _request(job.get().port, _path("find", ref, text)))["receipt"]


def send_sync(ref: str, text: str) -> str:
    return _request_sync(_path("send", ref, text))["receipt"]


def deliver_sync(ref: str, text: str) -> str:
    return send_sync(ref, text)


def find_sync(ref: str, text: str) -> str | None:
    return _request_sync(_path("find", ref, text))["receipt"]


@tool(effect="send")
async def pay(ref: str, text: str) -> str:
    """Pay a bill."""
    return await send(ref, text)


@tool(effect="send", reconcile=find)
async def pay_checked(ref: str, text: str) -> str:
    """Pay a bill."""
    return await send(ref, text)


def clerk(name: str, calls: dict[str, str], *, at_once: bool) -> Agent[Any, str]:
    """Its model makes each call, and makes it again after any error but a person's word that it is done."""

    def reply(request: Request) -> Any:
        if job.get().fault == "model_error" and len(request.messages) > job.get().fault_at % 4:
            raise StatusError(400)
        parts = [part for message in request.messages for part in message.parts]
        refs = {part.id: part.arguments["ref"] for part in parts if hasattr(part, "arguments")}
        results = [part for part in parts if hasattr(part, "is_error")]
        done = {refs[each.call_id] for each in results if not each.is_error or "It is done" in each.text}
        left = [call(function, ref=ref, text="a bill") for ref, function in calls.items() if ref not in done]
        return (left if at_once else left[:1]) or "Paid."

    tools: list[Tool[..., Any]] = [replace(each, timeout=patience()) for each in (pay, pay_checked)]
    return Agent(name, model=ScriptedModel(reply), tools=tools, use=[GATE])


def _path(action: str, ref: str, text: str) -> str:
    deadline, here = step_deadline(), job.get()
    query = {"case": here.name, "job": here.number, "ref": ref, "text": text}
    return f"/{action}?{urlencode({**query, 'deadline': deadline.timestamp() if deadline else 'inf'})}"


async def _request(port: int, path: str) -> dict[str, Any]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        body = json.loads(await reader.read())
    finally:
        writer.close()
    if status == 307:
        return await _request(body["port"], path)
    if status != 200:
        raise StatusError(status)
    return body


def _request_sync(path: str) -> dict[str, Any]:
    response: HTTPResponse
    with _OPENER.open(f"http://127.0.0.1:{job.get().port}{path}") as response:
        return json.load(response)
