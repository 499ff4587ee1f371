"""A handoff document says where a piece of work stands, for a fresh run or another agent to start from."""

from __future__ import annotations

from kajitori.context.summary import Summary, markdown
from kajitori.core.labels import Label
from kajitori.core.prompts import prompt


class Handoff(Summary):
    """A handoff says where a run's work stands, for a fresh run to go on from.

    Give it to `Agent.run` as input. It brings the labels of the run that it came from.
    """

    run_id: str
    said: list[str]
    """The user's own words and the trusted pinned messages, put here by code and not by a model."""
    labels: list[Label]

    def to_markdown(self) -> str:
        return f"# Handoff from run {self.run_id}\n\n{prompt(__file__, 'handoff')}\n\n{markdown(self, self.said)}"
