"""Replies that are framed oddly, or that do not arrive whole."""

import json
import random
import typing

import pytest

from kajitori.core.errors import ModelError
from kajitori.models import ask, resolve, sse, transport
from kajitori.testing import call, faults
from tests.models.kit import CHAT, Ears, both_ways, calls, complete, every_wire, request

CALLS = [
    call("weather", city="京都 {", days=2),
    call("clock"),
    call("weather", city='}{"'),
    call("weather", city="Oslo", detail={"at": {"hour": 9}}),
    call("clock"),
]
CLEAN = [(one.name, one.arguments) for one in CALLS]
QUIRKS = typing.get_args(faults.Quirk)


def frames(*items, end='{"choices":[{"delta":{},"finish_reason":"tool_calls"}]}'):
    lines = [json.dumps({"choices": [{"delta": {"tool_calls": [item]}}]}) for item in items]
    return faults.raw("".join(f"data: {line}\n\n" for line in [*lines, end, "[DONE]"]).encode())


def piece(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


@both_ways
async def test_any_mix_of_quirks_gives_the_calls_of_a_clean_stream(serve, stream):
    seeded = random.Random(3)
    mixes = [(quirk,) for quirk in QUIRKS] + [seeded.sample(QUIRKS, seeded.randint(2, 5)) for _ in range(150)]
    serve(*[faults.quirks(CALLS, *mix) for mix in mixes])
    model = resolve(CHAT)
    for mix in mixes:
        assert calls(await model.complete(request(stream=stream), Ears())) == CLEAN, mix


A, B = ("weather", {"city": "A"}), ("weather", {"city": "B"})
ODD_STREAMS = {
    "interleaved": (
        [
            piece('{"city":', "weather", index=0, id="a"),
            piece('{"city":', "weather", index=1, id="b"),
            piece('"A"}', index=0),
            piece('"B"}', index=1),
        ],
        [A, B],
    ),
    "interleaved by id alone": (
        [
            piece('{"city":', "weather", id="a"),
            piece('{"city":', "weather", id="b", index=1),
            piece('"A"}', id="a"),
            piece('"B"}', id="b"),
        ],
        [A, B],
    ),
    "a new id in each chunk": (
        [piece('{"city":', "weather", index=0, id="a"), piece('"A"}', index=0, id="b")],
        [A],
    ),
    "a new index in each chunk": (
        [piece('{"city":', "weather", index=0, id="a"), piece('"A"}', index=1)],
        [A],
    ),
    "one id for every call": (
        [
            piece('{"city":"A"}', "weather", index=0, id="call_0"),
            piece('{"city":"B"}', "weather", index=1, id="call_0"),
        ],
        [A, B],
    ),
    "the name comes late": ([piece("", index=0, id="a"), piece('{"city":"A"}', "weather", index=0)], [A]),
    "the name comes in pieces": (
        [piece("", "wea", index=0, id="a"), piece('{"city":"A"}', "ther", index=0)],
        [A],
    ),
    "the whole call is restated": ([piece('{"city":"A"}', "weather", index=0, id="a")] * 2, [A]),
    "a placeholder comes first": (
        [piece("{}", "weather", index=0, id="a"), piece('{"city":"A"}', index=0)],
        [A],
    ),
    "twins with no ids": ([piece('{"city":"A"}', "weather", id="")] * 2, [A, A]),
    "twins with no arguments": (
        [piece("", "clock", index=0, id="a"), piece("", "clock", index=0, id="b")],
        [("clock", {})] * 2,
    ),
    "quoted twice": ([piece(json.dumps('{"city":"A"}'), "weather", index=0, id="a")], [A]),
    "null arguments": ([piece("null", "clock", index=0, id="a")], [("clock", {})]),
}


@pytest.mark.parametrize("case", ODD_STREAMS)
async def test_odd_fragments_are_assembled(serve, case):
    items, expected = ODD_STREAMS[case]
    serve(frames(*items))
    assert calls(await complete(CHAT, stream=True)) == expected


@every_wire
@both_ways
async def test_either_form_of_body_answers_either_form_of_request(serve, name, stream):
    serve((faults.plain if stream else faults.streamed)(["見積です。", *CALLS]))
    ears = Ears()
    reply = await complete(name, stream=stream, ears=ears)
    assert (reply.message.text, calls(reply)) == ("見積です。", CLEAN)
    assert ears.shown == ("見積です。" if stream else "")


@pytest.mark.parametrize("text", ['{"city": Oslo}', "[1]", '{"days": NaN}', '{"days": 1e999}', "[" * 5000])
async def test_arguments_that_are_no_json_object_are_marked_malformed(serve, text):
    serve(frames(piece(text, "weather", index=0, id="a")))
    [made] = (await complete(CHAT, stream=True)).message.calls
    assert (made.arguments, made.malformed) == ({}, text)


async def test_a_surrogate_pair_cut_between_frames_is_joined(serve):
    serve(faults.raw(
        b'data: {"choices":[{"delta":{"content":"\\ud83d"}}]}\n\n'
        b'data: {"choices":[{"delta":{"content":"\\ude00 \\udc00"},"finish_reason":"stop"}]}'
    ))  # fmt: skip
    assert (await complete(CHAT, stream=True)).message.text == "😀 \ufffd"


@every_wire
@both_ways
async def test_a_reply_cut_in_a_call_runs_nothing_and_is_still_billed(serve, name, stream):
    serve(faults.cut([call("clock"), call("weather", city="Kyoto")]))
    with pytest.raises(ModelError, match="max_output_tokens") as caught:
        await complete(name, stream=stream)
    assert caught.value.fault == "cut"
    assert caught.value.usage.output_tokens > 0


@every_wire
@both_ways
async def test_text_cut_at_the_output_limit_says_so(serve, name, stream):
    serve(faults.cut("The answer is"))
    reply = await complete(name, stream=stream)
    assert (reply.message.text, reply.stop) == ("The answer is", "length")


@every_wire
@both_ways
@pytest.mark.parametrize("fault", [faults.disconnect, faults.no_final_frame, faults.error_in_200])
async def test_an_unfinished_reply_is_a_transient_error(serve, name, stream, fault):
    serve(fault(["Deleting.", call("clock")]))
    with pytest.raises(ModelError) as caught:
        await complete(name, stream=stream)
    assert caught.value.fault == "transient"
    assert ("Overloaded" in str(caught.value)) == (fault is faults.error_in_200)


@every_wire
@both_ways
async def test_silence_ends_in_a_timeout(serve, monkeypatch, name, stream):
    serve(faults.silence("Hel"))
    monkeypatch.setenv("KAJITORI_MODEL_TIMEOUT", "0.05")
    with pytest.raises(ModelError, match=r"0\.05 s.*KAJITORI_MODEL_TIMEOUT") as caught:
        await complete(name, stream=stream)
    assert caught.value.fault == "transient"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b": keep-alive\n\n",
        b'data: {"choices":[{"delta":{"content":"Hel"}}]}\n\ndata: [DONE]\n\n',
        b'data: {"choices":[{"delta":{"content":"Hel"}}]}\n\ndata: {"choices":[{"del',
        b'data: {"choices":[{"delta":{"content":"Hel"},"finish_reason":"error"}]}\n\ndata: [DONE]\n\n',
        b'{"choices":[]}',
    ],
)
async def test_a_stream_that_breaks_off_in_another_way_is_transient(serve, body):
    serve(faults.raw(body))
    with pytest.raises(ModelError) as caught:
        await complete(CHAT, stream=True)
    assert caught.value.fault == "transient"


@every_wire
@pytest.mark.parametrize(
    "body", [b"<html>Sign in to the network</html>", b'{"hello": 1}', b"[1]", b"data: 7\n\n"]
)
async def test_a_body_in_no_known_format_is_quoted_with_the_variable_to_check(serve, name, body):
    serve(faults.raw(body))
    with pytest.raises(ModelError, match=r"other than a model's reply.*_BASE_URL"):
        await complete(name)


@both_ways
async def test_a_reply_past_the_size_limit_is_refused(serve, monkeypatch, stream):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 1_000)
    serve("x" * 2_000)
    with pytest.raises(ModelError, match="is over"):
        await complete(CHAT, stream=stream)


@every_wire
async def test_a_retry_voids_the_text_that_was_streamed(serve, waits, name):
    serve(faults.disconnect("Hel"), "Hello")
    ears = Ears()
    reply = await ask([resolve(name)], request(stream=True), ears)
    assert (ears.wiped, ears.shown, reply.message.text) == (["Hel"], "Hello", "Hello")


async def test_a_fallback_voids_the_text_that_was_streamed(serve):
    serve(faults.error_in_200("Hel", code="invalid_request_error"), "Hello")
    ears = Ears()
    await ask([resolve(CHAT), resolve("anthropic/other")], request(stream=True), ears)
    assert (ears.wiped, ears.shown) == (["Hel"], "Hello")


async def test_a_listeners_own_error_is_not_blamed_on_the_provider(serve):
    class Broken(Ears):
        def text(self, delta):
            raise KeyError("mine")

    serve("Hello")
    with pytest.raises(KeyError, match="mine"):
        await complete(CHAT, stream=True, ears=Broken())


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_events_are_the_same_however_the_bytes_are_cut(size):
    body = "\ufeffdata: 見\u2028積\x85\r\n\r\n: ping\n\nevent: x\ndata:a\ndata: b\n\ndata: last".encode()
    reader = sse.Reader()
    events = [
        event for start in range(0, len(body), size) for event in reader.feed(body[start : start + size])
    ]
    assert [event.decode() for event in events + reader.finish()] == ["見\u2028積\x85", "a\nb", "last"]


def test_only_a_single_event_counts_towards_the_event_limit(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    reader = sse.Reader()
    assert sum(len(reader.feed(b"x\n\ndata: " + b"x" * 50)) for _ in range(20)) == 19
    with pytest.raises(ModelError, match="larger than"):
        reader.feed(b"x" * 50)
