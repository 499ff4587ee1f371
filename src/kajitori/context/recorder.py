"""This module journals what a model call reports along the way: notices, progress and failed tries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, cast

from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.usage import Usage
from kajitori.journal.log import Log

if TYPE_CHECKING:
    from kajitori.events import ModelFailedData, UsageJson


class Recorder(Listener):
    """A recorder journals what one model call reports.

    `noticed` is shared by the calls of one execution, so that the user hears each notice once.
    """

    def __init__(self, log: Log, key: str, noticed: set[str]) -> None:
        self.log, self.key, self.noticed = log, key, noticed
        self.attempt = 1
        self.last_error = ""

    def notice(self, text: str) -> None:
        if text not in self.noticed:
            self.noticed.add(text)
            self.log.append("notice", self.key, {"text": text})

    def progress(self, what: str, done: int, total: int, unit: Literal["bytes", "tokens", "items"]) -> None:
        self.log.announce("progress", self.key, {"what": what, "done": done, "total": total, "unit": unit})

    def failed(self, model: str, error: ModelError, then: str | None) -> None:
        data: ModelFailedData = {"model": model, "attempt": self.attempt, "error": str(error), "then": then}
        data["fallback"], data["status"] = error.fallback, error.status
        if error.usage:
            data["usage"] = billed(error.usage)
        if error.sent:
            data["recipe"], data["sent_bytes"] = error.sent
        self.log.append("model.failed", self.key, data)
        self.attempt, self.last_error = self.attempt + 1, str(error)


def billed(usage: Usage) -> UsageJson:
    data = usage.to_data()
    for counted_by_the_run in ("steps", "tool_calls", "seconds"):
        data.pop(counted_by_the_run, None)
    return cast("UsageJson", data)
