"""This module reads response headers as curl prints them and as browsers copy them."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import deque
from dataclasses import dataclass, field
from urllib.parse import urljoin

from kajitori import UsageError
from kajitori.apps.audit.observation import Observation, Response, read_page
from kajitori.text import mend

MAX_PASTED_BYTES = 5_000_000
MAX_HEADERS = 1_000

_METER = r"[\d\s:.kMG-]*+"  # what curl's progress meter leaves at the start of a line
_STATUS = re.compile(rf"{_METER}HTTP/[\d.]++\s++(\d{{3}})", re.IGNORECASE)
_VERBOSE = re.compile(rf"{_METER}< (HTTP/.*)")
_REQUEST = re.compile(
    r"(GET|HEAD|POST|OPTIONS) \S++ HTTP/|:(authority|method)|request headers|(リクエスト ?|要求)ヘッダー",
    re.I,
)
_TITLE = re.compile(
    r"(general|raw|response headers|view source|全般|レスポンス ?ヘッダー|応答ヘッダー)[^:]*$", re.I
)
_STATUS_LABELS = (":status", "status code", "ステータス コード")
_OTHER_LABELS = (
    *("request url", "request method", "remote address", "referrer policy"),
    *("リクエスト url", "リクエスト メソッド", "リモート アドレス", "参照ポリシー"),
)
_FIELD = re.compile(r"(:?[^:：\t]++)(?:[:：\t](.*))?")
_NAME = re.compile(r":?[a-z0-9_-][a-z0-9_.-]*")


@dataclass
class _Block:
    status: int | None = None
    headers: list[tuple[str, str]] = field(default_factory=list)


def read_pasted(url: str, text: str) -> Observation:
    """Returns the last response of the text, as an answer from `url`. Raises `UsageError`, with the line."""
    if len(text) > MAX_PASTED_BYTES:
        raise UsageError(f"Pasted headers may be {MAX_PASTED_BYTES // 10**6} MB at most.")
    text = mend(text).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    lines, origin = _without_verbosity(text.split("\n"))
    is_json = re.match(r'\s*+\{\s*+"', text)
    blocks, body = ([_from_firefox(text)], "") if is_json else _blocks(lines)
    if not (blocks[-1].headers or blocks[-1].status):
        raise UsageError("There are no response headers in it. Paste the output of: curl -sSiL URL")
    origin = "" if url.startswith(f"{origin}/") else origin  # the site's own is no stranger
    seen, at = Observation(url=url, source="pasted", origin=origin), url
    for block in blocks[:-1]:
        hop = Response.of(at, block.status, block.headers)
        if hop.first("Location"):  # not a proxy's answer, or early hints
            seen.redirects.append(hop)
            try:
                at = urljoin(at, hop.first("Location"))
            except ValueError:
                raise UsageError("A redirect in it has a Location that is no URL.") from None
    seen.response = Response.of(at, blocks[-1].status, blocks[-1].headers)
    seen.cross_origin = seen.response if origin else None
    if body.lstrip().startswith("<") and seen.response.is_html:
        seen.page = read_page(body)
    return seen


def _without_verbosity(lines: list[str]) -> tuple[list[str], str]:
    """Returns the output of `curl -v` as `curl -i` would have it, and the `Origin` that was sent."""
    first = next((line for line in lines if _VERBOSE.match(line) or _STATUS.match(line)), "")
    if not _VERBOSE.match(first):
        return lines, ""
    kept: list[str] = []
    body: list[str] = []
    origin, in_headers = "", False
    for line in lines:
        if line.lower().startswith("> origin:"):
            origin = line.partition(":")[2].strip()
        elif status := _VERBOSE.match(line):
            kept.append(status[1])
            body, in_headers = [], True
        elif in_headers and line.startswith("< ") and line[2:].strip():
            kept.append(line[2:])
        elif line.strip() == "<":
            in_headers = False
        elif not in_headers and (body or line.lstrip().startswith("<")):
            body.append(line)
    return [*kept, "", *body], origin


def _blocks(lines: list[str]) -> tuple[list[_Block], str]:
    """Returns each response's status and headers, and the body of the last."""
    start = next((at for at, line in enumerate(lines) if _STATUS.match(line)), 0)  # after the command
    if any(line.lstrip().startswith("<") for line in lines[:start]):
        start = 0  # that line is a part of the body
    rest = deque(enumerate(lines[start:], start + 1))
    blocks, after_blank, in_request, count = [_Block()], False, False, 0
    while rest:
        number, raw = rest.popleft()
        line, block = raw.strip(), blocks[-1]
        if not line:
            after_blank = True
            continue
        if (count := count + 1) > MAX_HEADERS:
            raise UsageError(f"It has more than {MAX_HEADERS:,} lines of headers.")
        if status := _STATUS.match(line):
            blocks.append(_Block(int(status[1])))
            in_request = False
        elif _REQUEST.match(line) or _TITLE.match(line):
            in_request = bool(_REQUEST.match(line))
        elif in_request or line.startswith(("#", "$ ", "```")):
            pass
        elif line.startswith("<") or (after_blank and block.headers and _starts_body(line, block)):
            return blocks, "\n".join([raw, *(text for _, text in rest)])
        elif block.headers and raw[0] in " \t" and not re.match(r"[\w-]++:(?!//)", line):
            name, value = block.headers.pop()  # a folded line
            block.headers.append((name, f"{value} {line}"))
        else:
            _add_field(block, line, number, rest)
        after_blank = False
    return blocks, ""


def _starts_body(line: str, block: _Block) -> bool:
    """Tells whether the body starts here. A stray blank line ends the headers only if the body could look like one."""
    is_text = any(key.lower() == "content-type" and "text/plain" in value for key, value in block.headers)
    return is_text or not re.match(r"[\w-]++[:：]|[a-z]++(-[a-z]++)++$", line)


def _add_field(block: _Block, line: str, number: int, rest: deque[tuple[int, str]]) -> None:
    parts = _FIELD.fullmatch(line)
    name = unicodedata.normalize("NFKC", parts[1]).strip() if parts else ""
    key, value = name.lower(), (parts[2] or "").strip() if parts else ""
    is_known = key in _STATUS_LABELS or key in _OTHER_LABELS or _NAME.fullmatch(key)
    has_colon = parts is not None and parts[2] is not None
    # Chrome's panel puts each value on a line of its own.
    following = rest[0][1].strip() if rest else ""
    if not value and following and not (has_colon and re.match(r"[\w-]++:(\s|$)", following)):
        value = rest.popleft()[1].strip()
    if not is_known or not (value or has_colon):
        raise UsageError(
            f"Line {number} is not a header like `Name: value`. Remove it, or paste from curl -sSiL."
        )
    if key in _STATUS_LABELS and (code := re.search(r"[0-9]{3}", value)):
        block.status = int(code[0])
    elif _NAME.fullmatch(key) and not key.startswith(":"):
        block.headers.append((name, value))


def _from_firefox(text: str) -> _Block:
    """Returns what "Copy All" gives: `{"Response Headers (1 kB)": {"headers": [{"name": ..., "value": ...}]}}`."""
    try:
        (section,) = (value for title, value in json.loads(text).items() if not _REQUEST.match(title))
        pairs = [(str(each["name"]), str(each["value"])) for each in section["headers"]]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UsageError("It is JSON, but not the response headers that Firefox copies.") from None
    if len(pairs) > MAX_HEADERS:
        raise UsageError(f"It has more than {MAX_HEADERS:,} headers.")
    return _Block(headers=pairs)
