"""This module finds the code behind a model string, or behind the recipe of a past request, and loads it only then."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.model import Model, Profile, Request
from kajitori.core.text import dump
from kajitori.models.providers import PROVIDERS, UNTUNED, Tuning

_FORMS = (
    "local, local/smollm2-360m, local/<file.gguf>, openai/<model>, anthropic/<model>, "
    "openrouter/<vendor>/<model>, google/<model>, azure/<deployment>, ollama/<model>, "
    "openai-chat/<model> or openai-responses/<model>"
)
_SUFFIX = re.compile(r"\?\w[^?/]*$")


def resolve(spec: str | Model | None = None) -> Model:
    """Returns the model that a string names; None means `KAJITORI_MODEL`, then `local`. Needs no key or network."""
    where = ""
    if spec is None:
        spec, where = os.environ.get("KAJITORI_MODEL", "").strip() or "local", " in KAJITORI_MODEL"
    if not isinstance(spec, str):
        if isinstance(spec, type) or not hasattr(spec, "complete"):
            raise UsageError(f"{spec!r} is not a model. Give a Model object or one of {_FORMS}.")
        return spec
    plain, tuning = _split_tuning(spec.strip())
    prefix, slash, rest = plain.partition("/")
    if prefix == "local" and (rest or not slash):
        from kajitori.models.local import LocalModel

        return LocalModel(rest or None, tuning)
    if prefix not in PROVIDERS or not rest.strip("/") or len(rest.split()) != 1:
        raise UsageError(f"Unknown model {spec!r}{where}. Write one of {_FORMS}.")
    from kajitori.models.hosted import HostedModel

    return HostedModel(plain + tuning.suffix, PROVIDERS[prefix], rest, tuning)


def _split_tuning(spec: str) -> tuple[str, Tuning]:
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


def render(recipe: dict[str, Any] | None, request: Request) -> bytes:
    """Returns the exact bytes of a past request, or neutral JSON if it has no recipe, as from a scripted model."""
    if recipe is None:
        return _neutral(request)
    if recipe.get("wire") == "local":
        from kajitori.models.local import model

        return model.render(recipe, request)
    from kajitori.models.wire.body import build
    from kajitori.models.wire.config import WireConfig

    return bytes(build(WireConfig.from_data(recipe), request)[0])


def _neutral(request: Request) -> bytes:
    epoch = request.epoch
    return dump(
        {
            "instructions": epoch.instructions,
            "tools": [
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in epoch.tools
            ],
            "settings": epoch.settings.to_data(),
            "messages": [message.to_data() for message in request.messages],
            "tool_choice": request.tool_choice,
            "stream": request.stream,
        }
    )
