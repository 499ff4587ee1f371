"""The help desk that docs/tutorial.md builds.

uv run kajitori run "Please refund order 1043." --agent examples/tutorial.py
uv run kajitori studio examples/tutorial.py
"""

import os
import time
from typing import Literal

from pydantic import BaseModel

from kajitori import Agent, Recall, tool

ORDERS = {"1042": "shipped on Monday", "1043": "lost in the post", "1044": "broken on arrival"}
INSTRUCTIONS = "You answer a shop's customers. Use the tools, and never guess."


@tool(effect="read")
def order_status(order_id: str) -> str:
    """Look up where an order is."""
    return ORDERS.get(order_id, "no such order")


@tool(effect="send")
def refund(order_id: str) -> str:
    """Pay an order back."""
    with open("refunds.txt", "a", encoding="utf-8") as bank:
        print(order_id, file=bank)
    time.sleep(float(os.environ.get("BANK_DELAY", 0)))
    return "refunded"


class Answer(BaseModel):
    reply: str
    topic: Literal["delivery", "refund", "other"]


agent = Agent(
    "support", instructions=INSTRUCTIONS, tools=[order_status, refund], output=Answer, use=[Recall()]
)
