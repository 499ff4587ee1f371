"""What the workers load. Each payment is a line in a file, so that effects are counted outside the journal."""

from __future__ import annotations

import asyncio
import os

from kajitori import Agent, Gate, tool

MODEL = "openai-chat/scripted"
_SECONDS = 0.05  # before the payment and after it, so that a fault can land on either side


@tool(effect="send")
async def pay(name: str) -> str:
    """Make a payment."""
    await asyncio.sleep(_SECONDS)
    with open(os.environ["FLEET_LEDGER"], "a", encoding="utf-8") as ledger:
        ledger.write(f"{name}\n")
    await asyncio.sleep(_SECONDS)
    return "paid"


payer = Agent("payer", model=MODEL, tools=[pay], use=[Gate(allow=["pay"])])
asker = Agent("asker", model=MODEL, tools=[pay], use=[Gate(ask=["pay"])])
