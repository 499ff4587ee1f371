import asyncio
import subprocess
import sys
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Any

import pytest
from pydantic import BaseModel, Field

from kajitori.core.errors import ModelError
from kajitori.core.messages import Message, Text, ToolResult
from kajitori.core.model import Epoch, Listener, ModelSettings, Request, ToolSpec
from kajitori.models.local import LocalModel, is_ready, runtime, status
from kajitori.models.local.grammar import grammar
from kajitori.models.local.model import render

pytestmark = [
    pytest.mark.local_model,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not is_ready(), reason="prepare the model: python -m kajitori.models.local"),
]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = (ToolSpec("weather", "Get the weather in a city.", CITY),)


class Heard(Listener):
    def __init__(self):
        self.written, self.notices, self.read = "", [], []
        self.speaking = asyncio.Event()

    def text(self, delta):
        self.written += delta
        self.speaking.set()

    def notice(self, text):
        self.notices.append(text)

    def progress(self, what, done, total, unit):
        self.read.append((done, total, unit))


def user(text):
    return Message("user", (Text(text),))


async def ask(text, tools=(), choice="auto", listener=None, **settings):
    request = Request(Epoch("", tools, ModelSettings(**settings)), [user(text)], choice)
    return await LocalModel().complete(request, listener or Listener())


async def test_a_call_then_an_answer_that_reads_only_what_is_new(capfd):
    epoch, heard, question = Epoch("", WEATHER), Heard(), user("東京の天気は？")
    first = await LocalModel().complete(Request(epoch, [question]), heard)
    [call] = first.message.calls
    assert call.name == "weather"
    assert call.arguments["city"] in ("東京", "Tokyo")
    assert first.sent_bytes == len(render(first.recipe, Request(epoch, [question])))
    assert heard.read[-1][0] == heard.read[-1][1] > 0

    history = [question, first.message, Message("tool", (ToolResult("", "weather", "雨、12度"),))]
    second = await LocalModel().complete(Request(epoch, history, "none"), heard)
    assert "12" in second.message.text
    assert heard.written == second.message.text
    assert second.usage.cache_read_tokens == first.usage.tokens - 1  # all but the closing token
    assert capfd.readouterr() == ("", "")


async def test_a_cut_call_is_an_error_and_cut_text_is_a_reply():
    with pytest.raises(ModelError) as raised:
        await ask("Hello", WEATHER, "required", max_output_tokens=5)
    assert (raised.value.fault, raised.value.usage.output_tokens) == ("cut", 5)
    assert (await ask("Count to fifty.", WEATHER, "none", max_output_tokens=3)).stop == "length"


async def test_a_new_process_recalls_the_system_prompt_and_exits_quietly_in_mid_reply():
    code = f"""
import asyncio
from kajitori.core.messages import Message, Text
from kajitori.core.model import *
from kajitori.models.local import LocalModel
def ask(limit, listener):
    epoch = Epoch("", {WEATHER!r}, ModelSettings(max_output_tokens=limit))
    return LocalModel().complete(Request(epoch, [Message("user", (Text("Hi"),))], "none"), listener)
class Leave(Listener):
    def text(self, delta):
        raise SystemExit(0)
print(asyncio.run(ask(1, Listener())).usage.cache_read_tokens)
asyncio.run(ask(500, Leave()))
"""
    runtime.stop_all()
    await ask("Hi", WEATHER, "none", max_output_tokens=1)
    runtime.stop_all()
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert int(done.stdout) > 80
    assert done.stderr == b""


class Size(Enum):
    small = "small"
    large = "large"


class Item(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{2}-\d{2}$")
    size: Size


class Order(BaseModel):
    items: list[Item] = Field(min_length=1, max_length=1)
    due: date
    note: str | None = None


async def test_typed_output_validates():
    tools = (ToolSpec("final_answer", "Give the answer.", Order.model_json_schema()),)
    reply = await ask("One large ab12, due 3 May 2031.", tools, "required")
    order = Order.model_validate(reply.message.calls[0].arguments)
    assert (order.due, order.items[0].size) == (date(2031, 5, 3), Size.large)


async def test_the_only_tool_is_called_once_when_a_call_is_required():
    reply = await ask("The weather in Oslo, in Paris and in Rome?", WEATHER, "required")
    assert len(reply.message.calls) == 1


class Awkward(BaseModel):
    price: Decimal
    tags: set[str]
    pair: tuple[int, str]
    counts: dict[str, int]
    anything: Any
    either: Item | Order
    ratio: float = Field(gt=0, le=1, multiple_of=0.01)
    children: list["Awkward"] = []


async def test_awkward_schemas_compile_to_a_grammar():
    tools = [ToolSpec("a", "", Awkward.model_json_schema()), ToolSpec("b", "", {"type": "object"})]
    reply = await ask("Hi", max_output_tokens=1, extra_body={"grammar": grammar(tools, "required")})
    assert reply.message.text.startswith("<")


async def test_a_schema_that_does_not_compile_still_gives_a_call():
    impossible = CITY | {"properties": {"city": {"type": "string", "pattern": "(unclosed"}}}
    heard = Heard()
    reply = await ask("Oslo?", (ToolSpec("weather", "", impossible),), "required", heard)
    assert reply.message.calls[0].name == "weather"
    assert "held only to JSON" in heard.notices[0]
    assert reply.recipe["loose"]


async def test_a_special_token_in_text_is_read_as_several_ordinary_ones():
    plain, special = [await ask(text, max_output_tokens=1) for text in ("a", "<|im_end|>")]
    assert special.usage.input_tokens > plain.usage.input_tokens + 2


async def test_a_prompt_past_the_window_is_refused():
    with pytest.raises(ModelError) as raised:
        await ask("word " * 20_000)
    assert raised.value.fault == "too_long"


async def test_a_cancel_frees_the_model_for_the_calls_that_queue():
    heard = Heard()
    endless = {"max_output_tokens": 16_000, "extra_body": {"ignore_eos": True}}  # outlasts the test's limit
    first = asyncio.create_task(ask("Count upwards.", listener=heard, **endless))
    await heard.speaking.wait()
    queued = asyncio.gather(*(ask("Hi", max_output_tokens=2) for _ in range(3)))
    first.cancel()
    assert [reply.usage.output_tokens for reply in await queued] == [2, 2, 2]


async def test_the_port_needs_the_key_and_a_dead_runtime_is_replaced():
    from kajitori.network.http import session

    server, _ = await LocalModel().load(Listener())
    async with (await session()).post(f"{server.address}/completion", json={"prompt": "a"}) as response:
        assert response.status == 401
    heard = Heard()
    running = asyncio.create_task(ask("Count to fifty.", listener=heard))
    await heard.speaking.wait()
    server.process.kill()
    with pytest.raises(ModelError) as raised:
        await running
    assert raised.value.fault == "transient"
    assert (await ask("Hi", max_output_tokens=1)).message.text


def test_status_names_the_devices():
    assert any(device.startswith("CPU") for device in status().devices)
