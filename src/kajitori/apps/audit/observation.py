"""This module defines what was seen of a site: its responses, and what its page holds that bears on security.

All of it goes into the journal, so secrets are taken out as it is made.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import BaseModel

from kajitori.apps.audit.urls import public, shown
from kajitori.text import mend
from kajitori.web import Credentials

HIDDEN = "…"
DELETED = "Max-Age=0"

_SECRET = re.compile("auth|token|secret|key|sess|cookie|csrf|xsrf|jwt|password|signature")
_OURS = ("source", "failure")
_ADDRESSES = ("location", "content-location", "refresh", "link", "referer")
# Browsers ignore a value after the first two, as in `Secure=true`.
_FLAG = re.compile(r"(secure|httponly)(?=\s*(=|$))|samesite\s*(=\s*[a-z]{0,12}|$)", re.IGNORECASE)
MAX_LISTED = 20

_OPENING = re.compile(r"<!--|<([a-zA-Z][^\s/>]*+)")
_TO_THE_END = re.compile(r"""(?:[^>=]++|=\s*+"[^"]*+"|=\s*+'[^']*+'|=)*+""")
_ATTRIBUTE = re.compile(r"""([^\s/=]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|(\S*+)))?""")
_NOT_MARKUP = ("script", "style", "title", "textarea", "noscript")  # the last, wherever scripts run
_CLOSING = {name: re.compile(f"</{name}", re.IGNORECASE) for name in _NOT_MARKUP}
_OF_THE_HEAD = {"html", "head", "meta", "title", "base", "link", "script", "style", "noscript", "template"}
_SCRIPT_TYPES = re.compile("|module|importmap|.*(java|ecma)script.*")
_ACTIVE = {
    "script": "src",
    "iframe": "src",
    "frame": "src",
    "embed": "src",
    "object": "data",
    "form": "action",
}
_PASSIVE = ("img", "audio", "video", "source")


class Page(BaseModel):
    title: str = ""
    forms: int = 0
    password_fields: int = 0
    inline_scripts: int = 0
    """The count includes event handlers, such as `onclick`, and `javascript:` links."""
    external_scripts: list[str] = []
    frames: list[str] = []
    mixed_active: list[str] = []
    """Scripts, styles, frames and form targets at `http://` addresses."""
    mixed_passive: list[str] = []
    meta_policies: list[str] = []
    meta_referrers: list[str] = []
    is_whole: bool = True

    @property
    def is_static(self) -> bool:
        active = self.forms or self.password_fields or self.inline_scripts or self.external_scripts
        return self.is_whole and not active


def read_page(text: str, *, is_whole: bool = True) -> Page:
    page, in_head = Page(is_whole=is_whole), True
    for name, attributes, content in _tags(text):
        in_head = in_head and name in _OF_THE_HEAD
        kind, source = attributes.get("type", "").lower(), attributes.get("src", "")
        is_script_link = attributes.get("href", "").lower().startswith("javascript:")
        page.inline_scripts += is_script_link or any(key.startswith("on") for key in attributes)
        match name:
            case "title" if in_head:
                page.title = " ".join(content[:200].split())
            case "form":
                page.forms += 1
            case "input" if kind == "password":
                page.password_fields += 1
            case "script" if source:
                _append_if_room(page.external_scripts, shown(source))
            case "script" if content.strip() and _SCRIPT_TYPES.fullmatch(kind[:100]):
                page.inline_scripts += 1
            case "iframe" | "frame":
                _append_if_room(page.frames, shown(source))
            case "meta" if attributes.get("name", "").lower() == "referrer":
                _append_if_room(page.meta_referrers, attributes.get("content", ""))
            # Browsers ignore a policy outside the head.
            case "meta" if in_head and attributes.get("http-equiv", "").lower() == "content-security-policy":
                _append_if_room(page.meta_policies, attributes.get("content", ""))
        is_style = name == "link" and "stylesheet" in attributes.get("rel", "").lower()
        loaded = attributes.get("href" if is_style else _ACTIVE.get(name, ""), "")
        if loaded.lower().startswith("http://"):
            _append_if_room(page.mixed_active, f"<{name}> {shown(loaded)}")
        elif name in _PASSIVE and source.lower().startswith("http://"):
            _append_if_room(page.mixed_passive, f"<{name}> {shown(source)}")
    return page


def _append_if_room(items: list[str], item: str) -> None:
    if len(items) < MAX_LISTED:
        items.append(item)


def _tags(text: str) -> Iterator[tuple[str, dict[str, str], str]]:
    """Yields the name and attributes of each opening tag, and its content if that is not markup.

    It takes one pass, where a parser that builds the tree takes minutes on deeply nested markup.
    """
    at = 0
    while opening := _OPENING.search(text, at):
        if not opening[1]:
            end = text.find("-->", opening.start() + 2)
            at = len(text) if end < 0 else end
            continue
        name, inside = opening[1].lower(), _TO_THE_END.match(text, opening.end())
        assert inside is not None
        attributes: dict[str, str] = {}
        for key, *values in _ATTRIBUTE.findall(inside[0]):
            attributes.setdefault(key.lower(), _unescaped("".join(values)).strip())
        at = start = inside.end() + 1
        if name in _CLOSING:
            closing = _CLOSING[name].search(text, start)
            at = closing.start() if closing else len(text)
        yield name, attributes, text[start:at]


def _unescaped(value: str) -> str:
    try:
        return html.unescape(value)
    except ValueError:  # a character reference of thousands of digits
        return value


class Response(BaseModel):
    url: str
    status: int | None
    """It is None if pasted headers came without a status line."""
    headers: list[tuple[str, str]]

    @classmethod
    def of(cls, url: str, status: int | None, headers: Iterable[tuple[str, str]]) -> Response:
        pairs = [(mend(name), _without_secrets(name.lower(), mend(value).strip())) for name, value in headers]
        return cls(url=shown(url), status=status, headers=pairs)

    def all(self, name: str) -> list[str]:
        return [value for key, value in self.headers if key.lower() == name.lower()]

    def first(self, name: str) -> str:
        return next(iter(self.all(name)), "")

    def items(self, name: str) -> list[str]:
        """Returns the members of a comma-separated header, over all its lines, in lower case."""
        return [item.strip().lower() for value in self.all(name) for item in value.split(",") if item.strip()]

    @property
    def is_https(self) -> bool:
        return self.url.startswith("https:")

    @property
    def is_success(self) -> bool:
        return self.status is None or 200 <= self.status < 300

    @property
    def is_html(self) -> bool:
        """Tells whether the response is HTML. With no type, a browser may take it for HTML."""
        kind = self.first("Content-Type").partition(";")[0].lower()
        return not kind or "html" in kind


class Observation(BaseModel):
    url: str
    source: Literal["fetched", "pasted"]
    redirects: list[Response] = []
    response: Response | None = None
    page: Page | None = None
    failure: Literal["", "unreachable", "refused-redirect"] = ""
    detail: str = ""
    origin: str = ""
    """The `Origin` of a stranger that was sent, and `cross_origin` the answer to it."""
    cross_origin: Response | None = None
    plain: Response | None = None
    """Where asking for the same page over plain HTTP ended."""
    requests: int = 0
    """The count leaves out redirects."""

    def without_credentials(self, url: str) -> Observation:
        """Returns a copy without the credentials of the URL that was asked for, wherever the site has repeated them."""
        scrub = Credentials(url).scrub

        def scrubbed(value: object) -> object:
            if isinstance(value, dict):
                return {name: each if name in _OURS else scrubbed(each) for name, each in value.items()}
            if isinstance(value, list):
                return list(map(scrubbed, value))
            return scrub(value) if isinstance(value, str) else value

        return Observation.model_validate(scrubbed(self.model_dump(mode="json") | {"url": public(url)}))


def is_kept_whole(name: str) -> bool:
    """Tells whether the value of this header is there to be judged."""
    return name.lower() not in _ADDRESSES and not _SECRET.search(name.lower())


def _without_secrets(name: str, value: str) -> str:
    if name == "set-cookie":
        pair, *attributes = value.split(";")
        flags = [flag[0] for each in attributes if (flag := _FLAG.match(each.strip()))]
        flags += [DELETED] * _deletes(attributes)
        return "; ".join([f"{pair.partition('=')[0].strip() if '=' in pair else ''}={HIDDEN}", *flags])
    if name in _ADDRESSES:
        return shown(value)
    return HIDDEN if _SECRET.search(name) else value


def _deletes(attributes: list[str]) -> bool:
    """Tells whether the line removes a cookie. Max-Age overrides Expires, for which frameworks write 1970 or so."""
    values = {key.strip(): text.strip() for key, _, text in (a.lower().partition("=") for a in attributes)}
    if "max-age" in values:
        return bool(re.fullmatch(r"0+|-\d+", values["max-age"]))
    return bool(re.search(r"\b19[7-9]\d\b", values.get("expires", "")))
