"""This module checks the data of events against the types in `kajitori.events`."""

import functools
import sys
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from kajitori.events import DATA_TYPES
from kajitori.journal.journal import Journal
from kajitori.journal.log import Log

TESTS = str(Path(__file__).parent)


@functools.cache
def _validator(kind):
    return TypeAdapter(DATA_TYPES[kind]).validator


def mismatch(kind, data):
    """Returns what is wrong with the data, or "" if it is exactly of its kind's type."""
    try:
        _validator(kind).validate_python(data, strict=True, extra="forbid")
    except ValidationError as error:
        return f"{kind}: " + "; ".join(
            f"{'.'.join(map(str, each['loc']))}: {each['msg']} ({each['input']!r:.80})"
            for each in error.errors()[:5]
        )
    return ""


def watch_writers(monkeypatch):
    """Returns a set that gains what is wrong with each event that the product writes in this process."""
    found = set()

    def check(kind, data):
        if (wrong := mismatch(kind, data)) and not _is_written_by_a_test():
            found.add(wrong)

    def of_log(write):
        def checked(log, kind, step, data, **options):
            check(kind, data)
            return write(log, kind, step, data, **options)

        return checked

    def of_journal(write):
        def checked(journal, run_id, data, *more, **options):
            check("run.created", data)
            return write(journal, run_id, data, *more, **options)

        return checked

    for name in ("append", "commit", "announce"):
        monkeypatch.setattr(Log, name, of_log(getattr(Log, name)))
    for name in ("create", "submit"):
        monkeypatch.setattr(Journal, name, of_journal(getattr(Journal, name)))
    return found


def _is_written_by_a_test():
    """Checks who called the log: a test of the journal itself may store whatever it likes."""
    return sys._getframe(3).f_code.co_filename.startswith(TESTS)
