"""What the workers load. Payments go to a service, so that effects are counted outside the journal."""

from __future__ import annotations

import asyncio

from benchmarks.fleet.payments import request
from kajitori import Agent, Gate, step_deadline, tool

MODEL = "openai-chat/scripted"
_SECONDS = 0.05  # before the payment and after it, so that a fault can land on either side
_TIMEOUT = 10.0


async def find_payment(name: str) -> str | None:
    return "paid" if await request("find", name) == "paid" else None


@tool(effect="send", timeout=_TIMEOUT, reconcile=find_payment)
async def pay(name: str) -> str:
    """Make a payment."""
    deadline = step_deadline()
    assert deadline is not None
    await asyncio.sleep(_SECONDS)
    if await request("pay", name, deadline.timestamp()) == "late":
        raise TimeoutError("The payment arrived after its deadline.")
    await asyncio.sleep(_SECONDS)
    return "paid"


payer = Agent("payer", model=MODEL, tools=[pay], use=[Gate(allow=["pay"])])
asker = Agent("asker", model=MODEL, tools=[pay], use=[Gate(ask=["pay"])])
