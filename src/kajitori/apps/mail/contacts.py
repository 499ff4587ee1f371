"""This module holds the notes on correspondents: a working memory with an entry for each address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kajitori import Label, memory

NOTE = "contacts"


async def remember(user: str, address: str, fact: str, labels: Sequence[Label]) -> None:
    """Notes a fact about a correspondent.

    `labels` are those of the run that says so: a fact taken from a mail is as untrusted as that mail.
    """
    is_trusted = all(label.trust == "trusted" for label in labels)
    label = Label("contacts", "trusted" if is_trusted else "untrusted", "private")
    await memory.edit({address: {"facts": [fact]}}, user=user, name=NOTE, label=label)


async def facts_about(user: str, address: str) -> list[str]:
    """Returns the facts about a correspondent, newest first.

    A person may have given the entry any shape with `kajitori memory edit`.
    """
    notes = [note.data for note in await memory.notes(user) if note.name == NOTE]
    entries = [entry for note in notes for name, entry in note.items() if name.lower() == address]
    return _lines(entries)[::-1]


def _lines(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [
            line if name == "facts" else f"{name}: {line}"
            for name, inner in value.items()
            for line in _lines(inner)
        ]
    return [line for item in value for line in _lines(item)] if isinstance(value, list) else [str(value)]
