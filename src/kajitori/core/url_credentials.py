"""This module finds the credentials in a URL, by where they stand and how they look, and takes them out of text."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote

REDACTED = "REDACTED"

_SHORTEST_ANYWHERE = 8  # a shorter one could be a word of the text, so it counts only in its own place
_URL = re.compile(
    r"(?P<scheme>[a-z]+://)?(?:(?P<login>[^/?#]*|[^/?#:@\[]*:(?!\d*(?:[/?#]|$)|//|\$)[^@]*)@)?"
    r"(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>\?[^#]*)?(?P<fragment>#.*)?",
    re.IGNORECASE | re.DOTALL,
)
_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|signature|credentials?|authorization|session_?id|sessid|jwt)\d*$"
    r"|(?<![a-z])(auth|sig|pass|pwd?|pat|session|sid|appid|hmac|ticket)$",
    re.IGNORECASE,
)
_SECRET_WORD = re.compile(r"token|secret|key|private|auth", re.IGNORECASE)
_SEGMENT = re.compile(r"(?<=[/;])([^/;]+?)(?=(?:\.[a-z]{2,4})?(?:[/;]|$))")
_PARAMETER = re.compile(r"(?<=[?&;#])(?:([^=&;#]*)=)?([^&;#]+)")
_NO_VALUE = re.compile(rf"{REDACTED}(-[0-9a-f]{{4,12}})?|\$\{{[\w:]+\}}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"(?:[A-Z]{0,5}[a-z]{2,15}+)++[A-Z]{0,5}\d{0,4}")
_SWITCH = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])|[a-z](?=[A-Z])")
_NO_WORD = re.compile(r"\w{24}|\d{16}|[b-df-hj-np-tv-xz]{8}", re.IGNORECASE)


def redact_url(url: str, *, strict: bool = False) -> str:
    """Returns the URL without its login, and with `REDACTED` for each value that is named or looks like a credential.

    One that only looks generated may be a page's id, so it keeps four digits of its hash to tell pages apart.
    `strict` also hides every value of the query, and each part of the path that mixes letters and digits.
    """

    def hide(before: str, value: str, is_named: bool) -> str:
        return REDACTED if is_named or strict else _tagged(value, 4)

    return _rewritten(url, hide, strict)


def without_named_credentials(url: str) -> str:
    """Replaces each value that is named as a credential by its hash, for a URL that names a stored page.

    Two pages never come to have one name. What only looks generated is most often the page's id, and stays.
    """

    def hide(before: str, value: str, is_named: bool) -> str:
        return _tagged(value, 12) if is_named else value

    return _rewritten(url, hide, False)


class Credentials:
    """This class takes the credentials in some URLs, and further `values`, out of whatever their servers answer."""

    def __init__(self, *urls: str, values: Iterable[str] = ()) -> None:
        found = {("=", value) for value in values if value}

        def note(before: str, value: str, is_named: bool) -> str:
            found.add((before, value))
            return value

        for url in urls:
            _rewritten(url, note, False)
            user, _, password = (_parts(url)["login"] or "").partition(":")
            if password:
                found.add((f"{user}:", password))
            if user and (not password or _is_generated(user)):
                found.add(("//", user))
        self._long: set[str] = set()
        patterns = set()
        for before, value in found:
            plain = unquote(value)
            escaped = quote(plain, safe="", errors="replace")
            spellings = {value, plain, escaped, quote(escaped), quote(plain, errors="replace")}
            if len(plain) >= _SHORTEST_ANYWHERE:
                self._long |= spellings
            else:
                patterns |= {rf"(?<={re.escape(before)}){re.escape(each)}(?![\w%])" for each in spellings}
        ordered = [*map(re.escape, sorted(self._long, key=len, reverse=True)), *sorted(patterns)]
        self._pattern = re.compile("|".join(ordered), re.IGNORECASE) if ordered else None

    def scrub(self, text: str) -> str:
        """Returns the text with `REDACTED` for each credential, also for one that a closing `…` has cut short."""
        if self._pattern is None:
            return text
        text = self._pattern.sub(REDACTED, text)
        if text.endswith("…"):
            for value in self._long:
                start = text.find(value[:4], max(len(text) - len(value), 0))
                if start >= 0 and value.startswith(text[start:-1]):
                    return f"{text[:start]}…"
        return text


def _tagged(value: str, digits: int) -> str:
    tag = hashlib.sha256(unquote(value).encode(errors="replace")).hexdigest()[:digits]
    return f"{REDACTED}-{tag}"


def _parts(url: str) -> re.Match[str]:
    parts = _URL.fullmatch(url)
    assert parts  # every part is optional
    return parts


def _rewritten(url: str, change: Callable[[str, str, bool], str], strict: bool) -> str:
    """Has `change` rewrite each credential, given what stands before it and whether a name says that it is one."""
    parts = _parts(url)

    def judged(before: str, value: str, is_named: bool, is_suspect: bool) -> str:
        is_secret = is_named or is_suspect or _is_generated(unquote(value))
        return change(before, value, is_named) if is_secret and not _NO_VALUE.fullmatch(value) else value

    def segment(found: re.Match[str]) -> str:
        name, equals, value = found[0].partition("=")
        if equals and _SECRET_NAME.search(name):
            return f"{name}={judged(f'{name}=', value, True, False)}"
        value, above = found[0], found.string[: found.start() - 1].rpartition("/")[2]
        plain = unquote(value)
        is_mixed = plain.isascii() and bool(re.search(r"\d", plain) and re.search("[A-Za-z]", plain))
        is_named = above.lower() in ("token", "key", "secret", "apikey") or (
            is_mixed and len(plain) > 3 and bool(_SECRET_WORD.fullmatch(above))
        )
        is_worded = is_mixed and len(plain) >= 12 and bool(re.search("(?i)token|secret", plain))
        return judged(f"{above}/", value, is_named, is_worded or (strict and is_mixed and len(plain) >= 8))

    def parameter(found: re.Match[str]) -> str:
        before = "" if found[1] is None else f"{found[1]}="
        is_named = bool(_SECRET_NAME.search(unquote(found[1] or "")))
        return before + judged(before or "?", found[2], is_named, strict)

    rest = _PARAMETER.sub(parameter, (parts["query"] or "") + (parts["fragment"] or ""))
    return (parts["scheme"] or "") + parts["host"] + _SEGMENT.sub(segment, parts["path"]) + rest


def _is_generated(value: str) -> bool:
    """Returns whether a program made it up, as it does a token, and no person chose it as a name."""
    if len(value) < _SHORTEST_ANYWHERE or not value.isascii():
        return False
    runs = [run for run in re.findall("[A-Za-z0-9]+", value) if not (_SWITCH.search(run) and _is_name(run))]
    switches = [len(_SWITCH.findall(run)) for run in runs]
    is_long = any(
        _NO_WORD.search(run) or (count and len(run) >= 16) for run, count in zip(runs, switches, strict=True)
    )
    return is_long or sum(switches) >= 4 or bool(_UUID.search(value))


def _is_name(run: str) -> bool:
    """Returns whether it is a name, such as `TheDailyShow` or `taro1990`."""
    vowels = sum(letter in "aeiou" for letter in run.lower())
    return vowels * 4 >= len(run) and bool(_CAMEL_CASE.fullmatch(run))
