import argparse
import json
import secrets
import time

import pytest

from kajitori import Agent, Decision, Recall, RunFailed, WorkingMemory, memory, runs, tool, workflow
from kajitori.cli.commands.db import duration
from kajitori.core.errors import ModelError, RunNotFound
from kajitori.journal.journal import current_journal
from kajitori.memory import pruning
from kajitori.memory.observing import log
from kajitori.memory.pruning import prune_runs
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli
from tests.memory.kit import seen, stored_bytes, turn

both_stores = pytest.mark.both_stores
helper = Agent("helper", model=ScriptedModel(lambda request: "Done."))


@tool(effect="send")
def send() -> None:
    """Send it."""


@workflow
async def delegating(then_ask: bool) -> None:
    await helper.run("A part")
    if then_ask:
        await Agent("asker", model=ScriptedModel(call("send")), tools=[send]).run("Send it")


async def alive():
    return {row.id for row in await current_journal().all_rows() if not row.erased and not row.parent}


async def fail(run_id, **options):
    with pytest.raises(RunFailed):
        await Agent(model=ScriptedModel(ModelError("No.")), **options).run("I keep bees.", id=run_id)


@both_stores
async def test_only_old_finished_runs_that_nothing_needs_are_pruned(monkeypatch):
    monkeypatch.setattr(pruning, "_BATCH", 2)
    await helper.run("Forgettable", id="alone")
    await helper.run("Forgettable", id="idle-1", thread="idle")
    await helper.run("Earlier words", id="used-1", thread="used")
    await helper.run("Deleted", id="used-2", thread="used")
    await helper.run("Forgettable", id="same-name", thread="used", user="another")
    await delegating.run(False, id="parent")
    await delegating.run(True, id="paused")
    await fail("failed")
    await helper.run("Shared", id="base")
    await helper.run("Shared", id="base-of-queued")
    await runs.fork("base-of-queued", id="queued")
    await helper.resume((await runs.fork("alone", id="old-fork")).id)
    await helper.run("Forgettable", id="idle-2", thread="idle")
    late = Agent(model=ScriptedModel(call("send"), "Sent."), tools=[send])
    await late.run("Send it", id="ended-late")
    before = time.time()
    await late.resume("ended-late", Decision("approve"))
    await helper.run("Later", id="used-3", thread="used")
    await runs.delete("used-2")
    await helper.resume((await runs.fork("base", id="new-fork")).id)

    everything = await alive()
    counted = await prune_runs(current_journal(), before, dry_run=True)
    assert await alive() == everything
    assert await prune_runs(current_journal(), before) == counted
    assert (counted.runs, counted.kept) == (8, 8)
    gone = {"alone", "old-fork", "idle-1", "idle-2", "same-name", "parent", "failed"}
    assert everything - await alive() == gone
    assert (await prune_runs(current_journal(), before)).runs == 0

    assert len(await current_journal().descendants("paused")) == 2
    assert (await runs.get("new-fork")).output == "Done."
    assert "Earlier words" in seen((await turn([], "Again", thread="used"))[1])
    assert seen((await turn([], "Again", thread="idle"))[1]) == "Again"
    assert (await runs.audit_log()).tampering == []


@both_stores
async def test_a_pruned_id_is_never_run_again(home):
    await helper.run("Forgettable", id="once")
    await prune_runs(current_journal(), time.time())
    assert b"Forgettable" not in stored_bytes(home)
    with pytest.raises(RunNotFound, match="was deleted"):
        await helper.run("Forgettable", id="once")


@both_stores
async def test_a_failed_run_that_is_being_resumed_stays():
    await fail("failed")
    lease = await current_journal().claim("failed")
    assert (await prune_runs(current_journal(), time.time())).runs == 0
    lease.release()
    assert (await prune_runs(current_journal(), time.time())).runs == 1


@both_stores
async def test_a_thread_that_goes_on_during_the_prune_stays(monkeypatch):
    await helper.run("One", id="first", thread="t")
    remove = pruning._remove

    async def after_a_turn(*arguments):
        await helper.run("Two", id="second", thread="t")
        return await remove(*arguments)

    monkeypatch.setattr(pruning, "_remove", after_a_turn)
    await prune_runs(current_journal(), time.time())
    assert await alive() == {"first", "second"}


@both_stores
async def test_a_prune_reaches_recall_and_leaves_the_notes(home):
    use = [WorkingMemory(), Recall(embeddings="none")]
    await fail("failed", use=use)
    saving = call("update_memory", field="Hobbies", value="bonsai")
    await turn(use, "I climb on Sundays.", saving, "Noted.", thread="t")
    await memory.rename("t", "Weekends")
    await (await log.read("default", "t")).begin("observer", "x")
    before = time.time()
    assert "I keep bees." in seen((await turn(use, "Do I keep bees?", id="newer"))[1])
    assert (await prune_runs(current_journal(), before)).runs == 2
    assert not any(text in stored_bytes(home) for text in (b"I keep bees.", b"on Sundays"))
    assert "bonsai" in str(await runs.events("newer")) and await runs.verify("newer") is None

    shown = seen((await turn(use, "Do I climb, and keep bees?", thread="t"))[1])
    assert "bonsai" in shown
    assert (await log.read("default", "t")).batches == []
    assert [thread.title for thread in await memory.threads()] == ["Do I climb, and keep bees?"]
    await memory.forget("default")
    assert not any(word in stored_bytes(home) for word in (b"bonsai", b"Sundays", b"bees"))


@pytest.mark.sqlite_only
async def test_the_command_gives_the_space_back(home):
    def size():
        return sum(file.stat().st_size for file in home.glob("journal.db*"))

    @workflow
    async def big() -> str:
        return secrets.token_hex(1_000_000)

    await big.run()
    assert json.loads(cli("db", "prune", "--older-than", "1h", "--json").out)["runs"] == 0
    assert "Would prune" in cli("db", "prune", "--older-than", "0d", "--dry-run").out
    assert size() > 2_000_000
    assert json.loads(cli("db", "prune", "--older-than", "0d", "--json").out)["bytes"] > 2_000_000
    assert size() < 500_000


def test_an_age_needs_a_unit_that_can_mean_one_thing():
    assert {duration(text) for text in ("14d", "2W", "336h", " 14 days ", "１４日")} == {14 * 86_400}
    for text in ("30", "1m", "1mo", "1y", "-1d", "1.5d", "1d12h", "d", "", "9" * 5_000 + "d"):
        with pytest.raises(argparse.ArgumentTypeError, match="30d"):
            duration(text)
