"""This module connects to Temporal, by Temporal's own environment variables."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.text import shorten

if TYPE_CHECKING:
    from temporalio.client import Client

CONNECT_SECONDS = 5.0
_Settings = tuple[int, tuple[tuple[str, str], ...]]
_connections: dict[_Settings, asyncio.Task[Client]] = {}


class TemporalDown(KajitoriError):
    """Temporal cannot be reached."""


def address() -> str:
    return os.environ.get("TEMPORAL_ADDRESS", "").strip()


def require_temporal() -> None:
    try:
        import temporalio  # noqa: F401
    except ImportError:
        raise UsageError(
            "TEMPORAL_ADDRESS needs the temporal extra: pip install 'kajitori[temporal]'."
        ) from None


async def connect() -> Client:
    """Returns the process's client, which reconnects by itself once it has connected. Raises `TemporalDown`."""
    require_temporal()
    if not address():
        raise UsageError(
            "TEMPORAL_ADDRESS is not set. Set it to Temporal's host and port, as in localhost:7233."
        )
    settings = (
        os.getpid(),
        tuple(sorted(each for each in os.environ.items() if each[0].startswith("TEMPORAL_"))),
    )
    connecting = _connections.get(settings)
    if connecting is None or not _is_of_use(connecting):
        connecting = _connections[settings] = asyncio.create_task(_connect())
    return connecting.result() if connecting.done() else await asyncio.shield(connecting)


def _is_of_use(connecting: asyncio.Task[Client]) -> bool:
    if connecting.done():
        return not (connecting.cancelled() or connecting.exception())
    return connecting.get_loop() is asyncio.get_running_loop()


async def _connect() -> Client:
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    try:
        config = ClientConfig.load_client_connect_config(disable_file=True)
        config["target_host"] = address()
        async with asyncio.timeout(CONNECT_SECONDS):
            return await Client.connect(**config)
    except (ValueError, OSError, RuntimeError) as error:
        if isinstance(error, TimeoutError | RuntimeError):
            cause = shorten(str(error), 200) or "it does not answer"
            raise TemporalDown(
                f"Cannot reach Temporal at {address()}: {cause}. Check TEMPORAL_ADDRESS, and that the server is up."
            ) from None
        raise UsageError(f"A TEMPORAL_ setting is wrong: {shorten(str(error), 200)}.") from None
