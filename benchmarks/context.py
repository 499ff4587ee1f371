"""Real agents' trajectories through the real context engine, priced beside three simpler ways."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import tempfile
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks import command
from benchmarks.cache_prices import OUTPUT, Till
from kajitori import (
    Agent,
    Budget,
    Capability,
    ContextEngine,
    Label,
    Listener,
    Message,
    ModelError,
    Profile,
    Reply,
    Request,
    RunContext,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from kajitori.core.model import Epoch, ToolSpec
from kajitori.models.tokens import in_message

WINDOW = 200_000
INTACT = 10
LONG_RUN = 100


@dataclass
class Outcome:
    steps: int = 0
    output_tokens: int = 0
    compactions: int = 0
    tills: dict[str, Till] = field(default_factory=lambda: defaultdict(Till))


class Player(Capability):
    """Plays a trajectory's model, tools and user. Everything between them is the product's own code."""

    name = "trajectory"
    # Results are not cut short, so that pruning alone accounts for the saving.
    profile = Profile(result_tokens=WINDOW, window=WINDOW)

    def __init__(self, lines: list[dict[str, Any]]) -> None:
        self.outcome = Outcome()
        self.lines = deque(line for line in lines if line["role"] in ("user", "assistant"))
        self._texts = {
            line["tool_call_id"]: line["content"] or "" for line in lines if line["role"] == "tool"
        }
        self._due: deque[str] = deque()
        self._history: list[Message] = []
        names = sorted({call["function"]["name"] for line in lines for call in line.get("tool_calls") or ()})
        self._tools = [
            Tool(ToolSpec(name, "", {}), print, dict, self._answer, Label(name), idempotent=True)
            for name in names
        ]

    def user_text(self) -> str:
        texts = []
        while self.lines and self.lines[0]["role"] == "user":
            texts.append(self.lines.popleft()["content"])
        return "\n\n".join(texts)

    def tools(self, ctx: RunContext) -> list[Tool[..., Any]]:
        return self._tools

    async def before_model(self, ctx: RunContext) -> None:
        if text := self.user_text():
            ctx.add(text, reason="the user interrupted")
        if not self.lines:
            ctx.stop("The trajectory ends here.")

    def is_priced(self) -> bool:
        return True

    async def complete(self, request: Request, listener: Listener) -> Reply:
        if request.tool_choice == "required":
            self.outcome.compactions += 1
            raise ModelError("A trajectory cannot write summaries.")
        self._keep_originals(request)
        self._price_the_others(request.epoch)
        points = request.cache.points if request.cache else ()
        usage = self.outcome.tills["ours"].charge(request.epoch, request.messages, points)
        line = self.lines.popleft()
        calls = [
            ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in line.get("tool_calls") or ()
        ]
        self._due.extend(call.id for call in calls)
        message = Message("assistant", (Text(line["content"] or ("" if calls else "…")), *calls))
        self.outcome.steps += 1
        self.outcome.output_tokens += in_message(message)
        return Reply(message, usage, self.name)

    async def _answer(self, arguments: dict[str, Any], make_context: object) -> str:
        return str(self._texts[self._due.popleft()])

    def _keep_originals(self, request: Request) -> None:
        """The other ways send each message as it was when new. Ours must do so for the latest results."""
        replies = [at for at, message in enumerate(request.messages) if message.role == "assistant"]
        self._history += request.messages[replies[-1] if replies else 0 :]
        sent, whole = (
            [part for message in messages for part in message.parts if isinstance(part, ToolResult)][-INTACT:]
            for messages in (request.messages, self._history)
        )
        if sent != whole:
            raise SystemExit(f"The last {INTACT} results were not intact at step {self.outcome.steps}.")

    def _price_the_others(self, epoch: Epoch) -> None:
        epoch = replace(epoch, tools=tuple(tool.spec for tool in self._tools))  # they need no `read_result`
        history, tills = self._history, self.outcome.tills
        replies = [at for at, message in enumerate(history) if message.role == "assistant"]
        tills["resend"].charge(epoch, history, ())
        tills["cached"].charge(epoch, history, sorted({0, *replies[-1:], len(history)}))
        results = [
            at for at, message in enumerate(history) for part in message.parts if isinstance(part, ToolResult)
        ]
        recent = history if len(results) <= INTACT else [history[0], *history[results[-INTACT] - 1 :]]
        tills["sliding"].charge(epoch, recent, (0, 1, len(recent)))


async def play(path: Path, prefix_tokens: int) -> Outcome:
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    instructions = "".join(line["content"] for line in lines if line["role"] == "system")
    player = Player(lines)
    use = [player, ContextEngine(result_tokens=WINDOW)]
    agent = Agent(
        model=player,
        instructions=instructions.ljust(prefix_tokens * 7 // 2, "x"),
        budget=Budget(steps=None),
        use=use,
    )
    thread = f"{path.stem} {prefix_tokens}"
    while player.lines:
        run = await agent.run(player.user_text() or "Go on.", thread=thread)
        while run.status == "stopped" and player.lines:  # the original went round in a loop, and on
            run = await agent.resume(run.id)
    return player.outcome


def saving(outcomes: list[Outcome], way: str, against: str, *, with_output: bool = False) -> float:
    output = OUTPUT * sum(outcome.output_tokens for outcome in outcomes) if with_output else 0
    ours, theirs = (sum(outcome.tills[name].cost for outcome in outcomes) + output for name in (way, against))
    return 1 - ours / theirs if theirs else 0.0


async def measure(folder: Path) -> command.Figures:
    index = json.loads(command.require(folder / "index.json").read_text(encoding="utf-8"))
    runs, prefixed = [], []
    for entry in index:
        runs.append(outcome := await play(folder / entry["file"], 0))
        # Claude Code's logs lack its instructions and tools, whose size only the first prompt's count reveals.
        prefix = entry.get("reported_first_prompt_tokens", 0) if entry.get("agent") == "Claude Code" else 0
        prefixed.append(await play(folder / entry["file"], prefix) if prefix else outcome)
        print(
            f"{entry['file']}: {outcome.steps} steps, saves {saving([outcome], 'ours', 'cached'):.1%}",
            file=sys.stderr,
        )
    long, long_prefixed = ([run for run in some if run.steps > LONG_RUN] for some in (runs, prefixed))
    return {
        "runs": len(runs),
        "long_runs": len(long),
        "steps": sum(run.steps for run in runs),
        "saving_vs_resend": saving(runs, "ours", "resend"),
        "saving_vs_cached": saving(runs, "ours", "cached"),
        "saving_vs_cached_long": saving(long, "ours", "cached"),
        "saving_vs_sliding": saving(runs, "ours", "sliding"),
        "cached_saving_vs_resend": saving(runs, "cached", "resend"),
        "sliding_saving_vs_resend": saving(runs, "sliding", "resend"),
        "worst_excess_over_cached": max(-saving([run], "ours", "cached") for run in runs),
        "peak_tokens": max(run.tills["ours"].peak for run in runs),
        "resend_peak_tokens": max(run.tills["resend"].peak for run in runs),
        "compactions": sum(run.compactions for run in runs),
        "with_output_saving_vs_resend": saving(runs, "ours", "resend", with_output=True),
        "with_output_saving_vs_cached_long": saving(long, "ours", "cached", with_output=True),
        "with_prefix_saving_vs_resend": saving(prefixed, "ours", "resend"),
        "with_prefix_saving_vs_cached_long": saving(long_prefixed, "ours", "cached"),
    }


def main() -> None:
    arguments = command.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["KAJITORI_HOME"] = home
        figures = asyncio.run(measure(command.require(arguments.data / "trajectories")))
    command.report(figures, arguments.json)


if __name__ == "__main__":
    main()
