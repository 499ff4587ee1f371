import json

import pytest

from kajitori import Agent
from kajitori.core.errors import ToolError, UsageError
from kajitori.testing import ScriptedModel, call
from kajitori.tools import web_text
from kajitori.tools.web import Web
from tests.helpers import PNG, events_of
from tests.sandbox.sites import Site

JAPANESE = "お見積もりの件、承知しました。"
PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 99]/Contents 4 0 R
/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length 36>>stream
BT /F 12 Tf 9 50 Td (Net sales) Tj ET
endstream endobj
trailer<</Root 1 0 R>>"""


@pytest.fixture
def site():
    with Site() as started:
        yield started


async def read(site, body, media_type="text/html", status=200, **options):
    url = site.add("/docs/page", body, *[("Content-Type", media_type)] * bool(media_type), status=status)
    return (await Web([site.place], **options).fetch(url)).value


async def test_a_page_is_text_with_absolute_links(site):
    page = b"""<!DOCTYPE html><title>Guide</title><nav><a href="/">Home</a></nav><script>hidden()</script>
    <h1>Start</h1><p>See <a href="next page?a=1&amp;b=2">this</a> <a href="#top">or</a>
    <a href="javascript:x()">that</a><a href="http://[">.</a>"""
    assert (await read(site, page, None)).split("\n") == [
        "Title: Guide",
        "# Start",
        f"See this <{site.url}/docs/next%20page?a=1&b=2> or that.",
        "## Other links",
        f"- Home <{site.url}/>",
    ]
    assert await read(site, b'<base href="/v2/"><a href="a">A</a>') == f"A <{site.url}/v2/a>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("media_type", "head", "encoding"),
    [
        ("text/html; charset=Shift_JIS", '<meta charset="utf-8">', "cp932"),
        ('text/html; charset="EUC-JP"', "", "euc_jp"),
        ("text/html", '<meta http-equiv="Content-Type" content="text/html; charset=euc-jp">', "euc_jp"),
        ("text/html; charset=nonsense", "<meta charset=x-sjis>", "cp932"),
        ("text/html; charset=shift_jis", "", "utf-8-sig"),
        *[("text/plain", "", name) for name in ("utf-8", "utf-16", "cp932", "euc_jp", "iso2022_jp")],
    ],
)
async def test_japanese_is_read_in_any_charset(site, media_type, head, encoding):
    assert await read(site, (head + JAPANESE).encode(encoding), media_type) == JAPANESE


async def test_json_pdf_and_images_are_read(site):
    assert (
        await read(site, json.dumps({"a": JAPANESE}).encode(), "application/json") == f'{{"a":"{JAPANESE}"}}'
    )
    assert await read(site, PDF, "application/octet-stream") == "[page 1]\nNet sales"
    assert (await read(site, PNG, "image/png")).media_type == "image/png"
    assert await read(site, b"<b>a</b>\r\nb", "text/plain") == "<b>a</b>\nb"


async def test_a_cut_is_stated_and_spoils_no_character(site):
    text = await read(site, JAPANESE.encode(), "text/plain", max_bytes=10)
    assert text == "お見積\n[Cut here, at the limit of 10 bytes.]"
    with pytest.raises(ToolError, match="over the limit of 10 bytes"):
        await read(site, PDF, max_bytes=10)


async def test_what_cannot_be_read_says_why(site):
    with pytest.raises(ToolError, match=r"answered 503\. Back soon"):
        await read(site, b"<p>Back soon</p>", status=503)
    with pytest.raises(ToolError, match="not readable text"):
        await read(site, b"PK\x03\x04" + bytes(50), "application/zip")
    assert "JavaScript" in await read(site, b"<div id=app></div>")
    with pytest.raises(UsageError, match="allow_private"):
        Web(["http://wiki/"])


async def test_an_agent_follows_a_link_unasked_but_not_a_url_of_its_own(site):
    first = site.add("/", '<a href="次">Next</a>'.encode(), ("Content-Type", "text/html"))
    site.add("/%E6%AC%A1", b"The end.")
    urls = [first, f"{site.url}/次", f"{site.url}/?q=made-up"]
    model = ScriptedModel(*(call("fetch", url=url) for url in urls))
    run = await Agent("a", model=model, use=[Web([site.place])]).run(f"Read {first}")
    assert run.status == "paused" and [path for path, _ in site.seen] == ["/", "/%E6%AC%A1"]
    (label,) = (await events_of(run.id, "tool.finished"))[0].data["labels"]
    assert label.pop("observed_at") and label == {
        "source": first,
        "trust": "untrusted",
        "sensitivity": "internal",
    }


def test_an_error_page_is_internal_where_private_hosts_are_allowed():
    assert Web().fetch.label.sensitivity == "public"
    assert Web(["wiki.internal"]).fetch.label.sensitivity == "internal"


async def test_a_refusal_reaches_the_model_as_an_untrusted_error(site):
    model = ScriptedModel(call("fetch", url=site.url), "No.")
    run = await Agent("a", model=model, use=[Web()]).run(f"Read {site.url}")
    (event,) = await events_of(run.id, "tool.finished")
    assert event.data["is_error"] and "loopback" in event.data["text"] and not site.seen
    assert event.data["labels"][0]["trust"] == "untrusted"


async def test_a_page_that_would_tie_up_the_parser_is_given_up(site, monkeypatch):
    monkeypatch.setattr(web_text, "SECONDS", 1)
    with pytest.raises(ToolError, match="too complex to read within 1 s"):
        await read(site, b"<ul><li>" * 1_000_000)
