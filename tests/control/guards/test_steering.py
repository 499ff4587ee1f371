"""What a person says to a run that has begun passes its guards, and never rests in the clear."""

import json
from typing import Annotated

import pytest
from pydantic import Field

from kajitori import Agent, Blocked, Decision, Gate, UsageError, Verdict, ask_person, runs, tool, workflow
from kajitori.control.guards import Guards, PersonalData, Secrets, Vault
from kajitori.journal.journal import current_journal
from kajitori.runtime import commands
from kajitori.testing import ScriptedModel, call
from tests.control.guards.kit import ADDRESS, ALL, KEY, PHONE, calls, leaked
from tests.helpers import cli, events_of, results, until

Address = Annotated[str, Field(pattern=r"^[\w.]+@[\w.]+$")]


@pytest.fixture
def mailer(sent):
    @tool(effect="send")
    def mail(to: Address, body: str = "") -> str:
        """Send a mail."""
        sent.append((to, body))
        return f"Sent {body} to {to}"

    def build(*use, then=(), below=False):
        model = ScriptedModel(calls(call("mail", to="desk@ours.example"), *then))
        if not below:
            return Agent(model=model, tools=[mail], use=use), model
        inner = Agent("inner", model=model, tools=[mail]).as_tool()
        return Agent(model=ScriptedModel(calls(call("inner", goal="Mail"))), tools=[inner], use=use), model

    return build


def guards(*first):
    return Guards(*first, Secrets(), PersonalData(allow="@ours.example"))


def no_keys(text):
    if "ghp_" in text:
        raise Blocked("No keys here.")


@pytest.mark.both_stores
@pytest.mark.parametrize("below", [False, True])
async def test_an_edit_runs_as_it_was_typed_and_is_stored_as_the_guards_leave_it(below, home, mailer, sent):
    agent, model = mailer(guards(), below=below)
    run = await agent.run("Mail them")
    await runs.decide(run.id, Decision("edit", arguments={"to": ADDRESS, "body": KEY}, note=PHONE))
    assert not await leaked(home)
    run = await agent.resume(run.id)
    assert sent == [(ADDRESS, KEY)] and run.output.endswith("to <EMAIL_1>") and "quoted" not in run.output
    assert not await leaked(home, model)
    assert (await agent.replay(run.id)).same and len(sent) == 1


async def test_the_gate_judges_an_edit_by_its_real_value_and_does_not_quote_it(home, mailer, sent):
    class Inside(Gate):
        async def decide(self, action):
            to = action.arguments["to"]
            return Verdict("deny", f"{to} is outside") if "client" in to else await super().decide(action)

    agent, model = mailer(guards(), Inside())
    run = await agent.run("Mail them")
    run = await agent.resume(run.id, Decision("edit", arguments={"to": ADDRESS, "body": KEY}))
    assert "<EMAIL_1> is outside" in run.pauses[0].reason
    run = await agent.resume(run.id, Decision("edit", arguments={"to": f"{PHONE} {KEY}"}))
    assert "was refused" in run.pauses[0].reason
    await agent.resume(run.id, "approve")
    assert sent == [("desk@ours.example", "")] and not await leaked(home, model)


async def test_reconcile_is_asked_about_an_edited_call_with_its_real_values(home):
    asked = []

    def look_up(to: str, body: str) -> str:
        asked.append((to, body))
        if len(asked) == 1:
            raise LookupError(f"Nothing is known of {to}")
        return f"Went to {to}"

    @tool(effect="send", reconcile=look_up)
    def mail(to: str, body: str) -> str:
        """Send a mail."""
        raise TimeoutError

    model = ScriptedModel(calls(call("mail", to="<PHONE_1>", body="")))
    agent = Agent(model=model, tools=[mail], use=[Guards()])
    run = await agent.run(f"Text {PHONE}")
    run = await agent.resume(run.id, Decision("edit", arguments={"body": KEY}))
    assert "Nothing is known of <PHONE_1>" in run.pauses[0].reason
    assert (await agent.resume(run.id)).output == "Went to <PHONE_1>"
    assert asked == [(PHONE, KEY)] * 2 and not await leaked(home, model)


async def test_a_note_is_screened_and_its_placeholder_can_be_used(home, sent):
    @tool(effect="send")
    def mail(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "Sent."

    model = ScriptedModel(calls(call("mail", to="nobody"), call("mail", to="<EMAIL_1>")))
    run = await (agent := Agent(model=model, tools=[mail], use=[Guards()])).run("Mail them")
    await agent.resume(run.id, Decision("reject", note=f"No: {ALL}"))
    assert "No: <EMAIL_1> <PHONE_1>" in results(model.requests[1])[0].text
    await agent.resume(run.id, "approve")
    assert sent == [ADDRESS] and not await leaked(home, model) and (await agent.replay(run.id)).same


async def test_a_result_that_a_person_reports_passes_the_guards_of_results(home):
    @tool(effect="write")
    def save() -> str:
        """Save."""
        raise TimeoutError

    model = ScriptedModel(calls(call("save")))
    agent = Agent(model=model, tools=[save], use=[Guards(PersonalData(stages="result"), Secrets())])
    run = await agent.run("Save")
    run = await agent.resume(run.id, Decision("happened", note=KEY, result={"for": [ADDRESS]}))
    assert "<EMAIL_1>" in run.output and not await leaked(home, model)


async def test_a_tool_gets_an_answer_as_it_was_typed(home, sent):
    @tool(effect="read", idempotent=True)
    async def ask() -> str:
        """Ask for an address."""
        sent.append(await ask_person(f"Where else than {PHONE}?", Address))
        return sent[-1] + await ask_person("Sure?")

    model = ScriptedModel(calls(call("ask")))
    run = await (agent := Agent(model=model, tools=[ask], use=[Guards()])).run("Ask")
    assert run.pauses[0].reason == "Where else than <PHONE_1>?"
    run = await agent.resume(run.id, Decision("answer", result=KEY))
    assert "does not fit" in run.pauses[0].reason
    await agent.resume(run.id, Decision("answer", result=ADDRESS))
    run = await agent.resume(run.id, Decision("answer", result=" yes"))
    assert sent == [ADDRESS] * 2 and run.output == "<EMAIL_1> yes" and not await leaked(home, model)


async def test_a_workflow_gets_an_answer_with_placeholders(home):
    @workflow(use=[Guards()])
    async def flow() -> str:
        return await ask_person("Who?")

    run = await flow.resume((await flow.run()).id, Decision("answer", result=f"It is {ADDRESS}"))
    assert run.output == "It is <EMAIL_1>" and not await leaked(home)


async def test_an_answer_reaches_a_run_that_is_at_work(home):
    heard, waiting = [], []

    @tool(effect="read", idempotent=True)
    async def ask() -> str:
        """Ask."""
        return await ask_person("Who?")

    @tool(effect="read")
    async def other() -> str:
        """Keep the run at work, and meanwhile answer."""
        (pause,) = waiting
        await commands.decide(
            current_journal(), pause.run_id, Decision("answer", pause.id, result=ADDRESS), [pause]
        )
        await until(lambda: any(event.kind == "tool.finished" for event in heard))
        return "Answered."

    model = ScriptedModel([call("ask"), call("other")], "Done.")
    run = await Agent(model=model, tools=[ask, other], use=[Guards(), Gate(ask=["other"])]).run("Ask")
    waiting += [pause for pause in run.pauses if pause.kind == "input"]
    agent = Agent(model=model, tools=[ask, other], use=[Guards()])
    assert (await agent.resume(run.id, on_event=heard.append)).output == "Done."
    assert results(model.requests[1])[0].text == "<EMAIL_1>" and not await leaked(home, model)


async def test_a_block_is_an_error_at_once_and_the_pause_stays_open(home, mailer, sent):
    agent, _ = mailer(guards(Secrets("block")))
    run = await agent.run("Mail them")
    for attempt in (
        runs.decide(run.id, Decision("reject", note=KEY)),
        runs.decide(run.id, Decision("edit", arguments={"body": KEY})),
        runs.send(run.id, KEY),
        mailer(guards(no_keys))[0].resume(run.id, Decision("reject", note=KEY)),
    ):
        with pytest.raises(Blocked, match=r"Try again without that|No keys"):
            await attempt
    assert (await agent.resume(run.id, Decision("approve", run.pauses[0].id))).status == "completed"
    assert len(sent) == 1 and not await leaked(home)


@pytest.mark.parametrize("below", [False, True])
async def test_a_guard_that_is_code_refuses_later_and_the_pause_is_put_again(below, home, mailer, sent):
    agent, model = mailer(guards(no_keys), below=below)
    run = await agent.run("Mail them")
    for _ in range(2):
        assert await runs.decide(run.id, Decision("edit", arguments={"body": KEY}))
        run = await agent.resume(run.id)
        assert run.pauses[0].reason.count("The last answer was refused. No keys here.") == 1
        assert len(await runs.approvals()) == 1 and not sent
    assert not await runs.check(agent)
    await runs.send(run.id, KEY)
    run = await agent.resume(run.id, Decision("edit", arguments={"body": "Hello"}))
    assert sent == [("desk@ours.example", "Hello")] and not await leaked(home, model)
    assert (await events_of(run.id, "notice"))[-1].data["warning"] and (await agent.replay(run.id)).same


async def test_guards_that_are_deployed_while_a_run_waits_see_what_was_said_meanwhile(home, mailer):
    run = await mailer()[0].run("Mail them")
    await runs.send(run.id, ALL)
    await runs.decide(run.id, Decision("reject", note=ALL))
    agent, model = mailer(guards())
    await agent.resume(run.id)
    assert "<EMAIL_1>" in model.requests[0].messages[-1].text and not await leaked(home, model)


@pytest.mark.parametrize("use", [(), (guards(),)])
async def test_a_cancel_records_a_waiting_note_only_if_no_guard_had_to_see_it(use, home, mailer):
    run = await mailer(*use)[0].run("Mail them")
    await runs.decide(run.id, Decision("reject", note=ADDRESS))
    await runs.cancel(run.id)
    decision = (await events_of(run.id, "pause.decided"))[0].data["decision"]
    assert (decision["choice"], decision["note"]) == ("reject", "" if use else ADDRESS)


async def test_what_was_typed_is_forgotten_with_the_vault(sent):
    @tool(effect="read", idempotent=True)
    async def ask() -> str:
        """Ask twice."""
        sent.append(await ask_person("Key?"))
        return await ask_person("Sure?")

    agent = Agent(model=ScriptedModel(calls(call("ask"))), tools=[ask], use=[Guards()])
    run = await agent.resume((await agent.run("Ask")).id, Decision("answer", result=KEY))
    await Vault().forget("default")
    run = await agent.resume(run.id, Decision("answer", result="yes"))
    assert sent == [KEY] and "can no longer be decrypted" in run.output


async def test_an_edit_that_holds_a_secret_of_the_environment_is_refused(mailer, sent, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "c81e728d9d4c2f636f067f89cc14862c")
    agent, model = mailer()
    run = await agent.run("Mail them")
    with pytest.raises(UsageError, match=r"\[secret:SHOP_API_KEY\]"):
        await runs.decide(run.id, Decision("edit", arguments={"body": f"Use {secret}"}))
    await agent.resume(run.id, Decision("reject", note=secret))
    assert not sent and results(model.requests[1])[0].text.endswith("[secret:SHOP_API_KEY]")


PROGRAM = '''
from pathlib import Path
from kajitori import Agent, Guards, PersonalData, Secrets, tool
from kajitori.testing import ScriptedModel, call
from tests.control.guards.kit import calls, ticket

@tool(effect="send")
def mail(to: str) -> str:
    """Send a mail."""
    Path(__file__).with_name("sent").write_text(to, encoding="utf-8")
    return "Sent."

inner = Agent("inner", model=ScriptedModel(calls(call("mail", to="us"), call("ticket"))), tools=[mail, ticket])
guards = Guards(Secrets("block", stages="input"), Secrets(), PersonalData())
agent = Agent(model=ScriptedModel(calls(call("inner", goal="Mail"))), tools=[inner.as_tool()], use=[guards])
'''


async def test_the_command_line_steers_a_sub_agent_whose_process_is_gone(home, tmp_path):
    (program := tmp_path / "desk.py").write_text(PROGRAM, encoding="utf-8")
    run = json.loads(cli("run", "Go", "--agent", f"{program}:agent", "--json", expect=3).out)
    assert "Try again without that" in cli("runs", "send", run["id"], KEY, expect=1).err
    await runs.send(run["id"], f"Ring {PHONE}")
    assert not await leaked(home)
    done = cli("approvals", "approve", run["pauses"][0]["id"], "--set", f"to={ADDRESS}")
    assert (tmp_path / "sent").read_text(encoding="utf-8") == ADDRESS and "From <EMAIL_1>" in done.out
    assert not await leaked(home)


async def test_whoever_approves_on_the_command_line_sees_the_value():
    @tool(effect="send")
    def mail(to: str) -> None:
        """Send a mail."""

    model = ScriptedModel(call("mail", to="<EMAIL_1>"))
    run = await Agent(model=model, tools=[mail], use=[Guards()]).run(f"Mail {ADDRESS}")
    assert ADDRESS in cli("approvals", "list").out and ADDRESS in cli("runs", "show", run.id).out
    assert json.loads(cli("approvals", "list", "--json").out)[0]["placeholders"] == {"<EMAIL_1>": ADDRESS}
