"""An agent, a workflow and a resource as an MCP server: `python examples/mcp_server.py [PORT]`.

With no port it speaks on stdin and stdout. A refund waits for `kajitori approvals approve`.
"""

import sys

from pydantic import BaseModel

from kajitori import Agent, step, tool, workflow
from kajitori.mcp.server import AgentServer

ORDERS = {"1042": "shipped", "1043": "being packed"}


@tool(effect="read")
def order_status(order_id: str) -> str:
    """Look up where an order is."""
    return ORDERS.get(order_id, "unknown")


@tool(effect="destroy")
def refund(order_id: str) -> str:
    """Pay an order back."""
    return f"Order {order_id} is refunded."


support = Agent("support", instructions="Answer questions about orders.", tools=[order_status, refund])


class Report(BaseModel):
    statuses: dict[str, str]


@workflow
async def report(order_ids: list[str]) -> Report:
    """Say where several orders are.

    Args:
        order_ids: Such as "1042".
    """
    return Report(
        statuses={each: await step(order_status.function, each, effect="read") for each in order_ids}
    )


server = AgentServer(support, report, name="shop")


@server.resource("shop://policy")
def policy() -> str:
    """The shop's rules on refunds."""
    return "An order can be refunded within 30 days."


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
