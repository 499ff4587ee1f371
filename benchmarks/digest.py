"""Reads every recorded feed as a digest does, and compares it with what other parsers found in it."""

from __future__ import annotations

import asyncio
import json
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from benchmarks.command import Figures, parser, report, require
from kajitori.apps.digest import Config, Item, read_source
from kajitori.apps.digest.archive import WritableArchive
from kajitori.apps.digest.sources import read_all


def is_same_link(url: str, written: str) -> bool:
    """The expected link is as written: it may be relative, and have tracking parameters."""
    ours, theirs = urlsplit(url), urlsplit(written)
    same_page = (ours.path, ours.fragment) == (theirs.path, theirs.fragment) and theirs.netloc in (
        "",
        ours.netloc,
    )
    return same_page and set(parse_qsl(ours.query)) <= set(parse_qsl(theirs.query))


def checks(items: list[Item], expected: dict[str, Any]) -> dict[str, bool]:
    """Only those for which there is an expectation."""
    first = items[0]
    found = {"link": is_same_link(first.url, expected["first_link"])}
    if expected["first_title"]:
        found["title"] = first.title == " ".join(filter(None, expected["first_title"].split(" ")))
    if "first_date_utc" in expected:
        found["instant"] = first.date == datetime.fromisoformat(expected["first_date_utc"])
    if "first_date_raw" in expected:
        found["dated"] = first.date is not None
    return found


async def measure(folder: Path) -> Figures:
    rows = [json.loads(line) for line in (folder / "expected.jsonl").read_text(encoding="utf-8").splitlines()]
    results: list[dict[str, bool]] = []
    articles = 0
    config = Config(interests=["-"], categories=["-"], sources=[str(folder / row["file"]) for row in rows])
    with tempfile.TemporaryDirectory() as archive:
        harvests = await read_all(config, WritableArchive(archive))
    for expected, harvest in zip(rows, harvests, strict=True):
        items = harvest.items
        articles += len(items)
        results.append({"parsed": bool(items), **(checks(items, expected) if items else {})})
    figures: Figures = {
        "feeds": len(rows),
        "entries": sum(row["items"] for row in rows),
        "articles": articles,
    }
    for name in ("parsed", "title", "link", "instant", "dated"):
        verdicts = [result[name] for result in results if name in result]
        figures |= {f"{name}_checked": len(verdicts), f"{name}_right": sum(verdicts) / max(1, len(verdicts))}
    figures["opml_feeds"] = len(await read_source(folder / "subscriptions.opml"))
    return figures


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    report(asyncio.run(measure(require(arguments.data / "feeds"))), arguments.json)
