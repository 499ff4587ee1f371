"""Small builders that the model tests share."""

import pytest

from kajitori.core.messages import Image, Message, Text, ToolCall, ToolResult
from kajitori.core.model import Epoch, Listener, ModelSettings, Request, ToolSpec
from kajitori.models import resolve

CHAT, RESPONSES, ANTHROPIC = "openai/some-model", "openai-responses/some-model", "anthropic/some-model"
every_wire = pytest.mark.parametrize("name", [CHAT, RESPONSES, ANTHROPIC])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])

PIXEL = Image("image/png", "iVBORw0KGgo=")
WEATHER = ToolSpec(
    "weather",
    "Look up the weather.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
)
CLOCK = ToolSpec("clock", "Tell the time.", {"type": "object", "properties": {}})


def user(text="Hi"):
    return Message("user", (Text(text),))


def asked(id="call_1", *before):
    return Message("assistant", (*before, ToolCall(id, "weather", {"city": "京都"})))


def results(message, text="Sunny", images=()):
    return Message("tool", tuple(ToolResult(call.id, call.name, text, images) for call in message.calls))


def request(
    *messages, tools=(WEATHER, CLOCK), tool_choice="auto", stream=False, instructions="Be brief.", **settings
):
    epoch = Epoch(instructions, tuple(tools), ModelSettings(**settings))
    return Request(epoch, messages or (user(),), tool_choice, stream)


def calls(reply):
    return [(call.name, call.arguments) for call in reply.message.calls]


class Ears(Listener):
    """Shows text as a screen would: a failed try wipes it."""

    def __init__(self):
        self.shown, self.thought = "", ""
        self.wiped, self.notices, self.failures = [], [], []

    def text(self, delta):
        self.shown += delta

    def reasoning(self, delta):
        self.thought += delta

    def notice(self, text):
        self.notices.append(text)

    def failed(self, model, error, then):
        self.failures.append((model, error, then))
        self.wiped.append(self.shown)
        self.shown = ""


async def complete(name, *messages, ears=None, **options):
    return await resolve(name).complete(request(*messages, **options), ears or Ears())
