"""This module puts the routes, the middleware and the supervisor together, and answers health probes."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kajitori.core.errors import KajitoriError
from kajitori.core.usage import Budget
from kajitori.defaults import HostRuntime, in_own_runtime
from kajitori.journal.journal import current_journal
from kajitori.network.auth import AuthMiddleware, host_names, origin_names
from kajitori.runtime.program import Program
from kajitori.runtime.runtime import Runtime
from kajitori.server import errors
from kajitori.server.caller import TOKENS_VARIABLE, checked_tokens, tokens_from
from kajitori.server.catalog import Catalog
from kajitori.server.limits import ConcurrencyLimiter, LimitMiddleware, Limits
from kajitori.server.retries import RetryMiddleware
from kajitori.server.routes import agents, approvals, completions, inspection, memory, runs, threads, usage
from kajitori.server.supervisor import Supervisor

API_VERSION = "1"
_ERRORS: dict[int | str, dict[str, Any]] = {"default": {"model": errors.Error, "description": "An error"}}
_HINTS = {"host_not_allowed": " See --allow-host.", "origin_not_allowed": " See --allow-origin."}
_LIVE, _READY = "/healthz", "/readyz"
PROBE_SECONDS = 2.0
_FRESH_SECONDS = 1.0


def create_app(
    programs: Program[Any] | Iterable[Program[Any]],
    *,
    tokens: Mapping[str, str] | None = None,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
    model: str | Sequence[str] | None = None,
    models: Sequence[str] = (),
    max_budget: Budget | None = None,
    limits: Limits | None = None,
    deps: Any = None,
    runtime: Runtime | None = None,
) -> FastAPI:
    """Returns an ASGI app, to run or to mount. It runs only these agents and workflows.

    Args:
        tokens: The user of each bearer token. By default `KAJITORI_TOKENS`; with none, only your account may call.
        hosts: Names besides loopback's that the Host header may have.
        origins: Other sites whose pages may call it.
        model: Replaces the programs' own.
        models: Other models that clients may choose.
        max_budget: The most that a client may give a run. A limit that it does not name is the program's own.
        deps: Given to every run.
        runtime: Where its runs are stored and execute. By default, the current one.
    """
    users = tokens_from(None) if tokens is None else tokens
    listed = [programs] if isinstance(programs, Program) else programs
    with HostRuntime(runtime).entered():
        catalog = Catalog(listed, model, [models] if isinstance(models, str) else models, max_budget, deps)
    return assemble(catalog, users, limits=limits or Limits(), hosts=hosts, origins=origins, runtime=runtime)


def assemble(
    catalog: Catalog,
    users: Mapping[str, str] | None,
    *,
    limits: Limits,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
    key: str | None = None,
    runtime: Runtime | None = None,
    way_in: str = f"Give the server tokens, with --tokens or {TOKENS_VARIABLE}, and send one.",
) -> FastAPI:
    """With no `users` by token, the app answers only the account that runs it, and whoever has the `key`."""
    supervisor = Supervisor(catalog, limits.runs, HostRuntime(runtime))
    app = FastAPI(
        title="kajitori",
        version=API_VERSION,
        openapi_url="/api/openapi.json",
        docs_url=None,  # both pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        lifespan=supervisor.lifespan,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.catalog, app.state.supervisor = catalog, supervisor
    app.state.streams = ConcurrencyLimiter(limits.streams, "streams")
    for part in (agents, runs, inspection, threads, approvals, memory, usage):
        app.include_router(part.router, prefix="/api", responses=_ERRORS)
    app.include_router(completions.router, prefix="/v1", responses=_ERRORS)
    for kind in (KajitoriError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, errors.answer)
    sites = origin_names(origins)
    app.add_middleware(LimitMiddleware, limits=limits, on_request=supervisor.open)
    # Outside the limits, to see their refusals too.
    app.add_middleware(RetryMiddleware, supervisor=supervisor, body_bytes=limits.body_bytes)
    app.add_middleware(
        AuthMiddleware,
        refuse=_refuse,
        way_in=way_in,
        tokens=None if users is None else checked_tokens(users),
        key=key,
        hosts=host_names(hosts),
        origins=sites,
    )
    if sites:  # further out, since a browser's preflight carries no token
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sites,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "x-should-retry"],
        )
    app.add_middleware(HealthMiddleware, supervisor=supervisor)
    app.add_middleware(_RuntimeMiddleware, runtime=supervisor.runtime)
    return app


@dataclass
class _RuntimeMiddleware:
    app: ASGIApp
    runtime: HostRuntime

    @in_own_runtime
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


def _refuse(status: int, code: str, message: str, headers: Mapping[str, str]) -> ASGIApp:
    return errors.ApiError(status, code, message + _HINTS.get(code, ""), headers).response()


class HealthMiddleware:
    """This middleware answers in one word, outside `AuthMiddleware`: a probe has no token and calls by address."""

    def __init__(self, app: ASGIApp, *, supervisor: Supervisor) -> None:
        self._app, self._supervisor = app, supervisor
        self._asking: asyncio.Task[bool] | None = None
        self._asked = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if path not in (_LIVE, _READY) or scope.get("method") not in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        status = "ok" if path == _LIVE else await self._readiness()
        response = JSONResponse(
            {"status": status}, 200 if status == "ok" else 503, {"Cache-Control": "no-store"}
        )
        return await response(scope, receive, send)

    async def _readiness(self) -> str:
        """Probes share one query, so that no number of them can load the store."""
        if self._supervisor.is_closing:
            return "closing"
        if self._asking is None or (self._asking.done() and time.monotonic() - self._asked > _FRESH_SECONDS):
            self._asking, self._asked = asyncio.create_task(_store_answers()), time.monotonic()
        answered, _ = await asyncio.wait([self._asking], timeout=PROBE_SECONDS)
        return "ok" if answered and answered.pop().result() else "no_store"


async def _store_answers() -> bool:
    try:
        await current_journal().lookup("")
    except KajitoriError:  # the sweeper meets the same error, and logs it
        return False
    return True
