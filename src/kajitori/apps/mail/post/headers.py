"""This module decodes header values: encoded words, addresses, ids, dates and file names.

The standard library decodes each encoded word alone and in its labelled charset, and gives up on addresses that
Japanese phones really have, so these are read here.
"""

from __future__ import annotations

import binascii
import re
from datetime import UTC, datetime
from email.message import Message
from email.utils import parsedate_to_datetime

from kajitori.apps.mail.post.charsets import decode
from kajitori.apps.mail.post.message import Address
from kajitori.text import mend

MAX_ADDRESSES = 1_000

_WORD = r"=\?([^?\s]{1,60})\?([bBqQ])\?([^?]*)\?="
_QUOTED = r'"(?:[^"\\]|\\.){0,500}+"'
_COMMENT = r"\((?:[^()]|\([^()]*+\))*+\)"
_TOKEN = re.compile(rf'{_WORD}|{_QUOTED}|{_COMMENT}|<[^<>]*+>|[^\s"(<,;:]++|\s++|.', re.DOTALL)
# Controls, and the marks that reverse the direction of text or spell it invisibly.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff\U000e0000-\U000e007f]"
)


def printable(text: str) -> str:
    return _UNSEEN.sub("", mend(re.sub("\r\n?|[\x85\u2028\u2029]", "\n", text)))


def one_line(text: str) -> str:
    return re.sub(r"[ \t\n]+", " ", printable(text)).strip()


def from_base64(text: bytes) -> bytes:
    """Decodes base64 whatever the padding, which may be missing or in the middle."""
    blocks = re.sub(rb"[^A-Za-z0-9+/=]+", b"", text).split(b"=")
    whole = (block[:-1] if len(block) % 4 == 1 else block for block in blocks if block)
    return b"".join(binascii.a2b_base64(block + b"==") for block in whole)


def text_of(value: str) -> str:
    """Decodes a header's text, first joining neighbouring encoded words, since one may end inside a character."""
    pieces: list[str] = []
    run, label, position = b"", "", 0
    for word in re.finditer(_WORD, value):
        between, charset = value[position : word.start()], word[1].lower().partition("*")[0]
        if between.strip() or charset != label:
            pieces += [decode(run, label), between if between.strip() else ""]
            run = b""
        data = word[3].encode(errors="replace")
        run += from_base64(data) if word[2] in "bB" else binascii.a2b_qp(data, header=True)
        label, position = charset, word.end()
    return one_line("".join([*pieces, decode(run, label), value[position:]]))


def addresses_of(value: str) -> tuple[Address, ...]:
    """Splits a list of addresses and only then decodes the names, so that a name cannot add an address to it."""
    found: list[Address] = []
    tokens: list[str] = []
    unclaimed = ""  # the first half of `Doe, Jane <jane@example.com>`
    for token in [*(match[0] for match in _TOKEN.finditer(value)), ","]:
        if token == ":" and not any("@" in each for each in tokens[-20:]):
            tokens = []  # the name of a group
        elif token in (",", ";"):
            if address := _address(tokens, unclaimed):
                found.append(address)
            unclaimed, tokens = "" if address else "".join(tokens).strip(), []
        else:
            tokens.append(token)
    return tuple(found[:MAX_ADDRESSES])


def _address(tokens: list[str], unclaimed: str) -> Address | None:
    if angled := [token for token in tokens if token[0] == "<" and token[-1] == ">"]:
        address = angled[-1][1:-1].rpartition(":")[2]
        name = "".join(_unquoted(token) for token in tokens if token != angled[-1]).strip()
        name = f"{unclaimed}, {name}" if unclaimed and name else name
    else:
        words = "".join(token for token in tokens if token[0] != "(").split()
        address = next((word for word in reversed(words) if "@" in word), "")
        comments = [token[1:-1] for token in tokens if token[0] == "("]
        name = " ".join([*(_unquoted(word) for word in words if word != address), *comments])
        if not address and name.lower().startswith(("mailer-daemon", "postmaster")):
            address, name = words[0] if words else name, ""
    address = one_line(address)
    return Address(text_of(name), address) if address else None


def _unquoted(token: str) -> str:
    return re.sub(r"\\(.)", r"\1", token[1:-1]) if token[0] == token[-1] == '"' else token


def ids_of(value: str) -> list[str]:
    found = re.findall(r"<[!-;=?-~]{1,900}>", re.sub(r"\s+", "", value))
    if not found and re.fullmatch(r"[!-;=?A-~]{1,450}@[!-;=?A-~]{1,450}", value.strip()):
        return [f"<{value.strip()}>"]
    return found


def date_of(value: str) -> datetime | None:
    """Parses a date, always with a zone: UTC where the header names none."""
    value = re.sub(r"(?<=\d) JST\b", " +0900", value[:200].strip())
    for read in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            date = read(value)
            date = date if date.tzinfo else date.replace(tzinfo=UTC)
            date.astimezone(UTC)  # fails at the ends of the calendar, as comparing it later would
        except (ValueError, OverflowError, IndexError, TypeError):
            continue
        return date
    return None


def parameter(part: Message, name: str, header: str = "content-type") -> str:
    """Reads a parameter in RFC 2231's notation, or as encoded words, which Outlook sends against the rules."""
    try:
        value = part.get_param(name, "", header)
    except (TypeError, ValueError):  # numbered and unnumbered pieces of one name
        return ""
    if isinstance(value, tuple):
        charset, _, text = value
        return one_line(decode(text.encode("latin-1"), charset) if max(text, default="") <= "\xff" else text)
    return text_of(value)
