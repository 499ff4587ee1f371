import base64
import logging
import os
from pathlib import Path

import pytest

from kajitori import RunFailed, UsageError, runs
from kajitori.apps.digest import Archive, SourceError, read_source, run_digest, send_digest
from kajitori.testing import ScriptedModel
from tests.apps.digest.stage import TITLES, config_of, editor, rss

KEY, OTHER = "q7Lm2Zx9Rt4Vb8Nc", "5f0c2a9e-71d3-4b6a-9c44-0e8d7a1b3f52"


def stored(tmp_path):
    """The archive, what was delivered to a file, and all of the home folder."""
    folders = (tmp_path, Path(os.environ["KAJITORI_HOME"]))
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".json", ".html")]
    return "".join(path.read_text("utf-8") for path in files)


async def everything(run, tmp_path):
    return (await runs.export(run.id)).decode() + run.output.to_markdown() + stored(tmp_path)


@pytest.mark.parametrize(
    ("written", "path"),
    [
        (f"/f.xml?u=7&t={KEY}", None),
        (f"/members/{KEY}/show.rss", None),
        (f"/rss/{KEY}.xml", None),
        (f"/f?{KEY}", None),
        ("/f?t=${READER}", f"/f?t={KEY}"),
        ("/${READER}/f", f"/{KEY}/f"),
        (f"/f?t=${{UNSET:-{KEY}}}", f"/f?t={KEY}"),
    ],
)
async def test_a_credential_is_sent_to_its_feed_and_nowhere_else(
    tmp_path, site, monkeypatch, caplog, written, path
):
    monkeypatch.setenv("READER", KEY)
    caplog.set_level(logging.DEBUG)
    own = site.url + (path or written)
    feed = rss(
        (TITLES[0], f"https://cdn.example/1.mp3?ep=1&access={KEY}"),
        (f"Python: your feed is {own}", "relative"),
        (f"{'Python ' * 41}{KEY}{KEY}", f"{own}#3"),
        name=f"For {KEY}",
    )
    site.pages[path or written] = (200, {"ETag": '"1"'}, feed)
    gone = site.url + "/gone" + written
    run = await run_digest(
        config_of(tmp_path, site.url + written, gone, file="out.html", picks=3), model=editor()
    )
    digest = run.output.digest
    assert "https://cdn.example/1.mp3?ep=1" in [pick.url for pick in digest.picks]
    assert len(digest.picks) == 3 and len(digest.failures) == 1
    assert KEY[:6] not in await everything(run, tmp_path) + caplog.text


async def test_logins_redirects_and_listed_feeds_keep_their_credentials_too(tmp_path, site, monkeypatch):
    monkeypatch.setenv("PW", "p@ss/w#rd!")

    def guarded(password, title):
        wanted = "Basic " + base64.b64encode(f"ann:{password}".encode()).decode()
        return lambda request: rss(title) if request.headers["Authorization"] == wanted else (401, {}, "")

    cached = {"ETag": '"1"'}
    listed = f"{site.url}/listed?key={KEY}"
    site.pages |= {
        "/a": guarded("plum", TITLES[0]),
        "/b": guarded("p@ss/w#rd!", TITLES[1]),
        "/moved": (302, {"Location": f"/{OTHER}/feed"}, ""),
        f"/{OTHER}/feed": (200, cached, rss((TITLES[2], "one"))),
        "/list": (200, cached, f'<opml><outline text="{listed}" xmlUrl="{listed}"/></opml>'),
        f"/listed?key={KEY}": rss(TITLES[3]),
        "/page": (200, cached, f'<html><link rel=alternate type="application/rss+xml" href="/p?key={KEY}">'),
        f"/p?key={KEY}": rss((TITLES[4], f"/4?key={KEY}")),
    }
    logins = [site.url.replace("//", f"//ann:{pw}@") + path for pw, path in (("plum", "/a"), ("${PW}", "/b"))]
    others = [site.url + path for path in ("/moved", "/list", "/page")]
    run = await run_digest(config_of(tmp_path, *logins, *others, picks=5), model=editor())
    assert {pick.title for pick in run.output.digest.picks} == set(TITLES[:5])
    kept = await everything(run, tmp_path)
    assert not [each for each in (KEY, OTHER, "plum", "p@ss", "p%40ss") if each in kept]


async def test_a_public_feed_keeps_its_links(tmp_path, site):
    links = [
        f"{site.url}/taro1990/TheDailyTechNewsShow/1?tag=python&code=7203",
        f"{site.url}/2?author=python",
    ]
    path = "/taro1990/TheDailyTechNewsShow/feed?tag=python&code=7203&author=python"
    site.pages[path] = rss(*zip(TITLES, links, strict=False))
    run = await run_digest(config_of(tmp_path, site.url + path), model=editor())
    assert {(pick.title, pick.url) for pick in run.output.digest.picks} == set(
        zip(TITLES, links, strict=False)
    )


async def test_what_a_list_from_the_web_names_reads_no_variable(tmp_path, site, monkeypatch):
    monkeypatch.setenv("READER", KEY)
    site.pages["/list"] = f'<opml><outline xmlUrl="{site.url}/f?t=${{READER}}"/></opml>'
    await run_digest(config_of(tmp_path, site.url + "/list", rss(*TITLES)), model=editor())
    with pytest.raises(SourceError) as caught:
        await read_source(f"{site.url}/{OTHER}/f?t=${{READER}}")
    assert len(site.requests) == 3 and not any(KEY in each.path for each in site.requests)
    assert OTHER not in str(caught.value)


async def test_a_resume_opens_the_seal_and_reads_the_variable_anew(tmp_path, site, monkeypatch):
    from kajitori.apps.digest.pipeline import digest

    monkeypatch.setenv("READER", "old")
    with pytest.raises(RunFailed) as failed:
        await run_digest(config_of(tmp_path, f"{site.url}/{KEY}?as=${{READER}}"), model=ScriptedModel())
    assert KEY not in str(failed.value) + (await runs.export(failed.value.run.id)).decode()
    (tmp_path / "digest.yaml").unlink()
    monkeypatch.setenv("READER", "new")
    site.pages[f"/{KEY}?as=new"] = rss(*TITLES)
    assert (await digest.resume(failed.value.run.id, model=editor())).output.digest.picks


@pytest.mark.parametrize("field", ["sources", "slack", "file", "archive", "recipients"])
async def test_a_variable_that_is_not_set_stops_the_digest_before_it_begins(tmp_path, field):
    config = config_of(tmp_path, **{field: "${NOT_SET}"}, sender="a@example.com")
    with pytest.raises(UsageError, match=rf"`{field}` needs \$\{{NOT_SET\}}"):
        await run_digest(config, model=ScriptedModel())


async def test_destinations_and_the_archive_take_variables(tmp_path, site, monkeypatch):
    site.pages[f"/hook/{KEY}"], site.pages["/feed"] = "ok", rss(*TITLES)
    variables = {
        "FEED": f"{site.url}/feed",
        "HOOK": f"{site.url}/hook/{KEY}",
        "TO": "ann@example.com, bob@example.com",
        "FROM": "news@example.com",
        "DATA": str(tmp_path / "elsewhere"),
        "NAME": "today",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    fields = {"slack": "${HOOK}", "recipients": "${TO}", "sender": "${FROM}", "file": "${NAME}.html"}
    config = config_of(tmp_path, "${FEED}", archive="${DATA}/a", interests=["${NAME}"], **fields)
    run = await run_digest(config, model=editor())
    assert [(each.destination, each.status) for each in run.output.deliveries] == [
        ("file", "sent"),
        ("mail:${TO}[1]", "failed"),  # there is no SMTP server
        ("mail:${TO}[2]", "failed"),
        ("slack:${HOOK}", "sent"),
    ]
    export = (await runs.export(run.id)).decode()
    assert not [each for each in (KEY, "ann@", "news@", "elsewhere", "today.html") if each in export]
    assert (tmp_path / "today.html").exists() and KEY not in stored(tmp_path)
    assert Archive(tmp_path / "elsewhere/a").get().interests == ["${NAME}"]
    assert len((await send_digest(config, to="mail:bob@example.com")).deliveries) == 1
    await send_digest(config)
    assert len(site.posted()) == 1
