"""The official client against /v1."""

import asyncio
import base64

import openai
import pytest
from pydantic import BaseModel

from kajitori import Agent, Budget, Guards, Image, runs, tool
from kajitori.core.errors import ModelError
from kajitori.testing import ScriptedModel, call
from tests.helpers import PNG, echo
from tests.server.parts import ALICE, TOKENS, Halting, mailer, ok, parrot, reaches

HELLO = [{"role": "user", "content": "Hello"}]


def official(client, key="unused", **options):
    return openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key=key, **options)


async def text_of(stream):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])


async def test_agents_are_models_and_errors_are_the_clients_own(api):
    client = await api(parrot("見積/v2"), tokens=TOKENS)
    ai = official(client, ALICE)
    assert (
        [model.id async for model in ai.models.list()]
        == [(await ai.models.retrieve("見積/v2")).id]
        == ["見積/v2"]
    )
    with pytest.raises(openai.AuthenticationError):
        await official(client, "wrong").models.list()
    with pytest.raises(openai.NotFoundError) as missing:
        await ai.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert missing.value.code == "model_not_found"
    remote = [{"type": "image_url", "image_url": {"url": f"{client.url}/a.png"}}]
    for wrong, word in (
        ({"n": 2}, "`n`"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "own tools"),
        ({"messages": [{"role": "user", "content": remote}]}, "data URL"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "last message"),
        ({"temperature": 9}, "temperature"),
    ):
        with pytest.raises(openai.BadRequestError, match=word):
            await ai.chat.completions.create(**{"model": "見積/v2", "messages": HELLO, **wrong})
    assert await runs.recent() == []


async def test_the_clients_history_reaches_the_model_in_its_roles_and_goes_with_the_run(api, home):
    agent = parrot(instructions="Be brief.", use=[Guards()])
    client = await api(agent)
    picture = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(PNG).decode()},
    }
    messages = [
        {"role": "system", "content": "Speak French."},
        {"role": "user", "content": "I am sato@example.jp"},
        {"role": "assistant", "content": "Bonjour."},
        {"role": "user", "content": [{"type": "text", "text": "これは?"}, picture]},
    ]
    reply = await official(client).chat.completions.create(
        model="parrot", messages=messages, temperature=0.2, top_p=1, user="eve"
    )
    (request,) = agent.model[0].requests
    assert [message.role for message in request.messages] == ["user", "user", "assistant", "user"]
    assert request.messages[0].text.endswith("Speak French.") and request.messages[1].text == "I am <EMAIL_1>"
    assert isinstance(request.messages[3].parts[1], Image)
    assert request.epoch.instructions.startswith("Be brief.") and request.epoch.settings.temperature == 0.2
    (run,) = await runs.recent()
    assert (reply.choices[0].message.content, run.user) == ("You said: これは?", "default/end-user:eve")
    assert reply.usage.total_tokens == run.usage.tokens > 0
    assert "untrusted" in [label.trust for label in run.labels]
    assert b"Bonjour." in await runs.request(run.id, 1) and (await agent.replay(run.id)).same
    assert b"Bonjour." in await runs.export(run.id)
    await runs.delete(run.id)
    assert not any(b"Bonjour." in path.read_bytes() for path in home.glob("journal.db*"))


async def test_words_stream_as_they_come_and_a_new_try_does_not_double_them(api):
    first, second = Halting("Hel", ModelError("gone", fault="auth")), Halting("Hello", "Hello there")
    ai = official(await api(Agent("a", model=[first, second])))
    async with ai.chat.completions.stream(
        model="a", messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        async for event in stream:
            if event.type == "content.delta" and event.snapshot in ("Hel", "Hello"):
                (first if event.snapshot == "Hel" else second).go.set()
        final = await stream.get_final_completion()
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == ("Hello there", "stop")
    assert final.usage.completion_tokens > 0


@pytest.mark.parametrize("again", ["送料は無料です。", "送料は"])
async def test_a_stream_whose_next_try_says_something_else_ends_in_an_error(api, again):
    first = Halting("送料は500円", ModelError("gone", fault="auth"))
    client, heard = await api(Agent("a", model=[first, ScriptedModel(again)])), ""
    with pytest.raises(openai.APIError, match="Discard this reply") as error:
        async for chunk in await official(client).chat.completions.create(
            model="a", messages=HELLO, stream=True
        ):
            if (heard := heard + (chunk.choices[0].delta.content or "")) == "送料は500円":
                first.go.set()
    (run,) = await runs.recent()
    assert heard == "送料は500円" and run.id in str(error.value)
    assert (await reaches(client, run.id, "completed"))["output"] == again


async def test_a_typed_answer_is_json_and_a_limit_is_a_length(api):
    class Count(BaseModel):
        n: int

    typed = Agent("typed", model=ScriptedModel(["Counting.", call("final_answer", n=3)]), output=Count)
    short = Agent(
        "short",
        model=ScriptedModel(["So far.", call("echo", text="x")]),
        tools=[echo],
        budget=Budget(steps=1),
    )
    create = official(await api(typed, short)).chat.completions.create
    assert await text_of(await create(model="typed", messages=HELLO, stream=True)) == '{"n":3}'
    (choice,) = (await create(model="short", messages=HELLO)).choices
    assert choice.finish_reason == "length" and choice.message.content.startswith("So far.")


async def test_a_pause_is_explained_in_the_reply(api):
    client = await api(mailer(sent := []))
    text = await text_of(
        await official(client).chat.completions.create(model="mailer", messages=HELLO, stream=True)
    )
    (approval,) = ok(await client.get("/api/approvals"))
    assert text.startswith("Mailing.\n\nRun ") and f"kajitori approvals approve {approval['id']}" in text
    assert sent == []


def paying(paid, *then):
    @tool(effect="write")
    def pay() -> str:
        """Pay."""
        paid.append(1)
        return "paid"

    async def reply(request):
        return await then[0]() if request.messages[-1].role == "tool" else call("pay")

    return Agent("payer", model=ScriptedModel(reply), tools=[pay])


@pytest.mark.slow
@pytest.mark.both_stores
async def test_a_retry_after_a_timeout_joins_the_first_run_and_a_new_request_does_not(api):
    retried, paid = asyncio.Event(), []

    async def late():
        await retried.wait()
        return "Paid."

    def noting_retries(app):
        async def noting(scope, receive, send):
            if dict(scope.get("headers", ())).get(b"x-stainless-retry-count", b"0") != b"0" and paid:
                retried.set()
            await app(scope, receive, send)

        return noting

    ai = official(await api(paying(paid, late), wrap=noting_retries), timeout=0.5, max_retries=8)
    reply = await ai.chat.completions.create(model="payer", messages=HELLO)
    assert (reply.choices[0].message.content, paid) == ("Paid.", [1])
    ai = ai.with_options(timeout=30)
    assert (await ai.chat.completions.create(model="payer", messages=HELLO)).id != reply.id
    for _ in range(2):
        await ai.chat.completions.create(
            model="payer", messages=HELLO, extra_headers={"Idempotency-Key": "k"}
        )
    assert paid == [1, 1, 1]


async def test_a_run_that_fails_after_an_effect_is_not_tried_again(api):
    async def broken():
        return ModelError("The key is wrong.", fault="auth")

    create = official(await api(paying(paid := [], broken))).chat.completions.create
    with pytest.raises(openai.InternalServerError, match="The key is wrong") as failure:
        await create(model="payer", messages=HELLO)
    assert paid == [1] and failure.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.APIError, match="The key is wrong"):
        await text_of(await create(model="payer", messages=HELLO, stream=True))
