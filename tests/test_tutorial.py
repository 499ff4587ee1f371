"""The tutorial works as it is written: its blocks are pasted and its commands typed, in order."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from kajitori.testing import call
from tests.studio.parts import command

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = ROOT / "examples" / "tutorial.py"
STAGES = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8").split("\n## ")


def blocks(stage, language):
    return re.findall(rf"^```{language}\n(.*?)^```", STAGES[stage], re.S | re.M)


def program(upto):
    return "\n\n".join(block for stage in range(1, upto + 1) for block in blocks(stage, "python"))


def follow(stage, folder, source):
    """Types a stage's commands, and checks that they print what the page shows."""
    (folder / "agent.py").write_text(source, encoding="utf-8")
    done = subprocess.run(
        ["bash", "-c", "".join(blocks(stage, "sh"))],
        cwd=folder,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr + done.stdout
    assert [shown for shown in blocks(stage, "text") if shown not in done.stderr] == [], done.stderr
    return done


def answer(reply, topic):
    return call("final_answer", reply=reply, topic=topic)


@pytest.fixture(autouse=True)
def default_model(monkeypatch):
    if not shutil.which("bash"):
        pytest.skip("needs bash")
    monkeypatch.setenv("KAJITORI_MODEL", "openai/scripted")


def test_the_example_is_what_the_stages_add_up_to():
    def definitions(source):
        return {
            getattr(node, "name", None) or node.targets[0].id: ast.dump(node)
            for node in ast.parse(source).body
            if isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef)
        }

    assert definitions(program(5)) == definitions(EXAMPLE.read_text(encoding="utf-8"))


def test_a_tool_then_a_type_then_memory(serve, tmp_path):
    look_up = call("order_status", order_id="1042")
    server = serve(look_up, "On its way.", answer("Shipped.", "delivery"), *[answer("Lost.", "delivery")] * 2)

    assert "tool.finished" in follow(1, tmp_path, program(1)).stdout
    assert json.loads(follow(2, tmp_path, program(2)).stdout) == {"reply": "Shipped.", "topic": "delivery"}
    assert "~ given recall" in follow(3, tmp_path, program(3)).stderr
    assert b"Where is order 1043?" in server.bodies[-1]


def test_each_refund_is_approved_and_paid_once_despite_the_kill(serve, tmp_path):
    paid = answer("Refunded.", "refund")
    server = serve(call("refund", order_id="1043"), paid, call("refund", order_id="1044"), paid)

    follow(4, tmp_path, program(4))
    assert "Refunded." in follow(5, tmp_path, EXAMPLE.read_text(encoding="utf-8")).stdout
    assert (tmp_path / "refunds.txt").read_text(encoding="utf-8") == "1043\n1044\n"
    assert len(server.requests) == 4


def test_the_readers_own_test_passes(tmp_path):
    (tmp_path / "test_agent.py").write_text(blocks(6, "python")[0], encoding="utf-8")
    assert "1 passed" in follow(6, tmp_path, EXAMPLE.read_text(encoding="utf-8")).stdout


def test_studio_offers_the_agent():
    with command(EXAMPLE) as studio, urllib.request.urlopen(f"{studio.url}/api/agents/support") as got:
        assert "refund" in [tool["name"] for tool in json.load(got)["tools"]]
