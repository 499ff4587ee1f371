"""Model strings, addresses and keys."""

import base64
import os
import subprocess
import sys
import traceback

import pytest

from kajitori.core.errors import ModelError, UsageError
from kajitori.models import providers, resolve
from kajitori.models.providers import PROVIDERS, found_keys
from kajitori.network import http
from kajitori.testing import ModelServer, ScriptedModel, faults
from tests.models.kit import ANTHROPIC, CHAT, Ears, both_ways, complete, every_wire, request

KEY = "k3y-0123456789abcdef"


@pytest.mark.parametrize("name", ["local", *[f"{prefix}/vendor/model:8b" for prefix in PROVIDERS]])
def test_a_models_name_resolves_to_it_again(name):
    assert resolve(name).name == name


def test_the_default_is_the_variable_and_then_local_whatever_keys_are_set(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert resolve(None).name == "local"
    monkeypatch.setenv("KAJITORI_MODEL", "ollama/qwen3")
    assert resolve(None).name == "ollama/qwen3"
    model = ScriptedModel()
    assert resolve(model) is model


@pytest.mark.parametrize(
    "spec", ["", "gpt-4o", "openai", "openai/", "local/", "acme/x", "openai/a b", 7, ScriptedModel]
)
def test_a_bad_model_string_gets_the_valid_forms(spec):
    with pytest.raises(UsageError, match="anthropic/<model>"):
        resolve(spec)


def test_found_keys_come_with_a_model_that_would_use_them(monkeypatch):
    assert found_keys() == []
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    found = found_keys()
    assert [variable for variable, _ in found] == ["OPENAI_API_KEY", "GOOGLE_API_KEY"]
    assert all(resolve(name).is_priced() for _, name in found)


@pytest.mark.parametrize(
    ("prefix", "base", "url"),
    [
        ("openai", None, "https://api.openai.com/v1/responses"),
        ("openai", "https://eu.api.openai.com/v1/", "https://eu.api.openai.com/v1/responses"),
        ("openai", "http://gpu.test:8000/v1?team=a", "http://gpu.test:8000/v1/chat/completions?team=a"),
        ("openai-chat", None, "https://api.openai.com/v1/chat/completions"),
        ("anthropic", None, "https://api.anthropic.com/v1/messages"),
        ("anthropic", "https://gate.test/claude/v1", "https://gate.test/claude/v1/messages"),
        ("google", None, "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions"),
        ("azure", "https://a.openai.azure.com/", "https://a.openai.azure.com/openai/v1/chat/completions"),
        ("ollama", None, "http://127.0.0.1:11434/v1/chat/completions"),
        ("ollama", "0.0.0.0", "http://127.0.0.1:11434/v1/chat/completions"),
        ("ollama", "gpu.test:99", "http://gpu.test:99/v1/chat/completions"),
    ],
)
def test_the_address_follows_the_providers_variable(monkeypatch, prefix, base, url):
    if base:
        monkeypatch.setenv(PROVIDERS[prefix].url_variable, base)
    assert providers.locate(PROVIDERS[prefix]).url == url


@pytest.mark.parametrize(
    ("name", "variable", "header", "value"),
    [
        (CHAT, "OPENAI_API_KEY", "authorization", f"Bearer {KEY}"),
        (ANTHROPIC, "ANTHROPIC_API_KEY", "x-api-key", KEY),
        (ANTHROPIC, "ANTHROPIC_AUTH_TOKEN", "authorization", f"Bearer {KEY}"),
        ("azure/mine", "AZURE_OPENAI_API_KEY", "api-key", KEY),
        ("google/gemini", "GOOGLE_API_KEY", "authorization", f"Bearer {KEY}"),
    ],
)
async def test_a_key_is_optional_at_ones_own_address_and_is_read_at_each_call(
    serve, monkeypatch, name, variable, header, value
):
    server, model = serve("Hi", "Hi"), resolve(name)
    for dummy in [dummy for dummy in server.env if dummy.endswith("_KEY")]:
        monkeypatch.delenv(dummy)
    await model.complete(request(), Ears())
    monkeypatch.setenv(variable, f"{KEY}\n")
    await model.complete(request(), Ears())
    assert [headers.get(header) for headers in server.headers] == [None, value]


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        (CHAT, "OPENAI_API_KEY"),
        (ANTHROPIC, "ANTHROPIC_API_KEY"),
        ("google/g", "GEMINI_API_KEY"),
        ("openrouter/a/b", "OPENROUTER_API_KEY"),
    ],
)
async def test_a_missing_key_is_named_before_anything_is_sent(monkeypatch, name, variable):
    monkeypatch.delattr(http, "session")
    with pytest.raises(ModelError, match=f"{variable} is not set") as caught:
        await complete(name)
    assert caught.value.fault == "auth"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AZURE_OPENAI_ENDPOINT", ""),
        ("AZURE_OPENAI_ENDPOINT", "localhost:8000"),
        ("AZURE_OPENAI_ENDPOINT", "http://me:secret@127.0.0.1:port"),
        ("AZURE_OPENAI_API_KEY", "secret\nkey"),
        ("KAJITORI_MODEL_TIMEOUT", "-1"),
    ],
)
async def test_a_bad_variable_is_named(serve, monkeypatch, variable, value):
    serve()
    monkeypatch.setenv(variable, value)
    with pytest.raises(ModelError, match=variable) as caught:
        await complete("azure/mine")
    assert "secret" not in str(caught.value)


@every_wire
@both_ways
@pytest.mark.parametrize("how", ["status", "in a 200", "a page", "no server"])
async def test_no_credential_reaches_an_error(serve, monkeypatch, name, stream, how):
    basic = base64.b64encode(b"me:p@ssw0rd!").decode()
    echo = f"Wrong: {KEY}, p@ssw0rd!, {basic}, t0ken-in-query, sk-proj-ab****************wxyz"
    items = {"status": faults.status(400, echo), "in a 200": faults.error_in_200(message=echo)}
    server = serve(items.get(how, faults.raw(echo.encode())))
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
        monkeypatch.setenv(
            f"{prefix}_BASE_URL", server.url.replace("//", "//me:p%40ssw0rd!@") + "?key=t0ken-in-query"
        )
    if how == "no server":
        server.__exit__()
    with pytest.raises(ModelError) as caught:
        await complete(name, stream=stream)
    shown = "".join(traceback.format_exception(caught.value))
    assert ("Cannot connect" if how == "no server" else "Wrong: [redacted]") in shown
    assert not [secret for secret in (KEY, "ssw0rd", basic, "t0ken", "wxyz") if secret in shown]
    assert all(headers["authorization"] == f"Basic {basic}" for headers in server.headers)


async def test_a_redirect_is_not_followed(serve):
    with ModelServer("Hi") as elsewhere:
        serve(faults.raw(b"", status=307, headers={"Location": f"{elsewhere.url}/v1/messages"}))
        with pytest.raises(ModelError, match=r"307.*ANTHROPIC_BASE_URL"):
            await complete(ANTHROPIC)
    assert elsewhere.requests == []


def test_heavy_imports_wait_and_each_loop_closes_its_own_session(serve):
    serve(lambda _: "Hi")
    code = """
import asyncio, sys
from kajitori.core.messages import Message, Text
from kajitori.core.model import Epoch, Listener, Request
from kajitori.models import ask, resolve

model = resolve("openai/my-own-model")
assert not {"aiohttp", "genai_prices", "truststore"} & sys.modules.keys()
for _ in range(2):
    request = Request(Epoch(), [Message("user", (Text("Hi"),))])
    print(asyncio.run(ask([model], request, Listener())).message.text)
assert not {"genai_prices", "truststore"} & sys.modules.keys()
"""
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", code],
        capture_output=True,
        text=True,
        env=os.environ,
    )
    assert (done.stdout.split(), done.stderr) == (["Hi", "Hi"], "")
