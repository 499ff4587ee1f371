"""This module serves `/healthz` and `/readyz`, for whatever starts and watches a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route


class HealthServer(uvicorn.Server):
    """It answers from the loop that executes the runs, so one that is blocked shows as a worker that is down."""

    def __init__(self, report: Callable[[], dict[str, Any]]) -> None:
        async def alive(request: Request) -> JSONResponse:
            return JSONResponse(report())

        async def ready(request: Request) -> JSONResponse:
            now = report()
            return JSONResponse(now, 200 if now["ready"] else 503)

        app = Starlette(routes=[Route("/healthz", alive), Route("/readyz", ready)])
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the worker's: this goes on answering while that drains."""
        yield
