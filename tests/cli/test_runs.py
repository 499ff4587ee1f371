import json
import subprocess
import sys

import pytest

from kajitori import Agent, Budget
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli

AGENT = '''
import os
from kajitori import Agent, tool

@tool(effect="{effect}")
def post(text: str) -> str:
    """Post it."""
    with open("posted.txt", "a", encoding="utf-8") as file:
        print(text, file=file)
    if os.environ.get("CRASH"):
        os._exit(9)
    return "posted"

poster = Agent("poster", model="openai/m", instructions="{instructions}", tools=[post])
'''


@pytest.fixture
def project(tmp_path, serve):
    """Commands start in another folder, so they must find the code and the folder from the journal."""

    def write(effect="write", instructions="Post.", extra=""):
        source = AGENT.format(effect=effect, instructions=instructions) + extra
        (tmp_path / "app.py").write_text(source, encoding="utf-8")
        return ("run", "go", "--agent", "app.py:poster", "--id", "job-1")

    write.server = serve(
        lambda body: "done" if body["messages"][-1]["role"] == "tool" else call("post", text="a")
    )
    write.posted = lambda: (tmp_path / "posted.txt").read_text(encoding="utf-8").split()
    return write


@pytest.mark.sqlite_only
def test_a_crash_is_listed_reported_and_resumed(project, tmp_path):
    cli(*project(), cwd=tmp_path, env={"CRASH": "1"}, expect=9)
    assert "orphaned" in cli("runs", "list").out and "runs resume job-1" in cli("runs", "show", "job").out
    paused = cli("runs", "resume", "job", expect=3)
    assert 'post(text="a")' in paused.err and "resume job-1 happened" in paused.err
    assert cli("runs", "resume", "job", "happened").out.strip() == "done"
    assert project.posted() == ["a"] and len(project.server.requests) == 2
    assert cli("runs", "resume", "job", "retry").out.strip() == "done" and project.posted() == ["a"]


def test_an_approval_and_a_limit_each_have_their_exit_code(project, tmp_path):
    cli(*project("send"), "--max-steps", "1", cwd=tmp_path, expect=3)
    assert "--max-steps MORE" in cli("runs", "resume", "job-1", "approve", expect=4).err
    cli("runs", "send", "job-1", "Once more.")
    cli("runs", "resume", "job-1", "--max-steps", "9", expect=3)
    assert json.loads(cli("runs", "cancel", "job-1", "--json").out)["status"] == "cancelled"
    cli("runs", "resume", "job-1", "approve", expect=1)
    assert project.posted() == ["a"]


@pytest.mark.sqlite_only
def test_show_replay_fork_export_import_and_delete(project, tmp_path):
    cli(*project(), cwd=tmp_path)
    assert cli("runs", "show", "job-1", "--request", "2").stdout == project.server.bodies[1]
    assert "It has 2" in cli("runs", "show", "job-1", "--request", "3", expect=2).err
    assert "No difference" in cli("runs", "replay", "job-1").out and len(project.server.requests) == 2

    fork = json.loads(cli("runs", "fork", "job-1", "--model", "openai/other", "--json").out)
    assert (fork["output"], project.server.requests[2]["model"], project.posted()) == ("done", "other", ["a"])
    assert [run["id"] for run in json.loads(cli("runs", "list", "--json").out)] == [fork["id"], "job-1"]

    project(instructions="Post it twice.")
    assert "Post it twice." in cli("runs", "replay", "job-1", expect=1).out

    elsewhere = {"KAJITORI_HOME": str(tmp_path / "elsewhere")}
    cli("runs", "import", "-", stdin=cli("runs", "export", "job-1").stdout, env=elsewhere)
    assert json.loads(cli("runs", "show", "job-1", "--json", env=elsewhere).out)["output"] == "done"
    assert "pass it as --agent" in cli("runs", "replay", "job-1", env=elsewhere, expect=2).err

    cli("runs", "delete", "job-1", expect=2)
    cli("runs", "delete", "job-1", "--forks")
    assert json.loads(cli("runs", "list", "--json").out) == []


@pytest.mark.parametrize("guarded", [True, False])
def test_a_script_is_found_again_but_never_started_again(project, tmp_path, guarded):
    start = 'poster.run_sync("go", id="job-1")'
    project("send", extra=f'if __name__ == "__main__": {start}' if guarded else start)
    subprocess.run([sys.executable, "app.py"], cwd=tmp_path, check=True)
    done = cli("runs", "resume", "job-1", "approve", expect=0 if guarded else 2)
    assert done.out.strip() == "done" if guarded else "__main__" in done.err


def test_a_run_with_no_entry_point_asks_for_one(project, tmp_path):
    run = Agent("other", model=ScriptedModel(call("x"))).run_sync("hi", budget=Budget(steps=1))
    assert "--agent" in cli("runs", "resume", run.id, expect=2).err
    project()
    assert "not of 'poster'" in cli("runs", "resume", run.id, "--agent", tmp_path / "app.py", expect=2).err


def test_a_workflow_takes_its_input_by_type(tmp_path):
    source = "from kajitori import workflow\n@workflow\nasync def total(numbers: list[int]) -> int: return sum(numbers)"
    (tmp_path / "flow.py").write_text(source, encoding="utf-8")
    assert cli("run", "[1, 2]", "--agent", tmp_path / "flow.py").out.strip() == "3"
    assert "does not fit numbers" in cli("run", "many", "--agent", tmp_path / "flow.py", expect=2).err


@pytest.mark.sqlite_only
def test_an_imported_run_does_not_choose_the_folder(serve, tmp_path):
    serve("ok")
    (tmp_path / "a.md").write_text("text", encoding="utf-8")
    cli("run", "hi", "--dir", tmp_path, "--model", "openai/m", "--id", "r")
    elsewhere = {"KAJITORI_HOME": str(tmp_path / "elsewhere")}
    cli("runs", "import", "-", stdin=cli("runs", "export", "r").stdout, env=elsewhere)
    assert "pass it as --dir" in cli("runs", "replay", "r", env=elsewhere, expect=2).err
    cli("runs", "replay", "r", "--dir", tmp_path, env=elsewhere)
