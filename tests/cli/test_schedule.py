import json
import subprocess
import sys

import pytest

from kajitori import runs
from tests.helpers import cli, sql, until_sync

JOBS = """
import asyncio, pathlib
from kajitori import Agent, ModelError, sleep, step, tool, workflow
from kajitori.testing import ScriptedModel, call

def write(text):
    with open("out", "a") as file:
        print(text, file=file)

async def hold():
    while pathlib.Path("hold").exists():
        await asyncio.sleep(0.02)

@workflow
async def job(word: str) -> str:
    await step(write, word)
    await step(hold, effect="read")
    return word

def fetch():
    if pathlib.Path("down").exists():
        raise ConnectionRefusedError("the service is down")

@workflow
async def fragile(word: str) -> str:
    await step(write, word)
    await step(hold, effect="read")
    await step(fetch, effect="read")
    return word

def answer(request):
    if request.messages[-1].role == "tool":
        return ModelError("No credit.", fault="auth") if pathlib.Path("down").exists() else "Filed."
    return call("file_report")

def reporter(effect):
    @tool(effect=effect)
    def file_report() -> None:
        "File the report."
        write("report")

    return Agent(effect, model=ScriptedModel(answer), tools=[file_report])

clerk, careful = reporter("write"), reporter("destroy")

@workflow
async def napper() -> None:
    await sleep(0.5, pause=True)
    await step(write, "awake")
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS, encoding="utf-8")
    started = []

    def start(*arguments, stderr=subprocess.DEVNULL):
        command = [sys.executable, "-m", "kajitori", "schedule", *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=stderr))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def lines(folder):
    return (folder / "out").read_text().split() if (folder / "out").exists() else []


def test_the_next_slots_are_listed_in_the_zone():
    listed = json.loads(cli("schedule", "30 6,18 * * *", "--timezone", "JST", "--next", 2, "--json").out)
    assert sorted(slot["at"][11:] for slot in listed) == ["06:30:00+09:00", "18:30:00+09:00"]


def test_a_repeated_trigger_runs_a_slot_once(start, tmp_path):
    command = ("@yearly", "hello", "--agent", "jobs.py:job", "--once")
    assert [process.wait() for process in [start(*command), start(*command)]] == [0, 0]
    assert "has its run already" in cli("schedule", *command, cwd=tmp_path).err
    assert lines(tmp_path) == ["hello"]


def once(folder, agent, *more, expect):
    command = ("schedule", "@yearly", "Go.", "--agent", f"jobs.py:{agent}", "--once", "--json", *more)
    return json.loads(cli(*command, cwd=folder, expect=expect).out)


@pytest.mark.both_stores
def test_a_repeat_goes_on_with_a_slot_that_failed(start, tmp_path):
    (tmp_path / "down").touch()
    assert [once(tmp_path, "clerk", expect=1)["status"] for _ in range(2)] == ["failed"] * 2
    (tmp_path / "down").unlink()
    assert [once(tmp_path, "clerk", expect=0)["output"] for _ in range(2)] == ["Filed."] * 2
    assert lines(tmp_path) == ["report"]


@pytest.mark.both_stores
def test_a_slot_at_its_limit_exits_4_until_it_is_given_more(start, tmp_path):
    for _ in range(2):
        once(tmp_path, "clerk", "--max-steps", 1, expect=4)
    assert once(tmp_path, "clerk", "--max-steps", 5, expect=0)["output"] == "Filed."
    assert lines(tmp_path) == ["report"]


@pytest.mark.both_stores
@pytest.mark.parametrize(("then", "code", "done"), [("approve", 0, ["report"]), ("cancel", 1, [])])
async def test_a_paused_slot_exits_3_until_a_person_has_decided(start, tmp_path, then, code, done):
    first, again = (once(tmp_path, "careful", expect=3) for _ in range(2))
    assert first["pauses"] == again["pauses"]
    await (runs.decide(first["id"], then) if then == "approve" else runs.cancel(first["id"]))
    once(tmp_path, "careful", expect=code)
    assert lines(tmp_path) == done


@pytest.mark.both_stores
@pytest.mark.parametrize(("there", "code"), [("completes", 0), ("fails", 1), ("is killed", 0)])
def test_a_repeat_waits_for_a_slot_that_is_at_work_elsewhere(start, tmp_path, monkeypatch, there, code):
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "3")
    (tmp_path / "hold").touch()
    command = ("@yearly", "hello", "--agent", "jobs.py:fragile", "--once", "--json")
    first = start(*command)
    until_sync(
        lambda: len(sql("SELECT 1 FROM events WHERE kind = 'step.started'")) > 1 if lines(tmp_path) else False
    )
    second = start(*command, stderr=subprocess.PIPE)
    assert b"Waiting for it" in second.stderr.readline()
    if there == "fails":
        (tmp_path / "down").touch()
    elif there == "is killed":
        first.kill()
        first.wait()
    (tmp_path / "hold").unlink()
    assert json.loads(second.stdout.readline())["status"] == ("failed" if code else "completed")
    assert (second.wait(), lines(tmp_path)) == (code, ["hello"])


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_run_that_was_cut_short_is_finished_without_repeating_its_effect(start, tmp_path, ending):
    (tmp_path / "hold").touch()
    first = start("* * * * * *", "hello", "--agent", "jobs.py:job", "--name", "greet")
    until_sync(lambda: lines(tmp_path))
    (run,) = json.loads(cli("runs", "list", "--json").out)
    second = cli("schedule", "@daily", "x", "--name", "greet", cwd=tmp_path, expect=1)
    assert "being served already" in second.err
    getattr(first, ending)()
    assert first.wait() == (0 if ending == "terminate" else -9)
    (tmp_path / "hold").unlink()

    again = start("@yearly", "hello", "--agent", "jobs.py:job", "--name", "greet", "--json")
    finished = json.loads(again.stdout.readline())
    assert (finished["id"], finished["status"], lines(tmp_path)) == (run["id"], "completed", ["hello"])


def test_a_sleeping_run_is_woken(start, tmp_path):
    start("*/2 * * * * *", "--agent", "jobs.py:napper")
    until_sync(lambda: lines(tmp_path))
    assert lines(tmp_path)[0] == "awake"


def test_what_cannot_work_is_refused_before_the_first_slot():
    assert "Say what to do" in cli("schedule", "@yearly", expect=2).err
    assert "nosuch" in cli("schedule", "@yearly", "hi", "--model", "nosuch/m", expect=2).err


def test_the_input_may_follow_the_flags(start, tmp_path):
    assert start("@yearly", "--once", "--agent", "jobs.py:job", "hello").wait() == 0
    assert lines(tmp_path) == ["hello"]
