"""This module folds from the journal what a model has seen of each file, and tells whether it may change the file."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kajitori.core.errors import RunNotFound
from kajitori.core.events import Event, EventKind
from kajitori.core.messages import Message
from kajitori.core.threads import in_thread
from kajitori.durable.keys import is_sightings, outermost
from kajitori.journal.folds import EarlierTurns
from kajitori.journal.journal import current_journal
from kajitori.journal.log import Log
from kajitori.tools import file_versions
from kajitori.tools.file_versions import FileAccess, Span
from kajitori.tools.workspace.textfile import TextFile

if TYPE_CHECKING:
    from kajitori.events import ToolFinishedData

Objection = Literal["changed", "deleted", "unread", "partly read"]

_MAX_RELATIVES = 64
_MAX_SPANS = 50
_KINDS: tuple[EventKind, ...] = (
    *("run.created", "run.started", "child.started"),
    *("value", "tool.finished", "model.finished"),
)
_LINE_NUMBER = re.compile(r"(?:[^\s:]+:)?\s*[0-9]+[\t:-]")
_folds: weakref.WeakKeyDictionary[Log, Seen] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class View:
    """`View` is one version of a file, and the stretches of it that the model knows."""

    version: str | None
    spans: tuple[Span, ...] = ()
    length: int = -1
    is_behind: bool = False
    """It knew an earlier version, and what has changed since may be in a stretch that it has not read."""

    @property
    def is_whole(self) -> bool:
        return self.length == 0 or self.spans[:1] == ((0, self.length),)


class Seen:
    """This fold holds what a model has seen.

    A read counts from the model's next reply: a call beside it in one reply was written without it.
    """

    def __init__(self, earlier: EarlierTurns) -> None:
        self.views: dict[str, View] = {}
        self._coming: dict[str, View] = {}
        self._reads: dict[str, list[FileAccess]] = {}  # by the call, until its result is journalled
        self._earlier = earlier
        self._events: list[Event] = []  # of the run itself
        self._began = 0.0
        self._parent: str | None = None
        self._children: list[tuple[str, str]] = []  # each with the turn that started it

    @classmethod
    async def of(cls, log: Log) -> Seen:
        """Returns the fold of a run at work, with the earlier turns of its thread."""
        if (seen := _folds.get(log)) is None:
            seen = _folds.setdefault(log, await _seen_in(log.events))
        seen.catch_up(log.events)
        return seen

    def catch_up(self, events: Sequence[Event]) -> None:
        """Applies those of the run's own events that have come since the last call."""
        for event in events[len(self._events) :]:
            self._events.append(event)
            self.apply(event)

    def to_data(self) -> Any:
        return self.views, self._coming, self._began, self._children[-_MAX_RELATIVES:]

    def restore(self, data: Any) -> None:
        self.views, self._coming = (
            {name: View(**view | {"spans": tuple(map(tuple, view["spans"]))}) for name, view in views.items()}
            for views in data[:2]
        )
        self._began, self._children = data[2:]

    def apply(self, event: Event) -> None:
        self._began = self._began or event.time
        if event.kind == "value" and is_sightings(event.step):
            for access in event.data["value"]:
                if "spans" in access:
                    self._reads.setdefault(outermost(event.step), []).append(access)
                else:
                    _change(self.views, access)
                    if access["file"] in self._coming:
                        _change(self._coming, access)
        elif event.kind == "tool.finished":
            data = event.data
            for access in self._reads.pop(event.step, ()):
                if not data.get("is_error"):
                    name = access["file"]
                    if data["name"] == "shell" and ("shown" in data or "condensed" in data):
                        access = access.copy()  # the model was shown less than the command printed
                        access["spans"] = ()
                    self._coming[name] = _with_read(self._coming.get(name) or self.views.get(name), access)
        elif event.kind == "model.finished":
            self.views |= self._coming
            self._coming = {}
        elif event.kind == "run.created":
            self._parent, self._reads = event.data.get("parent"), {}
        elif event.kind == "child.started":
            self._children.append((event.data["run"], event.run_id))

    def view(self, path: str | Path) -> View | None:
        return self.views.get(file_versions.name_of(path))

    def knows(self, name: str) -> bool:
        return name in self.views or name in self._coming

    async def objection(
        self, path: Path, content: bytes | None, changed_at: float, *, whole: bool
    ) -> Objection | None:
        """Returns why the model may not change the file as it is. To replace it `whole`, a part will not do."""
        version = None if content is None else file_versions.version_of(content)
        if own := self.view(path):
            views = [own]
        elif content:
            views = [view async for relative in self._relatives() if (view := relative.view(path))]
        else:
            return None
        if not views and changed_at < self._began:
            return None  # nobody has been at work on it, and an undo brings it back
        current = [view for view in views if view.version == version]
        found: Objection | None = None
        if views and (not current or (whole and len(current) < len(views))):
            found = "deleted" if content is None else "changed"
        elif whole and content and not any(view.is_whole for view in current):
            found = "partly read" if any(view.spans for view in current) else "unread"
        if not (found and content):
            return found
        is_quoted = await in_thread(self.was_quoted, path, content, changed_at)
        return None if is_quoted else found

    async def _relatives(self) -> AsyncIterator[Seen]:
        """Yields the runs above and below, and theirs, nearest and newest first. Each works from the others' word."""
        journal = current_journal()
        met = {event.run_id for event in self._events if event.kind == "run.created"}
        met.update(turn for _, turn in self._children)
        waiting, most = self.nearest_relatives(), len(met) + _MAX_RELATIVES
        for run_id in waiting:
            if run_id not in met and len(met) < most:
                met.add(run_id)
                with contextlib.suppress(RunNotFound):
                    yield (relative := await _seen_in(await journal.events(run_id, only=_KINDS)))
                    waiting += relative.nearest_relatives()

    def nearest_relatives(self) -> list[str]:
        children = [child for child, _ in reversed(self._children[-_MAX_RELATIVES:])]
        return [self._parent, *children] if self._parent else children

    def was_quoted(self, path: Path, content: bytes, changed_at: float) -> bool:
        """Returns whether some other tool, or the input, has given all of the file since it last changed.

        So a tool of the user's own can do the reading, and so could `read_file` before it recorded versions.
        """
        if not (text := _text_of(content).strip()):
            return False
        finished: dict[str, ToolFinishedData] = {}
        backwards: Iterator[Event] = chain(reversed(self._events), self._earlier.backwards())
        for event in dropwhile(lambda event: event.kind != "model.finished", backwards):
            if event.time < changed_at and not finished:
                break
            texts = []
            if event.kind == "tool.finished" and event.time >= changed_at and not event.data.get("is_error"):
                finished[event.step] = event.data
            elif event.kind == "tool.started" and (result := finished.pop(event.step, None)):
                given = [value for value in event.data["arguments"].values() if isinstance(value, str)]
                texts = [result["text"][: result.get("shown")], *given]
            elif (
                event.kind in ("run.created", "message")
                and "message" in event.data
                and event.time >= changed_at
            ):
                texts = [Message.from_data(event.data["message"]).text]
            if any(path.name in each for each in texts) and any(_quotes(each, text) for each in texts):
                return True
        return False


def shown_in(output: str, files: Iterable[tuple[Path, bytes]]) -> Iterator[FileAccess]:
    """Yields an access to each file that has lines in a command's output, with or without their numbers."""
    lines = re.split("[\r\n]", output)
    printed = {line.strip() for line in lines}
    printed |= {line[found.end() :].strip() for line in lines if (found := _LINE_NUMBER.match(line))}
    for path, content in files:
        text, spans, at = _text_of(content), [], 0
        if not content or (text.strip() and not text.endswith("\n") and text in output):  # run into the next
            yield file_versions.read(path, content, [(0, len(text))], len(text))
            continue
        has_words = False
        for line in text.split("\n"):
            if not (bare := line.strip()) or bare in printed:
                has_words |= bool(bare)
                spans.append((at, at + len(line) + 1))
            at += len(line) + 1
        if has_words:
            longest = sorted(_joined(spans), key=lambda span: span[0] - span[1])[:_MAX_SPANS]
            yield file_versions.read(path, content, longest, at)


def _change(views: dict[str, View], change: FileAccess) -> None:
    name, version = change["file"], change["version"]
    view = views.get(name)
    if "was" not in change or version is None:
        views[name] = View(version, length=0)
    elif view is None or view.version == change["was"]:  # else it was out of date, and stays so
        was_whole = change["was"] is None or (view is not None and view.is_whole)
        views[name] = View(version, length=0 if was_whole and change["known"] else -1)


def _with_read(view: View | None, read: FileAccess) -> View:
    spans = [(start, end) for start, end in read["spans"]]
    if view and view.version == read["version"]:
        if view.is_whole:
            return view
        if view.length == read["length"]:
            spans += view.spans
    is_behind = view is not None and (view.is_behind or view.version != read["version"])
    new = View(read["version"], _joined(spans), read["length"])
    return replace(new, is_behind=is_behind and not new.is_whole)


def _joined(spans: Iterable[Span]) -> tuple[Span, ...]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, last = joined.pop()
            end = max(end, last)
        joined.append((start, end))
    return tuple(joined)


def _quotes(shown: str, text: str) -> bool:
    return f"\n{text}\n" in f"\n{shown.replace(chr(13), '').strip()}\n"


def _text_of(content: bytes) -> str:
    try:
        return TextFile(content).text
    except UnicodeError:
        return ""


async def _seen_in(events: Sequence[Event]) -> Seen:
    starts = [event.data for event in events if event.kind == "run.started" and event.data.get("previous")]
    earlier = EarlierTurns(current_journal().database, starts[-1]["previous"] if starts else None)
    seen = await earlier.fold("files", lambda: Seen(earlier))
    seen.catch_up(events)
    return seen
