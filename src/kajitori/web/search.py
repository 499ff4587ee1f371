"""This module searches the web through Tavily or SearXNG, as an agent's capability or by `find` in your own code."""

from __future__ import annotations

import abc
import asyncio
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from kajitori.control.gate import Gate, Governing
from kajitori.core.capability import RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.prompts import prompt
from kajitori.core.text import mend, shorten
from kajitori.core.tools import Labelled, Tool
from kajitori.models.failures import retry_after
from kajitori.network.http import read_up_to, request_options, session
from kajitori.sandbox import fetch as fetching
from kajitori.tools.define import tool

RESULTS = 5
MAX_QUERY_CHARS = 400  # Tavily answers 400 to a longer one
MAX_ANSWER_BYTES = 5_000_000
TIMEOUT = 60.0
MAX_WAIT = 60.0
_TRIES = 3
_FIRST_WAIT = 1.0
_PASSING = (429, 500, 502, 503, 504)
# To SearXNG, a word that starts so chooses an engine, a language or a time limit, or asks for a redirect.
_SEARXNG_SYNTAX = re.compile(r"(?<!\S)[!:<]+")


@dataclass(frozen=True, slots=True)
class SearchHit:
    """`SearchHit` is one result of a search engine."""

    title: str
    url: str
    extract: str


class WebSearch(Governing, abc.ABC):
    """`WebSearch` gives an agent a search tool, and tells its gate that `endpoint` is a search endpoint."""

    def __init__(self, name: str, setting: str, url: str, secret: str = "") -> None:
        try:
            base = fetching.parse_url(url)
        except ToolError:
            raise UsageError(f"{setting} takes a URL that starts with http:// or https://.") from None
        self.name = name
        self._url = base.with_path(base.path.rstrip("/").removesuffix("/search") + "/search")
        self._secret = secret or base.password or ""
        self.endpoint = str(self._url.with_user(None))
        self.search = tool(
            name="web_search",
            description=prompt(__file__, "search"),
            effect="read",
            destination=self.endpoint,
            timeout=None,  # each try has its own
            label=Label(name, "untrusted", "public"),
        )(self._search)

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return (self.search,)

    def govern(self, gate: Gate) -> Gate:
        return gate.extended(search=self.endpoint)

    async def find(self, query: str) -> list[SearchHit]:
        """Returns the best five pages. Only the first 400 characters of the query count. Raises `ToolError`."""
        query = " ".join(mend(query[: MAX_QUERY_CHARS * 4]).split())[:MAX_QUERY_CHARS]
        if not query:
            raise ToolError("The query is empty. Give a few key words.")
        answer = await self._answer(query)
        hits: dict[str, SearchHit] = {}
        for result in answer["results"]:
            url = result.get("url") if isinstance(result, dict) else None
            if isinstance(url, str) and (url := _web_address(url)) and url not in hits:
                title, extract = (mend(str(result.get(key) or "")) for key in ("title", "content"))
                hits[url] = SearchHit(shorten(title, 200), url, shorten(extract, 2_500))
        if not hits and (engines := answer.get("unresponsive_engines")):
            raise ToolError(f"{self.name} found nothing, and these engines failed: {self._quoted(engines)}")
        return list(hits.values())[:RESULTS]

    @abc.abstractmethod
    def _request(self, query: str) -> dict[str, Any]:
        """Returns arguments for aiohttp's `request`."""

    @abc.abstractmethod
    def _advice(self, status: int) -> str: ...

    async def _search(self, query: str) -> Labelled:
        shown = "\n\n".join(f"{hit.title} <{hit.url}>\n{hit.extract}" for hit in await self.find(query))
        label = Label(self.name, "untrusted", "public", datetime.now(UTC))
        return Labelled(shown or prompt(__file__, "no results"), label)

    async def _answer(self, query: str) -> dict[str, Any]:
        for attempt in range(_TRIES):
            status, asked, body = await self._send(query)
            wait = _FIRST_WAIT * 2**attempt if asked is None else asked
            if status not in _PASSING or wait > MAX_WAIT or attempt == _TRIES - 1:
                break
            await asyncio.sleep(wait)
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            answer = None
        answer = answer if isinstance(answer, dict) else {}
        if status != 200:
            said = answer.get("detail") or answer.get("error") or ""
            said = self._quoted(said.get("error", said) if isinstance(said, dict) else said)
            advice = "Try later." if status in _PASSING else self._advice(status)
            raise ToolError(" ".join(filter(None, [f"{self.name} answered {status}.", said, advice])))
        if not isinstance(answer.get("results"), list):
            raise ToolError(f"{self.endpoint} did not answer with {self.name}'s JSON. Check the address.")
        return answer

    async def _send(self, query: str) -> tuple[int, float | None, bytes]:
        """Sends the query. No redirect is followed: the key and the query go to the configured address alone."""
        import aiohttp

        options = {**self._request(query), **request_options(self.endpoint)}
        client = await session()
        try:
            async with (
                asyncio.timeout(TIMEOUT),
                client.request(url=self._url, allow_redirects=False, **options) as response,
            ):
                body = await read_up_to(response.content, MAX_ANSWER_BYTES + 1)
        except TimeoutError:
            raise ToolError(f"{self.name} gave no answer within {TIMEOUT:g} s. Try later.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = self._quoted(fetching.cause_of(error))
            raise ToolError(f"Cannot reach {self.name} at {self.endpoint}: {cause}.") from None
        if len(body) > MAX_ANSWER_BYTES:
            raise ToolError(f"{self.name}'s answer is over the limit of {MAX_ANSWER_BYTES // 10**6} MB.")
        return response.status, retry_after(response.headers), body

    def _quoted(self, said: object) -> str:
        text = str(said).replace(self._secret, "[secret]") if self._secret else str(said)
        return shorten(mend(text), 300)


class Tavily(WebSearch):
    """`Tavily` gives an agent `web_search`, through Tavily.

    The defaults come from `TAVILY_API_KEY` and `TAVILY_BASE_URL`. A search is `advanced`.
    """

    def __init__(self, api_key: str | None = None, *, base_url: str | None = None) -> None:
        key = (api_key or os.environ.get("TAVILY_API_KEY", "")).strip()
        if not key:
            raise UsageError("Tavily needs a key. Set TAVILY_API_KEY.")
        if not (key.isascii() and key.isprintable()):
            raise UsageError("TAVILY_API_KEY has a character that no key has. Copy it again.")
        url = base_url or os.environ.get("TAVILY_BASE_URL", "").strip() or "https://api.tavily.com"
        super().__init__("Tavily", "TAVILY_BASE_URL", url, key)

    def _request(self, query: str) -> dict[str, Any]:
        return {
            "method": "POST",
            "headers": {"Authorization": f"Bearer {self._secret}"},
            "json": {"query": query, "search_depth": "advanced", "max_results": RESULTS},
        }

    def _advice(self, status: int) -> str:
        if status in (432, 433):
            return "The plan's credits or its spending limit are used up."
        return {400: "", 401: "Check TAVILY_API_KEY.", 403: "Check TAVILY_API_KEY."}.get(
            status, "Check TAVILY_BASE_URL."
        )


class SearXNG(WebSearch):
    """`SearXNG` gives an agent `web_search`, through a SearXNG instance.

    The default is the instance at `SEARXNG_URL`. A user name and password in the URL are sent as Basic.
    """

    def __init__(self, url: str | None = None) -> None:
        if not (url := url or os.environ.get("SEARXNG_URL", "").strip()):
            raise UsageError("SearXNG needs the address of an instance. Set SEARXNG_URL.")
        super().__init__("SearXNG", "SEARXNG_URL, like --searxng,", url)

    def _request(self, query: str) -> dict[str, Any]:
        return {"method": "GET", "params": {"q": _SEARXNG_SYNTAX.sub("", query), "format": "json"}}

    def _advice(self, status: int) -> str:
        if status == 403:
            return "JSON is off by default: add json to search.formats in the instance's settings.yml."
        return "" if status == 400 else "Check the instance's address."


def _web_address(url: str) -> str:
    """Returns the URL if it is a web page's, and otherwise nothing. A result may not bring credentials with it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    is_fit = parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc
    return mend(url) if is_fit and len(url) <= fetching.MAX_URL_CHARS else ""
