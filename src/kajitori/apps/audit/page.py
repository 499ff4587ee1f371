"""This module finds what an HTML page holds that bears on its security: forms, scripts, frames and what it loads.

Only the tags are read, in one pass. A parser that builds the tree takes minutes on deeply nested markup.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterator

from pydantic import BaseModel

from kajitori.apps.audit.urls import shown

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
    """With event handlers, such as `onclick`, and `javascript:` links."""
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
    """Yields the name and attributes of each opening tag, and its content if that is not markup."""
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
