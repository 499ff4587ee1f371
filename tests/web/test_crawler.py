import asyncio
import threading
import time

import pytest

from kajitori import Agent, ToolError, Web
from kajitori.testing import ScriptedModel, call
from kajitori.tools import crawler
from kajitori.web import Crawler, FetchError, FetchRefused, page_of, select
from tests.helpers import results
from tests.web.sites import Site, html, plain

LOCAL = {"allow_private": ["127.0.0.1"]}
PAGES = {"/open": html("Open."), "/closed": html("Closed.")}
CLOSED = "User-agent: *\nDisallow: /closed\n"


def get(url, by=None):
    return (by or Crawler(0)).fetch(url, **LOCAL)


@pytest.mark.parametrize(
    "rules",
    [
        CLOSED,
        "\ufeff" + CLOSED.replace("\n", "\r\n"),
        "User-agent: *\nDisallow: /\n\nUser-agent: Kajitori\nDisallow: /clo*d$\n",
        "User-agent: *\nDisallow: /\nAllow: /open\n",
    ],
)
async def test_what_robots_txt_forbids_is_never_asked_for(rules):
    with Site({**PAGES, "/robots.txt": plain(rules)}) as site:
        polite = Crawler(0)
        assert (await get(f"{site.url}/open", polite)).status == 200
        with pytest.raises(FetchRefused, match=r"robots\.txt"):
            await get(f"{site.url}/closed", polite)
    assert site.paths == ["/robots.txt", "/open"]


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_a_robots_txt_that_is_unavailable_allows_everything(status):
    with Site({**PAGES, "/robots.txt": plain(CLOSED, status)}) as site:
        assert (await get(f"{site.url}/closed")).status == 200


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_robots_txt_that_is_unreachable_allows_nothing(status):
    with (
        Site({**PAGES, "/robots.txt": plain("", status)}) as site,
        pytest.raises(FetchError, match=str(status)),
    ):
        await get(f"{site.url}/open")
    assert site.paths == ["/robots.txt"]


async def test_rules_that_are_redirected_to_another_site_hold_for_the_first():
    with Site({"/rules": plain(CLOSED)}) as other, Site(PAGES) as site:
        site.routes["/robots.txt"] = plain("", 301, Location=f"{other.url}/rules")
        with pytest.raises(FetchRefused):
            await get(f"{site.url}/closed")


async def test_a_redirect_answers_to_the_rules_of_where_it_leads():
    with Site({**PAGES, "/robots.txt": plain(CLOSED)}) as other, Site() as site:
        site.routes = {path: plain("", 302, Location=other.url + path) for path in PAGES}
        got = await get(f"{site.url}/open")
        assert (got.url, got.redirects) == (f"{other.url}/open", (f"{site.url}/open",))
        with pytest.raises(FetchRefused):
            await get(f"{site.url}/closed")
    assert "/closed" not in other.paths


async def test_a_private_host_is_not_even_asked_for_its_rules():
    with Site(PAGES) as site, pytest.raises(FetchRefused, match="loopback"):
        await Crawler(0).fetch(f"{site.url}/open")
    assert not site.requests


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "rules"), [(0.1, ""), (0, "User-agent: *\nCrawl-delay: 0.1\n")])
async def test_requests_to_a_host_keep_their_distance(interval, rules):
    with Site({**PAGES, "/robots.txt": plain(rules)}) as site:
        polite, began = Crawler(interval), time.monotonic()
        await asyncio.gather(*(get(f"{site.url}/open", polite) for _ in range(4)))
    assert site.requests[-1].time - began >= 0.39


async def test_a_host_gets_two_requests_at_once_and_no_more():
    at_work, seen, pair = [], [], threading.Barrier(2, timeout=30)

    def slow(asked):
        at_work.append(asked)
        pair.wait()
        time.sleep(0.05)
        seen.append(len(at_work))
        at_work.remove(asked)
        return html("Slow.")

    with Site({"/slow": slow}) as site:
        polite = Crawler(0)
        await asyncio.gather(*(get(f"{site.url}/slow", polite) for _ in range(6)))
    assert max(seen) == 2


async def test_retry_after_is_waited_for():
    with Site({"/busy": [plain("", 429, Retry_After="0.2"), html("Now.")]}) as site:
        assert (await get(f"{site.url}/busy")).status == 200
    assert site.requests[2].time - site.requests[1].time >= 0.19


@pytest.mark.parametrize("until", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
async def test_a_long_retry_after_closes_the_whole_host(until):
    with Site({**PAGES, "/busy": plain("", 429, Retry_After=until)}) as site:
        polite = Crawler(0)
        for path in ("/busy", "/open"):
            with pytest.raises(FetchError, match="asks for a wait"):
                await get(site.url + path, polite)
    assert site.paths == ["/robots.txt", "/busy"]


def test_a_polite_fetch_tool_obeys_the_rules_in_every_run(monkeypatch):
    monkeypatch.setattr(crawler, "INTERVAL", 0)
    with Site({**PAGES, "/robots.txt": plain(CLOSED)}) as site:
        web = Web([site.host], polite=True)
        for _ in range(2):
            model = ScriptedModel(call("fetch", url=f"{site.url}/closed"), "No.")
            Agent(model=model, use=[web]).run_sync("Read it.")
            assert "robots.txt" in results(model.requests[1])[0].text
    assert "/closed" not in site.paths


async def test_a_page_is_its_main_text_and_the_passage_asked_about_is_chosen():
    text = (
        "<h2>紅茶</h2><p>熱湯で三分蒸らします。</p><h2>玉露</h2><p><a href='/x'>低温</a>で二分待ちます。</p>"
    )
    body = f"<title>お茶</title><nav>ログイン</nav>{text}".encode("cp932")
    with Site({"/": (200, {"Content-Type": "text/html; charset=Shift_JIS"}, body)}) as site:
        page = await page_of(await get(site.url))
    assert (page.title, len(page.passages)) == ("お茶", 2)
    assert [each.text for each in select([page], "玉露", 300)] == ["低温で二分待ちます。"]
    assert select([page], "coffee", 300) == []


async def test_a_pdf_is_read_by_the_page(data):
    content = next((data / "docs" / "pdf").glob("*iot-ja*")).read_bytes()
    with Site({"/a": (200, {"Content-Type": "application/pdf"}, content)}) as site:
        best = select([await page_of(await get(f"{site.url}/a"))], "JTAG", 300)[0]
    assert "JTAG" in best.text and best.place.startswith("page ")


@pytest.mark.parametrize(("route", "cause"), [(plain("Blocked", 403), "403"), (html(""), "no text")])
async def test_an_error_page_or_an_empty_one_is_no_page(route, cause):
    with Site({"/": route}) as site, pytest.raises(ToolError, match=cause):
        await page_of(await get(site.url))
