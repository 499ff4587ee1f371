"""This module loads a packet from a file or a mapping, and remembers the line on which each value stands."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kajitori.control.packet.normalize import WRAPPER, Shaper, plain, unwrap
from kajitori.control.packet.problems import UnknownName, quotable
from kajitori.control.packet.spec import PacketSpec
from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.text import decode
from kajitori.core.yaml_reader import MAX_BYTES, Content, Doubt, Place, Problem, bare, notices, parse

__all__ = ["BadPacket", "Loaded", "load"]

_UNNAMED = "<packet>"
_PROSE = {"goal", "constraints", "outofscope", "domainfacts", "alloweduse", "forbiddenuse", "implication"}
_PROSE |= {"relevantlines", "ruledout", "lasterror", "toolresults"}


class BadPacket(UsageError):
    """A packet cannot be loaded. The parts of the message are kept apart for lint."""

    file = message = fix = ""
    line = 1


@dataclass(frozen=True, slots=True)
class Loaded:
    """This is a loaded packet.

    `text` and `data` are as written, withheld fields included: only `spec` may be stored or shown.
    """

    spec: PacketSpec
    path: Path | None
    text: str = field(repr=False)
    data: dict[str, Any] = field(repr=False)
    lines: dict[Place, int] = field(repr=False)
    notices: list[UnknownName] = field(repr=False)
    origins: dict[str, list[Place]] = field(repr=False)
    doubts: list[Doubt] = field(repr=False)

    @property
    def name(self) -> str:
        return str(self.path or _UNNAMED)

    @property
    def warnings(self) -> list[str]:
        """Returns a line for each unknown field, with the nearest known name, and for text that may be cut."""
        return notices(self.name, self.doubts) + [
            f"{self.name}:{self.line(*notice.place)}: Unknown field {quotable(notice.name)}. "
            f"The nearest known name is {notice.nearest}."
            for notice in self.notices
        ]

    @property
    def is_config(self) -> bool:
        """Tells whether the file holds a `context_lint` block and nothing else."""
        return [bare(key) for key in self.data] == ["contextlint"]

    def line(self, *place: str | int) -> int:
        """Returns the line of a value such as `("goal", "done_when", 0)`, or of the nearest one around it."""
        return _line(self.lines, place)


def load(source: str | os.PathLike[str] | Mapping[str, Any] | PacketSpec) -> Loaded:
    """Reads the YAML or JSON file that a string or a path names, or takes the fields as they are given.

    An empty goal loads: it is lint that refuses it. Raises `BadPacket`.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    lines: dict[Place, int] = {}
    doubts: list[Doubt] = []
    shaper = Shaper()
    try:
        if path:
            text = _read(path)
        else:
            given = source.to_data() if isinstance(source, PacketSpec) else source
            text = json.dumps(plain(given), ensure_ascii=False, indent=1)
        data, lines = parse(text, content_at, doubts)
        spec = PacketSpec.model_validate(data, context=shaper)
    except Problem as problem:
        name = str(path or _UNNAMED) if "\n" not in str(path) else _UNNAMED
        line = problem.line or _line(lines, problem.place)
        error = BadPacket(f"{name}:{line}: {problem}" if problem.line or lines else f"{name}: {problem}")
        error.file, error.line, error.message, error.fix = name, line, problem.message, problem.fix
        raise error from None
    spec = source if isinstance(source, PacketSpec) else spec
    doubts = [replace(doubt, kept=spec.scrub(doubt.kept)) for doubt in doubts]
    return Loaded(spec, path, text, unwrap(data), lines, shaper.notices, shaper.origins, doubts)


def content_at(place: Place) -> Content:
    """Returns what the YAML reader is to expect at a place in a packet."""
    if place[-1] == "check":
        return "command"
    return "any" if place[-1] in ("tool", "then") or _PROSE.isdisjoint(place) else "prose"


def _read(path: Path) -> str:
    if "\n" in str(path):
        raise Problem("A string is taken as the name of a file.", "Save the packet, or pass a mapping.")
    try:
        with open(os.path.expanduser(path), "rb", opener=own_files.opener) as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid name"
        raise Problem(
            f"The file cannot be read: {cause}.", "Check its name and where you run from."
        ) from None
    if len(content) > MAX_BYTES:
        raise Problem(f"The file is over {MAX_BYTES // 10**6} MB.", "Keep only what this run needs.")
    try:
        return decode(content).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise Problem("The file is not UTF-8, UTF-16 or cp932 text.", "Save it as UTF-8.") from None


def _line(lines: dict[Place, int], place: Place) -> int:
    steps = tuple(bare(step) if isinstance(step, str) else step for step in place)
    for size in range(len(steps), 0, -1):
        if line := lines.get((bare(WRAPPER), *steps[:size])) or lines.get(steps[:size]):
            return line
    return lines.get((), 1)
