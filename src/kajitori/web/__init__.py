"""This package searches, fetches and reads web pages, for an agent or from your own code."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.core.url_credentials import Credentials, redact_url
    from kajitori.network.http import is_loopback, request_options, session
    from kajitori.sandbox.fetch import Fetched, FetchError, FetchRefused, fetch
    from kajitori.search.selection import Excerpt
    from kajitori.tools.crawler import Crawler
    from kajitori.tools.web_text import text_of
    from kajitori.web.pages import Page, page_of, select
    from kajitori.web.sealing import seal_url, unseal_url
    from kajitori.web.search import SearchHit, SearXNG, Tavily

__all__ = [
    "Crawler",
    "Credentials",
    "Excerpt",
    "FetchError",
    "FetchRefused",
    "Fetched",
    "Page",
    "SearXNG",
    "SearchHit",
    "Tavily",
    "fetch",
    "is_loopback",
    "page_of",
    "redact_url",
    "request_options",
    "seal_url",
    "select",
    "session",
    "text_of",
    "unseal_url",
]

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __getattr__ = exports(__name__)
