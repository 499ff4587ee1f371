"""What the MCP server gives `AuthMiddleware`: its token, and the form of its refusals."""

from __future__ import annotations

import os
from collections.abc import Mapping

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from kajitori.core.errors import UsageError
from kajitori.network.auth import HOW_TO_MAKE, TOKEN
from kajitori.network.http import is_loopback

VARIABLE = "KAJITORI_MCP_TOKEN"
WAY_IN = f"Set {VARIABLE} for the server, and send it as a bearer token."


def token_for(host: str, given: str | None) -> str | None:
    token = (given or os.environ.get(VARIABLE, "")).strip()
    if token and not TOKEN.fullmatch(token):
        raise UsageError(f"{VARIABLE} is 16 to 1,000 ASCII characters with no space. {HOW_TO_MAKE}")
    if not token and not is_loopback(host):
        raise UsageError(
            f"Other machines could reach {host or 'every address'} and run your agents. "
            f"Set {VARIABLE} to the bearer token that clients must send. {HOW_TO_MAKE}"
        )
    return token or None


def refuse(status: int, code: str, message: str, headers: Mapping[str, str]) -> ASGIApp:
    return PlainTextResponse(
        message, 421 if code == "host_not_allowed" else status, headers
    )  # 421 as the SDK
