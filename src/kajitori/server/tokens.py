"""Bearer tokens, each of which stands for a user. No message here repeats one."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Mapping

from kajitori.core.errors import UsageError
from kajitori.core.users import END_USER, check_name
from kajitori.network.auth import HOW_TO_MAKE, TOKEN
from kajitori.text import read_text

VARIABLE = "KAJITORI_TOKENS"
MAX_FILE_BYTES = 1_000_000
_RULE = f"A token is 16 to 1,000 ASCII characters with no space. {HOW_TO_MAKE}"


def tokens_from(file: str | None) -> dict[str, str] | None:
    """The user of each token, from the file or else the variable. None if there is neither."""
    if file is not None:
        return _parsed(read_text(file, MAX_FILE_BYTES).splitlines(), f"{file}, line")
    given = os.environ.get(VARIABLE, "").strip()
    return _parsed(re.split("[,\n]", given), f"{VARIABLE}, entry") if given else None


def _parsed(lines: list[str], where: str) -> dict[str, str]:
    users: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        words = line.split(None, 1)
        if not words or words[0].startswith("#"):
            continue
        token = unicodedata.normalize("NFKC", words[0])
        if len(words) != 2 or not TOKEN.fullmatch(token):
            raise UsageError(f"{where} {number}: write a token, a space and its user. {_RULE}")
        user = re.split(r"\s#", words[1])[0].strip()
        if users.setdefault(token, user) != user:
            raise UsageError(f"{where} {number}: that token is already another user's. {HOW_TO_MAKE}")
    return users


def checked(users: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(users, Mapping) or not users:  # an empty file must not leave the server open
        raise UsageError(f"The tokens are empty. Give at least one, with its user. {HOW_TO_MAKE}")
    for token, user in users.items():
        if not (isinstance(token, str) and TOKEN.fullmatch(token)):
            raise UsageError(f"tokens= maps each token to its user. {_RULE}")
        check_name("A token's user", user)
        if END_USER in user:
            raise UsageError(
                f"A token's user may not have {END_USER} in its name: it marks another's end user."
            )
    return dict(users)
