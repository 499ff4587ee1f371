"""The journals that the release wrote open with today's code, and their unfinished runs go on to the end."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from datetime import date
from typing import Any

import pytest

from kajitori import Agent, Budget, Decision, Knowledge, RunNotFound, UsageError, memory, runs
from kajitori.control.guards import Vault
from kajitori.testing import ScriptedModel
from tests.helpers import cli
from tests.memory.kit import stored_bytes
from tests.released import programs as p
from tests.released.stores import FOLDER, SECRET, restore

pytestmark = pytest.mark.both_stores

WIRES = ["openai-chat", "openai-responses", "anthropic"]
MAILED = "mail sato@shop.example 発送しました"
APPROVE = ("approval", "approve")
HAPPENED = ("unknown_outcome", "happened", "receipt 881")


def answer(result):
    return ("input", "answer", result)


@dataclass(frozen=True)
class Rest:
    """What is left of a run: the kind of each pause with its answer, the effects in order, and the output."""

    program: Any
    answers: list[tuple]
    effects: list[str]
    output: Any


UNFINISHED = {
    "approval": Rest(p.clerk, [APPROVE], [MAILED], "Shipped."),
    "approval-given": Rest(p.clerk, [], [MAILED], "Shipped."),
    "step-approval": Rest(p.announce, [APPROVE], ["publish sale shop"], "Done: publish sale shop."),
    "step-default-done": Rest(p.announce_by_default, [answer("well")], ["note well"], "Done: note well."),
    "question": Rest(
        p.order, [answer(2), answer("Uji")], ["note order 2", "note deliver Uji"], "Done: note deliver Uji."
    ),
    "question-given": Rest(
        p.order, [answer("Uji")], ["note order 2", "note deliver Uji"], "Done: note deliver Uji."
    ),
    "question-second": Rest(p.order, [answer("Uji")], ["note deliver Uji"], "Done: note deliver Uji."),
    "asleep": Rest(p.remind, [("sleep", "wake")], ["note remind"], "Done: note remind."),
    "asleep-due": Rest(p.remind, [], ["note remind"], "Done: note remind."),
    "hold": Rest(p.watched, [("hold", "approve")], ["release tea"], "Counted."),
    "killed-tool": Rest(p.clerk, [(*HAPPENED[:2], "Done: release bowl.")], ["reserve lid"], "Swapped."),
    "killed-step": Rest(p.checkout, [HAPPENED], ["note ship"], "receipt 881"),
    "killed-second-try": Rest(p.insist, [HAPPENED], ["note ship"], "receipt 881"),
    "killed-between-tries": Rest(
        p.back_up,
        [answer("keep")],
        ["note store photos", "note keep"],
        "Done: note store photos.",
    ),
    "retried": Rest(p.back_up, [answer("keep")], ["note keep"], "Done: note store photos."),
    "retried-inside": Rest(p.migrate, [answer("keep")], ["note keep"], "Done: note keep."),
    "fork": Rest(p.clerk, [], [], "Swapped."),
    "fork-paused": Rest(p.order, [answer("Uji")], ["note deliver Uji"], "Done: note deliver Uji."),
    "compacted": Rest(p.reader, [APPROVE], [MAILED], "Read."),
    "child-finished": Rest(p.manager, [APPROVE], [MAILED], "Managed."),
    "child-paused": Rest(p.manager, [APPROVE], [MAILED], "Managed."),
    "children": Rest(p.both_errands, [APPROVE], [MAILED, "note errands"], ["Swapped.", "Shipped."]),
    "closures": Rest(
        p.close_accounts,
        [answer(True)],
        ["lambda c", "closure c", "method c"],
        [f"Done: {kind} {name}." for name in "abc" for kind in ("lambda", "closure", "method")],
    ),
    "hook-steps": Rest(
        p.audited,
        [APPROVE],
        [MAILED, "note after_tool mail", "note before_model 2", "note after_model 2", "note before_finish"],
        "Shipped.",
    ),
    "tool-steps": Rest(p.packer, [answer("small")], ["note box tea small"], "Packed."),
    "handled": Rest(
        p.fall_back, [answer("no")], ["note no"], ["Done: note second carrier.", "Done: note take 3."]
    ),
    "typed-step": Rest(
        p.dispatch, [answer("yes")], ["note yes"], (p.INVOICE, p.Parcel(250, p.INVOICE.due), date(2030, 4, 1))
    ),
    "placeholders": Rest(p.discreet, [APPROVE], ["mail mori@home.example Call 090-1234-5678"], "Sent."),
    "thread": Rest(p.clerk, [APPROVE], [MAILED], "Shipped."),
}
DEFAULT_NOT_SHOWN = {
    "default": Rest(p.clerk, [], ["pay 980 JPY"], "Paid."),
    "default-given": Rest(p.clerk, [], ["pay 980 JPY"], "Paid."),
    "step-default": Rest(
        p.announce_by_default, [answer("well")], ["publish sale news", "note well"], "Done: note well."
    ),
}


@pytest.fixture(autouse=True)
def released(store_kind, home, monkeypatch):
    """A copy of the release's store is the journal. This is what the release said of each run."""
    monkeypatch.setenv("KAJITORI_SECRET", SECRET)
    p.ledger.clear()
    return restore(store_kind, home)


async def finish(id, rest, released, **options):
    """A run that was waiting is given its answer at once, as by someone who saw the question before the deploy."""
    run, before = await runs.get(id), await runs.events(id)
    if not (run.pauses and rest.answers and run.pauses[0].kind == rest.answers[0][0]) or id.endswith(
        "-given"
    ):
        run = await rest.program.resume(id, **options)
    for kind, choice, *result in rest.answers:
        assert [pause.kind for pause in run.pauses] == [kind], run.pauses
        decision = Decision(choice, run.pauses[0].id, result=next(iter(result), None))
        run = await rest.program.resume(id, decision, **options)
    assert run.status == "completed", run.pauses
    assert run.output == rest.output
    assert p.ledger == rest.effects and not set(p.ledger) & set(released[id]["effects"])
    after = await runs.events(id)
    assert after[: len(before)] == before and await runs.verify(id) is None
    assert set(Counter(event.step for event in after if event.kind == "model.finished").values()) <= {1}


async def test_every_run_is_as_the_release_left_it_and_its_chain_holds(released):
    for id, then in released.items():
        run = await runs.get(id)
        assert (run.status, len(await runs.events(id))) == (then["status"], then["events"]), id
        assert [[pause.kind, pause.name] for pause in run.pauses] == then["pauses"], id
        assert await runs.verify(id) is None, id
    assert any(event.kind == "compaction" for event in await runs.events("compacted"))
    assert len(await runs.recent(100, status="paused")) > 20


async def test_every_past_request_is_rebuilt_with_the_same_content(released):
    for id, then in released.items():
        for number, request in enumerate(then["requests"], 1):
            assert json.loads(await runs.request(id, number)) == request, (id, number)


async def test_no_unfinished_run_is_left_out_of_these_tests(released):
    left = {run.id for run in await runs.recent(100) if run.status not in ("completed", "cancelled")}
    assert left == {*UNFINISHED, *DEFAULT_NOT_SHOWN, *WIRES, "stopped", "failed", "killed-idempotent"}


@pytest.mark.parametrize("id", UNFINISHED)
async def test_an_unfinished_run_does_what_is_left_once_and_nothing_again(id, released):
    await finish(id, UNFINISHED[id], released)


@pytest.mark.parametrize("id", DEFAULT_NOT_SHOWN)
async def test_an_approval_that_did_not_show_a_default_is_asked_once_more(id, released):
    rest = DEFAULT_NOT_SHOWN[id]
    run = await rest.program.resume(id, None if id.endswith("-given") else "approve")
    assert "it was not shown that" in run.pauses[0].reason and not p.ledger
    await rest.program.resume(id, "approve")
    await finish(id, rest, released)


@pytest.mark.parametrize("id", WIRES)
async def test_a_run_on_a_hosted_model_goes_on_from_what_it_had_sent(id, released, serve):
    server = serve("Shipped.")
    await finish(id, Rest(p.hosted, [APPROVE], [MAILED], "Shipped."), released)
    (request,) = server.requests
    assert all(text in json.dumps(request, ensure_ascii=False) for text in ("佐藤", "reserve tea", MAILED))


async def test_a_run_that_stopped_at_its_budget_goes_on_with_more(released):
    await finish("stopped", Rest(p.clerk, [], ["reserve lid"], "Swapped."), released, budget=Budget(steps=9))


async def test_a_failed_run_tries_again_only_the_step_that_failed(released):
    await finish(
        "failed", Rest(p.bill_all, [], ["note bill b", "note report"], "Done: note report."), released
    )


async def test_an_idempotent_step_that_was_killed_is_done_again_under_the_same_key():
    (started,) = [
        event for event in await runs.events("killed-idempotent") if event.step.startswith("upsert")
    ]
    assert (await p.sync.resume("killed-idempotent")).output == f"killed-idempotent/{started.step}"
    assert p.ledger == ["upsert"]


async def test_the_command_line_finds_the_program_of_a_stored_run():
    cli("runs", "resume", "approval", "approve", env={"PYTHONPATH": pythonpath()})
    assert (await runs.get("approval")).output == "Shipped."


def pythonpath():
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(FOLDER.parents[2])]))


async def test_a_finished_run_gives_its_typed_output_and_replays_alike():
    assert (await p.biller.run("Bill 佐藤.", id="typed-output")).output == p.INVOICE
    for program, id in ((p.biller, "typed-output"), (p.clerk, "fork-base"), (p.clerk, "thread-2")):
        assert (await program.replay(id)).same, id
    assert not p.ledger


async def test_a_deleted_run_stays_deleted_and_keeps_its_id():
    with pytest.raises((RunNotFound, UsageError), match="deleted"):
        await p.clerk.run("Swap the bowl.", id="deleted")
    assert not p.ledger


async def test_a_thread_keeps_its_title_and_its_turns():
    assert [thread.title for thread in await memory.threads("sato")] == ["お茶の注文"]
    await p.clerk.resume("thread", "approve")
    model = ScriptedModel("Goodbye.")
    await Agent("clerk", model=model).run("That is all.", user="sato", thread="shop")
    said = [message.text for message in model.requests[0].messages if message.role == "user"]
    assert said == ["Hello, I am 佐藤.", "Swap the bowl.", "Ship the tea.", "That is all."]


async def test_placeholders_stand_for_the_same_values():
    assert await Vault().reveal("mori", "<EMAIL_1> <PHONE_1>") == "mori@home.example 090-1234-5678"
    run = await p.discreet.run("Write to ito@home.example, not mori@home.example: 090-1234-5678", user="mori")
    assert "<EMAIL_2>, not <EMAIL_1>: <PHONE_1>" in (await runs.request(run.id, 1)).decode()


async def test_notes_keep_their_versions():
    note = await p.template_note.get("mori")
    assert (note.version, "甲殻類" in note.text, "bouldering" in note.text) == (2, True, True)
    assert "bouldering" not in (await p.template_note.get("mori", version=1)).text
    assert (await p.typed_note.get("kato", "move")).data == {"city": "Osaka", "pets": ["Tama"]}


async def test_messages_and_documents_are_found_by_their_stored_words_and_vectors():
    for query, embeddings in (("Tama", "none"), ("feline", p.Words())):
        found = await memory.search(query, user="mori", embeddings=embeddings)
        assert found.hits[0].said.text == "My cat is called Tama."
    assert (await memory.search("甲殻類", user="mori", embeddings="none")).hits
    for query, embeddings in (("returned", "none"), ("feline", p.Words())):
        (passage,) = await Knowledge("handbook", embeddings=embeddings).search(query)
        assert "30 days" in passage.text
    assert not p.ledger, "nothing is embedded again"


async def test_a_new_turn_is_given_what_was_remembered():
    run = await p.friend.run("What is my cat called?", user="mori", thread="friday")
    request = (await runs.request(run.id, 1)).decode()
    assert "甲殻類" in request and "called Tama" in request
    assert [each.text for each in await memory.observations("diary", user="ito")][:1] == [p.SEEN["text"]]
    run = await p.diarist.run("Where do I live?", user="ito", thread="diary")
    await p.observations.wait()
    assert p.SEEN["text"] in (await runs.request(run.id, 1)).decode()


async def test_what_the_release_copied_from_a_run_goes_with_it():
    copies = {
        (events[0].run_id, event.seq): event.data["derived_from"][0]
        for events in runs.scan()
        for event in events
        if "derived_from" in event.data
    }
    (holder, seq), source = next(iter(copies.items()))
    await runs.delete(source, forks=True)
    assert (await runs.events(holder))[seq - 1].kind == "erased"
    assert (await runs.audit_log()).tampering == []


async def test_a_user_of_the_release_can_be_forgotten(home):
    traces = (b"bouldering", b"boulder", b"called Tama", "甲殻".encode())
    assert await memory.notes("mori") and all(trace in stored_bytes(home) for trace in traces)
    await memory.forget("mori")
    assert [trace for trace in traces if trace in stored_bytes(home)] == []
    assert not await memory.notes("mori") and not await memory.threads("mori")
    assert not (await memory.search("Tama", user="mori", embeddings="none")).hits
    assert await Vault().reveal("mori", "<EMAIL_1>") == "<EMAIL_1>"
