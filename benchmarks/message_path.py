"""Counts the files and classes of kajitori whose code runs for one message with one tool call."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
from pathlib import Path
from types import CodeType

import kajitori
from benchmarks.command import Figures, parser, report
from kajitori.testing import ScriptedModel, call


@kajitori.tool(effect="read")
async def look(number: int) -> str:
    """Look a number up."""
    return f"It is {number}."


async def measure() -> Figures:
    """Counts the second run of an agent, on the event loop's thread. The scripted model is left out."""
    agent = kajitori.Agent(model=ScriptedModel(*[call("look", number=1), "Done."] * 2), tools=[look])
    await agent.run("Look 1 up.")
    called: set[CodeType] = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code) if event == "call" else None)
    await agent.run("Look 1 up.")
    sys.setprofile(None)
    root = Path(kajitori.__file__).parent
    files = {code: Path(code.co_filename) for code in called}
    ours = [
        code for code, file in files.items() if root in file.parents and root / "testing" not in file.parents
    ]
    owners = {code.co_qualname.partition(".")[0] for code in ours if "." in code.co_qualname}
    classes = [name for name in owners if name.lstrip("_")[:1].isupper()]
    return {"files": len({code.co_filename for code in ours}), "classes": len(classes)}


def main() -> None:
    given = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KAJITORI_HOME"] = folder
        report(asyncio.run(measure()), given.json)


if __name__ == "__main__":
    main()
