"""One normal form for usage, and what it costs."""

import json
import random

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from kajitori.core.messages import Message, Text
from kajitori.core.model import Reply
from kajitori.core.usage import Usage
from kajitori.models import prices, resolve
from kajitori.testing import faults
from tests.models.kit import CHAT, both_ways, complete, every_wire

pytestmark = pytest.mark.usefixtures("price_day")
URLS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "google": "https://generativelanguage.googleapis.com/v1beta",
    "deepseek": "https://api.deepseek.com",
    "perplexity": "https://api.perplexity.ai",
}


def billed(*counts):
    return Reply(Message("assistant", (Text("Hi"),)), Usage(*counts), "")


def chat_body(model="some-model", **usage):
    choice = {"message": {"content": "Hi"}, "finish_reason": "stop"}
    counts = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    return faults.raw(json.dumps({"model": model, "choices": [choice], "usage": counts}).encode())


@every_wire
@both_ways
async def test_every_format_gives_the_same_usage(serve, name, stream):
    serve(billed(1000, 50, 600, 300, 20))
    assert (await complete(name, stream=stream)).usage == Usage(1000, 50, 600, 300, 20, usd=None)


async def test_running_totals_in_a_stream_are_not_added_up(serve):
    chunk = '{"choices":[{"delta":{"content":"a"},"finish_reason":%s}],'
    chunk += '"usage":{"prompt_tokens":9,"completion_tokens":%d}}'
    serve(
        faults.raw(
            "".join(f"data: {chunk % end}\n\n" for end in [("null", 1), ("null", 2), ('"stop"', 3)]).encode()
        )
    )
    usage = (await complete(CHAT, stream=True)).usage
    assert (usage.input_tokens, usage.output_tokens) == (9, 3)


@pytest.mark.parametrize("provider", URLS)
def test_our_sum_equals_the_librarys_for_every_model(provider, price_day):
    seeded, checked = random.Random(12), 0
    for model in get_snapshot().find_provider(None, provider, None).models:
        if (price := prices.find(model.id, URLS[provider])) is None:
            continue
        for size in (1_000, 200_000, 200_001, 900_000):
            read, written = seeded.randrange(size // 2), seeded.randrange(size // 2)
            bill = prices.Bill(model.id, size, 700, read, written, written // 3, reasoning=200)
            counts = genai_prices.Usage(
                input_tokens=size,
                output_tokens=700,
                cache_read_tokens=read,
                cache_write_tokens=written,
                cache_write_1h_tokens=written // 3,
                output_reasoning_tokens=200,
            )
            expected = genai_prices.calc_price(
                counts, model.id, provider_id=provider, genai_request_timestamp=price_day
            ).total_price
            assert price.of(bill) == pytest.approx(float(expected)), (model.id, size)
            checked += 1
    assert checked >= 20


async def test_cache_writes_cost_more_by_how_long_they_last(serve):
    usage = {
        "input_tokens": 0,
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
    }
    serve(faults.raw(json.dumps({"content": [{"type": "text", "text": "Hi"}], "usage": usage}).encode()))
    reply = await complete("anthropic/claude-haiku-4-5")
    assert reply.usage.usd == pytest.approx((2000 * 1.25 + 1000 * 2) / 1e6)


def test_a_service_tier_changes_the_price(price_day):
    price = prices.find("gpt-5.5", URLS["openai"])
    counts = genai_prices.Usage(input_tokens=1000, output_tokens=100)
    flex = genai_prices.calc_price(
        counts,
        "gpt-5.5",
        provider_id="openai",
        genai_request_timestamp=price_day,
        price_context={"service_tier": "flex"},
    )
    assert price.of(prices.Bill("", 1000, 100, tier="flex")) == pytest.approx(float(flex.total_price))


@pytest.mark.parametrize(
    ("name", "item", "usd", "promised"),
    [
        ("openai/gpt-4o", chat_body("gpt-4o"), 0.0035, True),
        ("openai/my-own-model", chat_body(), None, False),
        ("openai/gpt-oss-20b", chat_body("gpt-oss-20b"), None, False),
        ("azure/my-deployment", chat_body("gpt-4o"), 0.0035, False),
        ("ollama/qwen3", chat_body(), 0.0, True),
        ("ollama/gpt-oss:120b-cloud", chat_body(), None, False),
        ("openrouter/openai/gpt-4o", chat_body("openai/gpt-4o", cost=0.5), 0.5, True),
        (
            "openrouter/a/b",
            chat_body(cost=0.05, is_byok=True, cost_details={"upstream_inference_cost": 1}),
            1.05,
            True,
        ),
    ],
)
async def test_a_price_is_right_or_unknown(serve, name, item, usd, promised):
    serve(item)
    assert resolve(name).is_priced() == promised
    assert (await complete(name)).usage.usd == (usd and pytest.approx(usd))


async def test_a_reply_with_no_usage_is_estimated_and_not_free(serve):
    serve(faults.quirks("Hello there", "no_usage"))
    usage = (await complete("openai/gpt-4o", stream=True)).usage
    assert usage.input_tokens > usage.output_tokens > 0
    assert usage.usd is None


async def test_thinking_that_only_the_total_shows_is_counted_and_priced(serve):
    serve(chat_body("gemini-3.5-flash", total_tokens=1500))
    usage = (await complete("google/gemini-3.5-flash")).usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (100, 400)
    assert usage.usd == pytest.approx((1000 * 1.5 + 500 * 9) / 1e6)
