"""`kajitori mail` in processes of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from kajitori.testing import call
from tests.apps.mail.kit import AWAY, EXAMPLE, ME, ORDER, arrive
from tests.helpers import cli, until_sync
from tests.mail_servers import dovecot
from tests.slack_server import FakeSlack

DRAFT = "佐藤様\nご依頼ありがとうございます。"


@pytest.fixture
def model(serve, monkeypatch):
    monkeypatch.setenv("KAJITORI_MODEL", "openai-chat/m")
    return serve(lambda body: DRAFT)


@contextlib.contextmanager
def watching(log, *flags, env):
    with log.open("wb") as file:
        command = [sys.executable, "-m", "kajitori", "mail", "--watch", *flags]
        process = subprocess.Popen(command, env={**os.environ, **env}, stdout=file, stderr=file)
    try:
        until_sync(lambda: b"Watching" in log.read_bytes() or process.poll() is not None)
        assert process.poll() is None, log.read_text(encoding="utf-8")
        yield process
    finally:
        process.kill()
        process.wait()


def test_mail_in_a_draft_in_slack_a_kill_and_two_approvals_send_one_mail(model, outgoing, tmp_path):
    with dovecot(user=ME) as imap, FakeSlack() as slack:
        env, flags = {**imap.env, **slack.env}, ("--slack", "--slack-user", "U1")
        imap.deliver((EXAMPLE / "Sent" / "04-10-estimate.eml").read_bytes(), "Sent")
        imap.deliver((EXAMPLE / "04-17-holidays.eml").read_bytes())
        with watching(tmp_path / "first", *flags, env=env):
            imap.deliver((EXAMPLE / "04-18-away.eml").read_bytes())
            imap.deliver((EXAMPLE / "04-22-order.eml").read_bytes())
            card = slack.wait_for("Approve")
        assert card.channel == slack.dm_of("U1") and DRAFT in card.shown and "sato@aoba.example" in card.shown
        assert not outgoing.received

        with watching(tmp_path / "second", *flags, env=env) as process:
            slack.click(card, "Approve", user="U2")
            slack.until(lambda: slack.ephemeral)
            assert not outgoing.received
            slack.click(card, "Approve")
            slack.click(card, "Approve")
            slack.wait_for("Sent to sato@aoba.example")
            process.terminate()
            assert process.wait() == 0

        (sent,) = outgoing.received
        assert sent.message["In-Reply-To"] == "<order@mail.example>"
        assert sent.message.get_content().split() == DRAFT.split()
        assert len(model.bodies) == 1 and "150万円".encode() in model.bodies[0]
        assert len(imap.messages("Sent")) == 2 and imap.flags() == [set()] * 3
        assert {message.channel for message in slack.messages()} == {slack.dm_of("U1")}


def test_a_mention_in_a_channel_is_answered_in_the_dm_and_only_for_a_listed_user(model, box, tmp_path):
    flags = ("--mailbox", box, "--slack", "--slack-user", "U1")
    with FakeSlack() as slack, watching(tmp_path / "log", *flags, env=slack.env):
        slack.dm(f"reply {ORDER}", user="U2")
        slack.mention(f"reply {ORDER}")
        slack.wait_for("Saved in Drafts", slack.dm_of("U1"))
        elsewhere = [each.shown for each in slack.messages() if each.channel != slack.dm_of("U1")]
        assert not any("佐藤" in text or "sato" in text for text in elsewhere) and len(model.bodies) == 1


def test_a_watch_prints_the_draft_and_a_command_that_sends_it(model, box, outgoing, tmp_path):
    log = tmp_path / "log"
    with watching(log, "--mailbox", box, env={}):
        arrive(box, "new", Subject="=?utf-8?q?Hello=1B[2J?=")
        until_sync(lambda: b"To drop it" in log.read_bytes())
    printed = log.read_text(encoding="utf-8")
    assert "  | ご依頼ありがとうございます。" in printed and "\x1b" not in printed
    command = re.search(r"To send it: +kajitori (.*)", printed)[1].split()
    assert "Sent to sato@aoba.example" in cli(*command, "--set", "body=Mine.", cwd=tmp_path).out
    cli(*command, expect=1)
    assert [each.message.get_content().strip() for each in outgoing.received] == ["Mine."]


def test_a_reply_is_resumed_in_another_process_once_that_can_send(model, box, outgoing):
    run = json.loads(
        cli("mail", "--mailbox", "box", "--reply", ORDER, "--json", cwd=box.parent, expect=3).out
    )
    refused = cli("runs", "resume", run["id"], "approve", env={"KAJITORI_SMTP": ""}, expect=2)
    assert "KAJITORI_SMTP" in refused.err
    assert "Sent to" in cli("runs", "resume", run["id"], "approve").out
    assert len(outgoing.received) == 1


def test_the_closing_advice_lays_out_a_mail_as_the_approval_does(model, box, outgoing):
    done = cli("mail", "--mailbox", box, "--reply", ORDER, expect=3)
    assert all("  | 佐藤様\n" in text and "\\n" not in text for text in (done.out, done.err))


def test_a_chat_needs_no_account(model, box):
    done = cli("mail", "--lang", "ja", env={"KAJITORI_MAILBOX": str(box)}, stdin=b"reply latest\n")
    assert DRAFT in done.out and "下書きフォルダに保存しました" in done.out


def test_the_list_gives_handles_and_show_gives_a_message(box):
    listed = json.loads(cli("mail", "--mailbox", box, "--list", "--json").out)
    assert (listed[0]["id"], listed[0]["subject"], len(listed)) == (ORDER, "ご依頼", 16)
    assert "検討の結果" in cli("mail", "show", box / "04-22-order.eml").out


@pytest.mark.parametrize(
    ("flags", "told"),
    [(["--slack"], "--slack-user"), (["--reply", "m99"], "--list"), (["--reply", AWAY], "no draft")],
)
def test_a_mistake_says_what_to_do(box, flags, told):
    assert told in cli("mail", "--mailbox", box, *flags, expect=2).err


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_shows_the_real_values_and_edits_the_body_in_an_editor(serve, box, outgoing, tmp_path):
    import pty

    serve("Yes,\n<PHONE_1>.")
    arrive(box, "call", "Is 090-1234-5678 right?")
    editor = tmp_path / "editor.py"
    editor.write_text("import sys\nopen(sys.argv[1], 'a').write('Hanako')", encoding="utf-8")
    ours, theirs = pty.openpty()
    flags = ["--mailbox", box, "--reply", "latest", "--model", "openai-chat/m"]
    env = {**os.environ, "VISUAL": f"{sys.executable} {editor}"}
    command = [sys.executable, "-m", "kajitori", "mail", *flags]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        os.write(ours, b"edit\n\n\n\n\n")
        screen = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
    assert process.returncode == 0 and b"| 090-1234-5678." in screen, screen.decode()
    assert outgoing.received[0].message.get_content().split() == ["Yes,", "090-1234-5678.", "Hanako"]


def test_a_reply_in_slack_rewrites_the_draft_and_an_edit_is_sent(serve, box, outgoing, tmp_path):
    serve("First.", call("draft_reply", message="m17", say="shorter"), "Second <PHONE_1>.", "It is sent.")
    flags = ("--mailbox", box, "--slack", "--slack-user", "U1", "--model", "openai-chat/m")
    with FakeSlack() as slack, watching(tmp_path / "log", *flags, env=slack.env):
        arrive(box, "new", "Call 090-1234-5678.", Subject="[Pay here](https://else.example) <!channel>")
        first = slack.wait_for("Approve")
        intro = slack.wait_for("New mail m17")
        assert "[Pay here](https://else.example)" in intro.shown and not intro.pings
        slack.dm("Shorter, please", thread_ts=first.thread_ts)
        slack.click(slack.wait_for("Second 090-1234-5678."), "Edit")
        assert not slack.submit(body="Mine 090-1234-5678.")
        slack.wait_for("It is sent.")
    assert [each.message.get_content().strip() for each in outgoing.received] == ["Mine 090-1234-5678."]
