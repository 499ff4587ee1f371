"""Leaving out the early turns of a thread, with no model: only the user's rules are kept of them."""

from __future__ import annotations

from typing import Any

from kajitori.context.parts import READ_RESULT
from kajitori.context.projection import Projection
from kajitori.context.summary import markdown, verbatim
from kajitori.core.errors import UsageError
from kajitori.core.prompts import prompt


def trimming(projection: Projection, upto: str, room: int) -> dict[str, Any]:
    """The data of a compaction that ends with the turn `upto`. `room` is for the rules."""
    turns = projection.earlier_turns
    if upto not in turns:
        raise UsageError(f"Run {upto} is no earlier turn of this thread.")
    covered, parts = set(turns[: turns.index(upto) + 1]), projection.parts
    cut = max((at for at, part in enumerate(parts, 1) if part.run in covered and not part.pin), default=0)
    going = [part for part in parts[:cut] if not part.pin]
    said = [*projection.summary.get("said", ()), *(words for part in going for words in part.said)]
    rules = verbatim(said, room, whole=False)[0]
    text = "\n\n".join(filter(None, [markdown(None, rules), prompt(__file__, "originals", tool=READ_RESULT)]))
    data = {"summary": text, "keep_last": len(parts) - cut, "messages": len(going), "upto": upto}
    return {**data, "said": rules} if going else data
