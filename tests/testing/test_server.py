"""The loopback server, as the providers' official clients see it."""

import asyncio
import json
import threading

import anthropic
import openai
import pytest

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Reasoning
from kajitori.testing import ModelServer, call, faults
from tests.models.kit import CHAT, asked, complete, every_wire, results, user

REPLY = [Reasoning("Let me think.", ""), "京都を調べます。", call("weather", city="京都"), call("clock")]
SAID = ("京都を調べます。", [("weather", {"city": "京都"}), ("clock", {})])
HELLO = [{"role": "user", "content": "Hi"}]


def by_chat(server, stream, history=HELLO):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0) as client:
        if stream:
            with client.chat.completions.stream(model="m", messages=history) as events:
                done = events.get_final_completion()
        else:
            done = client.chat.completions.create(model="m", messages=history)
    message = done.choices[0].message
    assert done.usage.prompt_tokens > 0
    return message.content, [
        (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()
    ]


def by_responses(server, stream, history=HELLO):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0) as client:
        if stream:
            with client.responses.stream(model="m", input=history) as events:
                done = events.get_final_response()
        else:
            done = client.responses.create(model="m", input=history)
    assert done.usage.input_tokens > 0
    return done.output_text, [
        (i.name, json.loads(i.arguments)) for i in done.output if i.type == "function_call"
    ]


def by_anthropic(server, stream, history=HELLO):
    with anthropic.Anthropic(base_url=server.url, api_key="x", max_retries=0) as client:
        if stream:
            with client.messages.stream(model="m", max_tokens=9, messages=history) as events:
                done = events.get_final_message()
        else:
            done = client.messages.create(model="m", max_tokens=9, messages=history)
    assert done.usage.input_tokens > 0
    text = "".join(block.text for block in done.content if block.type == "text")
    return text, [(block.name, block.input) for block in done.content if block.type == "tool_use"]


every_client = pytest.mark.parametrize("client", [by_chat, by_responses, by_anthropic])


def point_at(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)


@every_client
@pytest.mark.parametrize("stream", [False, True])
def test_an_official_client_reads_a_reply(client, stream):
    with ModelServer(REPLY) as server:
        assert client(server, stream) == SAID
    assert server.requests == [json.loads(server.bodies[0])]


@pytest.mark.slow
@every_client
def test_an_official_client_reads_the_errors(client):
    script = (
        faults.status(429, "Slow down.", retry_after=3),
        faults.error_in_200("Hel"),
        ModelError("No.", fault="auth"),
    )
    with ModelServer(*script) as server:
        with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="Slow down") as caught:
            client(server, False)
        assert caught.value.response.headers["retry-after"] == "3"
        with pytest.raises((openai.APIError, anthropic.APIError), match="Overloaded"):
            client(server, True)
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            client(server, False)
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="run out after 3"):
            client(server, False)


@every_client
@pytest.mark.parametrize("content", ["", [], [{"type": "text", "text": ""}]])
def test_empty_text_is_refused(client, content):
    with ModelServer() as server, pytest.raises(Exception, match=r"400.*empty"):
        client(server, False, [{"role": "user", "content": content}])


@every_wire
@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ([user(), asked()], "not followed by its result"),
        ([user(), asked(), user(), results(asked())], "not followed by its result"),
        ([user(), results(asked())], "answers no call"),
        ([user(), asked(), results(asked()), results(asked())], "answers no call"),
        ([user(), asked(), results(asked()), asked(), results(asked())], "unique"),
    ],
)
async def test_a_broken_history_is_refused_and_uses_up_no_item(monkeypatch, name, history, problem):
    with ModelServer("Hi") as server:
        point_at(server, monkeypatch)
        with pytest.raises(ModelError, match=f"400.*{problem}"):
            await complete(name, *history)
        assert (await complete(name)).message.text == "Hi"


async def test_functions_get_the_body_and_may_block_without_holding_up_others(monkeypatch):
    together = threading.Barrier(5, timeout=60)

    async def echo(body):
        together.wait()
        return body["messages"][-1]["content"]

    with ModelServer(echo) as server:
        point_at(server, monkeypatch)
        replies = await asyncio.gather(*[complete(CHAT, user(letter)) for letter in "abcde"])
    assert [reply.message.text for reply in replies] == list("abcde")


def test_an_assertion_in_a_function_fails_the_test():
    def check(body):
        assert body["model"] == "another"

    with (
        pytest.raises(AssertionError, match="another"),
        ModelServer(check) as server,
        pytest.raises(openai.BadRequestError),
    ):
        by_chat(server, False)


def test_misuse_is_explained():
    with pytest.raises(UsageError, match="with ModelServer"):
        _ = ModelServer().env
    with pytest.raises(UsageError, match="no_index"):
        faults.quirks("Hi", "no_such_quirk")
