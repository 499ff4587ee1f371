"""What the worker loads. The input `hold FILE` or `mail FILE` calls that tool, and any other is said back."""

import asyncio
import os
from pathlib import Path

from kajitori import Agent, tool
from kajitori.testing import ScriptedModel, call

WHERE = os.environ.get("WHERE", "the door")


@tool(effect="read")
async def hold(path: str) -> str:
    """Wait until the file exists."""
    Path(f"{path}.held").touch()
    while not Path(path).exists():
        await asyncio.sleep(0.02)
    return "let go"


@tool(effect="send")
def mail(path: str) -> str:
    """Add a line to the file."""
    with open(path, "a", encoding="utf-8") as file:
        file.write(f"{WHERE}\n")
    return "mailed"


def reply(request):
    last = request.messages[-1]
    name, _, path = last.text.partition(" ")
    if last.role == "user" and name in ("hold", "mail"):
        return call(name, path=path)
    return f"At {WHERE}: {last.text}"


clerk = Agent("clerk", model=ScriptedModel(reply), tools=[hold, mail])
