"""The commands, with runs that a worker executes."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest

from kajitori import runs
from tests.helpers import cli, until_sync

pytestmark = pytest.mark.xdist_group("doors")


def test_run_and_chat_show_the_workers_progress_and_whole_answer(shop):
    done = cli("run", f"hold {shop}", "--agent", shop)
    assert done.out == "At the worker: let go\n"
    assert "is with the workers" in done.err and "> hold(" in done.err
    talk = cli("chat", "--agent", shop, stdin="こんにちは\nagain\n".encode())
    assert "At the worker: こんにちは\n" in talk.out and "At the worker: again\n" in talk.out


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_says_that_the_run_goes_on_and_it_can_be_followed(shop, tmp_path):
    line = [
        sys.executable,
        "-m",
        "kajitori",
        "run",
        f"hold {tmp_path / 'gate'}",
        "--agent",
        shop,
        "--id",
        "left",
    ]
    with subprocess.Popen(line, stderr=subprocess.PIPE, encoding="utf-8") as process:
        until_sync((tmp_path / "gate.held").exists)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert process.returncode == 130 and "runs resume" not in said and "Traceback" not in said
    assert "goes on in the fleet" in said and "runs follow left" in said and "runs cancel left" in said
    assert json.loads(cli("runs", "send", "left", "steered", "--json").out)["status"] == "running"
    (tmp_path / "gate").touch()
    followed = cli("runs", "follow", "left")
    assert followed.out == "At the worker: steered\n" and "> hold(" in followed.err


def test_a_node_without_the_file_approves_resumes_and_forks(shop, tmp_path):
    sent = tmp_path / "sent"
    run = cli("run", f"mail {sent}", "--agent", shop, "--detach", "--max-steps", 1).out.strip()
    shop.unlink()
    cli("runs", "follow", run, expect=3)
    approved = cli("approvals", "approve", run, env={"TEMPORAL_ADDRESS": ""}, expect=4)
    assert "> mail(" in approved.err and "--max-steps MORE" in approved.err
    assert cli("runs", "resume", run, "--max-steps", 5).out == "At the worker: mailed\n"
    assert cli("runs", "fork", run).out == "At the worker: mailed\n"
    assert sent.read_text("utf-8") == "the worker\n"


def test_a_flag_that_changes_the_agent_keeps_the_run_here_or_is_refused(shop, tmp_path):
    asked = ("run", f"mail {tmp_path / 'sent'}", "--agent", shop, "--on-ask", "deny")
    done = cli(*asked)
    assert done.out.startswith("At the door: ") and "here and not in the fleet" in done.err
    assert not (tmp_path / "sent").exists()
    before = asyncio.run(runs.recent(1))
    assert "--on-ask" in cli(*asked, "--detach", expect=2).err
    assert asyncio.run(runs.recent(1))[0].id == before[0].id
