"""This module checks the names of users, and relates end users to the user who makes requests for them."""

from __future__ import annotations

from kajitori.core.errors import UsageError
from kajitori.core.text import mend

DEFAULT_USER = "default"
MAX_NAME_CHARACTERS = 500
# No end of it is also a start of it, so its first place in a name is always where the holder's name ends.
END_USER = "/end-user:"


def check_name(what: str, value: object) -> None:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARACTERS and mend(value) == value):
        raise UsageError(f"{what} is a string of 1 to {MAX_NAME_CHARACTERS} characters; got {value!r:.80}.")


def end_user_of(holder: str, name: str) -> str:
    """Returns the user whose runs and memory are those of the person whom `holder` calls `name`."""
    return holder + END_USER + name


def holder_of(user: str) -> str:
    """Returns the user who answers for an end user. Anyone else answers for themselves."""
    return user.partition(END_USER)[0]


def is_within(user: str | None, holder: str) -> bool:
    """Returns whether `user` is `holder`, or one of their end users."""
    return user is not None and holder in (user, holder_of(user))


def within(holder: str) -> tuple[str, tuple[str, str, str]]:
    """Returns `is_within` as a condition in SQL on the column `user`, with its values. An index can answer it."""
    first = end_user_of(holder, "")
    beyond = first if END_USER in holder else first[:-1] + chr(ord(first[-1]) + 1)
    return "(user = ? OR (user >= ? AND user < ?))", (holder, first, beyond)
