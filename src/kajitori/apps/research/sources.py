"""This module defines where a piece of research may look.

It is recorded with the run, so it holds no credential in the clear.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

from kajitori import UsageError, Web
from kajitori.web import SearXNG, Tavily, redact_url, seal_url, unseal_url

MAX_URLS = 50


@dataclass(frozen=True)
class Sources:
    """Sources says where a piece of research may look.

    Args:
        folder: Local documents.
        urls: Pages that every researcher may use. They may be on a private network.
        tavily: Search with Tavily, by `TAVILY_API_KEY`.
        searxng: The address of a SearXNG instance to search with.
        allow_private: Private hosts that search results and redirects may lead to.
        public: Anyone may know what the folder says, so its words may go into search queries.
    """

    folder: str | None = None
    urls: tuple[str, ...] = ()
    tavily: bool = False
    searxng: str | None = None
    allow_private: tuple[str, ...] = ()
    public: bool = False
    sealed: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Each of those URLs that had a credential, whole and encrypted."""

    def __post_init__(self) -> None:
        if not (self.folder or self.urls or self.tavily or self.searxng):
            raise UsageError(
                "Research needs somewhere to look. Give --dir FOLDER, --url URL or --searxng URL "
                "(also SEARXNG_URL), or set TAVILY_API_KEY."
            )
        if isinstance(self.urls, str) or len(self.urls) > MAX_URLS:
            raise UsageError(f"Give a list of {MAX_URLS} URLs at most.")
        if any("@" in _parts(url).netloc for url in self.urls):
            raise UsageError("A URL with a password would be recorded. Save the page, and use --dir.")
        if self.searxng and "@" in _parts(self.searxng).netloc:
            raise UsageError("A URL with a password would be recorded. Put it in SEARXNG_URL.")
        Web(self.allow_private)  # which refuses a bad entry
        object.__setattr__(self, "allow_private", tuple(self.allow_private))
        object.__setattr__(self, "sealed", dict(self.sealed))
        object.__setattr__(self, "urls", tuple(map(self._seal, self.urls)))
        object.__setattr__(self, "searxng", self.searxng and self._seal(self.searxng))
        if self.folder:
            object.__setattr__(self, "folder", os.fspath(self.folder))

    def _seal(self, url: str) -> str:
        if (shown := redact_url(url)) != url:
            self.sealed[shown] = seal_url(url)
        return shown

    def whole(self, url: str) -> str:
        """Returns a URL as it was given, with its credentials."""
        return unseal_url(self.sealed[url]) if url in self.sealed else url

    def engines(self) -> list[Tavily | SearXNG]:
        """Returns the web search engines that are turned on."""
        engines: list[Tavily | SearXNG] = [Tavily()] if self.tavily else []
        if self.searxng:
            configured = os.environ.get("SEARXNG_URL", "").strip()
            named = self.whole(self.searxng)
            has_password = "@" in configured and SearXNG(configured).endpoint == named
            engines.append(SearXNG(configured if has_password else named))
        return engines


def host_of(url: str) -> str:
    """Returns a URL's host as an entry of `allow_private`: that host, at that port alone."""
    parts = _parts(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"


def _parts(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    shown = url.rpartition("@")[2][:100]
    raise UsageError(f"{shown!r} is not a URL such as https://example.com/page. For files, use --dir.")
