"""How servers meet a request that is longer than their window, and what Ollama tells of its own."""

from __future__ import annotations

from collections.abc import Iterable

from kajitori.core.text import dump
from kajitori.testing import faults


def refusal(wire: str, size: int, window: int) -> faults.Raw:
    """Each format's own words. Those of Responses name no limit, so a client must cope without one."""
    if wire == "anthropic":
        said = f"prompt is too long: {size} tokens > {window} maximum"
        return faults.status(400, said, code="invalid_request_error")
    said = (
        "Your input exceeds the context window of this model. Please adjust your input and try again."
        if wire == "responses"
        else f"This model's maximum context length is {window} tokens. However, your messages resulted in "
        f"{size} tokens. Please reduce the length of the messages."
    )
    return faults.status(400, said, code="context_length_exceeded")


def running(models: Iterable[str], window: int) -> faults.Raw:
    """Ollama's `/api/ps`."""
    names = [name if ":" in name else f"{name}:latest" for name in sorted(models)]
    return faults.raw(dump({"models": [{"name": x, "model": x, "context_length": window} for x in names]}))


def shown() -> faults.Raw:
    """Ollama's `/api/show` for a model as it is pulled: its trained length, and no word of what is served."""
    return faults.raw(
        dump({"model_info": {"general.architecture": "llama", "llama.context_length": 131_072}})
    )
