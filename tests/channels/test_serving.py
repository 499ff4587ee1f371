"""The real command in a process of its own, killed at bad moments, and the ways in which Slack reaches it."""

import asyncio
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from kajitori import Agent, JournalError, UsageError, runs
from kajitori.channels.slack import Slack
from kajitori.channels.slack.ledger import Ledger
from kajitori.testing import ScriptedModel, call
from tests.channels.agents import parrot, shown
from tests.helpers import cli
from tests.slack_server import BOT_TOKEN, signed

EXAMPLE = Path(__file__).parents[2] / "examples" / "slack_bot.py"
AGENT = '''
import pathlib, time
from kajitori import Agent, tool
from kajitori.testing import ScriptedModel, call

HERE = pathlib.Path(__file__).parent

@tool(effect="send")
def pay() -> str:
    """Pay."""
    with open(HERE / "paid", "a") as file:
        file.write("x")
    while (HERE / "stall").exists():
        time.sleep(0.01)
    return "ok"

agent = Agent(model=ScriptedModel(lambda r: "Paid." if r.messages[-1].role == "tool" else call("pay")), tools=[pay])
'''


@pytest.fixture
def launch(slack):
    processes = []

    def launch(*arguments):
        command = [sys.executable, *map(str, arguments)]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
        )
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        assert "Traceback" not in process.communicate()[1]


@pytest.fixture
def restart(launch, tmp_path):
    """Kills the bot, if it is up, and starts it."""
    (tmp_path / "payer.py").write_text(AGENT, encoding="utf-8")
    running = []

    def restart(meanwhile=lambda: None):
        for process in running:
            process.kill()
            process.wait()
        meanwhile()
        running[:] = [launch("-m", "kajitori", "slack", "--agent", tmp_path / "payer.py")]

    return restart


def test_a_kill_at_each_stage_loses_nothing_and_repeats_nothing(slack, restart, tmp_path):
    slack.fail("chat.postMessage", "hang")
    restart()
    slack.mention("Pay")
    slack.wait_for("Working on it")
    assert not asyncio.run(runs.recent())

    restart()  # acknowledged, and no run yet
    card = slack.wait_for("Edit")
    slack.fail("chat.update", "hang")
    slack.click(card, "Approve")
    slack.wait_for("Approved by")
    assert not (tmp_path / "paid").exists()

    slack.fail("chat.postMessage", None, "hang")
    restart()  # approved, and not yet resumed
    slack.wait_for("Paid.")

    restart()  # answered, and never told so by Slack
    slack.click(card, "Approve")
    slack.until(lambda: slack.ephemeral and len(slack.messages()) == 2)
    assert shown(slack)[1] == "Paid." and (tmp_path / "paid").read_text(encoding="utf-8") == "x"


def test_a_kill_during_the_effect_asks_whether_it_happened(slack, restart, tmp_path):
    (tmp_path / "stall").touch()
    restart()
    slack.dm("Pay")
    slack.click(slack.wait_for("Edit"), "Approve")
    slack.until(lambda: (tmp_path / "paid").exists() and (tmp_path / "paid").stat().st_size)
    restart((tmp_path / "stall").unlink)
    slack.click(slack.wait_for("Did pay happen?"), "It happened")
    slack.wait_for("Paid.")
    assert (tmp_path / "paid").read_text(encoding="utf-8") == "x"


def test_a_run_that_a_shutdown_interrupted_goes_on(slack, start):
    model = ScriptedModel("Too late.", delay=600)
    bot = start(Agent("parrot", model=model))
    slack.dm("hello")
    slack.until(lambda: model.requests)
    bot.stop()
    assert [run.status for run in asyncio.run(runs.recent())] == ["stopped"]
    start(parrot()[0])
    slack.until(lambda: shown(slack) == ["Heard: hello"])
    assert logging.getLogger("kajitori").level == logging.NOTSET  # Bolt leaves our own log alone


def test_the_command_takes_signed_http_events_with_its_flags(slack, launch, serve):
    server = serve(call("refund", order_id="1042", yen=4800), "返金しました。")
    flags = ["--port", 0, "--slack-user", "U1,U2", "--approver", "U2", "--lang", "ja", "--model", "openai/m"]
    process = launch("-m", "kajitori", "slack", "--agent", EXAMPLE, *flags, "--temperature", "0.5")
    slack.events_url = re.search(r"http://\S+", process.stderr.readline())[0]
    slack.mention("Refund 1042")
    slack.click(slack.wait_for("編集", "C1"), "編集", user="U2")
    assert "数値" in slack.submit(yen="half", user="U2")["yen"]
    slack.submit(yen="2400", user="U2")
    slack.wait_for("返金しました。")
    assert (
        "Another process is serving" in cli("slack", "--agent", EXAMPLE, "--model", "openai/m", expect=2).err
    )
    process.send_signal(signal.SIGTERM)
    assert process.stdout.read() == "Refunded 2,400 yen for order 1042.\n"
    assert sys.platform == "win32" or process.wait() == 0
    assert [request["temperature"] for request in server.requests] == [0.5, 0.5]


def test_the_example_runs_by_itself(slack, launch, serve, monkeypatch):
    serve(call("order_status", order_id="1042"), "It shipped on 3 April.")
    monkeypatch.setenv("KAJITORI_MODEL", "openai/m")
    launch(EXAMPLE)
    slack.dm("Where is 1042?")
    slack.wait_for("It shipped on 3 April.")


async def test_a_mounted_app_takes_only_fresh_signed_requests_of_a_sane_size(slack):
    body = json.dumps({"type": "url_verification", "challenge": "abc"})
    unknown = json.dumps({"type": "event_callback", "team_id": "T1", "event": {"type": "reaction_added"}})
    async with Slack(parrot()[0]) as channel:
        transport = httpx2.ASGITransport(Starlette(routes=[Mount("/bot", channel)]))
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as client:

            async def post(content, headers, path="/bot/slack/events"):
                return await client.post(path, content=content, headers=headers)

            assert (await post(body, signed(body))).json() == {"challenge": "abc"}
            for content, headers, status in [
                (body, {}, 401),
                (body, signed(body, secret="another"), 401),
                (body, signed(body, at=time.time() - 600), 401),
                (body, {**signed(body), "X-Slack-Request-Timestamp": "soon"}, 401),
                (b"\xff", signed(body), 400),
                ("{", signed("{"), 400),
                ("x" * 2_000_001, {}, 413),
                (unknown, signed(unknown), 200),
            ]:
                assert (await post(content, headers)).status_code == status, (content[:20], headers)
            assert (await post(body, signed(body), "/bot/other")).status_code == 404


async def test_as_a_servers_whole_app_it_opens_and_closes_with_the_server(slack, monkeypatch):
    async def live():
        heard, sent = asyncio.Queue(), asyncio.Queue()
        for kind in ("startup", "shutdown"):
            heard.put_nowait({"type": f"lifespan.{kind}"})
        await Slack(parrot()[0])({"type": "lifespan"}, heard.get, sent.put)
        return [sent.get_nowait()["type"] for _ in range(sent.qsize())]

    assert await live() == ["lifespan.startup.complete", "lifespan.shutdown.complete"]
    monkeypatch.setenv("SLACK_SIGNING_SECRET", "")  # with which anyone could sign
    assert await live() == ["lifespan.startup.failed"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SLACK_BOT_TOKEN", "", "SLACK_BOT_TOKEN is not set"),
        ("SLACK_BOT_TOKEN", "wrong-7391", r"refused SLACK_BOT_TOKEN \(invalid_auth\)"),
        ("SLACK_BOT_TOKEN", "ｘｏｘｂ-7391", "not ASCII"),
        ("SLACK_APP_TOKEN", "", "SLACK_APP_TOKEN is not set"),
        ("SLACK_APP_TOKEN", "wrong-7391", "refused SLACK_APP_TOKEN"),
        ("SLACK_API_URL", "127.0.0.1/api", "must start with"),
    ],
)
async def test_a_wrong_setting_is_named_and_not_repeated(slack, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message) as caught:
        async with Slack(parrot()[0]) as channel:
            await channel.serve()
    assert "7391" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"private": True}, "who may reach it"),
        ({"users": []}, "empty"),
        ({"users": ["@sato"]}, "member ID"),
        ({"approvers": ["ursula"]}, "member ID"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Slack(parrot()[0], **options)


def test_other_slack_settings_in_the_environment_change_nothing(slack, start, monkeypatch):
    monkeypatch.setenv("SLACK_CLIENT_ID", "1.2")
    monkeypatch.setenv("SLACK_CLIENT_SECRET", "unused")
    start(parrot()[0])
    slack.dm("hello")
    slack.wait_for("Heard: hello")


@pytest.mark.sqlite_only
def test_the_ledger_holds_no_words_and_a_newer_one_is_left_alone(slack, start, home):
    bot = start(parrot()[0])
    slack.dm("marmalade")
    bot.rest()
    bot.stop()
    (path,) = (home / "slack").iterdir()
    assert b"slack:U1" in path.read_bytes() and b"marmalade" not in path.read_bytes()
    assert not any(BOT_TOKEN.encode() in each.read_bytes() for each in home.rglob("*") if each.is_file())
    ledger = Ledger(path.stem)
    ledger._tables._file.execute("PRAGMA user_version = 99")
    ledger.close()
    with pytest.raises(JournalError, match="newer kajitori"):
        Ledger(path.stem)


def test_the_manifest_needs_no_token_and_no_extra(slack, tmp_path):
    (tmp_path / "slack_bolt.py").write_text("raise ImportError", encoding="utf-8")
    (tmp_path / "slack_sdk.py").write_text("raise ImportError", encoding="utf-8")
    without = {"PYTHONPATH": os.fspath(tmp_path)}
    url = ["--url", "https://bot.example/"]
    settings = json.loads(cli("slack", "--manifest", *url, env={**without, "SLACK_BOT_TOKEN": ""}).out)[
        "settings"
    ]
    assert settings["interactivity"]["request_url"] == "https://bot.example/slack/events"
    assert not settings["socket_mode_enabled"]
    assert (
        "kajitori[slack]"
        in cli("slack", "--model", "openai/m", env={**without, "OPENAI_API_KEY": "k"}, expect=2).err
    )
