"""Three tries, then the next model."""

import asyncio

import pytest

from kajitori.core.errors import ModelError
from kajitori.core.messages import Reasoning
from kajitori.models import ask, resolve
from kajitori.testing import ScriptedModel, faults
from tests.models.kit import ANTHROPIC, CHAT, Ears, every_wire, request


@every_wire
async def test_three_tries_with_growing_waits_and_then_the_next_model(serve, waits, name):
    server, ears = serve(faults.status(500), faults.status(529), faults.status(429)), Ears()
    reply = await ask([resolve(name), ScriptedModel("Hi", name="spare")], request(), ears)
    assert (reply.model, len(server.requests)) == ("spare", 3)
    assert len(waits) == 2 and 0.5 <= waits[0] <= 1 <= waits[1] <= 2
    assert [(model, error.status) for model, error, _ in ears.failures] == [
        (name, 500),
        (name, 529),
        (name, 429),
    ]
    assert [then.partition(" in ")[0] for *_, then in ears.failures] == [
        "try 2 of 3",
        "try 3 of 3",
        "trying spare",
    ]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "0"}, 0),
        ({"retry-after-ms": "2500", "Retry-After": "3"}, 2.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:20 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 20),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:20 GMT"}, 0),
    ],
)
async def test_the_wait_is_what_the_server_asks_for(serve, waits, headers, seconds):
    serve(faults.raw(b"", status=429, headers=headers), "Hi")
    await ask([resolve(CHAT)], request(), Ears())
    assert seconds <= waits[0] <= seconds * 1.1


@pytest.mark.parametrize("value", ["soon", "nan", "inf"])
async def test_a_wait_that_makes_no_sense_is_ignored(serve, waits, value):
    serve(faults.status(503, retry_after=value), "Hi")
    await ask([resolve(CHAT)], request(), Ears())
    assert 0.5 <= waits[0] <= 1


async def test_a_wait_past_the_cap_is_not_taken(serve, waits):
    serve(faults.status(429, retry_after=3600))
    with pytest.raises(ModelError, match="wait of 3600 s"):
        await ask([resolve(CHAT)], request(), Ears())
    assert waits == []


@pytest.mark.parametrize(
    ("item", "fault"),
    [
        (faults.status(400, "Bad field."), "invalid"),
        (faults.status(401), "auth"),
        (faults.status(402), "auth"),
        (faults.status(404), "invalid"),
        (faults.status(413), "too_long"),
        (faults.status(429, code="insufficient_quota"), "auth"),
        (faults.status(429, "Request too large for gpt-4o on tokens per min"), "too_long"),
        (faults.status(400, code="context_length_exceeded"), "too_long"),
        (faults.status(500, "the request exceeds the available context size"), "too_long"),
        (faults.raw(b'[{"error":{"code":400,"message":"API key not valid."}}]', status=400), "auth"),
        (faults.cut([Reasoning("On and on", "")]), "cut"),
    ],
)
async def test_what_cannot_succeed_goes_straight_to_the_next_model(serve, waits, item, fault):
    server, ears = serve(item, "Hi"), Ears()
    reply = await ask([resolve(CHAT), resolve(ANTHROPIC)], request(), ears)
    assert (reply.model, waits, len(server.requests)) == (ANTHROPIC, [], 2)
    assert ears.failures[0][1].fault == fault


async def test_the_last_error_names_every_cause_and_keeps_too_long(waits):
    first = ScriptedModel(ModelError("Too much.", fault="too_long"), name="first")
    second = ScriptedModel(lambda _: ModelError("Busy.", fault="transient"), name="second")
    ears = Ears()
    with pytest.raises(ModelError, match=r"first: Too much\.\n- second \(3 tries\): Busy\.") as caught:
        await ask([first, second], request(), ears)
    assert caught.value.fault == "too_long"
    assert [then is None for *_, then in ears.failures] == [False, False, False, True]


@every_wire
async def test_an_empty_reply_is_tried_again_and_its_cost_reported(serve, waits, name):
    serve("", [Reasoning("Hmm", ""), " \n"], "Hi")
    ears = Ears()
    assert (await ask([resolve(name)], request(), ears)).message.text == "Hi"
    assert [error.usage.input_tokens > 0 for _, error, _ in ears.failures] == [True, True]


async def test_a_bug_in_a_model_is_not_retried():
    model = ScriptedModel(KeyError("bug"), "Hi")
    with pytest.raises(KeyError):
        await ask([model, model], request(), Ears())
    assert len(model.requests) == 1


async def test_a_cancelled_call_is_not_a_failure_and_the_next_call_works(serve):
    class Impatient(Ears):
        def text(self, delta):
            task.cancel()

    serve(faults.silence("Hel"), "Hello")
    model, ears = resolve(CHAT), Impatient()
    task = asyncio.create_task(ask([model], request(stream=True), ears))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ears.failures == []
    assert (await ask([model], request(), Ears())).message.text == "Hello"
