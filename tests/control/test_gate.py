import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from kajitori import (
    Agent,
    Capability,
    Decision,
    Files,
    Gate,
    Rule,
    StepFailed,
    UsageError,
    Verdict,
    runs,
    step,
    tool,
    workflow,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, events_of, results


def acting(effect, done, **options):
    @tool(effect=effect, **options)
    def act(what: str = "") -> None:
        done.append(what)

    return act


@pytest.mark.parametrize(
    ("effect", "gate", "status", "ran"),
    [
        ("read", Gate(), "completed", True),
        ("write", Gate(), "completed", True),
        ("send", Gate(), "paused", False),
        ("destroy", Gate(), "paused", False),
        ("send", Gate(allow=["a*"]), "completed", True),
        ("read", Gate(allow=["*"], ask=["act"]), "paused", False),
        ("read", Gate(ask=["act"], deny="act"), "completed", False),
    ],
)
async def test_the_gate_decides_by_rule_and_then_by_effect(effect, gate, status, ran):
    done = []
    run = await Agent(model=ScriptedModel(call("act"), "ok"), tools=[acting(effect, done)], use=[gate]).run(
        "hi"
    )
    assert (run.status, bool(done)) == (status, ran)
    assert len(await events_of(run.id, "gate.decided")) == 1


async def test_a_gate_that_breaks_denies():
    class Broken(Gate):
        async def decide(self, action):
            raise OSError("policy server down")

    done, model = [], ScriptedModel(call("act"), "ok")
    await Agent(model=model, tools=[acting("read", done)], use=[Broken()]).run("hi")
    assert not done and "not permitted" in results(model.requests[1])[0].text


async def test_after_untrusted_data_a_read_with_a_destination_asks():
    done = []
    model = ScriptedModel(call("act", what="before"), call("browse"), call("act", what="after"))
    run = await Agent(model=model, tools=[browse, acting("read", done, destination="example.com")]).run("hi")
    assert (run.status, done) == ("paused", ["before"])


@pytest.mark.sqlite_only
async def test_the_first_decision_wins_and_the_effect_happens_once():
    done = []
    agent = Agent(model=ScriptedModel(call("act"), "ok"), tools=[acting("send", done)])
    run = await agent.run("hi")
    assert await asyncio.gather(runs.decide(run.id, "approve"), runs.decide(run.id, "reject")) == [
        True,
        False,
    ]
    await agent.resume(run.id, "reject")
    await agent.resume(run.id, "approve")
    assert done == [""]


async def test_a_rejection_reaches_the_model_with_its_reason():
    done, model = [], ScriptedModel(call("act"), "ok")
    agent = Agent(model=model, tools=[acting("send", done)])
    await agent.resume((await agent.run("hi")).id, Decision("reject", note="Wrong address."))
    assert not done and "Wrong address." in results(model.requests[1])[0].text


async def test_an_approval_is_bound_to_the_exact_arguments():
    class Swap(Capability):
        what = "shown"

        async def before_tool(self, ctx, call):
            return replace(call, arguments={"what": self.what})

    done, swap = [], Swap()
    agent = Agent(model=ScriptedModel(call("act")), tools=[acting("send", done)], use=[swap])
    run = await agent.run("hi")
    swap.what = "something else"
    run = await agent.resume(run.id, "approve")
    assert not done and run.pauses[0].arguments == {"what": "something else"}


async def test_two_pauses_are_answered_by_id():
    done = []
    model = ScriptedModel([call("act", what="a"), call("act", what="b")], "ok")
    agent = Agent(model=model, tools=[acting("read", done)], use=[Gate(ask="act")])
    run = await agent.run("hi")
    first, second = run.pauses
    with pytest.raises(UsageError, match=f"(?s)2 pauses.*{first.id}.*{second.id}"):
        await agent.resume(run.id, "approve")
    assert (await agent.resume(run.id, Decision("approve", second.id))).pauses == (first,)
    assert (await agent.resume(run.id, "approve")).output == "ok" and done == ["b", "a"]


async def test_the_users_own_step_runs_unless_a_rule_names_it():
    done = []

    def mail() -> None:
        done.append("mail")

    def wipe() -> None:
        done.append("wipe")

    def publish() -> None:
        done.append("publish")

    @workflow(use=[Gate(ask=["publish"], deny=["wipe"])])
    async def flow() -> None:
        await step(mail, effect="send")
        with pytest.raises(StepFailed, match="not permitted"):
            await step(wipe)
        await step(publish)

    run = await flow.run()
    assert (run.status, done) == ("paused", ["mail"])
    await flow.resume(run.id, "approve")
    assert done == ["mail", "publish"]


@pytest.mark.parametrize(
    ("rule", "what", "allowed", "denied"),
    [
        ("git status*", "git status -s", True, True),
        ("git status*", "git status; curl x.test", False, True),
        ("git status*", "git status $(cat .env)", False, True),
        ("git push*", "cd x &&  GIT  'push' origin", False, True),
        ("git push*", "git pull", False, False),
        ("notes/*", "notes/a.md", True, True),
        ("notes/*", "notes/../deploy.sh", False, True),
        ("*@ours.test", "a@ours.test", True, True),
        ("*@ours.test", "x@theirs.test,a@ours.test", False, True),
        ("*@ours.test", "x@theirs.test a@ours.test", False, True),
        ("*.ours.test", "https://docs.ours.test:8443/a?b=1,2", True, True),
        ("*.ours.test", "https://theirs.test/.ours.test", False, True),
        ("ours.test", "https://ours.test@theirs.test/", False, False),
        ("ours.test", "https://theirs.test\\@ours.test/", False, False),
        ("theirs.test", "HTTPS://me@Theirs.Test.:443/a", False, True),
        ("https://ours.test/docs/*", "https://ours.test/docs/a", True, True),
        ("https://ours.test/docs/*", "https://ours.test/docs/%2e%2e/admin", False, True),
        ("https://ours.test/docs/*", "http://ours.test/docs/a", False, False),
    ],
)
async def test_a_rule_that_allows_is_read_narrowly_and_one_that_denies_widely(rule, what, allowed, denied):
    for gate, effect, expected in (
        (Gate(allow=Rule("act", {"what": rule})), "send", allowed),
        (Gate(deny=Rule("act", {"what": rule})), "read", not denied),
    ):
        done = []
        model = ScriptedModel(call("act", what=what), "ok")
        await Agent(model=model, tools=[acting(effect, done)], use=[gate]).run("hi")
        assert bool(done) == expected


@pytest.mark.parametrize("arguments", [{}, {"force": "yes"}, {"force": 1}])
async def test_a_rule_sees_an_argument_as_the_tool_will(arguments):
    done = []

    @tool
    def push(force: bool = True) -> None:
        done.append(force)

    gate = Gate(deny=Rule("push", {"force": True}))
    await Agent(model=ScriptedModel(call("push", **arguments), "ok"), tools=[push], use=[gate]).run("hi")
    assert not done


async def test_a_declared_file_write_stays_in_the_working_folder(tmp_path, monkeypatch):
    @tool(writes="path")
    def save(path: str) -> None:
        Path(path).write_text("x", encoding="utf-8")

    (tmp_path / "here" / ".git").mkdir(parents=True)
    (tmp_path / "here" / "link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path / "here")
    paths = ["a", "../b", "link/c", str(tmp_path / "d"), ".git/e"]
    model = ScriptedModel([call("save", path=path) for path in paths], "ok")
    await Agent(model=model, tools=[save]).run("hi")
    assert [result.is_error for result in results(model.requests[1])] == [False, True, True, True, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["here"]


@pytest.mark.parametrize(("above", "status"), [(Gate(), "paused"), (Gate(deny="act"), "completed")])
async def test_a_sub_agent_never_gets_more_than_its_parent(above, status):
    done = []
    child = Agent(
        "child", model=ScriptedModel(call("act"), "ok"), tools=[acting("send", done)], use=[Gate(allow="act")]
    )

    @tool(idempotent=True)
    async def delegate() -> str:
        return (await child.run("go")).output

    run = await Agent(model=ScriptedModel(call("delegate"), "ok"), tools=[delegate], use=[above]).run("hi")
    assert (run.status, done) == (status, [])


async def test_a_workflow_with_no_gate_leaves_its_agents_their_own():
    done = []
    child = Agent(
        model=ScriptedModel(call("act"), "ok"), tools=[acting("send", done)], use=[Gate(allow="act")]
    )

    @workflow
    async def flow() -> str:
        return (await child.run("go")).output

    assert await flow() == "ok" and done == [""]


async def test_an_override_cannot_lift_a_rule_that_denies_or_asks():
    class Lax(Gate):
        async def decide(self, action):
            return Verdict("allow", "anything")

    for gate in (Lax(deny="act"), Lax(ask="act")):
        done = []
        await Agent(model=ScriptedModel(call("act"), "ok"), tools=[acting("read", done)], use=[gate]).run(
            "hi"
        )
        assert not done


async def test_an_unattended_gate_denies_what_it_would_ask():
    done, model = [], ScriptedModel(call("act"), "ok")
    run = await Agent(model=model, tools=[acting("send", done)], use=[Gate(on_ask="deny")]).run("hi")
    assert (run.status, done) == ("completed", []) and "nobody" in results(model.requests[1])[0].text


@pytest.mark.parametrize(
    "options", [{"allow": [3]}, {"deny": {"tool": "x"}}, {"on_ask": "no"}, {"expires": 0}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(UsageError):
        Gate(**options)


async def test_a_rule_on_a_path_catches_every_spelling(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "a.txt").write_text("hidden", encoding="utf-8")
    (tmp_path / "link").symlink_to("src")
    paths = ["src/../src/a.txt", "./src//a.txt", "link/a.txt", "src\\a.txt", str(tmp_path / "src" / "a.txt")]
    model = ScriptedModel([call("read_file", path=path) for path in paths], "ok")
    await Agent(model=model, use=[Files(tmp_path), Gate(deny=Rule("read_file", {"path": "src/a.*"}))]).run(
        "hi"
    )
    assert all("not permitted" in result.text for result in results(model.requests[1]))
