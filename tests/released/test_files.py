"""Each file that the release stored beside its journal means the same to today's code."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from kajitori import Agent, Budget, Mcp, Plan, Schedule, Workspace, evals, memory, runs
from kajitori.apps.audit import audit
from kajitori.apps.digest import Archive, run_digest
from kajitori.apps.mail import watch
from kajitori.apps.mail.post import tokens
from kajitori.apps.research import Report, check_citations, research
from kajitori.channels.slack.ledger import Ledger
from kajitori.testing import ScriptedModel, call
from tests.apps.mail.kit import arrive
from tests.helpers import cli, until
from tests.mail_servers import smtp_server
from tests.mcp.client.kit import Puppet, definition
from tests.released import inputs
from tests.released import programs as p
from tests.released.stores import FOLDER, HERE, unpack

pytestmark = [pytest.mark.sqlite_only, pytest.mark.skipif(sys.platform != "linux", reason=f"needs {HERE}")]


@pytest.fixture(autouse=True)
def project(tmp_path, home, monkeypatch):
    """The release's home folder is the test's, and its project is the working folder."""
    unpack(FOLDER / "files.tar.gz", tmp_path)
    shutil.copytree(tmp_path / "home", home, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "project")
    p.ledger.clear()
    return tmp_path / "project"


def text_of(path):
    return Path(path).read_text(encoding="utf-8")


def holds(whole, part):
    """Later releases may add fields."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


async def finish_exported():
    assert await runs.verify("first") is None and await runs.verify("exported") is None
    assert (await p.manager.resume("exported", "approve")).output == "Managed."
    assert p.ledger == ["mail sato@shop.example 発送しました"]


async def check_ledger():
    with contextlib.closing(Ledger("A1")) as ledger:
        (turn,) = await ledger.open_turns()
        assert (turn.run, turn.member, turn.language, turn.channel) == ("exported", "U1", "ja", "D1")
        assert [(card.ts, card.pause) for card in await ledger.cards("exported")] == [("2.0", "pause-1")]
        assert (await ledger.post("unconfirmed")).ts is None


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_an_export_is_imported_with_its_thread_and_sub_agents_and_goes_on(store, request, monkeypatch):
    monkeypatch.setenv("KAJITORI_HOME", os.path.abspath("../empty"))
    if store == "postgres":
        request.getfixturevalue("postgres")
    assert (await runs.import_(Path("export.jsonl").read_bytes())).status == "paused"
    await finish_exported()


async def test_a_backup_unpacks_into_a_home_folder_with_its_slack_ledger(tmp_path, monkeypatch):
    unpack(tmp_path / "backup.tar", tmp_path / "restored")
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path / "restored"))
    await finish_exported()
    await check_ledger()


async def test_a_store_is_copied_to_postgresql_and_goes_on_there(postgres):
    cli("db", "copy")
    await finish_exported()
    await check_ledger()


async def test_an_export_of_memory_keeps_its_fields():
    assert holds(await memory.export("sato"), json.loads(text_of("memory.json")))


def test_a_saved_audit_log_still_verifies():
    cli("audit-log", "--verify", "audit-log.jsonl")
    Path("changed.jsonl").write_text(text_of("audit-log.jsonl").replace("sato@", "kato@"), encoding="utf-8")
    cli("audit-log", "--verify", "changed.jsonl", expect=1)


async def test_a_past_eval_loads_and_its_cases_and_baseline_still_judge():
    (summary,) = await evals.history()
    (trial,) = (await evals.load(summary["id"])).trials
    assert trial.passed and trial.output == "Good morning."
    assert not evals.regressions(await evals.evaluate("cases.yaml", p.clerk), "baseline.json")
    rude = Agent("clerk", model=ScriptedModel("Go away."))
    assert evals.regressions(await evals.evaluate("cases.yaml", rude), "baseline.json")


async def test_a_lock_file_accepts_what_it_pinned_and_nothing_else(project):
    puppet = Puppet(project / "server", "echo", definition("wait", "Does another thing."))
    async with Mcp(puppet.config(), lock="mcp.lock.json") as mcp:
        assert [(change.tool, change.kind) for change in await mcp.changes()] == [("wait", "changed")]


async def test_a_run_goes_on_with_its_plan_file():
    model = ScriptedModel(call("finish_step", number=2), "Migrated.")
    agent = Agent("planner", model=model, use=[Plan(file=f"{HERE}/PLAN.md")])
    assert (await agent.resume("plan", budget=Budget(steps=9))).output == "Migrated."
    assert text_of("PLAN.md").splitlines() == ["- [x] Back up", "- [x] 移行する"]


async def test_a_schedule_is_given_again_the_slot_that_was_cut_short():
    slots = asyncio.Queue()
    serving = asyncio.create_task(Schedule("@yearly", "UTC").serve("report", slots.put))
    assert (await asyncio.wait_for(slots.get(), 30)).isoformat() == text_of("slot.txt")
    serving.cancel()
    await asyncio.wait([serving])


def name_of(folder):
    """A snapshot is filed under the real path of its folder, which is another in each test."""
    return hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()


async def test_a_workspace_is_compared_with_its_snapshot(home):
    (snapshot,) = home.glob("workspaces/runs/*/*.sqlite")
    snapshot.rename(snapshot.with_stem(name_of("code")[:16]))
    Path("code/calc.py").write_text("total = 2\n", encoding="utf-8")
    changes = await Workspace("code", allowed=["*.py"]).changes("task")
    assert "-total = 1\n+total = 2" in changes.diff and not changes.outside


async def test_what_a_killed_command_changed_out_of_scope_is_undone(home):
    (record := home / "workspaces" / "folders" / name_of("code")[:32] / "command").mkdir(parents=True)
    Path("code/notes.md").write_text("Oops.\n", encoding="utf-8")
    shutil.copyfile("before.sqlite", record / "before.sqlite")
    await Workspace("code", allowed=["*.py"]).remember("next")
    assert text_of("code/notes.md") == "Mine.\n"


@pytest.fixture
def outgoing(monkeypatch):
    with smtp_server() as server:
        monkeypatch.setenv("KAJITORI_SMTP", server.url)
        yield server


async def test_the_mail_watch_keeps_its_place(project, outgoing):
    subjects = []

    async def deliver(run, intro):
        subjects.append(run.pauses[0].arguments["subject"])

    arrive(project / "box", "meanwhile")
    watching = asyncio.create_task(watch(inputs.secretary(), deliver))
    await until(lambda: subjects or watching.done())
    watching.cancel()
    await asyncio.wait([watching])
    assert subjects == ["Re: meanwhile"]
    assert tokens.load(inputs.ME).refresh_token == "made-up"


async def test_a_draft_that_waited_for_approval_is_sent_once(outgoing):
    ((run, _),) = await runs.approvals(user=f"mail:{inputs.ME}")
    run = await inputs.secretary().resume(run.id, "approve")
    assert "it was not shown that" in run.pauses[0].reason and not outgoing.received
    run = await inputs.secretary().resume(run.id, "approve")
    assert run.status == "completed"
    assert [each.message["Subject"] for each in outgoing.received] == ["Re: drafted"]


@pytest.mark.parametrize(("archive", "status"), [("delivered", "sent"), ("cut-off", "unknown")])
async def test_a_digest_that_has_gone_or_may_have_is_neither_made_nor_sent_again(archive, status):
    """There is no webhook here, so another attempt would be recorded as failed."""
    unfinished = [run.id for run in await runs.recent(100, status="running")]
    run = await run_digest(inputs.digest_config(archive), slot=inputs.SLOT, model=ScriptedModel())
    assert (run.id in unfinished) == (archive == "cut-off")
    assert [(each.status, each.attempt) for each in run.output.deliveries] == [(status, 1)]
    assert Archive(archive).get().digest.picks[0].url == "https://news.example/queue"


async def test_an_audit_is_compared_with_the_last():
    report = (await audit.run([inputs.site(63_072_000)], language="en", summarise=False)).output
    assert [name for name in report.sites[0].changes.fixed if name.startswith("hsts")]
    assert "shop.example" in cli("audit", "--run", "audit").out


async def test_a_research_report_is_read_and_one_that_stopped_is_finished():
    assert "70 degrees. [1]" in Report.model_validate((await runs.get("research")).output).to_markdown()
    assert {citation.is_valid for citation in await check_citations("research")} == {True}
    assert (await runs.get("research-stopped")).status == "stopped"
    run = await research.resume(
        "research-stopped", budget=Budget(steps=9), model=ScriptedModel(inputs.RESEARCH[-1])
    )
    assert "70 degrees. [1]" in run.output.to_markdown()
