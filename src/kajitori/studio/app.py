"""The HTTP API with Studio's page and the routes that only it has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI

from kajitori.core.usage import LIMITS, Budget
from kajitori.runtime.program import Program
from kajitori.server.app import assemble
from kajitori.server.catalog import Catalog
from kajitori.server.limits import Limits
from kajitori.studio import assets, routes
from kajitori.studio.routes import Project

_LIMITS = Limits(requests_per_minute=12_000)  # each open tab polls, and all count as one user
_WAY_IN = "If it is yours, start it with `kajitori studio --link`, and open the link that it prints."


def create_studio(
    programs: Sequence[Program[Any]],
    project: Project | None = None,
    *,
    model: Sequence[str] | None = None,
    models: Sequence[str] = (),
    key: str | None = None,
) -> FastAPI:
    """It takes no tokens, so it answers only its owner, who may raise any budget. It is also under `/KEY/`."""
    catalog = Catalog(programs, model, models, Budget(**dict.fromkeys(LIMITS)), None)
    app = assemble(catalog, None, limits=_LIMITS, key=key, way_in=_WAY_IN)
    app.state.project = project or Project()
    app.state.approvals = 0, 0.0  # how many wait, and when to count them again
    app.include_router(routes.router, prefix="/api/studio")
    app.include_router(assets.router)
    return app
