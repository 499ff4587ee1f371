"""This benchmark measures whether cost follows the work: in long threads, long runs, replays and working memory.

Each figure is a ratio of the process's CPU. A `turn_` figure is the mean of 40 late turns to that of 40 early ones,
in two threads of one journal that take turns, so that a machine which gets busier slows both alike. The others are
the cost per step of a long run to that of a short one, each the least of three.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.command import Figures, parser, report
from kajitori import (
    Agent,
    Budget,
    ContextEngine,
    Files,
    Guards,
    History,
    Journal,
    Label,
    Observations,
    Profile,
    Recall,
    Request,
    WorkingMemory,
    Workspace,
    step,
    tool,
    workflow,
)
from kajitori.core.messages import Message, Text, ToolCall, ToolResult
from kajitori.core.model import Listener, Reply
from kajitori.core.usage import Usage

_SAMPLE = 40
_ROUNDS = 3
_SUMMARY = {"goal": "Chat.", "facts": [], "decisions": [], "failed": [], "open_items": [], "files": []}
_OBSERVED = {"observations": [{"text": "They chatted.", "priority": "low", "messages": [1]}]}
Calls = Callable[[int], Sequence[tuple[str, dict[str, Any]]]]


@tool(effect="read")
async def look(n: int) -> str:
    """Look it up."""
    return f"Result {n}. " + "Plain words here. " * 25


@tool(effect="read", destination="{url}", label=Label("web", "untrusted", "public"))
async def fetch(url: str) -> str:
    """Read a page."""
    return "Plain words here. " * 25 + f"Next: https://example.org/{int(url.rpartition('/')[2]) + 1}"


class _Model:
    """This model makes the calls that it is handed, one at a time, and fails if one of them does."""

    name, profile = "scaling", Profile()

    def __init__(self) -> None:
        self.calls: list[tuple[str, dict[str, Any]]] = []
        self._made = 0

    def is_priced(self) -> bool:
        return True

    async def complete(self, request: Request, listener: Listener) -> Reply:
        self._made += 1
        last = request.messages[-1].parts[-1]
        assert not (isinstance(last, ToolResult) and last.is_error), last
        part: Text | ToolCall = Text(f"Noted as number {self._made}, thank you. " * 3)
        if (answer := _typed_answer(request)) is not None:
            part = ToolCall(f"c{self._made}", request.epoch.tools[-1].name, answer)
        elif self.calls:
            part = ToolCall(f"c{self._made}", *self.calls.pop())
        return Reply(Message("assistant", (part,)), Usage(0, 10, usd=0.0), self.name)


def _typed_answer(request: Request) -> dict[str, Any] | None:
    schema = request.epoch.tools[-1].parameters if request.epoch.tools else {}
    if "stands_for" in str(schema):
        ids = [int(line[1:].split()[0]) for line in request.messages[0].text.split("\n") if line[:1] == "#"]
        return {"observations": [{"text": "Chats.", "priority": "low", "stands_for": ids}]}
    names = schema.get("properties", {})
    return _SUMMARY if "goal" in names else _OBSERVED if "observations" in names else None


def threads(folder: Path) -> dict[str, tuple[list[Any], Calls]]:
    """Returns the capabilities of each kind of thread, and the calls that its model makes in a turn."""
    (folder / "a.txt").write_text("One line.\n", encoding="utf-8")
    return {
        "history": ([History()], lambda n: []),
        "compaction": ([ContextEngine(window=2_000)], lambda n: []),
        "tools": ([History()], lambda n: [("look", {"n": n})]),
        "tools_and_compaction": ([ContextEngine(window=4_000)], lambda n: [("look", {"n": n})]),
        "urls": ([History()], lambda n: [("fetch", {"url": f"https://example.org/{n}"})]),
        "guards": ([History(), Guards()], lambda n: [("look", {"n": n})]),
        "working_memory": (
            [History(), WorkingMemory("# User\n- Mood:")],
            lambda n: [("update_memory", {"field": "Mood", "value": f"Mood {n}"})],
        ),
        "recall": ([History(), Recall(embeddings="none")], lambda n: []),
        "observations": ([Observations(observe_at=500, reflect_at=60)], lambda n: []),
        "workspace": (
            [History(), Files(folder), Workspace(folder)],
            lambda n: [
                ("write_file", {"path": "a.txt", "content": f"Line {n}.\n"}),
                ("read_file", {"path": "a.txt"}),
            ],
        ),
    }


class Chat:
    """A chat is one user's thread. Nothing of it is kept in the process between its turns."""

    def __init__(self, user: str, use: list[Any], calls: Calls) -> None:
        self._user, self._use, self._calls, self._turns, self._model = user, use, calls, 0, _Model()
        self._agent = Agent(model=self._model, tools=[look, fetch], use=use)

    async def turn(self) -> None:
        self._turns += 1
        self._model.calls = list(self._calls(self._turns))
        text = f"Message {self._turns}: " + "some words " * 10 + "https://example.org/1" * (self._turns == 1)
        run = await self._agent.run(text, thread=self._user, user=self._user)
        assert run.status == "completed", run.reason
        for capability in self._use:
            if isinstance(capability, Observations):
                await capability.wait()


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Holds off the garbage collector, one full pass of which costs as much as many turns."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def _cpu(work: Awaitable[Any]) -> float:
    began = time.process_time()
    await work
    return time.process_time() - began


async def _turns(name: str, folder: Path, size: int) -> float:
    early, late = (
        Chat(f"{name} {turns}", *threads(Path(tempfile.mkdtemp(dir=folder)))[name])
        for turns in (size // 10, size)
    )
    for chat, turns in ((early, size // 10), (late, size)):
        for _ in range(turns - _SAMPLE // 2):
            await chat.turn()
    with _without_collector():
        costs = [(await _cpu(early.turn()), await _cpu(late.turn())) for _ in range(_SAMPLE)]
    return sum(cost for _, cost in costs) / sum(cost for cost, _ in costs)


async def _long_run(calls: Calls, steps: int) -> tuple[float, float]:
    """Returns the CPU per step of a run, and of its replay."""
    model = _Model()
    model.calls = [call for n in range(steps, 0, -1) for call in calls(n)]
    engine = ContextEngine(window=10**8)
    agent = Agent(model=model, tools=[look, fetch], use=[engine], budget=Budget(steps=None))
    return await _run_and_replay(agent, "Start at https://example.org/1", steps)


@workflow
async def _count(steps: int) -> None:
    for n in range(steps):
        await step(_same, n, effect="read")


async def _same(n: int) -> int:
    return n


async def _run_and_replay(program: Any, given: Any, steps: int) -> tuple[float, float]:
    began = time.process_time()
    run = await program.run(given)
    ran = time.process_time()
    assert run.status == "completed" and (await program.replay(run.id)).same
    return (ran - began) / steps, (time.process_time() - ran) / steps


def long_runs(folder: Path) -> dict[str, Callable[[int], Awaitable[tuple[float, float]]]]:
    """Returns, for each kind of long run, what makes and replays one of so many steps."""
    return {
        "agent": lambda steps: _long_run(threads(folder)["tools"][1], steps),
        "urls": lambda steps: _long_run(threads(folder)["urls"][1], steps),
        "workflow": lambda steps: _run_and_replay(_count, steps, steps),
    }


async def measure(folder: Path, size: int, only: Sequence[str]) -> Figures:
    figures: Figures = {}
    for name in threads(folder):
        if not only or name in only:
            figures[f"turn_{name}"] = await _turns(name, folder, size)
    for name, run in long_runs(folder).items():
        if not only or name in only:
            with _without_collector():
                rounds = [(await run(size // 5), await run(size * 2)) for _ in range(_ROUNDS)]
            for at, what in enumerate(("step", "replay")):
                short, long = (min(costs[at] for costs in each) for each in zip(*rounds, strict=True))
                figures[f"{what}_{name}"] = long / short
    return figures


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--turns", type=int, default=1_000, help="of a long thread; a long run has twice the steps"
    )
    arguments.add_argument(
        "--only", nargs="+", default=(), metavar="NAME", help="such as history, urls or workflow"
    )
    arguments.add_argument("--postgres", metavar="URL", help="an empty database, in place of SQLite")
    given = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KAJITORI_HOME"] = os.path.join(folder, "home")
        (work := Path(folder, "work")).mkdir()
        with Journal(given.postgres).as_current():
            report(asyncio.run(measure(work, given.turns, given.only)), given.json)


if __name__ == "__main__":
    main()
