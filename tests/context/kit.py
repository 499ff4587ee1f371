"""A scripted worker that also writes summaries, since a summariser's calls come between its own."""

import itertools

from kajitori import Profile, tool
from kajitori.context.parts import Part
from kajitori.core.text import dump, estimate_tokens
from kajitori.testing import ScriptedModel, call

NOTES = {
    "goal": "Survey the records",
    "facts": ["Most records are filler"],
    "decisions": [{"decision": "Read in order", "why": "later ones depend on earlier ones"}],
    "failed": ["Skipping ahead"],
    "open_items": ["The rest"],
    "files": ["records.txt"],
}


def is_summary(request):
    return [spec.name for spec in request.epoch.tools] == ["write_notes"]


def notes(**changes):
    return call("write_notes", **{**NOTES, **changes})


@tool(effect="read")
async def record(number: int, size: int = 1000) -> str:
    """Read a record."""
    fact = " The locker code is 7391." if number == 3 else ""
    return f"Record {number}. {'filler words ' * (size // 26)}{fact} {'filler words ' * (size // 26)}"


def worker(steps, *after, window=16_000, summary=None, size=1000, **options):
    """Reads `steps` records, and then plays `after`."""
    script = itertools.chain(
        (call("record", number=n, size=size) for n in range(1, steps + 1)), after or ["done"]
    )

    def reply(request):
        item = (summary or notes()) if is_summary(request) else next(script)
        return item(request) if callable(item) else item

    return ScriptedModel(reply, profile=Profile(window=window), **options)


def asked(model):
    return [request for request in model.requests if not is_summary(request)]


def text_of(request):
    return "\n".join(message.text for message in request.messages)


def size_of(request):
    fixed = estimate_tokens(request.epoch.instructions) + estimate_tokens(dump(request.epoch.tools).decode())
    return fixed + sum(Part(message, "message", "", [], "").tokens for message in request.messages)
