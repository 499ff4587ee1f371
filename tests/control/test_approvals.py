import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kajitori import Agent, Decision, Gate, Monitor, Rule, UsageError, runs, step, tool, workflow
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, cli, echo, results, sql

pytestmark = pytest.mark.both_stores

PROGRAM = """
from kajitori import Agent, tool
from kajitori.testing import ScriptedModel, call

def note(line):
    with open("effects.txt", "a", encoding="utf-8") as file:
        print(line, file=file)

@tool
def draft() -> None:
    note("draft")

@tool(effect="send", destination="{to}")
def mail(to: str, copies: int = 1) -> None:
    note(f"{to} {copies}")

def once(*calls):
    return ScriptedModel(lambda request: list(calls) if len(request.messages) == 1 else request.messages[-1].text)

child = Agent("child", model=once(call("draft"), call("mail", to="佐藤", copies=1)), tools=[draft, mail])

@tool(idempotent=True)
async def delegate() -> str:
    return (await child.run("go")).output

agent = Agent("parent", model=once(call("delegate")), tools=[delegate])
"""


@pytest.fixture
def paused(tmp_path):
    """A sub-agent, in a process that has ended, waits to send after its sibling call has run."""
    (tmp_path / "app.py").write_text(PROGRAM, encoding="utf-8")
    cli("run", "go", "--agent", "app.py:agent", "--user", "sarah", cwd=tmp_path, expect=3)
    (waiting,) = json.loads(cli("approvals", "list", "--json").out)
    return waiting


def effects(folder):
    return (folder / "effects.txt").read_text(encoding="utf-8").splitlines()


def test_approving_twice_at_once_after_a_restart_sends_once(paused, tmp_path):
    assert (paused["name"], paused["user"], paused["arguments"]["to"]) == ("mail", "sarah", "佐藤")
    command = [sys.executable, "-m", "kajitori", "approvals", "approve", paused["id"], "--by", "sato"]
    with ThreadPoolExecutor() as pool:
        ended = list(pool.map(lambda _: subprocess.run(command, capture_output=True), range(3)))
    assert sorted(each.returncode for each in ended) == [0, 1, 1]
    assert effects(tmp_path) == ["draft", "佐藤 1"]
    assert "answered already" in cli("approvals", "reject", paused["id"], expect=1).err
    entry = next(e for e in map(json.loads, cli("audit-log").out.splitlines()) if e["action"] == "mail")
    assert (entry["verdict"], entry["decisions"][0]["by"], entry["outcome"]) == ("ask", "sato", "done")


def test_an_edit_and_a_rejection_from_the_command_line(paused, tmp_path):
    cli("approvals", "approve", paused["run"], "--set", "copies=many", expect=3)
    assert "The edit of mail was refused" in cli("approvals", "list").out
    cli("approvals", "approve", paused["run"], "--set", "copies=2", "--set", "to=10", "--no-resume")
    assert cli("approvals", "list", "--json").out.strip() == "[]" and effects(tmp_path) == ["draft"]
    assert "changed the arguments" in cli("runs", "resume", paused["run"]).out
    assert effects(tmp_path) == ["draft", "10 2"]
    cli("run", "again", "--agent", "app.py:agent", "--id", "second", cwd=tmp_path, expect=3)
    assert "宛先が違う" in cli("approvals", "reject", "second", "--reason", "宛先が違う").out
    assert (
        "nobody is there" in cli("run", "x", "--agent", "app.py:agent", "--on-ask", "deny", cwd=tmp_path).out
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    ("typed", "sent"), [("what\ny\n", ["佐藤 1"]), ("e\n鈴木\n3\n", ["鈴木 3"]), ("r\nno\n", [])]
)
def test_a_terminal_asks_inline(tmp_path, typed, sent):
    (tmp_path / "app.py").write_text(PROGRAM, encoding="utf-8")
    ours, theirs = os.openpty()
    os.write(ours, typed.encode())
    command = [sys.executable, "-m", "kajitori", "run", "go", "--agent", "app.py:agent", "-q"]
    done = subprocess.run(command, cwd=tmp_path, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE)
    os.close(theirs)
    assert "mail needs approval" in os.read(ours, 10_000).decode()
    os.close(ours)
    assert (done.returncode, effects(tmp_path)) == (0, ["draft", *sent])


def mailer(sent, *script, **gate):
    @tool(effect="send")
    def mail(to: str) -> None:
        sent.append(to)

    model = ScriptedModel(*script or (call("mail", to="a"), "ok"))
    return Agent(model=model, tools=[mail, browse], use=[Gate(**gate)]), model


async def test_two_turns_at_once_leave_one_approval_to_give():
    sent = []
    agent, _ = mailer(
        sent, lambda request: "ok" if request.messages[-1].role == "tool" else call("mail", to="a")
    )
    turns = await asyncio.gather(agent.run("one", thread="t"), agent.run("two", thread="t"))
    assert len(await runs.approvals()) == 1
    for run in turns:
        await agent.resume(run.id, "approve")
    assert sent == ["a"]


async def test_two_branches_pause_and_an_ambiguous_answer_is_refused():
    sent = []
    branches = [mailer(sent, call("mail", to=to), "ok")[0] for to in "ab"]

    @workflow
    async def both() -> None:
        await asyncio.gather(*(agent.run(f"go {n}") for n, agent in enumerate(branches)))

    run = await both.run()
    first, second = sorted(run.pauses, key=lambda pause: pause.arguments["to"])
    refusal = cli("approvals", "approve", run.id, expect=2).err
    assert first.id in refusal and second.id in refusal
    assert (await both.resume(run.id, Decision("approve", second.id))).pauses == (first,)
    assert (await both.resume(run.id, "reject")).status == "completed" and sent == ["b"]


async def test_an_edit_cannot_get_past_a_rule_that_denies():
    sent = []
    agent, _ = mailer(sent, deny=Rule("mail", {"to": "boss"}))
    run = await agent.resume((await agent.run("hi")).id, Decision("edit", arguments={"to": "boss"}))
    assert "refused" in run.pauses[0].reason and not sent
    with pytest.raises(UsageError, match="takes the arguments"):
        await agent.resume(run.id, "edit")
    await agent.resume(run.id, Decision("edit", arguments={"to": "b"}))
    assert sent == ["b"] and (await agent.replay(run.id)).same


@pytest.mark.slow
async def test_an_approval_expires_and_resuming_does_not_extend_it():
    sent = []
    agent, model = mailer(sent, expires=1.5)
    run = await agent.run("hi")
    assert (await agent.resume(run.id)).pauses == run.pauses
    while not run.pauses[0].has_expired:
        await asyncio.sleep(0.05)
    with pytest.raises(UsageError, match="expired"):
        await agent.resume(run.id, "approve")
    assert (await agent.resume(run.id)).status == "completed"
    assert not sent and "in time" in results(model.requests[1])[0].text


@pytest.mark.slow
async def test_an_answer_given_in_time_holds_after_the_deadline():
    sent = []
    agent, _ = mailer(sent, expires=1.5)
    run = await agent.run("hi")
    await runs.decide(run.id, "approve")
    while not run.pauses[0].has_expired:
        await asyncio.sleep(0.05)
    await agent.resume(run.id)
    assert sent == ["a"]


async def test_a_rejection_stands_though_the_rules_are_loosened():
    sent = []
    run = await mailer(sent)[0].run("hi")
    assert (await mailer(sent, "ok", allow="mail")[0].resume(run.id, "reject")).output == "ok" and not sent


async def test_the_audit_log_says_who_what_why_and_on_which_data():
    agent, _ = mailer(
        [], call("browse"), call("mail", to="x"), call("mail", to="a"), "ok", deny=Rule("mail", {"to": "x"})
    )
    run = await agent.run("hi", user="sarah")
    await agent.resume(run.id)
    await agent.resume(run.id, Decision("approve", by="sato"))

    @workflow
    async def flow() -> None:
        await step(print, effect="send")

    await flow.run()
    entries = (await runs.audit_log()).entries
    assert [(e["user"], e["action"], e["verdict"], e["outcome"]) for e in entries] == [
        ("sarah", "browse", "allow", "done"),
        ("sarah", "mail", "deny", "not run"),
        ("sarah", "mail", "ask", "done"),
        ("default", "print", "allow", "done"),
    ]
    assert entries[1]["why"] == "rule: deny mail to=x" and entries[2]["arguments"] == {"to": "a"}
    assert [[label["source"] for label in e["data"]] for e in entries[:2]] == [["user"], ["user", "web"]]
    assert len((await runs.audit_log(user="sarah")).entries) == 3


async def test_a_changed_log_or_journal_is_noticed(tmp_path, store_kind):
    for _ in range(2):
        await Agent(
            model=ScriptedModel([call("echo", text="一"), call("echo", text="二")], "ok"), tools=[echo]
        ).run("hi")
    lines, saved = cli("audit-log").out.splitlines(), tmp_path / "log.jsonl"
    saved.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    cli("audit-log", "--verify", saved)
    for changed, first in (
        ([lines[0], lines[1].replace("二", "三"), *lines[2:]], 2),
        ([lines[1], lines[0], *lines[2:]], 1),
        (lines[:-1], 4),
        ([], 1),
    ):
        saved.write_text("\n".join(changed), encoding="utf-8")
        assert (
            json.loads(cli("audit-log", "--verify", saved, "--json", expect=1).out)["first_changed"] == first
        )
    binary = "bytea" if store_kind == "postgres" else "BLOB"
    sql(f"UPDATE events SET payload = CAST('{{}}' AS {binary}) WHERE kind = 'gate.decided'")
    sql("DELETE FROM runs WHERE n = 1")
    said = cli("audit-log", expect=1).err
    assert "not as it was written" in said and "have been removed" in said


@tool(effect="read")
def flaky(n: int) -> str:
    if n:
        raise OSError(n)
    return "fine"


@pytest.mark.parametrize(
    ("monitor", "calls", "said"),
    [
        (Monitor(errors=3), [call("flaky", n=n) for n in (1, 2, 0, 3, 4, 5)], "3 tool calls fail in a row"),
        (
            Monitor(denials=2),
            [call("echo", text="a"), call("flaky", n=0), call("echo", text="b")],
            "2 calls refused",
        ),
        (Monitor(usd_per_minute=0.25), [call("flaky", n=0), call("flaky", n=1), call("flaky", n=2)], "$0.30"),
    ],
)
async def test_a_monitor_stops_a_live_run(monitor, calls, said):
    model = ScriptedModel(*calls, "ok", usd_per_call=0.1)
    agent = Agent(model=model, tools=[flaky, echo], use=[Gate(deny="echo"), monitor])
    run = await agent.run("hi")
    assert run.status == "stopped" and said in run.reason and len(model.requests) == len(calls)
    assert (await agent.resume(run.id)).output == "ok"


@pytest.mark.parametrize(("answer", "status"), [("approve", "completed"), ("reject", "cancelled")])
async def test_a_monitor_pauses_a_run_for_what_its_sub_agent_does(answer, status):
    model = ScriptedModel(call("flaky", n=1), call("flaky", n=2), "ok")
    child = Agent("child", model=model, tools=[flaky])

    @tool(effect="read")
    async def delegate() -> str:
        return (await child.run("go")).output

    parent = ScriptedModel(call("delegate"), "done")
    agent = Agent(model=parent, tools=[delegate], use=[Monitor(errors=2, then="pause")])
    run = await agent.run("hi")
    assert [pause.kind for _, pause in await runs.approvals()] == ["hold"]
    assert (await agent.resume(run.id)).status == "paused" and len(model.requests) == 2
    assert (await agent.resume(run.id, answer)).status == status


async def test_a_monitor_remembers_what_a_sub_agent_did_before_a_pause():
    @tool(effect="send")
    def post() -> str:
        return "sent"

    model = ScriptedModel(call("echo", text="a"), call("post"), call("echo", text="b"), "ok")
    child = Agent("child", model=model, tools=[echo, post]).as_tool()
    parent = ScriptedModel(call("child", goal="Go."), "done")
    agent = Agent(model=parent, tools=[child], use=[Gate(deny="echo"), Monitor(denials=2)])
    run = await agent.resume((await agent.run("hi")).id, "approve")
    assert (run.status, run.reason) == ("stopped", "The monitor saw 2 calls refused.")
    assert (await agent.resume(run.id)).output == "done"
