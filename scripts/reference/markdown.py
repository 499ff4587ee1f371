"""This module turns text from the code into Markdown that shows it unchanged."""

import re
from collections.abc import Iterable, Sequence


def prose(text: str) -> str:
    """Outside code spans, `<model>` would be taken for a tag and `*` for emphasis."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"[<*]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (head, *rows)]
    first, *rest = (f"| {line} |".replace("|  |", "| |") for line in lines)
    return "\n".join([first, "|---" * len(head) + "|", *rest])
