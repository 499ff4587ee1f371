"""Tells which environment variables hold secrets, and how those may be spelled when a tool quotes them."""

from __future__ import annotations

import base64
import html
import json
import os
import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

_SHORTEST = 8
_SHORTEST_PHRASE = 12  # `postgres` and `not-needed` are words of other texts too
_SHORTEST_GENERATED = 16
_SURELY = (
    r"(?:api|app|access|account|secret|private|signing|encryption|master|license|subscription|admin)_?keys?"
    r"|tokens?|secrets?|pass(?:words?|wd|phrase)|credentials?|authorization|cookies?"
    r"|(?<![a-z])(?:pass|pat|auth|jwt|sig|pw)|_pwd"
)
_PERHAPS = r"keys?(?![a-z])|webhook|(?<![a-z])(?:dsn|salt)|appid"
_WHICH = r"(?:_?\d+|_(?:prod|production|live|stg|staging|dev|test|old|new|main|admin))?$"
_IS_SECRET = re.compile(rf"(?:{_SURELY}){_WHICH}")
_IS_PASSWORD = re.compile(rf"(?:passw(?:or)?d|_pass|_pwd){_WHICH}")
_ISSUED = re.compile(
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|AIza|hf_"
)
_WEBHOOK = re.compile(r"webhook|://hooks\.", re.IGNORECASE)
_ADDRESS = re.compile(r"\w+://.*|[\w.+-]+@[\w-]+(?:\.[a-z]{2,})+")
_MAY_BE_SECRET = re.compile(rf"(?:{_SURELY})(?![a-z])|{_PERHAPS}")
_IS_ABOUT_ONE = re.compile(
    r"public|publishable|_(?:file|path|dir|sock|ids?|name|user(?:name)?|type|arn|model|scopes?|ttl)$"
)
_WORDS = re.compile(r"[A-Za-z][a-z]*(?:[ _.-][A-Za-z][a-z]*)*|[A-Z_]+|[\d.]+")
_USERINFO = re.compile(r"://([^/:@\s]*)(?::([^/\s]+))?@")
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]+)(?:=((?:Basic |Bearer )?[^;,&\s"']+)|["']: ?["']((?:[^"'\\]|\\.)+))"""
)


class Spelling(NamedTuple):
    """`text` counts as a secret where it stands between `before` and `after`."""

    variable: str
    form: str
    """Which part of the variable it is, and how it is escaped. It is stored, so a form never changes its meaning."""
    text: str
    before: str = ""
    after: str = ""


def spellings(variable: str, value: str) -> Iterator[Spelling]:
    for part, text, before, after in _parts(variable, value.strip()):
        escaped = {
            "": text,
            "url": quote(text, safe="", errors="replace"),
            "path": quote(text, errors="replace"),
            "form": quote_plus(text, errors="replace"),
            "json": json.dumps(text, ensure_ascii=False)[1:-1],
            "ascii": json.dumps(text)[1:-1],
            "repr": repr(text)[1:-1],
            "slashes": text.replace("/", r"\/"),
            "unquoted": unquote(text),
            "html": html.escape(text),
            "go": re.sub("[&<>]", lambda sign: f"\\u{ord(sign[0]):04x}", json.dumps(text)[1:-1]),
        }
        for how, spelled in escaped.items():
            yield Spelling(variable, f"{part}/{how}", spelled, before, after)


def in_base64(plain: Spelling) -> Iterator[Spelling]:
    """The characters that come of it alone, at each of the three places where it can start.

    Those around them hold bits of it too, so the form has a check, and no other value can be put in its place.
    """
    content = plain.text.encode(errors="replace")
    check = blake2b(content, digest_size=2).hexdigest()
    for skipped in range(3):
        whole = content[skipped : skipped + (len(content) - skipped) // 3 * 3]
        for alphabet in (b"+/", b"-_"):
            form = f"{plain.form} base64{alphabet.decode()} {skipped} {check}"
            yield Spelling(plain.variable, form, base64.b64encode(whole, alphabet).decode())


def _parts(variable: str, value: str) -> Iterator[tuple[str, str, str, str]]:
    yield from _secrets("all", variable, value)
    if 2 < len(value) < _SHORTEST_PHRASE and _IS_PASSWORD.search(_folded(variable)):
        yield "all", value, ":", "@"
        yield "all", value, f"{variable}=", ""
    for user, password in _USERINFO.findall(value):
        if _is_secret("password", password):
            yield "password", password, "", ""
        elif password:
            yield "password", password, f"{user}:", "@"
        elif _is_generated(user):
            yield "user", user, "", ""
    # A query, a connection string, a list of headers or a JSON document.
    for name, plain, quoted in _PAIR.findall(value):
        inner = unquote(plain) or quoted.replace("\\n", "\n").strip()
        yield from _secrets(f"field {name}", name, inner)
    last = value.partition("?")[0].rstrip("/").rpartition("/")[2]
    if _WEBHOOK.search(f"{variable} {value}") and _is_generated(last):
        yield "last", last, "", ""


def _secrets(part: str, name: str, value: str) -> Iterator[tuple[str, str, str, str]]:
    if _is_secret(name, value):
        yield part, value, "", ""
        # `Bearer KEY`, `user:KEY,other:KEY`, or the lines of a private key.
        words = () if "://" in value or value.startswith("{") else re.split(r"[\s,;:]+|\\n|=(?=[^=])", value)
        for number, word in enumerate(words):
            is_password = value.endswith(f":{word}") and _is_secret(name, word)
            if word != value and (is_password or _is_generated(word)):
                yield f"{part} {number}", word, "", ""


def _is_secret(name: str, value: str) -> bool:
    name = _folded(name)
    if _ISSUED.match(value) and _is_generated(value):
        return True
    if len(value) < _SHORTEST or _IS_ABOUT_ONE.search(name) or not _MAY_BE_SECRET.search(name):
        return False
    if os.path.isabs(value) and os.path.exists(value):
        return False
    if _IS_SECRET.search(name) and (_IS_PASSWORD.search(name) or not _ADDRESS.fullmatch(value)):
        return len(value) >= _SHORTEST_PHRASE or not _WORDS.fullmatch(value)
    return _is_generated(value) and "://" not in value and not re.search(r"\.[a-z]{2,7}$", value)


def _is_generated(value: str) -> bool:
    """Whether it has a long run of letters and digits such as no name has."""
    return len(value) >= _SHORTEST_GENERATED and any(
        not _WORDS.fullmatch(run) or len(run) >= _SHORTEST_GENERATED
        for run in re.findall(r"[A-Za-z0-9]{8,}", value)
    )


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")
