"""What is known of a model's cache and window: from its name, from its server, and from its refusals."""

import json
import subprocess
import sys

import pytest
from genai_prices.data import providers

from kajitori.core.errors import ModelError, UsageError
from kajitori.models import hosted, ollama, resolve
from kajitori.models.local import runtime
from kajitori.models.retries import ask
from kajitori.testing import ModelServer, faults
from tests.models.kit import ANTHROPIC, CHAT, RESPONSES, Ears, complete, request, user

LONG = user("word " * 9_000)


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("anthropic/claude-3-5-haiku-latest", (2_048, 0.1, 1.25)),
        ("anthropic/claude-opus-4-20250514", (1_024, 0.1, 1.25)),
        ("anthropic/claude-haiku-4-5-20251001", (4_096, 0.1, 1.25)),
        ("openrouter/anthropic/claude-opus-4.6", (4_096, 0.1, 1.25)),
        ("anthropic/claude-opus-4-7", (2_048, 0.1, 1.25)),
        ("anthropic/claude-sonnet-5", (1_024, 0.1, 1.25)),
        ("anthropic/claude-sonnet-5-5", (512, 0.05, 1.25)),
        ("openai/claude-sonnet-4-6", (1_024, 1.0, 1.0)),
        ("openai/gpt-4o", (1_024, 0.5, 1.0)),
        ("openai/gpt-5-pro", (1_024, 1.0, 1.0)),
        ("azure/gpt-5.6-sol", (1_024, 0.1, 1.25)),
        ("google/gemini-3.5-flash", (4_096, 0.1, 1.0)),
        ("ollama/gpt-oss:20b", (0, 0.0, 1.0)),
        ("ollama/gpt-oss:120b-cloud", (1_024, 0.5, 1.0)),
        ("local", (0, 0.0, 1.0)),
    ],
)
def test_a_profile_has_the_terms_of_the_models_cache(serve, name, terms):
    serve()
    profile = resolve(name).profile
    assert (profile.cache_minimum, profile.cache_read, profile.cache_write) == terms


@pytest.mark.parametrize("maker", ["anthropic", "openai"])
def test_the_ratios_agree_with_the_price_list(maker, price_day):
    compared = 0
    for model in next(provider for provider in providers if provider.id == maker).models:
        listed = model.get_prices(price_day)
        if not (model.context_window and listed.cache_read_mtok) or "realtime" in model.id:
            continue
        rates = (listed.input_mtok, listed.cache_read_mtok, listed.cache_write_mtok or listed.input_mtok)
        plain, read, write = (float(getattr(rate, "base", rate)) for rate in rates)
        profile = resolve(f"{maker}/{model.id}").profile
        ours = (profile.cache_read, profile.cache_write)
        assert ours == pytest.approx((read / plain, write / plain), rel=0.17), (
            model.id
        )  # old prices are rounded
        compared += 1
    assert compared > 15


def test_a_profile_loads_neither_the_price_list_nor_the_http_client():
    code = (
        "import sys; from kajitori.models import resolve\n"
        "[resolve(name).profile for name in ('openai/gpt-5.5', 'ollama/qwen3', 'local')]\n"
        "print({'genai_prices', 'aiohttp', 'xllamacpp'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "window"),
    [
        ("anthropic/claude-sonnet-4-5", 200_000),
        ("anthropic/claude-sonnet-4-6", 1_000_000),
        ("openai/gpt-4o", 128_000),
        ("openai/gpt-5", 272_000),
        ("openai/gpt-5.4", 922_000),
        (CHAT, None),
    ],
)
async def test_a_listed_window_is_found_with_no_request(serve, monkeypatch, name, window):
    serve()
    monkeypatch.delattr("kajitori.network.http.session")
    assert await resolve(name).served_window() == window


def test_a_window_that_needs_a_beta_header_is_not_counted_on():
    assert hosted.usable_window("anthropic/claude-sonnet-4.5", 1_000_000) == 200_000


async def test_ollama_cuts_in_silence_to_the_window_that_we_know_of(serve):
    serve("Done", window=4_096, truncates=True)
    assert await resolve("ollama/qwen3").served_window() == 4_096
    reply = await complete("ollama/qwen3", LONG)
    assert (reply.message.text, reply.usage.input_tokens) == ("Done", 4_096)


async def test_a_loaded_model_tells_its_own_window(serve):
    serve("Done", window=32_768, truncates=True)
    await complete("ollama/qwen3")
    assert await resolve("ollama/qwen3").served_window() == 32_768
    assert await resolve("ollama/qwen3:8b").served_window() == 4_096


@pytest.mark.parametrize(
    ("trained", "shown", "window"),
    [
        (40_960, {"parameters": 'stop     "<end>"\nnum_ctx     8192'}, 8_192),
        (2_048, {"parameters": "num_ctx 8192"}, 2_048),
        (40_960, {"remote_host": "https://ollama.com:443"}, 40_960),
    ],
)
async def test_a_model_that_is_not_loaded_goes_by_its_settings(serve, monkeypatch, trained, shown, window):
    facts = {"model_info": {"general.architecture": "qwen3", "qwen3.context_length": trained}}
    monkeypatch.setattr(
        "kajitori.testing.server._ollama_show", lambda: faults.raw(json.dumps(facts | shown).encode())
    )
    serve(window=4_096, truncates=True)
    assert await resolve("ollama/qwen3").served_window() == window


@pytest.mark.parametrize(
    "answer",
    [
        faults.status(404),
        faults.raw(b"<html>"),
        faults.raw(b"[1]"),
        faults.raw(b'{"parameters": 1}'),
        faults.raw(b"{", headers={"Transfer-Encoding": "chunked"}),
    ],
)
async def test_an_ollama_that_makes_no_sense_has_no_known_window(serve, monkeypatch, answer):
    monkeypatch.setattr(ollama, "ASK_SECONDS", 0.5)
    monkeypatch.setattr("kajitori.testing.server._ollama_show", lambda: answer)
    serve(window=4_096, truncates=True)
    assert await resolve("ollama/qwen3").served_window() is None


async def test_a_wrong_address_has_no_known_window(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "ftp://")
    model = resolve("ollama/qwen3")
    assert (await model.served_window(), model.profile.result_tokens) == (None, 1_500)


@pytest.mark.parametrize(
    ("error", "window"),
    [
        ("prompt is too long: 3333404 tokens > 200000 maximum", 200_000),
        ("input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", 200_000),
        ("This model's maximum context length is 1048565 tokens. However, you requested 1250025", 1_048_565),
        ("Input tokens exceed the configured limit of 272,000 tokens.", 272_000),
        ("The prompt (length 9000) is longer than the maximum model length of 4096.", 4_096),
        ("request (9000 tokens) exceeds the available context size (4096 tokens)", 4_096),
        ({"message": "the request exceeds the available context size", "n_ctx": 8_192}, 8_192),
        (
            "The input token count (2000000) exceeds the maximum number of tokens allowed (1048575).",
            1_048_575,
        ),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", 32_768),
        ({"message": "Request too large on tokens per min (TPM): Limit 30000", "status": 429}, 30_000),
        ("the request of 9000 tokens exceeds the available context size", None),
    ],
)
async def test_a_refusal_tells_the_window_if_it_states_one(serve, error, window):
    status = error.get("status", 400) if isinstance(error, dict) else 400
    serve(faults.raw(json.dumps({"error": error}).encode(), status=status))
    with pytest.raises(ModelError) as caught:
        await complete(CHAT)
    assert (caught.value.fault, caught.value.window) == ("too_long", window)


def test_the_local_model_tells_its_window():
    error = runtime._refusal({"type": "exceed_context_size_error", "n_prompt_tokens": 9_000, "n_ctx": 8_192})
    assert (error.window, resolve("local").profile.window) == (8_192, 16_384)


@pytest.mark.parametrize(("name", "window"), [(CHAT, 4_000), (ANTHROPIC, 4_000), (RESPONSES, None)])
async def test_a_server_with_a_window_refuses_only_what_is_longer(serve, name, window):
    serve("Done", window=4_000)
    with pytest.raises(ModelError) as caught:
        await ask([resolve(name)], request(LONG), Ears())
    assert (caught.value.fault, caught.value.window) == ("too_long", window)
    assert (await complete(name)).message.text == "Done"


def test_a_server_cannot_truncate_without_a_window():
    with pytest.raises(UsageError, match="window="):
        ModelServer(truncates=True)
