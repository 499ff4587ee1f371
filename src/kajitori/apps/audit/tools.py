"""This module offers the audit's two tools, to any agent or confined to an audit's sites."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import date
from functools import partial
from typing import Any

from kajitori import Label, Tool, ToolError, UsageError, home, tool
from kajitori.apps.audit import urls
from kajitori.apps.audit.judging import judge
from kajitori.apps.audit.observation import Observation
from kajitori.apps.audit.policy import Policy
from kajitori.apps.audit.report import Site
from kajitori.apps.audit.scanning import scan, scan_sealed, sealed_urls
from kajitori.text import prompt, shorten

FOLLOW_UP_REQUESTS = 2  # with the audit's three, five for a URL


def confined_tools(allowed: Sequence[str]) -> list[Tool[..., Any]]:
    """Returns both tools for exactly these URLs, which may be local. Each is visited once, for all calls."""
    visits: dict[str, Observation] = {}
    one_at_a_time = asyncio.Lock()

    async def visit(url: str) -> Observation:
        if url not in allowed:
            raise ToolError(prompt(__file__, "not audited", urls=", ".join(allowed[:20]) or "none"))
        async with one_at_a_time:
            if url not in visits and (sealed := sealed_urls.get((home(), url))):
                visits[url] = await scan_sealed(sealed, requests=FOLLOW_UP_REQUESTS)
            elif url not in visits:
                if "REDACTED" in url:
                    raise ToolError(prompt(__file__, "no credential"))
                visits[url] = await scan(url, requests=FOLLOW_UP_REQUESTS)
        return visits[url]

    # No destination for the gate to judge: the model picks from a fixed list, and so can carry nothing out.
    return _tools(visit, destination=None)


def _tools(visit: Callable[[str], Awaitable[Observation]], destination: str | None) -> list[Tool[..., Any]]:
    async def site_at(url: str) -> Site:
        try:
            address = str(urls.parse(url).with_user(None))
        except UsageError as error:
            raise ToolError(str(error)) from None
        site = judge(await visit(address), "en", Policy(), date.min)
        if site.problem:
            raise ToolError(f"Unverified. {site.problem}")
        return site

    async def check_security_headers(url: str) -> dict[str, Any]:
        site = await site_at(url)
        findings = [
            {"id": each.id, "severity": each.severity, "evidence": shorten(each.evidence, 300)}
            for each in site.findings
            if each.counts
        ]
        return {"url": site.final_url, "checks": site.checks, "findings": findings}

    async def fetch_page_content(url: str) -> dict[str, Any]:
        site = await site_at(url)
        return {"url": site.final_url, "kind": site.kind, **(site.page.model_dump() if site.page else {})}

    label = Label("audit", trust="untrusted")
    return [
        tool(
            description=prompt(__file__, each.__name__), effect="read", destination=destination, label=label
        )(each)
        for each in (check_security_headers, fetch_page_content)
    ]


check_security_headers, fetch_page_content = _tools(partial(scan, typed=False), destination="{url}")
