"""Model strings, and the providers that they name."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from kajitori.core.errors import UsageError
from kajitori.core.model import Model, Profile

WireName = Literal["chat", "responses", "anthropic"]
SMALL_BELOW = 5e9
"""The number of parameters below which a model needs to be led."""
FREE_CACHE: dict[str, Any] = {"cache_minimum": 0, "cache_read": 0.0, "cache_write": 1.0}
_SUFFIX = re.compile(r"\?\w+=[^?/]*$")


@dataclass(frozen=True, slots=True)
class Tuning:
    """A tuning holds the fields of a profile that a model string sets, as in `ollama/qwen3?small=true`.

    Its `suffix` stays in the model's name, so that any process which resumes the run gets the same profile.
    """

    suffix: str = ""
    changes: Mapping[str, Any] = field(default_factory=dict)

    def profile(self, **defaults: Any) -> Profile:
        return Profile(**{**defaults, **self.changes})


UNTUNED = Tuning()


@dataclass(frozen=True, slots=True)
class Provider:
    """`wire` is None where the address decides. Of several key variables, the first that is set counts."""

    id: str
    wire: WireName | None
    url: str
    url_variable: str
    key_variables: tuple[str, ...]
    example: str


_OPENAI = Provider(
    "openai", None, "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), "gpt-5.5"
)
PROVIDERS = {
    "openai": _OPENAI,
    "openai-chat": replace(_OPENAI, wire="chat"),
    "openai-responses": replace(_OPENAI, wire="responses"),
    "anthropic": Provider(
        "anthropic",
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "claude-sonnet-4-6",
    ),
    "openrouter": Provider(
        "openrouter",
        "chat",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        "anthropic/claude-sonnet-4.6",
    ),
    "google": Provider(
        "google",
        "chat",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini-3.5-flash",
    ),
    "azure": Provider(
        "azure",
        "chat",
        "",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        "<deployment>",
    ),
    "ollama": Provider(
        "ollama", "chat", "http://127.0.0.1:11434", "OLLAMA_HOST", ("OLLAMA_API_KEY",), "<model>"
    ),
}
_FORMS = (
    "local, local/smollm2-360m, local/<file.gguf>, openai/<model>, anthropic/<model>, "
    "openrouter/<vendor>/<model>, google/<model>, azure/<deployment>, ollama/<model>, "
    "openai-chat/<model> or openai-responses/<model>"
)


def resolve(spec: str | Model | None = None) -> Model:
    """The model that a string names; None means `KAJITORI_MODEL`, then `local`. Needs no key or network."""
    where = ""
    if spec is None:
        spec, where = os.environ.get("KAJITORI_MODEL", "").strip() or "local", " in KAJITORI_MODEL"
    if not isinstance(spec, str):
        if isinstance(spec, type) or not hasattr(spec, "complete"):
            raise UsageError(f"{spec!r} is not a model. Give a Model object or one of {_FORMS}.")
        return spec
    plain, tuning = split_tuning(spec.strip())
    prefix, slash, rest = plain.partition("/")
    if prefix == "local" and (rest or not slash):
        from kajitori.models.local import LocalModel

        return LocalModel(rest or None, tuning)
    if prefix not in PROVIDERS or not rest.strip("/") or len(rest.split()) != 1:
        raise UsageError(f"Unknown model {spec!r}{where}. Write one of {_FORMS}.")
    from kajitori.models.hosted import HostedModel

    return HostedModel(plain + tuning.suffix, PROVIDERS[prefix], rest, tuning)


def split_tuning(spec: str) -> tuple[str, Tuning]:
    """Splits a model string into the model and what its `?field=value&...` sets."""
    if not (suffix := _SUFFIX.search(spec)):
        return spec, UNTUNED
    pairs = (pair.partition("=") for pair in suffix[0][1:].split("&"))
    return spec[: suffix.start()], Tuning(suffix[0], {name: _field(name, text) for name, _, text in pairs})


def _field(name: str, text: str) -> bool | float:
    if name not in (names := [each.name for each in fields(Profile)]):
        raise UsageError(f"A model's profile has no field {name!r}. It has {', '.join(names)}.")
    if name == "small":
        form, wanted = "true|false", "true or false"
    elif name in ("result_tokens", "window"):
        form, wanted = "[1-9][0-9]{1,8}", "a whole number of tokens, 10 or more"
    else:
        form, wanted = r"(0|[1-9][0-9]{0,8})(\.[0-9]+)?", "a number"
    if not re.fullmatch(form, text):
        raise UsageError(f"In a model string, {name} is {wanted}; got {text!r}.")
    value: bool | float = json.loads(text)
    UNTUNED.profile(**{name: value})  # which refuses a speed of zero
    return value


async def profile_for_run(model: Model, started: Mapping[str, Any]) -> Profile:
    """Returns the profile for an attempt at a run. `started` is what its earlier attempts recorded, if any.

    A profile that follows a model's size stays as the run began with it, since a run's steps depend on it.
    """
    if model.name.startswith(("local/", "ollama/")) and started.get("models", [])[:1] == [model.name]:
        return Profile(**started["profile"])
    if learn_size := getattr(model, "learn_size", None):
        await learn_size()
    return model.profile


def found_keys() -> list[tuple[str, str]]:
    """The name of each provider's key variable that is set, with a model string that would use it."""
    found = []
    for prefix, provider in PROVIDERS.items():
        name = next((name for name in provider.key_variables if os.environ.get(name, "").strip()), None)
        if name and prefix == provider.id:
            found.append((name, f"{prefix}/{provider.example}"))
    return found
