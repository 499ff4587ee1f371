"""This module asks a list of models for one reply: three tries of each, and then the next."""

from __future__ import annotations

import random
from asyncio import sleep
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.model import Listener, Model, Reply, Request
from kajitori.models.text_tool_calls import recover

TRIES = 3
FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0

_jitter = random.SystemRandom()  # a program that seeds `random` must not retry in step with its twins
# This is a worker's --rate, which is awaited with the model's name before each try.
pace: Callable[[str], Awaitable[None]] | None = None


async def ask(models: Sequence[Model], request: Request, listener: Listener) -> Reply:
    """Calls models in turn, with retries, and returns the first usable reply.

    `listener.failed` hears of every failed try, with what that try was billed.
    """
    if not models:
        raise UsageError("The list of models is empty. Name at least one, such as 'local'.")
    causes: list[tuple[str, ModelError, int]] = []
    for position, model in enumerate(models, 1):
        for attempt in range(1, TRIES + 1):
            if pace:
                await pace(model.name)
            try:
                return _usable(await model.complete(request, listener), request)
            except ModelError as error:
                wait = pause(error, attempt)
                error.fallback = models[position].name if wait is None and position < len(models) else ""
                if wait is None:
                    causes.append((model.name, error, attempt))
                    listener.failed(model.name, error, f"trying {error.fallback}" if error.fallback else None)
                    break
                listener.failed(model.name, error, f"try {attempt + 1} of {TRIES} in {wait:.1f} s")
            await sleep(wait)
    raise _summary(causes) from causes[-1][1]


def _usable(reply: Reply, request: Request) -> Reply:
    text = reply.message.text
    message = recover(reply.message, request) if "<" in text else reply.message
    if message is not reply.message:
        if reply.stop == "length":  # further calls may have been meant
            raise ModelError(
                "The reply reached the output limit among its tool calls. Raise max_output_tokens.",
                fault="cut",
                usage=reply.usage,
            )
        return replace(reply, message=message)
    if message.calls or text.strip():
        return reply
    if reply.stop == "length":
        raise ModelError(
            "The reply reached the output limit before any answer. "
            "Raise max_output_tokens or lower reasoning_effort.",
            fault="cut",
            usage=reply.usage,
        )
    if reply.stop == "refusal":
        raise ModelError("The provider refused to answer this request.", usage=reply.usage)
    raise ModelError("The reply was empty.", fault="transient", usage=reply.usage)


def pause(error: ModelError, attempt: int) -> float | None:
    """Returns the seconds until the next try of the same model, or None if there is to be none."""
    if error.fault != "transient" or attempt == TRIES:
        return None
    if error.retry_after is None:
        return FIRST_WAIT_SECONDS * 2.0 ** (attempt - 1) * _jitter.uniform(0.5, 1.0)
    if error.retry_after > LONGEST_WAIT_SECONDS:
        return None
    return error.retry_after * _jitter.uniform(1.0, 1.1)


def _summary(causes: list[tuple[str, ModelError, int]]) -> ModelError:
    """Sums up the failures, with no usage: each try's has been reported already, and would be counted twice."""
    lines = []
    for name, error, tries in causes:
        line = f"{name}{f' ({tries} tries)' if tries > 1 else ''}: {error}"
        if (error.retry_after or 0) > LONGEST_WAIT_SECONDS:
            line += f" It asks for a wait of {error.retry_after:.0f} s."
        lines.append(line)
    # A shorter context might get through, whatever stopped the other models.
    chief = next((error for _, error, _ in causes if error.fault == "too_long"), causes[-1][1])
    message = lines[0] if len(lines) == 1 else "\n- ".join(["Every model failed.", *lines])
    summary = ModelError(message, fault=chief.fault, status=chief.status, retry_after=chief.retry_after)
    summary.window = chief.window
    return summary
