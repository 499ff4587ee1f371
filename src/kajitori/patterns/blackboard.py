"""On a blackboard, agents work side by side, and share only what they post to a board of versioned entries.

The board is stored nowhere. It is folded from the members' recorded runs, so a resume builds the same one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from kajitori import (
    Agent,
    Budget,
    RunContext,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    Workflow,
    parallel,
    tool,
    using,
)
from kajitori.agent.extending import directing
from kajitori.patterns.parts import Members, Team, check_bound, report, say
from kajitori.tools.leading import Leading

MAX_KEY, MAX_VALUE = 100, 20_000
_POST = "post"
_NOTE = "blackboard."


class Entry(BaseModel):
    """An entry is one version of one key on the board."""

    key: str
    value: str
    version: int
    author: str


class Board(BaseModel):
    """This holds what a team has posted, and the writes that were refused."""

    history: list[Entry] = []
    """Every write that was taken, in order."""
    conflicts: list[Entry] = []
    """The writes that were refused, each with the version that its author had read."""

    @property
    def entries(self) -> dict[str, Entry]:
        """Returns the latest entry of each key."""
        return {entry.key: entry for entry in self.history}

    def version(self, key: str) -> int:
        """Returns the key's latest version, or 0 if it has never been written."""
        return entry.version if (entry := self.entries.get(key)) else 0

    def write(self, key: str, value: str, *, author: str, read: int) -> bool:
        """Returns False, and overwrites nothing, if the entry has changed since its author `read` that version."""
        if (current := self.entries.get(key)) and current.value == value:
            return True
        if read != self.version(key):
            self.conflicts.append(Entry(key=key, value=value, version=read, author=author))
            return False
        self.history.append(Entry(key=key, value=value, version=read + 1, author=author))
        return True


class Posted(BaseModel):
    """This is the result of `blackboard`."""

    values: dict[str, str]
    ended: Literal["condition", "settled", "round limit"]
    rounds: int
    board: Board


def blackboard(
    members: Members,
    name: str = "blackboard",
    *,
    until: Callable[[Board], bool] | None = None,
    max_rounds: int = 4,
    width: int = 8,
    budget: Budget | None = None,
) -> Workflow[Posted]:
    """Returns a workflow in which all members read the same board in each round.

    Of two posts to one key, the earlier member's is taken, and the other is told in the next round. The board has
    settled when a round changes nothing.

    Args:
        until: Ends the work when it is true of the board after a round. It runs again on resume.
    """
    agents = [using(agent, _Posts(call_first=True)) for agent in Team(members).agents.values()]
    check_bound("max_rounds", max_rounds, 100)
    check_bound("width", width, 64)

    async def play_round(task: str, board: Board, refused: list[Entry]) -> None:
        seen = board.entries

        async def contribute(agent: Agent[Any]) -> dict[str, str]:
            shown = [report(each.author, say("entry", **dict(each))) for each in seen.values()]
            lost = [report("board", say("conflict", **dict(e))) for e in refused if e.author == agent.name]
            run = await agent.run([task, *(shown or [report("board", say("empty board"))]), *lost])
            _ = run.output  # raises unless it completed
            return {key.removeprefix(_NOTE): text for key, text in run.notes.items() if key.startswith(_NOTE)}

        for agent, posts in zip(agents, await parallel(contribute, agents, limit=width), strict=True):
            for key, value in sorted(posts.items()):
                board.write(key, value, author=agent.name, read=seen[key].version if key in seen else 0)

    @directing(agents, name, budget)
    async def run(task: str) -> Posted:
        board, rounds, told = Board(), 0, 0
        ended: Any = None
        while not ended:
            refused, told, writes = board.conflicts[told:], len(board.conflicts), len(board.history)
            await play_round(task, board, refused)
            rounds += 1
            if until and until(board):
                ended = "condition"
            elif len(board.history) == writes:
                ended = "settled"
            elif rounds == max_rounds:
                ended = "round limit"
        values = {key: entry.value for key, entry in board.entries.items()}
        return Posted(values=values, ended=ended, rounds=rounds, board=board)

    return run


# It counts as a read, since it changes nothing until the round is over.
@tool(effect="read", name=_POST, description=say("post"), keeps_placeholders=True)
def _post(key: str, value: str) -> str:
    if not 0 < len(key.strip()) <= MAX_KEY or len(value) > MAX_VALUE:
        raise ToolError(say("post too long", key=MAX_KEY, value=MAX_VALUE))
    return say("posted")


class _Posts(Leading):
    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return (_post,)

    def instructions(self, ctx: RunContext) -> str:
        return say("blackboard")

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> None:
        if call.name == _POST and not result.is_error:
            ctx.note(_NOTE + str(call.arguments["key"]).strip(), str(call.arguments["value"]))
