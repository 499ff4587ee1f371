"""This module fills the Jinja templates of reports. In HTML and in Markdown alike, a value stays text."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from kajitori.language import Language, Words
from kajitori.text import mend

if TYPE_CHECKING:
    from jinja2 import Environment


_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BREAKS = re.compile("[\r\n\t\u2028\u2029]+")
# An underscore inside a word, and an ampersand that starts no entity, mean nothing and stay readable.
_MARKUP = re.compile(r"[\\`*\[\]<>|~]|&(?=#?\w{1,32};)|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_BLOCK_START = re.compile(r"(?:\d{1,9}(?=[.)](?: |$))|(?=[-+=#]))")


class _Markdown(str):
    """This class marks text that a filter has made safe already."""


def render(beside: str, template: str, language: Language, /, **values: object) -> str:
    """Fills the template in the folder of the module file `beside`, in which `say("phrase")` gives that folder's words.

    Values are escaped for the format that its name ends in: `.html`, `.md`, or anything else for plain text.
    HTML may extend `page.html`. The filter `link` is for a URL; Markdown also has `code` and `block`.
    """
    environment = _environment(Path(beside).parent, Path(template).suffix)
    return mend(
        environment.get_template(template).render(values, say=Words(beside, language), language=language)
    )


def markdown_text(value: object) -> str:
    """Returns one line of Markdown that shows the value as it is, in a paragraph, a list, a heading or a table."""
    text = _MARKUP.sub(r"\\\g<0>", _line(value))
    start = _BLOCK_START.match(text)
    return f"{text[: start.end()]}\\{text[start.end() :]}" if start else text


def link_target(url: str) -> str:
    """Returns the URL if it is safe to click, and otherwise one that leads nowhere."""
    is_safe = url.lower().startswith(("https://", "http://", "file:///"))
    return quote(mend(url), safe="%/:?#@!$&+,;=[]") if is_safe else "#"


def _visible(value: object) -> str:
    return _HIDDEN.sub("\ufffd", str(value).replace("\r\n", "\n"))


def _line(value: object) -> str:
    return _visible(_BREAKS.sub(" ", str(value))).strip()


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object) -> _Markdown:
    """Writes inline code, but not for a table's cell, which a `|` ends even inside code."""
    text = _line(value)
    fence, gap = _fence(text, 1), " " if "`" in text or not text else ""
    return _Markdown(f"{fence}{gap}{text}{gap}{fence}")


def _block(value: object, syntax: str = "") -> _Markdown:
    """Writes a code block, which must stand at the start of a line, outside any list."""
    text = _visible(value).rstrip("\n")
    return _Markdown(f"{_fence(text, 3)}{syntax}\n{text}\n{_fence(text, 3)}")


@functools.cache
def _environment(folder: Path, suffix: str) -> Environment:
    import jinja2

    def finish(value: object) -> object:
        if isinstance(value, _Markdown) or hasattr(value, "__html__"):
            return value
        return markdown_text(value) if suffix == ".md" else _visible(value)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).parent], encoding="utf-8"),
        autoescape=suffix == ".html",
        finalize=finish,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["link"] = link_target
    if suffix == ".md":
        environment.filters |= {
            "code": _code,
            "block": _block,
            "link": lambda url: _Markdown(link_target(url)),
        }
    return environment
