import datetime

import pytest

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Message, Text
from kajitori.core.model import Reply, Request
from kajitori.core.usage import Usage
from kajitori.models import ask
from kajitori.testing import ScriptedModel, call, faults
from tests.models.kit import Ears, calls, request, user


async def test_each_kind_of_item_answers_one_call_in_order():
    async def shout(seen):
        return seen.messages[-1].text.upper()

    whole = Reply(Message("assistant", (Text("As is"),)), Usage(1, 2), "other", stop="length")
    mixed = ["Looking.", call("find", tool="saw", day=datetime.date(2026, 1, 2)), call("clock")]
    model = ScriptedModel("Hi", mixed, whole, shout, KeyError("boom"), TimeoutError)
    replies = [await model.complete(request(user("psst")), Ears()) for _ in range(4)]
    assert [reply.message.text for reply in replies] == ["Hi", "Looking.", "As is", "PSST"]
    assert calls(replies[1]) == [("find", {"tool": "saw", "day": "2026-01-02"}), ("clock", {})]
    assert replies[2] is whole
    for error in (KeyError, TimeoutError):
        with pytest.raises(error):
            await model.complete(request(), Ears())


async def test_a_single_function_answers_every_call():
    model = ScriptedModel(lambda seen: f"{len(seen.messages)}")
    assert [(await model.complete(request(*[user()] * n), Ears())).message.text for n in (1, 2, 3)] == list(
        "123"
    )


async def test_running_out_is_said_plainly_and_not_retried():
    model = ScriptedModel("Only one")
    await ask([model], request(), Ears())
    with pytest.raises(ModelError, match="run out after 1 item,"):
        await ask([model], request(), Ears())
    assert len(model.requests) == 2


async def test_a_request_is_kept_as_it_was_when_sent():
    model, history = ScriptedModel("Hi"), [user()]
    await model.complete(Request(request().epoch, history), Ears())
    history.append(user("Later"))
    assert list(model.requests[0].messages) == [user()]


@pytest.mark.parametrize("stream", [False, True])
async def test_deltas_are_sent_only_to_a_streaming_request(stream):
    ears = Ears()
    await ScriptedModel("A reply of several pieces").complete(request(stream=stream), ears)
    assert ears.shown == ("A reply of several pieces" if stream else "")


@pytest.mark.parametrize("usd", [0.25, None])
async def test_usage_is_estimated_and_the_price_is_as_given(usd):
    model = ScriptedModel("Hi", "Hi", usd_per_call=usd)
    short, long = [(await model.complete(request(user("word " * n)), Ears())).usage for n in (1, 100)]
    assert long.input_tokens > short.input_tokens + 100
    assert (short.usd, model.is_priced()) == (usd, usd is not None)


@pytest.mark.parametrize("item", [{"text": "Hi"}, None, faults.status(500)])
async def test_a_wrong_item_is_told_what_an_item_is(item):
    with pytest.raises(UsageError, match="An item is a string"):
        await ScriptedModel(item).complete(request(), Ears())
