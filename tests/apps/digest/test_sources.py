import json
import threading
from contextlib import aclosing
from zoneinfo import ZoneInfo

import pytest

from kajitori import RunFailed
from kajitori.apps.digest import SourceError, read_source, run_digest
from kajitori.apps.digest.archive import WritableArchive
from kajitori.apps.digest.feeds import Parser
from kajitori.apps.digest.sources import read_all
from tests.apps.digest.stage import TITLES, Site, config_of, editor, rss

PAGE = """<!doctype html><meta charset="shift_jis"><title>お知らせ</title>{head}
<header><a href="/about">私たちの会社についてのご案内</a></header>
<nav><a href="/x">製品とサービスの一覧はこちら</a></nav>
<ul><li>2026.04.10 <a href="/n/1?utm_source=top">㈱髙島屋と業務提携しました</a></li></ul>
<article><h2><a href="n/2">新製品</a></h2><time datetime="2026-04-11T09:00+09:00"></time><p>発売します。</p>
<a href="n/2">続きを読む</a></article><a href="/page/2">次へ</a>
<footer><a href="/p">個人情報の取り扱いについて</a></footer>"""


async def harvest(config):
    return await read_all(config, WritableArchive(config.archive))


async def test_a_page_gives_its_headlines_and_not_its_menus(site):
    site.pages["/"] = PAGE.format(head='<link rel=alternate type="application/rss+xml" href=gone>').encode(
        "cp932"
    )
    items = await read_source(site.url)
    assert [(item.title, item.url, f"{item.date:%m-%d %H}", item.excerpt) for item in items] == [
        ("㈱髙島屋と業務提携しました", f"{site.url}/n/1", "04-09 15", ""),
        ("新製品", f"{site.url}/n/2", "04-11 00", "発売します。"),
    ]


async def test_a_page_that_announces_a_feed_gives_the_feed(site):
    site.pages["/"] = PAGE.format(head='<link rel="Alternate" type="application/rss+xml" href="feed">')
    site.pages["/feed"] = rss(*TITLES)
    assert [item.title for item in await read_source(site.url)] == TITLES


async def test_a_page_with_nothing_to_read_is_a_failure(site):
    site.pages["/"] = "<html><body>Checking your browser"
    with pytest.raises(SourceError, match="no headline links"):
        await read_source(site.url)


async def test_hacker_news_is_read_by_its_api(site, monkeypatch):
    monkeypatch.setenv("HACKER_NEWS_API_URL", f"{site.url}/v0")
    stories = [
        {"title": "A link", "url": "https://a.example/?utm_medium=hn", "time": 1_700_000_000},
        {"title": "Ask HN: Why?", "text": "It&#x27;s odd<p>Is it?"},
        {"title": "Hiring", "type": "job"},
        {"deleted": True},
    ]
    site.pages = {f"/v0/item/{n}.json": json.dumps({"id": n, **story}) for n, story in enumerate(stories)}
    site.pages |= {"/v0/topstories.json": "[0, 1, 2, 3, 4, 5]", "/v0/item/4.json": "null"}
    link, ask = await read_source("HackerNews")
    assert (link.url, link.date.isoformat()) == ("https://a.example/", "2023-11-14T22:13:20+00:00")
    assert (ask.url, ask.excerpt) == ("https://news.ycombinator.com/item?id=1", "It's odd Is it?")


@pytest.mark.parametrize(
    ("given", "asked"), [("ETag", "If-None-Match"), ("Last-Modified", "If-Modified-Since")]
)
async def test_an_unchanged_source_is_not_downloaded_again(site, tmp_path, given, asked):
    site.pages["/"] = lambda r: (
        (304, {}, "") if r.headers[asked] == "v1" else (200, {given: "v1"}, rss(*TITLES))
    )
    config = config_of(tmp_path, site.url)
    first, second = await harvest(config), await harvest(config)
    assert [request.headers[asked] for request in site.requests] == [None, "v1"]
    assert first == second and len(second[0].items) == len(TITLES)


async def test_sources_are_fetched_at_the_same_time(site, tmp_path):
    everyone = threading.Barrier(4, timeout=20)
    site.pages = dict.fromkeys(["/0", "/1", "/2", "/3"], lambda _: (everyone.wait(), rss("A"))[1])
    harvests = await harvest(config_of(tmp_path, *(site.url + path for path in site.pages)))
    assert [each.report.items for each in harvests] == [1, 1, 1, 1]


async def test_failed_sources_are_named_and_the_rest_go_on(site, tmp_path):
    site.pages = {"/down?key=1": (503, {}, ""), "/big": " " * 10_000_001}
    config = config_of(tmp_path, rss(*TITLES), f"{site.url}/down?key=1", f"{site.url}/big", "missing.xml")
    digest = (await run_digest(config, model=editor())).output.digest
    assert len(digest.picks) == 2
    for text in (digest.to_text(), digest.to_html(), digest.to_markdown()):
        assert "/down: The server answered 503" in text and "10 MB" in text and "missing.xml" in text


@pytest.mark.slow
async def test_a_document_that_stalls_the_parser_fails_alone(monkeypatch):
    odd = f"<html><a {' '.join(f'a{n}' for n in range(900_000))}>".encode()
    async with aclosing(Parser()) as parser:
        with monkeypatch.context() as patch, pytest.raises(SourceError, match="too complex"):
            patch.setattr("kajitori.apps.digest.feeds.SECONDS", 1.0)
            await parser.read(odd, ZoneInfo("UTC"))
        assert len((await parser.read(rss(*map(str, range(200))).encode(), ZoneInfo("UTC"))).items) == 200


async def test_with_no_source_there_is_no_digest_and_the_slot_stays_open(site, tmp_path):
    config, model = config_of(tmp_path, site.url), editor()
    with pytest.raises(RunFailed, match=r"(?s)No source can be read.*404"):
        await run_digest(config, model=model)
    assert not model.requests
    site.pages["/"] = rss(*TITLES)
    assert (await run_digest(config, model=model)).output.is_new


async def test_an_opml_file_lists_urls_and_files(site, tmp_path):
    site.pages["/f?a=1&b=2"] = rss("A")
    (tmp_path / "near.xml").write_text(rss("B"), encoding="utf-8")
    opml = f"""<opml><body><outline text="Folder"><outline text="Far" xmlUrl="{site.url}/f?a=1&b=2"/></outline>
    <outline text="Near" xmlUrl="near.xml"/><outline text="Itself" xmlUrl="0.xml"/></body></opml>"""
    harvests = await harvest(config_of(tmp_path, opml))
    assert [(each.report.name, each.report.items) for each in harvests] == [
        ("Far", 1),
        ("Near", 1),
        ("Itself", 0),
    ]


async def test_a_list_from_the_web_reaches_no_file_and_no_other_private_server(site, tmp_path):
    with Site() as other:
        (tmp_path / "own.xml").write_text(rss("Private"), encoding="utf-8")
        feeds = [f"{site.url}/feed", other.url, tmp_path / "own.xml"]
        outlines = "".join(f'<outline xmlUrl="{feed}"/>' for feed in feeds)
        site.pages = {"/": f"<opml><body>{outlines}</body></opml>", "/feed": rss("A")}
        harvests = await harvest(config_of(tmp_path, site.url))
    assert [each.report.error is None for each in harvests] == [True, False, False] and not other.requests
