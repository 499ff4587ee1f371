"""This package stores an exception as JSON and rebuilds it, so that a handler takes the same branch every time.

The JSON is bounded and holds no credentials. A value that is not a JSON scalar or a list is a node: an object whose
`is` names its kind. Errors, responses and requests stand once in a table, and nodes refer to them by position, so
chains may share and loop. The encoder and the decoder are loaded at the first failure.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kajitori.core.error_kinds import RECORDED_FATE, fate_of
from kajitori.core.errors import StepFailed

if TYPE_CHECKING:
    from kajitori.events import ErrorJson


def record_failure(error: Exception) -> ErrorJson:
    """Keeps what a handler may read of the error, within limits and without credentials."""
    from kajitori.durable.snapshot.encoder import Encoder
    from kajitori.durable.snapshot.proxies import name_of

    table = Encoder(error).table
    message = table[0].get("message", "")
    return {"type": name_of(type(error)), "message": message, "fate": fate_of(error), "objects": table}


def rebuild_failure(data: ErrorJson) -> Exception:
    """Rebuilds a recorded error. Only types that are already loaded are used: a journal never causes an import."""
    from kajitori.durable.snapshot.decoder import Decoder, from_arguments

    error = Decoder(data["objects"]).shared(0) if "objects" in data else from_arguments(data)
    if not isinstance(error, Exception):
        error = StepFailed(f"{data['type']}: {data['message']}")
    if "fate" in data and fate_of(error) != data["fate"]:
        vars(error)[RECORDED_FATE] = data["fate"]
    return error


def same_type(error: Exception, data: ErrorJson) -> bool:
    return f"{type(error).__module__}.{type(error).__qualname__}" == data["type"]
