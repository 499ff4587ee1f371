"""This module tells whether a URL came to a run from outside, or the model made it up.

A URL that the model wrote can carry what it has read. So can one that it had a tool repeat, wrote to a file and read
back, saved in its memory, or gave to a sub-agent, and none of those counts as seen.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit
from zlib import crc32

from kajitori.core.events import Event, purpose_of
from kajitori.core.text import dump
from kajitori.durable.keys import is_top_level, outermost
from kajitori.journal.folds import EarlierTurns

if TYPE_CHECKING:
    from kajitori.events import MessageJson

# What may follow a URL in running text, in English, Japanese, Markdown, HTML and JSON.
_END = re.compile(r"""[.,;:!?)\]}*_]*(?:$|[\s"'<>`\\]|[^\x00-\x7f])|\]\(|#""")
# What follows each `//`, up to where `_END` could end a URL. A URL has the same stem alone as in any text.
_STEM = re.compile(r"""/(?=/([^\s"'<>`\\#\]\x80-\U0010ffff]{0,200}))""")
_PUNCTUATION = ".,;:!?)}*_"
_Step = tuple[str, str]


async def was_seen(url: str, line: Sequence[Provenance]) -> bool:
    """Checks whether the URL came from outside to one of these runs, which are a run and those above it."""
    try:
        host = (urlsplit(url).hostname or "").lower()
    except ValueError:
        return False
    link = _Link(url, host, next(iter(_stems(url)), None))
    has_written = [await each.has_written() for each in line]
    for index, each in enumerate(line):
        # Where a sub-agent or its parent has written, nobody knows in what order.
        if await each.has_seen(link, others_wrote=any(has_written[:index] + has_written[index + 1 :])):
            return True
    return False


def is_effect(event: Event) -> bool:
    if event.kind == "child.finished":
        return bool(event.data.get("acted"))
    return event.kind != "child.started" and bool(event.data.get("effect", "read") != "read")


@dataclass(frozen=True, slots=True)
class _Link:
    url: str
    host: str
    stem: str | None

    def is_in(self, text: str) -> bool:
        at = text.find(self.url)
        while at >= 0 and not _END.match(text, at + len(self.url)):
            at = text.find(self.url, at + 1)
        return at >= 0


@dataclass(frozen=True, slots=True)
class _OutsideText:
    text: str
    calls: Sequence[tuple[dict[str, Any], str | None]] = ()
    """These are the arguments and the destination of each try of the step that gave it."""
    is_local: bool = False
    """It was read on this machine, where a model may have written it."""

    def shows(self, link: _Link, is_dirty: bool) -> bool:
        if (self.is_local and is_dirty) or not link.is_in(self.text):
            return False
        for arguments, destination in self.calls:
            # A page links to its own host, which has had the request already.
            asked = {name: value for name, value in arguments.items() if value != destination}
            there = (destination or "").replace(f"://{link.host}", "", 1)
            if link.host in unquote(dump(asked).decode() + there).lower():
                return False
        return True


class _Reader:
    """A reader picks out of events the texts that came from outside."""

    def __init__(self, has_written: bool = False) -> None:
        self.has_written = has_written
        self._remote: dict[_Step, str] = {}  # the steps that asked something outside this machine
        self._calls: dict[_Step, list[tuple[dict[str, Any], str | None]]] = {}
        self._delegating: set[_Step] = set()  # the steps whose result may only repeat a model

    def read(self, event: Event) -> _OutsideText | None:
        found = self._text_of(event)
        is_lost = found and found.is_local and self.has_written
        self.has_written = self.has_written or is_effect(event)
        return None if is_lost else found

    def _text_of(self, event: Event) -> _OutsideText | None:
        step = event.run_id, event.step
        if event.kind == "run.created" and "parent" not in event.data:
            if "message" in event.data:
                return _words_in(event.data["message"])
            return _OutsideText(dump(event.data.get("arguments")).decode())
        if event.kind == "message" and ("command" in event.data or purpose_of(event.data) == "packet"):
            return _words_in(event.data["message"])
        if event.kind == "gate.decided" and "destination" in event.data:
            self._remote[step] = event.data["destination"]
        elif event.kind == "child.started":
            self._delegating.add((event.run_id, outermost(event.step)))
        elif event.kind in ("tool.started", "step.started"):
            self._calls.setdefault(step, []).append((event.data["arguments"], self._remote.get(step)))
        elif step in self._delegating:
            return None
        elif event.kind == "tool.finished" and "labels" in event.data and not event.data.get("is_error"):
            if all(label["source"] != "memory" for label in event.data["labels"]):  # which a model has saved
                calls = tuple(self._calls.get(step, ()))
                return _OutsideText(event.data["text"], calls, step not in self._remote)
        elif event.kind == "step.finished" and is_top_level(event.step):
            result = dump(event.data.get("result")).decode()
            return _OutsideText(result, tuple(self._calls.get(step, ())), True)
        return None


class _ThreadLinks:
    """This fold tells which of a thread's turns may have a URL, by checksums of the stems that each has."""

    def __init__(self) -> None:
        self.reader = _Reader()
        # Each is the run, how far to read it, whether any before it wrote, and the checksums.
        self.turns: list[list[Any]] = []
        self._run, self._was_dirty = "", False

    def apply(self, event: Event) -> None:
        if event.run_id != self._run:
            self._run, self._was_dirty = event.run_id, self.reader.has_written
        if (found := self.reader.read(event)) and (stems := _stems(found.text)):
            if not self.turns or self.turns[-1][0] != event.run_id:
                self.turns.append([event.run_id, 0, self._was_dirty, ""])
            self.turns[-1][1] = event.seq
            self.turns[-1][3] += "".join(map(_checksum, stems))

    def to_data(self) -> Any:
        return self.reader.has_written, self.turns

    def restore(self, data: Any) -> None:
        self.reader.has_written, self.turns = data


class Provenance:
    """This is an index of the URLs that a run and its thread were given. It is made when one is first asked for."""

    def __init__(self, earlier: EarlierTurns, events: Sequence[Event]) -> None:
        self._earlier, self._events = earlier, events
        self._thread: _ThreadLinks | None = None
        self._reader, self._read = _Reader(), 0
        self._texts: dict[str | None, list[_OutsideText]] = {}  # by stem, and all of them under None

    async def has_written(self) -> bool:
        return (await self._catch_up()).reader.has_written or self._reader.has_written

    async def has_seen(self, link: _Link, *, others_wrote: bool) -> bool:
        thread = await self._catch_up()
        is_dirty = others_wrote or thread.reader.has_written
        if any(text.shows(link, is_dirty) for text in reversed(self._texts.get(link.stem, ()))):
            return True
        if link.stem is None:
            return _is_shown(link, await self._earlier.events(), others_wrote)
        checksum = _checksum(link.stem)
        for run_id, seq, was_dirty, checksums in reversed(thread.turns):
            if checksum in checksums and _is_shown(
                link, await self._earlier.turn(run_id, seq), was_dirty or others_wrote
            ):
                return True
        return False

    async def _catch_up(self) -> _ThreadLinks:
        if self._thread is None:
            self._thread = await self._earlier.fold("links", _ThreadLinks)
        for event in self._events[self._read :]:
            if found := self._reader.read(event):
                for stem in (None, *_stems(found.text)):
                    self._texts.setdefault(stem, []).append(found)
            self._read += 1
        return self._thread


def _is_shown(link: _Link, events: Iterable[Event], is_dirty: bool) -> bool:
    return any(text and text.shows(link, is_dirty) for text in map(_Reader().read, events))


def _stems(text: str) -> dict[str, None]:
    return dict.fromkeys(stem.rstrip(_PUNCTUATION) for stem in _STEM.findall(text))


def _checksum(stem: str) -> str:
    return f"{crc32(stem.encode()):x},"


def _words_in(message: MessageJson) -> _OutsideText:
    return _OutsideText("\n".join(part["text"] for part in message["parts"] if part["type"] == "text"))
