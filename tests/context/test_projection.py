import base64
import random
import re

import pytest

from kajitori import (
    Agent,
    ContextEngine,
    Event,
    Message,
    Profile,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    Usage,
    runs,
    tool,
)
from kajitori.context.projection import Projection, epoch_to_data
from kajitori.core.model import Epoch
from kajitori.core.text import estimate_tokens
from kajitori.testing import ScriptedModel, call
from tests.helpers import PNG, echo, events_of, results


def returning(value):
    return tool(effect="read", name="get")(lambda: value)


def random_events(chance):
    """Histories as crashes, cancels, hooks and compactions leave them."""
    ids = iter(range(10**6))
    text = lambda: Text(chance.choice(["", " \n", "words"]))  # noqa: E731
    open_calls = []
    yield "run.created", {"seed": "00", "message": Message("user", (Text("hi"),)).to_data()}
    for _ in range(40):
        roll = chance.random()
        if roll < 0.4 and open_calls:
            done = open_calls.pop(chance.randrange(len(open_calls)))
            yield "tool.finished", {"id": done.id, "name": "t", "text": text().text}
        elif roll < 0.7 and not open_calls:
            open_calls = [ToolCall(f"c{next(ids)}", "t", {}) for _ in range(chance.randrange(4))]
            parts = (Reasoning("hm", "m", signed=True), text(), *open_calls)
            yield "model.finished", {"message": Message("assistant", parts).to_data()}
        elif roll < 0.8:
            yield "message", {"reason": "hook", "message": Message("user", (text(),)).to_data()}
        elif roll < 0.87:
            open_calls = []
            yield "run.created", {"seed": "00", "message": Message("user", (Text("next turn"),)).to_data()}
        elif roll < 0.94:
            yield "compaction", {"summary": "so far", "reason": "hook", "keep_last": chance.randrange(5)}
        else:
            yield "epoch", epoch_to_data(Epoch(chance.choice("ab")))
        if not open_calls:
            yield "model.started", {}


@pytest.mark.parametrize("seed", range(60))
def test_every_request_is_valid_and_extends_the_last_within_an_epoch(seed):
    projection, last, last_epoch = Projection(), (), 0
    for seq, (kind, data) in enumerate(random_events(random.Random(seed)), 1):
        projection.apply(Event("r", seq, kind, "", 0.0, data))
        if kind != "model.started":
            continue
        messages = projection.request({}).messages
        assert messages[0].role == "user"
        for before, message in zip((None, *messages), (*messages, None), strict=True):
            asked = [part.id for part in before.calls] if before else []
            answered = [part.call_id for part in message.parts] if message and message.role == "tool" else []
            assert asked == answered
        assert all(part.text.strip() for m in messages for part in m.parts if not isinstance(part, ToolCall))
        if projection.epoch_number == last_epoch:
            assert messages[: len(last)] == last
        last, last_epoch = messages, projection.epoch_number


async def test_signed_reasoning_is_kept_until_its_prefix_changes():
    signed, plain = Reasoning("a", "m", {"signature": "ś=="}, signed=True), Reasoning("b", "m")
    thought = Reply(Message("assistant", (signed, plain, Text("one"))), Usage(), "m")
    model = ScriptedModel(thought, "two", "three")
    await Agent(model=model, instructions="A").run("1", thread="t")
    await Agent(model=model, instructions="A").run("2", thread="t")
    await Agent(model=model, instructions="B").run("3", thread="t")
    assert model.requests[1].messages[1].parts == (signed, plain, Text("one"))
    assert model.requests[2].messages[1].parts == (plain, Text("one"))


@pytest.mark.parametrize("filler", ["lorem ipsum dolor sit amet. ", "これは埋め草の文章です。"])
async def test_a_huge_result_is_stored_whole_and_can_be_paged_and_searched(filler):
    half = filler * (2_500_000 // len(filler.encode()))
    whole = f"{half}The vault code is 7391. {half}"

    def search(request):
        return call("read_result", id=results(request)[0].call_id, query="vault code")

    def page(request):
        offset = int(re.search(r"offset=(\d+)", results(request)[0].text)[1])
        return call("read_result", id=results(request)[0].call_id, offset=offset)

    model = ScriptedModel(call("get"), search, page, "done")
    run = await Agent(model=model, tools=[returning(whole)]).run("hi")
    first, found, second = (result.text for result in results(model.requests[3]))
    assert all(estimate_tokens(text) < 8_200 for text in (first, found, second))
    assert "7391" in found
    assert whole.startswith(first.rpartition("\n")[0] + second.rpartition("\n")[0])
    assert (await events_of(run.id, "tool.finished"))[0].data["text"] == whole
    assert len({id(request.epoch) for request in model.requests}) == 1


async def test_a_small_model_is_shown_less_and_offered_paging_only_once_it_needs_it():
    model = ScriptedModel(call("get"), "done", profile=Profile(result_tokens=100, small=True))
    await Agent(model=model, tools=[returning("word " * 500)]).run("hi")
    assert [[spec.name for spec in r.epoch.tools] for r in model.requests] == [
        ["get"],
        ["get", "read_result"],
    ]
    assert len(results(model.requests[1])[0].text) < 500


async def test_the_size_of_results_can_be_chosen():
    model = ScriptedModel(call("get"), "done")
    await Agent(model=model, tools=[returning("x" * 999)], use=[ContextEngine(result_tokens=100)]).run("hi")
    assert "649 more characters" in results(model.requests[1])[0].text


ENCODED = base64.b64encode(PNG).decode()


@pytest.mark.parametrize(
    "value", [PNG, ENCODED, f"data:image/png;base64,{ENCODED}", {"shot": ENCODED}, [PNG, "a"]]
)
async def test_an_image_is_shown_as_an_image(value):
    model = ScriptedModel(call("get"), "done")
    await Agent(model=model, tools=[returning(value)]).run("hi")
    (result,) = results(model.requests[1])
    assert [image.data for image in result.images] == [ENCODED] and "iVBOR" not in result.text


async def test_a_cut_image_stays_text():
    model = ScriptedModel(call("get"), "done")
    await Agent(model=model, tools=[returning(ENCODED[:60])]).run("hi")
    assert not results(model.requests[1])[0].images


async def test_tool_names_are_made_unique_and_acceptable():
    names = [
        "same",
        "same",
        "x" * 70 + "a",
        "x" * 70 + "b",
        "注文検索",
        "在庫検索",
        "math.add",
        "read_result",
    ]
    tools = [tool(effect="read", name=name)(lambda n=n: n) for n, name in enumerate(names)]
    model = ScriptedModel(lambda r: "done" if results(r) else [call(s.name) for s in r.epoch.tools[:-1]])
    await Agent(model=model, tools=[*tools, tools[0]]).run("hi")
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", s.name, re.ASCII) for s in model.requests[0].epoch.tools)
    assert [result.text for result in results(model.requests[1])] == list("01234567")


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("a\x00b", "a\x00b"),
        ("a\ud800b", "a\ufffdb"),
        ({"name": "a\udc80"}, '{"name":"a\ufffd"}'),
        ("見積".encode("utf-16"), "見積"),
        ("見積".encode("cp932"), "見積"),
        (b"\x81\x00\xff", "gQD/"),
        ({"at": object}, "<class 'object'>"),
        (float("nan"), "NaN"),
    ],
    ids=range(8),
)
async def test_any_output_is_stored_and_the_run_goes_on(serve, value, shown):
    serve(call("get"), "done")
    run = await Agent(model="anthropic/m", tools=[returning(value)]).run("hi\x00\ud800")
    assert run.output == "done"
    assert shown in (await events_of(run.id, "tool.finished"))[0].data["text"]
    assert await runs.verify(run.id) is None


async def test_an_error_with_a_lone_surrogate_is_stored():
    def broken():
        raise ValueError("bad \udcff name")

    model = ScriptedModel(call("broken"), call("echo", text="\ud800"), "\ud800")
    assert (await Agent(model=model, tools=[broken, echo]).run("hi")).output == "\ufffd"
