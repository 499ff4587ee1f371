"""This package writes the manual's references from the code. Each page is written by hand down to `MARK`."""

from pathlib import Path

from scripts.reference import api, commands, events

DOCS = Path(__file__).resolve().parents[2] / "docs"
COMMAND = "uv run python -m scripts.reference"
MARK = f"<!-- The rest of this page is written by `{COMMAND}`. -->"
PAGES = {"api.md": api.reference, "cli.md": commands.reference, "events.md": events.reference}


def fresh(page: str) -> str:
    by_hand = (DOCS / page).read_text(encoding="utf-8").partition(MARK)[0]
    return f"{by_hand}{MARK}\n\n{PAGES[page]()}\n"
