"""This module replaces the secrets of the environment by markers, in whatever is stored or shown.

Data that goes back to the user's own code has them put in again. What a model writes never has, or it could name a key
and have it sent.
"""

from __future__ import annotations

import base64
import functools
import html
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

from pydantic_core import from_json, to_jsonable_python

from kajitori.core.json_strings import map_strings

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
    """This names the part of the variable, and how it is escaped. It is stored, so a form never changes its meaning."""
    text: str
    before: str = ""
    after: str = ""


def _spellings(variable: str, value: str) -> Iterator[Spelling]:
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


def _in_base64(plain: Spelling) -> Iterator[Spelling]:
    """Yields the characters that come of it alone, at each of the three places where it can start.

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
    """Returns whether it has a long run of letters and digits such as no name has."""
    return len(value) >= _SHORTEST_GENERATED and any(
        not _WORDS.fullmatch(run) or len(run) >= _SHORTEST_GENERATED
        for run in re.findall(r"[A-Za-z0-9]{8,}", value)
    )


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")


D = TypeVar("D", bound=Mapping[str, Any])
SECRETS = "$secrets"
"""The key under which stored data says what its markers stand for: a variable and a form of it, or None if unknown."""
MARKER = re.compile(r"\[secret:[^\s\]]{1,200}\]")
_SHORTEST_END, _LONGEST_END = 8, 60
_MOST_CUTS = 50


class Unavailable(ValueError):
    """What a marker stands for is not in this environment."""


class Secrets:
    """`Secrets` holds the secrets of one state of the environment."""

    def __init__(self, variables: Mapping[str, str], more: Iterable[Spelling] = ()) -> None:
        found = [*(each for name in sorted(variables) for each in _spellings(name, variables[name])), *more]
        self._found = found
        self.texts = {(each.variable, each.form): each.text for each in found}
        self._by_needle: dict[str, Spelling] = {}
        for each in sorted(found, key=lambda each: -len(each.text)):  # a whole comes before its parts
            self._by_needle.setdefault(each.before + each.text + each.after, each)
        self._encoded = [_dump(needle)[1:-1] for needle in self._by_needle]
        self._markers = set(map(_plain_marker, found))
        self.longest = max(map(len, self._by_needle), default=0)

    @functools.cached_property
    def for_code(self) -> Secrets:
        """Returns the secrets for the values of the user's code, whose bytes are stored in base64.
        Other events are spared that search."""
        plain = [each for each in self._found if each.form.endswith("/") and not each.before]
        return Secrets({}, [*self._found, *(encoded for each in plain for encoded in _in_base64(each))])

    def mask_ends(self, text: str) -> str:
        """Masks the start or the end of one, where a library has shortened a value with dots, as pydantic does."""
        for found in itertools.islice(re.finditer(r"\.\.\.", whole := text), _MOST_CUTS):
            for needle, each in self._by_needle.items():
                for size in range(min(len(needle), _LONGEST_END), _SHORTEST_END - 1, -1):
                    if whole.endswith(needle[:size], 0, found.start()):
                        text = text.replace(f"{needle[:size]}...", f"{_plain_marker(each)}...")
                    if whole.startswith(needle[-size:], found.end()):
                        text = text.replace(f"...{needle[-size:]}", f"...{_plain_marker(each)}")
        return text

    def mask(self, text: str, marker: Callable[[Spelling], str] | None = None) -> str:
        for needle, each in self._by_needle.items():
            if needle in text:
                text = text.replace(needle, each.before + (marker or _plain_marker)(each) + each.after)
        return text

    def are_in(self, payload: bytes) -> bool:
        """Returns whether the JSON holds one. It is on the path of every event, and nearly always says no."""
        return any(map(payload.__contains__, self._encoded))

    def marker_in(self, payload: bytes) -> str | None:
        """Returns the first marker of one of these. Any other is ordinary text."""
        found = MARKER.findall(payload.decode()) if self._encoded and b"[secret:" in payload else ()
        return next((each for each in found if re.sub(r":\d+\]", "]", each) in self._markers), None)

    def masked(self, payload: bytes, *, restorable: bool = False) -> dict[str, Any]:
        """Returns the JSON object without them."""
        markers: dict[Spelling, str] = {}

        def new_marker(each: Spelling) -> str:
            if each not in markers:
                # Never one that the data has already: a page could plant that, to have the key put in its place.
                numbered = (f"{_plain_marker(each)[:-1]}:{number}]" for number in itertools.count(2))
                candidates = itertools.chain([_plain_marker(each)], numbered)
                markers[each] = next(marker for marker in candidates if marker not in taken)
                taken.add(markers[each])
            return markers[each]

        taken = set(MARKER.findall(payload.decode())) if restorable else set()
        data: dict[str, Any] = map_strings(
            from_json(payload), lambda text: self.mask(text, new_marker if restorable else None), keys=True
        )
        if markers:
            data[SECRETS] = {marker: [each.variable, each.form] for each, marker in markers.items()}
        return data

    def restored(self, value: Any, markers: Mapping[str, Any]) -> Any:
        def secret(found: re.Match[str]) -> str:
            if found[0] not in markers:
                return found[0]
            if markers[found[0]] is None:
                raise Unavailable(f"{found[0]} stands for a secret that was left out of the run's export")
            variable, form = markers[found[0]]
            if (text := self.for_code.texts.get((variable, form))) is None:
                raise Unavailable(f"it held the value of {variable}, which is never stored. Set it as it was")
            return text

        return map_strings(value, lambda text: MARKER.sub(secret, text), keys=True)


_known: tuple[Any, Secrets] | None = None


def of_environment() -> Secrets:
    """Returns the secrets as they are now: a tool may load or refresh a key while a run is at work."""
    global _known
    # Comparing the variables as they are held takes a microsecond, and decoding them all takes fifty.
    held = getattr(os.environ, "_data", os.environ)
    if _known is None or held != _known[0]:
        _known = (held.copy(), Secrets(os.environ.copy()))
    return _known[1]


def mask(text: str) -> str:
    return of_environment().mask(text)


def mask_json(payload: bytes) -> bytes:
    """Masks what identifies a step, which is still that step after a key has been replaced."""
    secrets = of_environment()
    return secrets.mask(payload.decode()).encode() if secrets.are_in(payload) else payload


def mask_data(data: D, *, restorable: bool = False) -> D:
    """Returns the data itself, or a masked copy if it holds a secret."""
    secrets = of_environment().for_code if restorable else of_environment()
    if secrets.longest and secrets.are_in(payload := _dump(data)):
        return cast(D, secrets.masked(payload, restorable=restorable))
    return data


def restored(value: Any, data: Mapping[str, Any]) -> Any:
    """Returns a part of stored `data`, with the secrets that were taken out of it. Raises `Unavailable`."""
    return of_environment().restored(value, data[SECRETS]) if SECRETS in data else value


def opened(data: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the whole of what `mask_data` was given. Raises `Unavailable`."""
    rest = {name: each for name, each in (data or {}).items() if name != SECRETS}
    plain: dict[str, Any] = restored(rest, data or {})
    return plain


def disowned(value: Any) -> Any:
    """Makes the markers stand for nothing in data from elsewhere, which could name any variable of ours."""
    if isinstance(value, dict):
        return {
            name: dict.fromkeys(item) if name == SECRETS and isinstance(item, dict) else disowned(item)
            for name, item in value.items()
        }
    return list(map(disowned, value)) if isinstance(value, list) else value


def _plain_marker(each: Spelling) -> str:
    return f"[secret:{re.sub(r'[^A-Za-z0-9_.-]', '_', each.variable[:100])}]"


def _dump(data: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, default=to_jsonable_python).encode(errors="replace")
