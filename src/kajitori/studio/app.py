"""The HTTP API with Studio's page and the routes that only it has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI

from kajitori.agent.runnable import Runnable
from kajitori.core.usage import LIMITS, Budget
from kajitori.server.app import assemble
from kajitori.server.catalog import Catalog
from kajitori.server.limits import Limits
from kajitori.studio import assets, routes
from kajitori.studio.routes import Project

_LIMITS = Limits(requests_per_minute=12_000)  # each open tab polls, and all count as one user


def create_studio(
    programs: Sequence[Runnable[Any]],
    project: Project | None = None,
    *,
    model: Sequence[str] | None = None,
    models: Sequence[str] = (),
) -> FastAPI:
    """It takes no tokens, so it answers only its own machine, whose owner may raise any budget."""
    catalog = Catalog(programs, model, models, Budget(**dict.fromkeys(LIMITS)), None)
    app = assemble(catalog, None, limits=_LIMITS)
    app.state.project = project or Project()
    app.state.approvals = 0, 0.0  # how many wait, and when to count them again
    app.include_router(routes.router, prefix="/api/studio")
    app.include_router(assets.router)
    return app
