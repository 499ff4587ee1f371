"""This module reads the Markdown files in which a package keeps what it says to a model."""

from __future__ import annotations

import functools
from pathlib import Path


def prompt(beside: str, section: str, /, **values: object) -> str:
    """Returns the `## section` of `prompts.md` in the folder of the module file `beside`, with `{values}` filled in."""
    return _sections(beside)[section].format(**values)


@functools.cache
def _sections(beside: str) -> dict[str, str]:
    text = Path(beside).with_name("prompts.md").read_text(encoding="utf-8")
    sections = (section.partition("\n") for section in f"\n{text}".split("\n## ")[1:])
    return {name.strip(): body.strip() for name, _, body in sections}
