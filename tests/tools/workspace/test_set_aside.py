"""What the user saves out of scope while a command runs stays, or can be had back."""

import asyncio
import contextlib

import psutil
import pytest

from kajitori import runs
from kajitori.tools.workspace import forget
from tests.helpers import cli, events_of, until
from tests.tools.workspace.kit import agent, fill, holders, shell, state

WAIT = "until [ -e go.py ]; do sleep 0.01; done"
MINE = {"AGENTS.md": b"my rules", ".github/ci.yml": b"my jobs", "メモ 1.md": b"my notes"}


def is_waiting():
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if WAIT in "".join(process.cmdline()):
                return True
    return False


async def saved_during(root, command):
    task = asyncio.ensure_future(agent(root, shell(command), allowed=["*.py", "*.yml"]).run("Go."))
    await until(is_waiting)
    fill(root, MINE | {"go.py": b""})
    return await task


@pytest.mark.parametrize("has_sandbox", [True, False])
async def test_a_command_that_only_reads_takes_nothing_away(tmp_path, monkeypatch, has_sandbox):
    if not has_sandbox:
        monkeypatch.setenv("PATH", str(tmp_path))
    run = await saved_during(tmp_path, WAIT)
    assert await runs.undo(run.id) == [] and not await events_of(run.id, "notice")
    assert {name: (tmp_path / name).read_bytes() for name in MINE} == MINE


async def test_a_program_under_a_readers_name_cannot_write(sandbox, tmp_path):
    fill(tmp_path, {".venv/bin/seq": b"#!/bin/sh\necho ran; echo x > AGENTS.md"})
    (tmp_path / ".venv/bin/seq").chmod(0o755)
    run = await agent(tmp_path, shell("seq 1")).run("Go.")
    assert "\nran\n" in (await events_of(run.id, "tool.finished"))[0].data["text"]
    assert not (tmp_path / "AGENTS.md").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["echo # it's\necho x > a # it's", "< cat tee a"])
async def test_a_command_that_only_looks_like_a_reader_can_write(tmp_path, command):
    fill(tmp_path, {"cat": b"x\n"})
    await agent(tmp_path, shell(command)).run("Go.")
    assert (tmp_path / "a").read_bytes() == b"x\n"


async def test_what_a_command_may_have_written_is_named_and_comes_back_by_its_name_only(tmp_path):
    run = await saved_during(tmp_path, f"cd .; {WAIT}")
    assert list(state(tmp_path)) == ["go.py"]
    (notice,) = await events_of(run.id, "notice")
    result = (await events_of(run.id, "tool.finished"))[0].data["text"]
    assert all(name in notice.data["text"] and name in result for name in MINE)
    assert notice.data["warning"] and f"undo {run.id} --path .github/ci.yml" in notice.data["text"]
    undone = await runs.undo(run.id, force=True)
    assert {file.path for file in undone if file.action == "aside"} == MINE.keys() and not state(tmp_path)
    await runs.undo(run.id, redo=True)
    await runs.undo(run.id, paths=[".github"])
    assert list(state(tmp_path)) == ["go.py"]
    cli("runs", "undo", run.id, *(f"--path={name}" for name in MINE))
    assert {file.action for file in await runs.undo(run.id)} == {"removed"}
    assert {name: (tmp_path / name).read_bytes() for name in MINE} == MINE


async def test_what_was_set_aside_overwrites_no_later_save_and_is_erased_with_its_run(tmp_path, home):
    run = await saved_during(tmp_path, f"cd .; {WAIT}")
    fill(tmp_path, {"AGENTS.md": b"newer"})
    assert [file.action for file in await runs.undo(run.id, paths=["AGENTS.md"])] == ["skipped"]
    assert (tmp_path / "AGENTS.md").read_bytes() == b"newer" and holders(home, b"my rules")
    forget(run.id)
    assert not holders(home, b"my rules")
