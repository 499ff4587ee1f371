"""This module reports an error of the user's code briefly to a model or a client, and in full to the log."""

from __future__ import annotations

import logging
import re
import traceback

from pydantic_core import ValidationError

from kajitori.core.error_kinds import message_of
from kajitori.core.errors import ToolError
from kajitori.core.secrets import mask
from kajitori.core.text import mend, shorten

_MOST_LINES = 10
_STATEMENT = (
    r"(?:SELECT\s.{1,4000}?\sFROM|(?:INSERT|REPLACE|MERGE)(?:\s+\w+){0,2}\s+INTO|UPDATE\s+\S+\s+SET"
    r"|DELETE\s+FROM|(?:CREATE|ALTER)\s+(?:TABLE|USER|ROLE)|WITH\s+\S+\s+AS(?=\s*\())\s"
)
# In small letters it is prose, such as "select a file from the list", unless it is quoted.
_SQL = (  # compiled at the first error, which most processes never have
    rf"""(?s)(?P<quote>["'`])\s*(?i:{_STATEMENT})(?:.*(?P=quote)|.*)"""
    rf"|(?:\[SQL: .*|\[parameters: .*|\b{_STATEMENT}.*|(?i:\b(?:sql|query|statement))\b[:=] ?(?i:{_STATEMENT}).*)"
)
# What drivers and clients add after the message: the row, the statement, the document or the stack.
_DETAIL = r"\bDETAIL: |, full error: |, (?:with )?(?:param(?:eter)?s|args)[:=]|\s+Stack trace:"


def summary(error: BaseException, limit: int = 500) -> str:
    """Returns the error's type and first line, which is where libraries say what went wrong without the data."""
    message = _masked(_without_input(error) or message_of(error), limit * 40)
    lines = [line.strip() for line in re.sub(_SQL, "[SQL]", message).strip().splitlines() if line.strip()]
    said = " ".join(lines[: _MOST_LINES if lines and lines[0].endswith((":", "：")) else 1])
    return shorten(f"{type(error).__name__}: {re.split(_DETAIL, said)[0]}".rstrip(": "), limit)


def log_error(error: BaseException, what: str, run_id: str, step: str = "") -> None:
    """Logs an error that the user's code does not get to see. A `ToolError` is an answer, and logged for debugging."""
    logger = logging.getLogger("kajitori.errors")
    level = logging.DEBUG if isinstance(error, ToolError) else logging.ERROR
    if not logger.isEnabledFor(level):
        return
    whole = "".join(traceback.format_exception(error)).rstrip()
    safe = _masked(whole)
    record = logger.makeRecord(
        logger.name,
        level,
        __file__,
        0,
        "%s raised %s in run %s",
        (what, type(error).__name__, run_id),
        # A handler that is given the error formats it anew, with the secret in it.
        (type(error), error, error.__traceback__) if safe == whole else None,
        extra={"run": run_id, "step": step, "error_type": type(error).__name__, "frames": _frames(error)},
    )
    record.exc_text = safe
    logger.handle(record)


def _masked(text: str, limit: int | None = None) -> str:
    from kajitori.core.masking import mask_text

    return mask_text(mask(mend(text))[:limit])


def _frames(error: BaseException) -> list[str]:
    """Returns where it was raised, for a log that may hold no content."""
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _without_input(error: BaseException) -> str:
    """Describes a validation error anew, since pydantic's first line only counts the errors and the rest quote data."""
    if not isinstance(error, ValidationError):
        return ""
    found = error.errors(include_input=False)[:_MOST_LINES]
    return "; ".join(f"{'.'.join(map(str, each['loc'])) or error.title}: {each['msg']}" for each in found)
