import json
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from kajitori import UsageError
from kajitori.apps.digest import Archive, Config
from kajitori.cli import main
from tests.apps.digest.stage import TITLES, config_of, hosted_editor, rss
from tests.helpers import cli

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/digest"
RUN = ["digest", "--slot", "2026-04-10T06:30"]
LEAST = "interests: Python\ncategories: [Tech]\nsources: [a.xml]\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KAJITORI_MODEL", "openai/m")


@pytest.fixture
def command(capsys):
    def run(*arguments, expect=0):
        assert main(list(arguments)) == expect, capsys.readouterr()
        return capsys.readouterr()

    return run


@pytest.fixture
def slack(site, monkeypatch):
    monkeypatch.setenv("SLACK_API_URL", site.url)
    monkeypatch.setenv("SLACK_BOT_TOKEN", "token")
    site.pages["/chat.postMessage"] = '{"ok": true}'
    return site


def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", "kajitori", *arguments], **pipes)


@pytest.mark.parametrize("language", ["en", "ja"])
def test_init_writes_a_config_that_reads_and_never_overwrites(command, language):
    command("digest", "init", "--lang", language)
    config = Config.read("digest.yaml")
    assert (config.writes_in, config.picks, config.timezone) == (language, 5, "Asia/Tokyo")
    assert (
        config.schedule.last(datetime(2026, 4, 10, 8, tzinfo=UTC)).isoformat() == "2026-04-10T06:30:00+09:00"
    )
    assert config.times == ["06:30", "18:00"]
    Path("digest.yaml").write_text("mine", encoding="utf-8")
    command("digest", "init", expect=2)
    assert Path("digest.yaml").read_text(encoding="utf-8") == "mine"


def test_a_config_reads_as_people_type_it():
    typed = "categories: ＡＩ、開発\ninterests: 開発\nsources: HN\n"
    typed += "picks: ３\ntimes: ６：３０、18時\ntimezone: jst\nmail: SES"
    Path("c.yaml").write_bytes(typed.replace("\n", "\r\n").encode("cp932"))
    config = Config.read("c.yaml")
    assert (config.categories, config.picks, config.times) == (["ＡＩ", "開発"], 3, ["06:30", "18:00"])
    assert (config.sources[0].url, config.timezone, config.mail) == ("hackernews", "Asia/Tokyo", "ses")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("times: 25:00", "c.yaml:4: times.*not a time of day"),
        ("timezone: Mars", "no time zone"),
        ("picks: 0", "c.yaml:4: picks"),
        ("recipents: a@example.com", "no such field"),
        ("recipients: a@example.com", "needs a `sender`"),
        ('sender: "a@example.com\\nBcc: b@example.com"', "not a mail address"),
        ("slack: https://hooks.example/hush", "That is a secret"),
    ],
)
def test_a_mistake_in_the_config_is_named(line, message):
    Path("c.yaml").write_text(LEAST + line, encoding="utf-8")
    with pytest.raises(UsageError, match=message) as error:
        Config.read("c.yaml")
    assert "hush" not in str(error.value)


def test_fetch_lists_one_source(command, site):
    site.pages["/"] = rss(("見出し", "/a?utm_source=x"), date="2016/6/29 15:07:41")
    (item,) = json.loads(command("digest", "fetch", site.url, "--json").out)
    assert (item["title"], item["url"], item["date"]) == ("見出し", f"{site.url}/a", "2016-06-29T06:07:41Z")
    assert "2016-06-29 15:07Z  見出し" in command("digest", "fetch", site.url, "--timezone", "utc").out
    assert "404" in command("digest", "fetch", f"{site.url}/gone", expect=1).err
    assert "hush" not in command("digest", "fetch", site.url.replace("//", "//me:hush@")).out


def test_the_example_is_printed_once_and_can_be_shown_again(command, serve):
    server = serve(hosted_editor)
    shutil.copytree(EXAMPLE, "news", ignore=shutil.ignore_patterns("digest-archive"))
    assert "digest init" in command("digest", expect=2).err
    first, second = (command(*RUN, "-c", "news/digest.yaml") for _ in range(2))
    assert "https://news.example/router" in first.out and "1 step" in first.err
    assert not second.out and "exists already" in second.err and len(server.requests) == 1
    assert command("digest", "-c", "news/digest.yaml", "show", "2026").out == first.out
    assert "SQLite" in Path("news/digest-archive/latest.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_collect_send_and_list_are_separate_stages(command, serve, slack, tmp_path):
    server = serve(hosted_editor)
    config_of(tmp_path, slack="#news")
    run = json.loads(command("digest", "collect", "--json").out)
    assert run["status"] == "completed" and not slack.posted()
    for flags, posts in (([], 1), ([], 1), (["--again"], 2)):
        command("digest", "send", *flags)
        assert len(slack.posted()) == posts
    (row,) = json.loads(command("digest", "list", "--json").out)
    assert (row["id"], row["deliveries"][0]["attempt"]) == (run["output"]["digest"]["id"], 2)
    assert "slack:#news sent" in command("digest", "list").out and len(server.requests) == 1
    assert "No digest starts" in command("digest", "send", "../x", expect=2).err


def test_a_slot_that_failed_exits_1_until_a_repeat_has_delivered_it(command, serve, slack, tmp_path):
    serve(hosted_editor)
    config_of(tmp_path, slack="#news")
    feeds = {feed: feed.read_bytes() for feed in tmp_path.glob("*.xml")}
    for feed in feeds:
        feed.unlink()
    for _ in range(2):
        command(*RUN, expect=1)
    for feed, content in feeds.items():
        feed.write_bytes(content)
    command(*RUN)
    assert len(slack.posted()) == 1


def test_a_run_killed_in_its_model_call_resumes(serve, slack, tmp_path):
    serve(lambda body: (victim.kill(), hosted_editor(body))[1], hosted_editor)
    config_of(tmp_path, slack="#news")
    victim = started(*RUN)
    run_id = victim.communicate()[1].split()[1].decode()
    (tmp_path / "0.xml").unlink()
    assert f"[{TITLES[0]}]" in cli("runs", "resume", run_id).out
    assert len(slack.posted()) == 1


def test_a_run_killed_while_sending_repeats_nothing_and_finishes_the_rest(serve, slack, tmp_path):
    server = serve(hosted_editor)
    config = config_of(tmp_path, slack=["#a", "#b", "#c"])
    slack.pages["/chat.postMessage"] = lambda post: victim.kill() if b'"#b"' in post.body else '{"ok": true}'
    victim = started(*RUN)
    victim.communicate()
    assert "not known whether slack:#b" in cli(*RUN, expect=1).err
    assert [each["channel"] for each in slack.posted()] == ["#a", "#b", "#c"] and len(server.requests) == 1
    states = [each.status for each in Archive(config.archive).deliveries("20260409T213000Z")]
    assert states == ["sent", "unknown", "sent"]


DYING = """
import os, sys
from kajitori.apps.digest import delivery, stores
from kajitori.cli import main

def create(self, key, content, real=stores.Folder.create):
    when, kind = sys.argv[1].split()
    is_made = (when, kind in key) != ("before", True) and real(self, key, content)
    return os.kill(os.getpid(), 9) if kind in key else is_made

stores.Folder.create, delivery._PATIENCE_SECONDS = create, 0.25
main(sys.argv[2:])
"""


def test_a_kill_at_each_write_of_the_archive_repeats_nothing(command, serve, slack, tmp_path, monkeypatch):
    server = serve(hosted_editor)
    config = config_of(tmp_path, slack=["#a", "#b", "#c", "#d"])
    for point in ("before digests", "after digests", "after claim", "before result", "after result"):
        assert subprocess.run([sys.executable, "-c", DYING, point, *RUN], capture_output=True).returncode
    monkeypatch.setattr("kajitori.apps.digest.delivery._PATIENCE_SECONDS", 0.25)
    assert TITLES[0] in command(*RUN, expect=1).out
    assert [each["channel"] for each in slack.posted()] == ["#b", "#c", "#d"] and len(server.requests) == 1
    states = [each.status for each in Archive(config.archive).deliveries("20260409T213000Z")]
    assert states == ["unknown", "unknown", "sent", "sent"]


def test_two_processes_on_one_slot_make_one_call_and_one_post(serve, slack, tmp_path):
    server = serve(hosted_editor)
    config_of(tmp_path, slack="#news")
    racers = [started(*RUN), started(*RUN)]
    assert sorted(bool(racer.communicate()[0]) for racer in racers) == [False, True]
    assert ([racer.returncode for racer in racers], len(server.requests), len(slack.posted())) == (
        [0, 0],
        1,
        1,
    )


def test_watch_delivers_each_slot_as_it_comes(command, serve, slack, tmp_path, monkeypatch):
    serve(hosted_editor)
    config_of(tmp_path, slack="#news")
    clock = [datetime(2026, 4, 9, 18, tzinfo=UTC)]

    def now():
        """It runs fast, and the user presses Ctrl-C after the second digest."""
        if len(slack.posted()) == 2:
            raise KeyboardInterrupt
        clock[0] += timedelta(minutes=10)
        return clock[0]

    monkeypatch.setattr("kajitori.schedule._now", now)
    monkeypatch.setattr("kajitori.schedule._LOOK_SECONDS", 0.001)
    command("digest", "run", "--watch", expect=130)
    assert [each["text"].split("*")[1][-5:] for each in slack.posted()] == ["06:30", "18:00"]


@pytest.mark.parametrize("typed", ["slack: #news\n", 'slack:\n  - "#a"\n  - #news\n'])
def test_a_channel_that_yaml_takes_for_a_comment_is_not_dropped(command, typed):
    Path("digest.yaml").write_text(LEAST + typed, encoding="utf-8")
    assert 'Write "#news"' in command("digest", "list", expect=2).err
    Path("digest.yaml").write_text(f"{LEAST}slack: # later\nrecipients:\n- # nobody\n", encoding="utf-8")
    command("digest", "list")


def test_the_advised_command_sends_the_digest_of_the_same_config(command, serve, slack, tmp_path):
    serve(hosted_editor)
    config_of(tmp_path, slack="#news")
    Path("digest.yaml").rename("my news.yaml")
    advice = command("digest", "collect", "-c", "my news.yaml").err.rpartition("kajitori ")[2]
    command(*shlex.split(advice))
    assert len(slack.posted()) == 1


def test_sources_on_one_line_are_told_apart():
    urls = ["https://a.example/rss?tags=a,b", "https://b.example/rss", "hackernews"]
    config = Config(interests="Python", categories="Tech", sources=", ".join(urls))
    assert [each.url for each in config.sources] == urls
