"""This module defines `Web`, which lets an agent read a public URL, as text with its links or as an image."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import Image, image_type
from kajitori.core.prompts import prompt
from kajitori.core.text import shorten
from kajitori.core.tools import Labelled, Tool
from kajitori.sandbox.fetch import MAX_BYTES, TIMEOUT, Allowance, Fetched, check_limits, fetch
from kajitori.tools.crawler import Crawler
from kajitori.tools.define import tool
from kajitori.tools.web_text import text_of

_ERROR_CHARS = 300


class Web(Capability):
    """`Web` gives an agent `fetch(url)`.

    Args:
        allow_private: Hosts, `host:port` pairs and CIDR networks that may be reached though not public.
        max_bytes: Where a body is cut, counted after decompression.
        timeout: Seconds for one download, with its redirects.
        polite: Obey robots.txt and keep to a rate for each host, as a `Crawler` does.
    """

    def __init__(
        self,
        allow_private: Sequence[str] = (),
        *,
        max_bytes: int = MAX_BYTES,
        timeout: float = TIMEOUT,
        polite: bool = False,
    ) -> None:
        check_limits(max_bytes, timeout)
        Allowance(allow_private)  # so that a bad entry is the developer's error, now, and not the model's
        self._allow_private, self._max_bytes, self._timeout = allow_private, max_bytes, timeout
        self._crawler = Crawler() if polite else None
        # With private addresses allowed, a page may be the intranet's, and an error quotes its page.
        self._label = Label("web", "untrusted", "internal" if allow_private else "public")
        # The URL is the only argument: the gate judges it, and any other could carry data out unseen.
        self.fetch = tool(
            name="fetch",
            description=prompt(__file__, "fetch"),
            effect="read",
            destination="{url}",
            timeout=None,  # the download and the reading each have their own
            label=self._label,
        )(self._fetch)

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return (self.fetch,)

    async def _fetch(self, url: str) -> Labelled:
        page = await (self._crawler.fetch if self._crawler else fetch)(
            url, allow_private=self._allow_private, max_bytes=self._max_bytes, timeout=self._timeout
        )
        label = Label(page.url, "untrusted", self._label.sensitivity, datetime.now(UTC))
        return Labelled(await _view(page), label)


async def _view(page: Fetched) -> str | Image:
    content_type = page.header("Content-Type") or ""
    if page.status >= 300:
        said = ""
        with contextlib.suppress(ToolError):
            said = shorten(await text_of(page.url, content_type, page.body), _ERROR_CHARS)
        raise ToolError(f"{page.url} answered {page.status}. {said}".strip())
    limit = f"the limit of {len(page.body):,} bytes"
    if page.cut and (image_type(page.body) or page.body.startswith(b"%PDF-")):
        raise ToolError(f"{page.url} is over {limit}, and a part of it cannot be read.")
    if image_type(page.body):
        try:
            return Image.from_bytes(page.body)
        except UsageError as error:
            raise ToolError(str(error)) from None
    lines = [f"[Redirected to <{page.url}>]"] if page.redirects else []
    text = await text_of(page.url, content_type, page.body)
    lines.append(text.strip() or "[The page has no text. It may need JavaScript.]")
    if page.cut:
        lines.append(f"[Cut here, at {limit}.]")
    return "\n".join(lines)
