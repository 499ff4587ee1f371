"""This module adds Studio's routes to the HTTP API, and its page under a policy that lets it load nothing else."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.responses import Response

from kajitori.core.usage import LIMITS, Budget
from kajitori.runtime.program import Program
from kajitori.server.app import assemble
from kajitori.server.catalog import Catalog
from kajitori.server.errors import missing
from kajitori.server.limits import Limits
from kajitori.studio import routes
from kajitori.studio.routes import Project

_LIMITS = Limits(requests_per_minute=12_000)  # each open tab polls, and all count as one user
_WAY_IN = "If it is yours, start it with `kajitori studio --link`, and open the link that it prints."
_page_router = APIRouter(include_in_schema=False)
PAGE = Path(__file__).with_name("page")
# Named here, since on Windows `mimetypes` asks the registry, which often calls a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under `no-referrer`, some browsers send `Origin: null` with a POST
    "X-DNS-Prefetch-Control": "off",
}


def create_studio(
    programs: Sequence[Program[Any]],
    project: Project | None = None,
    *,
    model: Sequence[str] | None = None,
    models: Sequence[str] = (),
    key: str | None = None,
) -> FastAPI:
    """Returns an app that answers only its owner, who needs no token and may raise any budget, also under `/KEY/`."""
    catalog = Catalog(programs, model, models, Budget(**dict.fromkeys(LIMITS)), None)
    app = assemble(catalog, None, limits=_LIMITS, key=key, way_in=_WAY_IN)
    app.state.project = project or Project()
    app.state.approvals = 0, 0.0  # how many wait, and when to count them again
    app.include_router(routes.router, prefix="/api/studio")
    app.include_router(_page_router)
    return app


@functools.cache
def _files() -> dict[str, bytes]:
    files = {
        path.relative_to(PAGE).as_posix(): path.read_bytes()
        for path in PAGE.rglob("*")
        if path.suffix in _TYPES
    }
    # A browser finds a bare name only through an import map, and that would be an inline script.
    files["vendor/hooks.mjs"] = files["vendor/hooks.mjs"].replace(b'from"preact"', b'from"./preact.mjs"')
    return files


@_page_router.get("/")
async def get_page() -> Response:
    return await get_file("index.html")


@_page_router.get("/page/{name:path}")
async def get_file(name: str) -> Response:
    if name not in _files():
        raise missing("file", name)
    return Response(_files()[name], media_type=_TYPES[Path(name).suffix], headers=_HEADERS)
