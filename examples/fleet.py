"""The same agents on one machine or on many. They use a scripted model, so nothing is downloaded or sent.

python examples/fleet.py                     # here
kajitori services                            # or: start PostgreSQL and Temporal, and set what it prints
kajitori worker examples/fleet.py --spread   # as many as you like
python examples/fleet.py                     # now on the workers
"""

import asyncio
import os

from kajitori import Agent, tool, workflow
from kajitori.testing import ScriptedModel, call


@tool(effect="read")
def stock(item: str) -> str:
    """Count an item in the warehouse."""
    return f"{item}: {len(item) * 7} in stock, counted by process {os.getpid()}"


def _reply(request):
    last = request.messages[-1]
    return call("stock", item=last.text) if len(request.messages) == 1 else last.parts[0].text


counter = Agent("counter", model=ScriptedModel(_reply, delay=0.2), tools=[stock])


@workflow
async def inventory(items: list[str]) -> str:
    counts = await asyncio.gather(*(counter.run(item) for item in items))
    return "\n".join(count.output for count in counts)


if __name__ == "__main__":
    print(f"Asked by process {os.getpid()}")
    print(inventory.run_sync(["bolts", "washers", "ねじ"]).output)
