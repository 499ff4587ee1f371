"""Cards, buttons and dialogs."""

import asyncio

import pytest

from kajitori import (
    Agent,
    Decision,
    Gate,
    Journal,
    Runtime,
    UsageError,
    ask_person,
    runs,
    sleep,
    step,
    tool,
    workflow,
)
from kajitori.channels.slack import Slack, scheduler
from kajitori.control.guards import Guards, PersonalData
from kajitori.testing import ScriptedModel, call
from tests.channels.agents import mailer, parrot, shown


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(scheduler, "SECONDS_BETWEEN_SWEEPS", 0.05)


def test_an_approval_works_after_a_restart_once_and_says_who_gave_it(slack, start):
    agent, sent = mailer(body="<!channel> see https://evil.example/x \u202egpj.exe")
    bot = start(agent)
    slack.mention("Mail Sato")
    card = slack.wait_for("Edit")
    assert list(card.buttons) == ["Approve", "Edit", "Reject"] and not card.pings
    assert "sato@example.com" in card.shown and "[U+202E]gpj.exe" in card.shown
    bot.stop()
    bot = start(agent)
    for label in ("Approve", "Approve", "Reject", "Edit"):
        slack.click(card, label)
    bot.rest()
    settled, answer = slack.messages()
    assert len(sent) == 1 and answer.shown == "Result: It went."
    assert settled.shown == card.shown + "\nApproved by <@U1>." and not settled.buttons
    assert settled.pings == ["@U1"] and not settled.unfurls
    assert "Approved by <@U1>" in slack.ephemeral[0].text
    assert '"by": "slack:U1"' in str(bot.do(runs.audit_log())).replace("'", '"')


def test_a_channel_and_its_sweeps_stay_in_the_runtime_that_it_was_given(slack, start, eager, home, tmp_path):
    (agent, sent), runtime = mailer(), Runtime(Journal(tmp_path / "chosen"))
    bot = start(agent, runtime=runtime)
    slack.dm("Mail Sato")
    slack.click(slack.wait_for("Edit"), "Reject")
    bot.rest()
    slack.mention("Mail Sato")
    slack.wait_for("Edit", "C1")
    (row,) = bot.do(runtime.journal.newest(1))
    bot.do(runtime.decide(row.id, "approve"))  # which only a sweep finds
    slack.wait_for("It went.")
    bot.stop()
    assert len(sent) == 1 and not [*home.iterdir()]


def test_a_rejection_sends_nothing(slack, start):
    agent, sent = mailer()
    bot = start(agent)
    slack.dm("佐藤さんにメールして")
    slack.click(slack.wait_for("却下"), "却下")
    bot.rest()
    assert not sent and shown(slack)[0].endswith("<@U1> が却下しました。") and "rejected" in shown(slack)[1]


def test_an_edit_that_a_guard_blocks_is_explained_and_the_card_still_waits(slack, start):
    agent, sent = mailer(use=[Guards(PersonalData("block", kinds="card"), PersonalData(kinds="phone"))])
    bot = start(agent)
    slack.mention("Mail Sato")
    slack.click(card := slack.wait_for("Edit"), "Edit")
    slack.submit(body="Card 4242 4242 4242 4242")
    bot.rest()
    assert "card number" in slack.ephemeral[0].text and not sent
    slack.click(card, "Edit")
    slack.submit(body="電話は090-3141-5926")
    bot.rest()
    (run,) = bot.do(runs.recent())
    assert sent[0]["body"] == "電話は090-3141-5926" and b"3141-5926" not in bot.do(runs.export(run.id))


def test_only_the_asker_decides_by_default(slack, start):
    agent, sent = mailer()
    bot = start(agent)
    slack.mention("Mail Sato")
    card = slack.wait_for("Edit")
    slack.click(card, "Approve", user="U2")
    slack.click(card, "Edit", user="U2")
    bot.rest()
    assert not slack.views and [note.user for note in slack.ephemeral] == ["U2", "U2"]
    slack.click(card, "Edit")
    assert "not among" in slack.submit(body="Mine.", user="U2")["to"]
    bot.stop()
    bot = start(agent, users=["U2"])  # and the asker has since been taken off the list
    slack.click(card, "Approve")
    bot.rest()
    assert not sent and slack.messages()[0].buttons


def test_approvers_get_the_card_in_their_dm_and_the_asker_cannot_decide(slack, start):
    agent, sent = mailer()
    bot = start(agent, approvers=["U5", "U6"])
    slack.dm("Mail Sato")
    bot.rest()
    assert shown(slack, "DU1") == [
        "Waiting for a decision from <@U5>, <@U6>, who has it in a direct message."
    ]
    card = slack.wait_for("Edit", "DU5")
    slack.click(card, "Approve", user="U1")
    bot.rest()
    assert not sent
    slack.click(card, "Approve", user="U5")
    bot.rest()
    assert len(sent) == 1 and shown(slack, "DU1")[-1] == "Result: It went."
    assert shown(slack, "DU6")[-1].endswith("Approved by <@U5>.")


def test_an_edit_keeps_types_and_says_what_does_not_fit(slack, start):
    agent, sent = mailer(copies=1, urgent=False, headers={"X": "1"})
    bot = start(agent)
    slack.dm("Mail Sato")
    slack.click(slack.wait_for("Edit"), "Edit")
    problems = slack.submit(copies="many", urgent="1", headers="[]")
    assert problems.keys() == {"copies", "urgent", "headers"} and not sent
    view = slack.dialog()
    typed = {
        "to": "a@example.com\r\n\r\n b@example.com",
        "body": "12",
        "copies": "１，２００",
        "urgent": "True",
    }
    assert slack.submit(typed) == {}
    bot.rest()
    assert "settled already" in slack.submit(body="Again.", view=view)["to"]
    to = ["a@example.com", "b@example.com"]
    assert sent == [{"to": to, "body": "12", "copies": 1200, "urgent": True, "headers": {"X": "1"}}]
    card, changes, _ = shown(slack)
    assert card.endswith("Edited and approved by <@U1>.") and "1200" in changes and "headers" not in changes


def test_an_edit_that_the_tool_refuses_is_asked_again(slack, start):
    agent, sent = mailer(copies=1)
    bot = start(agent)
    slack.dm("Mail Sato")
    slack.click(slack.wait_for("Edit"), "Edit")
    slack.submit(copies="1.5")
    again = slack.wait_for("was refused")
    slack.click(again, "Edit")
    slack.submit()  # unchanged, so a plain approval
    bot.rest()
    assert [mail["copies"] for mail in sent] == [1] and shown(slack)[-2].endswith("\nApproved by <@U1>.")


def test_a_long_value_is_shown_whole_and_edited_in_parts(slack, start):
    body = "".join(f"  第{n}条 お見積もりの件です。\n\n" for n in range(600))
    agent, sent = mailer(body=body)
    bot = start(agent)
    slack.dm("Mail Sato")
    card = slack.wait_for("Edit")
    assert all(f"第{n}条" in "".join(shown(slack)) for n in range(600)) and card.ts == slack.messages()[-1].ts
    slack.click(card, "Edit")
    second = slack.dialog()["blocks"][2]
    old = second["element"]["initial_value"]
    slack.submit({second["label"]["text"]: old + "（改）"})
    bot.rest()
    assert sent[0]["body"] == body.replace(old, old + "（改）") and not slack.refused


def test_what_is_too_long_to_show_can_only_be_rejected(slack, start):
    start(mailer(body="x" * 70_000)[0])
    slack.dm("Mail Sato")
    assert list(slack.wait_for("too long to show").buttons) == ["Reject"]


def test_personal_values_are_shown_only_in_the_dm_and_stay_out_of_the_journal(slack, start):
    agent, sent = mailer(use=[Guards(PersonalData())], to=["<EMAIL_1>"], body="To <EMAIL_1>")
    bot = start(agent)
    slack.mention("Mail <mailto:kato@example.com|kato@example.com>")
    card = slack.wait_for("Edit", "DU1")
    assert "kato@example.com" in card.shown
    slack.click(card, "Edit")
    slack.submit(body="Dear kato@example.com")
    bot.rest()
    assert (sent[0]["to"], sent[0]["body"]) == (["kato@example.com"], "Dear kato@example.com")
    assert "kato@" not in str(slack.messages("C1"))
    assert b"kato@" not in bot.do(runs.export(bot.do(runs.recent())[0].id))


def test_a_new_message_takes_the_place_of_an_approval(slack, start):
    agent, sent = mailer()
    bot = start(agent)
    slack.dm("Mail Sato")
    card = slack.wait_for("Edit")
    slack.dm("say never mind")
    bot.rest()
    settled, answer = slack.messages()
    assert "newer message" in settled.shown and not settled.buttons and answer.shown == "Said."
    slack.click(card, "Approve")
    bot.rest()
    assert not sent


def test_two_approvals_of_one_run_are_decided_apart(slack, start):
    paid = []

    def pay(who: str) -> None:
        paid.append(who)

    @workflow(use=[Gate(ask=["pay"])])
    async def payroll(text: str) -> str:
        await asyncio.gather(*(step(pay, who=who) for who in ("ann", "bob")), return_exceptions=True)
        return "Settled."

    bot = start(payroll)
    slack.dm("Pay both")
    ann, bob = slack.wait_for("ann"), slack.wait_for("bob")
    slack.click(ann, "Approve")
    slack.click(bob, "Reject")
    bot.rest()
    assert paid == ["ann"] and len(shown(slack)) == 3 and shown(slack)[-1] == "Settled."


def test_a_sub_agents_approval_resumes_the_run_above(slack, start):
    agent, sent = mailer()

    @workflow
    async def office(task: str) -> str:
        return (await agent.run(task)).output

    bot = start(office)
    slack.dm("Mail Sato")
    slack.click(slack.wait_for("Edit"), "Approve")
    bot.rest()
    assert len(sent) == 1 and "Approved by <@U1>" in shown(slack)[0] and shown(slack)[1] == "Result: It went."


def test_a_decision_made_elsewhere_is_carried_out_and_shown(slack, start, eager):
    agent, sent = mailer()
    bot = start(agent)
    slack.dm("Mail Sato")
    slack.wait_for("Edit")
    ((run, pause),) = bot.do(runs.approvals())
    bot.do(runs.decide(run.id, Decision("approve", pause.id, by="<!here> suzuki")))
    slack.wait_for("It went.")
    card = slack.wait_for("suzuki")
    assert len(sent) == 1 and not card.buttons and not card.pings


def test_an_approval_expires(slack, start, eager):
    agent, sent = mailer(use=[Gate(expires=0.3)])
    start(agent)
    slack.dm("Mail Sato")
    slack.wait_for("Nobody approved")
    slack.until(lambda: not any(each.buttons for each in slack.messages()))
    assert not sent


def test_a_question_is_answered_in_a_dialog_or_by_a_reply(slack, start):
    @workflow
    async def order(item: str) -> str:
        count = await ask_person(f"How many {item}?", int)
        return f"{count} {item} for {await ask_person('For whom?')}"

    bot = start(order)
    root = slack.mention("pens")
    slack.click(slack.wait_for("How many pens?"), "Answer")
    slack.submit({"How many pens?": "a few"})
    slack.click(slack.wait_for("does not fit"), "Answer")
    slack.submit({slack.dialog()["blocks"][0]["label"]["text"]: "3"})
    slack.wait_for("For whom?")
    slack.mention("Sato", thread_ts=root.ts)
    bot.rest()
    assert shown(slack)[-1] == "3 pens for Sato" and len(bot.do(runs.recent())) == 1


def test_an_unknown_outcome_and_a_sleep_have_their_own_buttons(slack, start):
    async def charge() -> None:
        await asyncio.sleep(60)

    @workflow
    async def checkout(text: str) -> str:
        await step(charge, effect="send", timeout=0.01)
        await sleep(3_600, pause=True)
        return "Paid."

    start(checkout)
    slack.dm("Pay")
    card = slack.wait_for("Did charge happen?")
    assert list(card.buttons) == ["It happened", "Do it again", "It failed"]
    slack.click(card, "It happened")
    slack.click(slack.wait_for("Go on now"), "Go on now")
    slack.wait_for("Paid.")


def test_a_card_that_its_thread_has_left_behind_loses_its_buttons(slack, start):
    @tool(effect="write", timeout=0.01)
    async def save() -> None:
        """Save."""
        await asyncio.sleep(60)

    bot = start(Agent(model=ScriptedModel(call("save"), "Something else."), tools=[save]))
    slack.dm("Save")
    slack.wait_for("It happened")
    slack.dm("Forget it")
    bot.rest()
    card, answer = slack.messages()
    assert not card.buttons and "no longer waits" in card.shown and answer.shown == "Something else."


def test_the_button_of_a_deleted_run_says_so(slack, start):
    agent, sent = mailer()
    bot = start(agent)
    slack.dm("Mail Sato")
    card = slack.wait_for("Edit")
    bot.rest()
    bot.do(runs.delete(bot.do(runs.recent())[0].id))
    bot.stop()
    bot = start(agent)
    slack.click(card, "Approve")
    bot.rest()
    assert not sent and "no longer waits" in slack.ephemeral[0].text and not bot.do(runs.recent())


def test_a_run_is_brought_once_and_replies_continue_its_thread(slack, start):
    agent, model = parrot()
    run = agent.run_sync("the draft", user="me", thread="mail-7")

    async def bring_from_elsewhere():
        async with Slack(agent) as other:
            await asyncio.gather(
                *(other.bring(run, user="slack:U1", intro="**New** <!here>") for _ in range(3))
            )

    for _ in range(2):
        asyncio.run(bring_from_elsewhere())
    intro, answer = slack.messages("DU1")
    assert (intro.shown, intro.pings, answer.shown, answer.thread_ts) == (
        "New <!here>",
        [],
        "Heard: the draft",
        intro.ts,
    )
    bot = start(agent)
    slack.dm("shorter", thread_ts=intro.ts)
    bot.rest()
    assert [each.text for each in model.requests[1].messages] == ["the draft", "Heard: the draft", "shorter"]


def test_a_brought_run_of_another_program_is_resumed_and_can_be_talked_about(slack, start):
    (other, sent), (agent, model) = mailer(), parrot()
    run = other.run_sync("Mail Sato", user="slack:U1")
    bot = start(agent, users=["U1"])
    with pytest.raises(UsageError, match="also="):
        bot.do(bot.channel.bring(run))
    bot.stop()
    bot = start(agent, users=["U1"], also=[other])
    with pytest.raises(UsageError, match="not among the users"):
        bot.do(bot.channel.bring(run, user="U2"))
    bot.do(bot.channel.bring(run))
    card = slack.wait_for("Edit", "DU1")
    slack.click(card, "Approve")
    bot.rest()
    slack.dm("what was that?", thread_ts=card.thread_ts)
    bot.rest()
    assert len(sent) == 1 and "you: Result: It went." in model.requests[0].messages[0].text
    assert any(label.is_private for label in bot.do(runs.recent())[0].labels)
