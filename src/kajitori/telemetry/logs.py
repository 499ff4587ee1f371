"""This module writes one JSON line for each notable event, on the logger `kajitori`."""

from __future__ import annotations

import json
import logging
import os
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.events import STATUS_AFTER, Event
from kajitori.core.secrets import mask
from kajitori.core.text import mend
from kajitori.telemetry.conventions import facts, spending
from kajitori.telemetry.spans import Span

if TYPE_CHECKING:
    from kajitori.telemetry.content import Content

logger = logging.getLogger("kajitori")
_NOTABLE = frozenset(STATUS_AFTER) | {
    *("model.finished", "model.failed", "tool.finished", "step.finished", "step.failed"),
    *("gate.decided", "pause.decided", "compaction", "pruning", "clipping", "notice"),
}


def write(event: Event, span: Span, content: Content | None) -> None:
    if event.kind not in _NOTABLE or event.data.get("then") == "allow":
        return
    ends_it = span.ended is event
    level = logging.INFO
    if event.kind == "run.failed":
        level = logging.ERROR
    elif (ends_it and span.error) or event.kind in ("model.failed", "run.stopped"):
        level = logging.WARNING
    # With no handler, `logging` would print the warnings among the program's own output.
    if not (logger.isEnabledFor(level) and logger.hasHandlers()):
        return
    fields = {
        **_heading(event.time, level, event.kind),
        "run": event.run_id,
        "seq": event.seq,
        "step": event.step,
        "name": event.data.get("name") if event.kind == "gate.decided" else span.name,
        "trace_id": span.trace.id,
        "span_id": span.id,
        **facts(event),
    }
    if ends_it:
        fields["outcome"] = span.outcome
        fields |= {"seconds": round(span.end - span.start, 3)} if span.is_timed else {}
        fields |= {"error.type": span.error} if span.error else {}
        fields |= spending(span.usage) if span.usage else {}
    if content and (said := content.of_event(event) | (content.of_span(span) if ends_it else {})):
        fields["content"] = said
    logger.log(level, "%s", _line(fields), extra={"kajitori": fields})


def destination() -> str | None:
    """Returns what KAJITORI_LOG asks for: `json`, which is stderr, or a file."""
    value = os.environ.get("KAJITORI_LOG", "").strip()
    if value.lower() in ("", "json"):
        return value.lower() or None
    if not (Path(value).suffix or os.path.dirname(value)):
        raise UsageError(
            f"KAJITORI_LOG is {value!r}. Set it to json for stderr, or to a file such as runs.jsonl."
        )
    return os.path.expanduser(value)


def handler_for(where: str | None) -> logging.Handler | None:
    if where is None:
        return None
    handler: logging.Handler
    try:
        handler = logging.StreamHandler() if where == "json" else _File(where, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write the log {where}: {error.strerror}. Change KAJITORI_LOG.") from None
    handler.setFormatter(_Lines())
    return handler


class _File(WatchedFileHandler):
    """Only its owner can read it, and it is opened again after a rotation."""

    def _open(self) -> Any:
        if own_files.OwnFiles().leads_to(self.baseFilename):
            raise own_files.refusal(self.baseFilename)
        return open(
            self.baseFilename, "a", encoding="utf-8", opener=lambda path, how: os.open(path, how, 0o600)
        )


class _Lines(logging.Formatter):
    """Whatever else is said on the logger becomes a JSON line too."""

    def format(self, record: logging.LogRecord) -> str:
        if hasattr(record, "kajitori"):
            return record.getMessage()
        fields = _heading(record.created, record.levelno, "log") | {"message": mask(record.getMessage())}
        if record.exc_info and record.exc_info[0]:
            fields["error.type"] = record.exc_info[0].__name__
        if hasattr(record, "frames"):  # of `log_error`. The error's own words are content
            said = vars(record)
            fields |= {"run": said["run"], "step": said["step"], "error.type": said["error_type"]}
            fields["traceback"] = said["frames"]
        return _line(fields)


def _heading(time: float, level: int, event: str) -> dict[str, Any]:
    at = datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")
    return {"v": 1, "time": at, "level": logging.getLevelName(level).lower(), "event": event}


# JSON allows these as they are, but a terminal obeys some and a reader splits lines at others.
_ESCAPES = {
    code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}


def _line(fields: dict[str, Any]) -> str:
    line = json.dumps(fields, ensure_ascii=False)
    return line if line.isascii() else mend(line).translate(_ESCAPES)
