"""Tells a load balancer whether the server is up, and whether it can take requests."""

from __future__ import annotations

import asyncio
import math
import time

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kajitori.core.errors import KajitoriError
from kajitori.journal.journal import current_journal
from kajitori.server.supervisor import Supervisor

LIVE, READY = "/healthz", "/readyz"
WAIT_SECONDS = 2.0
FRESH_SECONDS = 1.0


class Health:
    """Stands outside `AuthMiddleware`, since a probe has no token and calls by address. So it says one word."""

    def __init__(self, app: ASGIApp, *, supervisor: Supervisor) -> None:
        self._app, self._supervisor = app, supervisor
        self._asking: asyncio.Task[bool] | None = None
        self._asked = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if path not in (LIVE, READY) or scope.get("method") not in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        status = "ok" if path == LIVE else await self._readiness()
        code = 200 if status == "ok" else 503
        return await JSONResponse({"status": status}, code, {"Cache-Control": "no-store"})(
            scope, receive, send
        )

    async def _readiness(self) -> str:
        """Probes share one query, so that no number of them can load the store."""
        if self._supervisor.is_closing:
            return "closing"
        if self._asking is None or (self._asking.done() and time.monotonic() - self._asked > FRESH_SECONDS):
            self._asking, self._asked = asyncio.create_task(_store_answers()), time.monotonic()
        answered, _ = await asyncio.wait([self._asking], timeout=WAIT_SECONDS)
        return "ok" if answered and answered.pop().result() else "no_store"


async def _store_answers() -> bool:
    try:
        await current_journal().database.submit(
            lambda db: db.execute("SELECT 1 FROM runs LIMIT 1").fetchall()
        )
    except KajitoriError:  # the sweeper meets the same error, and logs it
        return False
    return True
