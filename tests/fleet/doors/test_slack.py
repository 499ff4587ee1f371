"""Slack, with runs that a worker executes."""

import subprocess
import sys

import pytest

from tests.channels.agents import shown
from tests.channels.conftest import slack  # noqa: F401
from tests.helpers import until_sync

pytestmark = pytest.mark.xdist_group("doors")


@pytest.fixture
def replace_node(shop, slack, monkeypatch, tmp_path_factory):  # noqa: F811
    """Kills the bot, if it is up, and starts one with a home of its own."""
    nodes = []

    def end():
        for node in nodes:
            node.kill()
            assert b"Traceback" not in node.communicate()[1]

    def replace(meanwhile=lambda: None):
        end()
        meanwhile()
        monkeypatch.setenv("KAJITORI_HOME", str(tmp_path_factory.mktemp("node")))
        line = [sys.executable, "-m", "kajitori", "slack", "--agent", shop]
        nodes[:] = [subprocess.Popen(line, stderr=subprocess.PIPE)]

    yield replace
    end()


def test_a_node_on_another_machine_takes_over_and_each_answer_comes_once(slack, replace_node, tmp_path):  # noqa: F811
    gate, sent = tmp_path / "gate", tmp_path / "sent"
    replace_node()
    asked = slack.mention(f"mail {sent}")
    card = slack.wait_for("Edit")
    slack.dm(f"hold {gate}")
    until_sync((tmp_path / "gate.held").exists)

    replace_node(gate.touch)
    slack.wait_for("At the worker: let go")
    slack.deliver(asked, "app_mention", retry=1)
    slack.click(card, "Approve")
    slack.wait_for("At the worker: mailed")
    slack.until(lambda: len(slack.messages()) == 3)  # the card and two answers, and no progress left
    assert sum("At the worker" in text for text in shown(slack)) == 2
    assert sent.read_text("utf-8") == "the worker\n"
