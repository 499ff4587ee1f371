"""Whether a URL came to a run from outside, or the model made it up.

A URL that the model wrote can carry what it has read. So can one that it had a tool repeat, wrote to a file and read
back, saved in its memory, or gave to a sub-agent, and none of those counts as seen.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from kajitori.core.events import Event
from kajitori.core.text import dump
from kajitori.durable.keys import is_top_level, outermost

# What may follow a URL in running text, in English, Japanese, Markdown, HTML and JSON.
_END = r"""(?=[.,;:!?)\]}*_]*(?:$|[\s"'<>`\\]|[^\x00-\x7f])|\]\(|#)"""


def was_seen(url: str, journals: Sequence[Sequence[Event]]) -> bool:
    """`journals` are those of the run, with its thread, and of each run above it."""
    try:
        host = (urlsplit(url).hostname or "").lower()
    except ValueError:
        return False
    pattern = re.compile(re.escape(url) + _END)
    has_written = [any(map(is_effect, events)) for events in journals]
    for index, events in enumerate(journals):
        # Where a sub-agent or its parent has written, nobody knows in what order.
        others_wrote = any(has_written[:index] + has_written[index + 1 :])
        for text in _outside_texts(events, host, others_wrote):
            if url in text and pattern.search(text):
                return True
    return False


def _outside_texts(events: Sequence[Event], host: str, is_dirty: bool) -> Iterator[str]:
    """`is_dirty` says that local data may hold what a model wrote."""
    remote: dict[tuple[str, str], str] = {}  # the steps that asked something outside this machine
    echoing: set[tuple[str, str]] = set()  # the steps whose result may only repeat a model
    for event in events:
        kind, data, step = event.kind, event.data, (event.run_id, event.step)
        if kind == "run.created" and "parent" not in data:
            yield _message_text(data) if "message" in data else dump(data.get("arguments")).decode()
        elif kind == "message" and ("command" in data or data["reason"] == "packet"):
            yield _message_text(data)
        elif kind == "gate.decided" and "destination" in data:
            remote[step] = data["destination"]
        elif kind == "child.started":
            echoing.add((event.run_id, outermost(event.step)))
        elif kind in ("tool.started", "step.started"):
            # A page links to its own host, which has had the request already.
            asked = {name: value for name, value in data["arguments"].items() if value != remote.get(step)}
            there = remote.get(step, "")
            if host in unquote(dump(asked).decode() + there.replace(f"://{host}", "", 1)).lower():
                echoing.add(step)
        elif kind == "tool.finished" and "labels" in data and not data.get("is_error"):
            is_remembered = any(
                label["source"] == "memory" for label in data["labels"]
            )  # as a model saved it
            if step not in echoing and not is_remembered and (step in remote or not is_dirty):
                yield data["text"]
        elif kind == "step.finished" and is_top_level(event.step) and step not in echoing and not is_dirty:
            yield dump(data.get("result")).decode()
        is_dirty = is_dirty or is_effect(event)


def is_effect(event: Event) -> bool:
    if event.kind == "child.finished":
        return bool(event.data.get("acted"))
    return event.kind != "child.started" and bool(event.data.get("effect", "read") != "read")


def _message_text(data: dict[str, Any]) -> str:
    return "\n".join(part["text"] for part in data["message"]["parts"] if part["type"] == "text")
