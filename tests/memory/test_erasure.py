"""What deleting, forgetting and pruning reach, what they leave, and what they cost."""

import contextlib
import itertools
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from kajitori import (
    Agent,
    Decision,
    Files,
    Guards,
    Knowledge,
    Profile,
    Recall,
    WorkingMemory,
    memory,
    runs,
    step,
    tool,
    workflow,
)
from kajitori.apps.logs import analyse
from kajitori.channels.slack.ledger import Ledger, Place, Turn
from kajitori.core.errors import JournalError
from kajitori.core.users import end_user_of
from kajitori.journal import spending
from kajitori.journal.journal import current_journal
from kajitori.journal.vault import Entry, Vault
from kajitori.memory.pruning import prune_runs
from kajitori.search import folder as folder_index
from kajitori.search import index_files
from kajitori.testing import ScriptedModel, call
from kajitori.tools import workspace
from tests.context.kit import is_summary, notes
from tests.helpers import cli, sql
from tests.memory.kit import stored_bytes, turn

both_stores = pytest.mark.both_stores
WAYS = {
    "delete": lambda run_id, user: runs.delete(run_id),
    "forget": lambda run_id, user: memory.forget(user),
    "prune": lambda run_id, user: prune_runs(current_journal(), time.time()),
}
every_way = pytest.mark.parametrize("erase", WAYS.values(), ids=WAYS)
REMEMBERING = [Recall(embeddings="none"), WorkingMemory()]


@tool(effect="send")
def refund(account: str) -> str:
    """Pay it back."""
    return f"Refunded {account}"


async def refunded(run_id, user):
    model = ScriptedModel(call("refund", account="zqxjvk-4471"), "Done, zqxjvk.", usd_per_call=0.25)
    agent = Agent("cashier", model=model, tools=[refund], use=[Recall(embeddings="none")])
    await agent.run("Refund zqxjvk-4471", id=run_id, user=user, thread="zqxjvk-thread")
    await agent.resume(run_id, Decision("approve", by="kimura", note="zqxjvk asked twice"))


async def spent(user=None):
    return sorted(
        [(at, agent, model, usage.to_data()) async for at, agent, model, usage in since(user)], key=str
    )


def since(user):
    return spending.since(current_journal().database, 0, user)


@both_stores
@every_way
async def test_an_effect_its_approver_and_the_spending_outlast_the_text(home, erase):
    await refunded("paid", "zqxjvk@example.com")
    before, logs = await spent(), analyse(journal=True).total
    await erase("paid", "zqxjvk@example.com")
    assert b"zqxjvk" not in stored_bytes(home)

    log = await runs.audit_log()
    (entry,) = [entry for entry in log.entries if entry.get("action")]
    assert log.tampering == [] and "zqxjvk" not in json.dumps(log.entries)
    assert [entry[name] for name in ("agent", "action", "effect", "outcome")] == [
        "cashier",
        "refund",
        "send",
        "done",
    ]
    assert [(each["choice"], each["by"]) for each in entry["decisions"]] == [("approve", "kimura")]
    assert (
        len((await runs.audit_log("paid")).entries)
        == len((await runs.audit_log(user="zqxjvk@example.com")).entries)
        == 2
    )
    assert (await runs.audit_log(user="another")).entries == []

    assert await spent() == await spent("zqxjvk@example.com") == before and not await spent("another")
    assert analyse(journal=True).total == logs and logs.cost_usd == 0.5


@both_stores
@pytest.mark.parametrize("forgery", ["UPDATE remains SET entries = '[]'", "DELETE FROM remains"])
async def test_what_is_kept_cannot_be_changed_unnoticed(forgery):
    await refunded("paid", "ann")
    await runs.delete("paid")
    sql(forgery)
    assert (await runs.audit_log()).tampering


@pytest.mark.sqlite_only
async def test_deleting_does_not_make_a_changed_event_pass_for_true():
    await refunded("paid", "ann")
    sql("UPDATE events SET payload = CAST(replace(payload, 'kimura', 'sato') AS BLOB)")
    await runs.delete("paid")
    told = json.dumps((await runs.audit_log()).entries)
    assert "had been changed" in told and "sato" not in told


@both_stores
async def test_a_later_turns_summary_goes_and_still_counts_as_spent():
    def reply(request):
        return notes() if is_summary(request) else "A reply."

    model = ScriptedModel(reply, usd_per_call=0.5, profile=Profile(window=8_000))
    for n in range(8):
        await Agent(model=model).run("Many words. " * 400, id=f"turn-{n}", thread="t")
    summariser = next(events[0].run_id for events in runs.scan() if "compaction" in [e.kind for e in events])
    before = await spent(), analyse(journal=True).total.cost_usd, (await runs.get(summariser)).usage.usd
    await runs.delete("turn-0")
    assert "compaction" not in [event.kind for event in await runs.events(summariser)] and before[2] > 0.5
    assert (
        await spent(),
        analyse(journal=True).total.cost_usd,
        (await runs.get(summariser)).usage.usd,
    ) == before


@pytest.mark.sqlite_only
@every_way
async def test_it_can_be_repeated_from_wherever_it_was_cut_short(home, erase, monkeypatch):
    helper = Agent("helper", model=ScriptedModel(lambda request: "zqxjvk found", usd_per_call=1.0))
    database = current_journal().database
    submit = database.submit
    for allowed in itertools.count():
        run_id, user, left = f"r{allowed}", f"u{allowed}", allowed

        def failing(work, mode="read", *rest, **options):
            nonlocal left
            if mode != "read" and (left := left - 1) < 0:
                raise JournalError("The disk is full.")
            return submit(work, mode, *rest, **options)

        script = (call("helper", goal="zqxjvk"), "zqxjvk it is")
        await turn(REMEMBERING[:1], "My zqxjvk", *script, tools=[helper.as_tool()], id=run_id, user=user)
        before = await spent()
        with monkeypatch.context() as patch, contextlib.suppress(JournalError):
            patch.setattr(database, "submit", failing)
            await erase(run_id, user)
        assert await spent() == before
        await erase(run_id, user)
        assert b"zqxjvk" not in stored_bytes(home) and await spent() == before, allowed
        if left >= 0:
            break
    assert allowed > 4 and (await runs.audit_log()).tampering == [] and sql("SELECT * FROM erasures") == []


async def test_the_command_can_be_given_twice():
    await turn([], "Hello", id="twice-over")
    assert cli("runs", "delete", "twice").out == cli("runs", "delete", "twice").out == "twice-over\n"


@both_stores
@every_way
async def test_a_run_of_many_events_and_a_thread_of_many_turns_go_whole(home, erase):
    @workflow
    async def long() -> None:
        for n in range(150):
            await step(str, f"zqxjvk {n}", effect="write")

    await long.run(id="long", user="ann")
    if erase is not WAYS["delete"]:
        for n in range(30):
            await turn([], f"zqxjvk {n}", user="ann", thread="t")
    await erase("long", "ann")
    assert b"zqxjvk" not in stored_bytes(home)
    log = await runs.audit_log()
    assert log.tampering == [] and sum(entry["outcome"] == "done" for entry in log.entries) == 150


@pytest.mark.slow
@pytest.mark.sqlite_only
@every_way
async def test_the_work_does_not_grow_with_the_journal(erase, monkeypatch):
    """Counted in the instructions that SQLite executes."""

    async def instructions(name):
        await turn(REMEMBERING, "I keep bees.", id=name, user=name, thread="t")
        sql(f"UPDATE runs SET created = {time.time() + 1e6} WHERE id != '{name}'")
        counter = itertools.count()
        await current_journal().database.submit(
            lambda db: db.set_progress_handler(lambda: next(counter) < 0, 1)
        )
        await erase(name, name)
        await current_journal().database.submit(lambda db: db.set_progress_handler(None, 1))
        return next(counter)

    async def others(count):
        for n in range(count):
            saving = call("update_memory", field="Hobbies", value=f"bees {n}")
            await turn(REMEMBERING, "I keep bees.", saving, "Noted.", user=f"other {n % 10}")

    await others(3)
    few = await instructions("first")
    await others(60)
    assert await instructions("second") < 1.1 * few


@both_stores
@every_way
async def test_the_copies_of_workspaces_and_slacks_ledger_go(home, erase, monkeypatch):
    forgotten = []
    monkeypatch.setattr(workspace, "forget", forgotten.append)
    helper = Agent("helper", model=ScriptedModel("Found."))
    await turn(
        [], "Go", call("helper", goal="Look"), "Done.", tools=[helper.as_tool()], id="asked", user="ann"
    )
    with contextlib.closing(Ledger("T1-B1")) as ledger:
        for run_id, member in (("asked", "UZQXJVK"), ("other", "U2")):
            await ledger.add(Turn(run_id, member, "ann", "t", "ja", f"D{member}", None, "1.0"))
            await ledger.begin(run_id, run_id, Place(f"D{member}"), "pause")
        await erase("asked", "ann")
        assert [each.run for each in await ledger.open_turns()] == ["other"]
    assert b"ZQXJVK" not in stored_bytes(home)
    assert sorted(forgotten) == sorted(row.id for row in await current_journal().all_rows())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KAJITORI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


async def searched(folder: Path, files, **options):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
        os.utime(folder / name, (1e9, 1e9))
    await turn([Files(folder)], "Look", call("search_files", query="nothing"), "No.", **options)


@every_way
async def test_a_folders_index_goes_with_the_last_run_that_searched_it(cache, tmp_path, erase):
    await searched(tmp_path / "hers", {"chart.md": "zqxjvkdiagnosis 鱈鰯"}, id="asked", user="ann")
    assert b"zqxjvkdiagnosis" in stored_bytes(cache)
    await erase("asked", "ann")
    assert not list(cache.rglob("*.sqlite*"))


async def test_an_index_that_others_use_loses_only_what_has_gone(cache, tmp_path):
    files = {"kept.md": "keptword", "gone.md": "zqxjvkgone 鱈鰯", "edited.md": "zqxjvkbefore"}
    await searched(tmp_path / "shared", files, id="hers")
    await searched(tmp_path / "shared", {}, id="his")
    await searched(tmp_path / "removed", {"a.md": "zqxjvkfolder"})
    (cache / "search" / "of-the-release.sqlite").write_bytes(b"zqxjvkold" * 100)
    (tmp_path / "shared" / "gone.md").unlink()
    (tmp_path / "shared" / "edited.md").write_text("after", encoding="utf-8")
    shutil.rmtree(tmp_path / "removed")
    await runs.delete("hers")
    left = stored_bytes(cache)
    assert b"keptword" in left and b"zqxjvk" not in left and "鱈".encode() not in left


def test_a_search_whose_index_is_erased_under_it_makes_another(cache, tmp_path, monkeypatch):
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.md").write_text("The rota.", encoding="utf-8")
    erasures, discover = [index_files.forget_runs], folder_index.discover

    def meanwhile(*arguments):
        while erasures:
            erasures.pop()(["any"])
        return discover(*arguments)

    monkeypatch.setattr(folder_index, "discover", meanwhile)
    assert Files(folder).select("rota", 500) and b"rota" in stored_bytes(cache)


async def test_a_search_drops_the_text_of_a_file_that_has_gone(cache, tmp_path):
    await searched(tmp_path / "docs", {f"{n}.md": f"{'zqxjvk' * (n % 2)}word{n} " * n for n in range(1, 80)})
    for n in range(1, 80, 2):
        (tmp_path / "docs" / f"{n}.md").unlink()
    await searched(tmp_path / "docs", {})
    assert b"word78" in stored_bytes(cache) and b"zqxjvk" not in stored_bytes(cache)


@both_stores
async def test_forgetting_a_user_reaches_their_end_users_and_nobody_else(home, store_kind):
    users = {
        end_user_of("acme", "a"): "zqxjvk",
        end_user_of("acme", "b"): "zqxjvk",
        "acme2": "kept",
        "acme/x": "kept",
    }
    for user, word in users.items():
        await memory.edit({"name": word}, user=user)
        await Vault().keep(user, [Entry("name", word, word)])
        sql(f"INSERT INTO mcp_logins VALUES ('{user}', '{word}', 'sealed', NULL)")
        if store_kind == "postgres":
            sql(f"INSERT INTO schedules VALUES ('{user}', '{user}', 'q', '{word}', 0, NULL)")
        if not user.endswith("b"):
            await turn(REMEMBERING, f"I am {word}", user=user)
    before = await spent("acme")
    assert await memory.forget("acme") == 1
    assert b"zqxjvk" not in stored_bytes(home) and await spent("acme") == before != []
    assert [await Vault().reveal(user, "<NAME_1>") for user in users] == [
        "<NAME_1>",
        "<NAME_1>",
        "kept",
        "kept",
    ]
    assert (
        await memory.notes("acme2") and len(await runs.recent()) == len(sql("SELECT * FROM mcp_logins")) == 2
    )


@both_stores
async def test_a_value_leaves_the_vault_with_the_last_run_that_holds_it():
    agent = Agent(model=ScriptedModel(lambda request: "Noted."), use=[Guards(), Recall(embeddings="none")])
    await agent.run("My addresses: both@example.com and only@example.com", id="first", user="ann")
    await agent.run("Which addresses are mine? both@example.com", id="second", user="ann")
    await agent.run("I am bob@example.com", user="bob")
    assert "<EMAIL_2>" in str(await runs.events("second"))  # as it was recalled
    await runs.delete("first")
    assert await Vault().reveal("ann", "<EMAIL_1> <EMAIL_2>") == "both@example.com <EMAIL_2>"
    await runs.delete("second")
    assert [await Vault().reveal(user, "<EMAIL_1>") for user in ("ann", "bob")] == [
        "<EMAIL_1>",
        "bob@example.com",
    ]


async def test_a_document_added_in_a_users_run_is_that_users(tmp_path):
    knowledge = Knowledge(embeddings="none")
    for name in ("contract", "handbook"):
        (tmp_path / f"{name}.md").write_text(f"The {name} says so.", encoding="utf-8")

    @workflow
    async def upload() -> None:
        await knowledge.add(tmp_path / "contract.md")
        await knowledge.add(tmp_path / "handbook.md", shared=True)

    await upload.run(user="ann")
    assert [each.name for each in await knowledge.list()] == ["handbook.md"]
    assert not await Knowledge(user="bob", embeddings="none").search("contract")
    assert await Knowledge(user="ann", embeddings="none").search("contract")
