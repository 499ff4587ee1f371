"""In a group chat, agents speak in turn, or as a moderator chooses, and each reads all that has been said."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, create_model

from kajitori import Agent, Budget, ModelSettings, UsageError, Workflow
from kajitori.agent.extending import directing
from kajitori.patterns.parts import Members, Models, Team, as_text, check_bound, report, say

_NOBODY = "nobody"


class Turn(BaseModel):
    """A turn is what one member of a group chat said."""

    speaker: str
    text: str


class Chat(BaseModel):
    """This is the result of a group chat."""

    answer: str
    """The last thing said, other than the stop word alone."""
    ended: Literal["stop word", "condition", "moderator", "turn limit"]
    turns: list[Turn]


def group_chat(
    members: Members,
    name: str = "group_chat",
    *,
    speaker: Literal["round_robin", "model"] = "round_robin",
    stop_word: str | None = None,
    until: Callable[[Sequence[Turn]], bool] | None = None,
    max_turns: int = 10,
    model: Models | None = None,
    settings: ModelSettings | None = None,
    budget: Budget | None = None,
) -> Workflow[Chat]:
    """Returns a workflow from a task to a conversation about it.

    Args:
        speaker: With `model`, a moderator chooses each speaker, never the same twice running, or ends the chat.
        stop_word: Ends the chat when it is the last line of a message.
        until: Ends the chat when it is true of the turns so far. It runs again on resume.
        model: Of the moderator.
    """
    team = Team(members)
    names = list(team.agents)
    check_bound("max_turns", max_turns, 200)
    if speaker not in ("round_robin", "model"):
        raise UsageError(f"speaker is round_robin or model; got {speaker!r:.80}.")
    if speaker == "model" and _NOBODY in names:
        raise UsageError(f"The moderator says {_NOBODY!r} to end the chat. Give that member another name.")
    if stop_word is not None and not _without_marks(stop_word):
        raise UsageError(f"stop_word needs a word in it; got {stop_word!r:.80}.")

    async def choose(task: str, turns: list[Turn]) -> str:
        if speaker == "round_robin":
            return names[len(turns) % len(names)]
        others = [each for each in names if not turns or each != turns[-1].speaker] or names
        choices: Any = Literal[(*others, _NOBODY) if turns else tuple(others)]
        moderator: Agent[Any] = Agent(
            "moderator",
            model=model,
            instructions=say("moderator", members=team.roster(), nobody=_NOBODY),
            output=create_model("Next", speaker=(choices, ...)),
            settings=settings,
        )
        run = await moderator.run([task, *(report(turn.speaker, turn.text) for turn in turns)])
        return str(run.output.speaker)

    def is_stop(line: str) -> bool:
        return stop_word is not None and _without_marks(line) == _without_marks(stop_word)

    def ending(ended: Any, turns: list[Turn]) -> Chat:
        answer = next((turn.text for turn in reversed(turns) if not is_stop(turn.text)), "")
        return Chat(answer=answer, ended=ended, turns=turns)

    @directing(team.agents.values(), name, budget)
    async def run(task: str) -> Chat:
        turns: list[Turn] = []
        while len(turns) < max_turns:
            if (chosen := await choose(task, turns)) not in team.agents:
                return ending("moderator", turns)
            cue = say("your turn", name=chosen) + (
                f" {say('stop word', word=stop_word)}" if stop_word else ""
            )
            heard = [report(turn.speaker, turn.text) for turn in turns]
            text = as_text((await team.agents[chosen].run([task, *heard, cue])).output)
            turns.append(Turn(speaker=chosen, text=text))
            if is_stop(text.strip().rpartition("\n")[2]):
                return ending("stop word", turns)
            if until and until(tuple(turns)):
                return ending("condition", turns)
        return ending("turn limit", turns)

    return run


def _without_marks(line: str) -> str:
    return line.strip(" \t\r\n　*_`\"'「」.。!！").casefold()
