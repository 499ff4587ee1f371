import asyncio
import json

import pytest

from kajitori import UsageError, runs
from kajitori.apps.digest import Archive, run_digest, send_digest
from tests.apps.digest.stage import TITLES, config_of, editor, rss
from tests.mail_servers import smtp_server
from tests.slack_server import FakeSlack

MAIL = {"sender": "digest@example.com", "recipients": ["ann@example.com", "bob@example.com"]}
HOOK = "/services/T0/B0/" + "hush" * 3
TOKEN = "xoxb" + "-not-real"


@pytest.fixture
def smtp(monkeypatch):
    with smtp_server() as server:
        monkeypatch.setenv("KAJITORI_SMTP", server.url)
        yield server


@pytest.fixture
def slack(site, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", site.url + HOOK)
    monkeypatch.setenv("SLACK_API_URL", f"{site.url}/api/")
    monkeypatch.setenv("SLACK_BOT_TOKEN", TOKEN)
    site.pages = {HOOK: "ok", "/api/chat.postMessage": '{"ok": true}'}
    return site


def states(outcome):
    return [each.status for each in outcome.deliveries]


async def test_a_repeated_trigger_reaches_every_destination_once(tmp_path, smtp, slack):
    config = config_of(tmp_path, **MAIL, slack=["webhook", "#news"], file="out/{id}.html", language="ja")
    model = editor()
    first, second = [(await run_digest(config, model=model)).output for _ in range(2)]
    assert states(first) == states(second) == ["sent"] * 5 and not any(
        each.is_new for each in second.deliveries
    )
    assert len(model.requests) == 1 and [each.recipients for each in smtp.received] == [
        ["ann@example.com"],
        ["bob@example.com"],
    ]
    message = smtp.received[0].message
    assert message["Subject"].startswith("ニュースダイジェスト")
    assert all(TITLES[0] in message.get_body([kind]).get_content() for kind in ("plain", "html"))
    assert [each.get("channel") for each in slack.posted()] == [None, "#news"]
    assert slack.requests[1].headers["Authorization"] == f"Bearer {TOKEN}"
    assert (tmp_path / f"out/{first.digest.id}.html").read_text(encoding="utf-8") == first.digest.to_html()


async def test_a_retry_repeats_only_what_failed(tmp_path, smtp):
    config, smtp.refuse = config_of(tmp_path, **MAIL), {"ann@example.com"}
    outcome = (await run_digest(config, model=editor())).output
    assert states(outcome) == ["failed", "sent"] and "digest send" in outcome.problems[0]
    smtp.refuse = set()
    assert states(await send_digest(config)) == ["sent", "sent"]
    assert [each.recipients[0][:3] for each in smtp.received] == ["bob", "ann"]


async def test_an_unknown_outcome_is_repeated_only_when_asked(tmp_path, smtp):
    config, smtp.hang_up = config_of(tmp_path, **MAIL), "DATA"
    assert states((await run_digest(config, model=editor())).output) == ["unknown"] * 2
    smtp.hang_up = None
    assert "--again" in (await send_digest(config)).problems[0] and len(smtp.received) == 2
    assert states(await send_digest(config, again=True, to="mail:Bob@example.com")) == ["sent"]
    assert len({each.message["Message-ID"] for each in smtp.received}) == 3
    with pytest.raises(UsageError, match=r"mail:ann@example\.com"):
        await send_digest(config, to="slack")


async def test_collecting_sends_nothing_and_racing_senders_send_once(tmp_path, slack):
    config = config_of(tmp_path, slack="webhook")
    digest = (await run_digest(config, model=editor(), send=False)).output.digest
    assert not slack.posted() and not Archive(config.archive).deliveries(digest.id)
    outcomes = await asyncio.gather(*(send_digest(config) for _ in range(8)))
    assert len(slack.posted()) == sum(each.deliveries[0].is_new for each in outcomes) == 1


@pytest.mark.parametrize(
    ("channel", "answer", "status"),
    [
        ("webhook", (404, {}, "no_service"), "failed"),
        ("webhook", (403, {}, f"No {HOOK} here"), "failed"),
        ("webhook", (429, {"Retry-After": "0"}, ""), "failed"),
        ("webhook", (502, {}, ""), "unknown"),
        ("webhook", None, "unknown"),
        ("#news", '{"ok": false, "error": "not_in_channel"}', "failed"),
        ("#news", '{"ok": false, "error": "internal_error"}', "unknown"),
        ("#news", "<html>", "unknown"),
    ],
)
async def test_slack_s_refusals_are_told_from_its_silences(tmp_path, slack, channel, answer, status):
    slack.pages = dict.fromkeys(slack.pages, answer)
    run = await run_digest(config_of(tmp_path, slack=channel), model=editor())
    assert states(run.output) == [status]
    kept = (await runs.export(run.id)).decode()
    assert run.output.deliveries[0].detail in kept and HOOK not in kept and TOKEN not in kept


@pytest.mark.parametrize(("fault", "status", "posts"), [("lost", "sent", 1), (500, "unknown", 0)])
async def test_an_unanswered_post_is_looked_for_in_the_history(tmp_path, monkeypatch, fault, status, posts):
    with FakeSlack() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.fail("chat.postMessage", fault)
        config = config_of(tmp_path, slack="C1")
        outcome = (await run_digest(config, model=editor())).output
        assert states(outcome) == states(await send_digest(config)) == [status]
        assert [each.status for each in Archive(config.archive).deliveries(outcome.digest.id)] == [status]
        assert len(server.messages("C1")) == posts


async def test_slack_s_rate_limit_is_waited_out(tmp_path, slack):
    answers = iter([(429, {"Retry-After": "0"}, ""), "ok"])
    slack.pages[HOOK] = lambda _: next(answers)
    assert states((await run_digest(config_of(tmp_path, slack="webhook"), model=editor())).output) == ["sent"]


async def test_a_headline_cannot_ping_or_unfurl(tmp_path, slack):
    feed = rss(("<!channel> @here <@U1> R&D", "https://a.example/?a=1&b=|><!here>"))
    await run_digest(config_of(tmp_path, feed, slack="webhook"), model=editor())
    (message,) = slack.posted()
    assert message["text"].count("<") == message["text"].count(">") == 1 and "@here" not in message["text"]
    assert "&lt;!channel&gt;" in message["text"]
    assert json.dumps([message["unfurl_links"], message["unfurl_media"]]) == "[false, false]"


async def test_a_missing_setting_is_named_and_the_digest_is_kept(tmp_path):
    config = config_of(tmp_path, **MAIL, slack="#news", file="0.xml/out.md")
    outcome = (await run_digest(config, model=editor())).output
    assert states(outcome) == ["failed"] * 4 and Archive(config.archive).get().digest == outcome.digest
    assert all(name in outcome.to_markdown() for name in ("Cannot write", "KAJITORI", "BOT"))
