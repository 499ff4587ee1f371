"""This module gives every error as JSON of one shape, which is also the one that OpenAI's clients read."""

from __future__ import annotations

from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from kajitori.core.errors import (
    Blocked,
    KajitoriError,
    RunBusy,
    RunNotFound,
    ToolError,
    UsageError,
    WouldRepeat,
)
from kajitori.core.text import mend, shorten

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OURS = (
    (RunNotFound, 404, "not_found"),
    (RunBusy, 409, "busy"),
    (Blocked, 400, "blocked"),
    (WouldRepeat, 409, "would_repeat"),
    (UsageError, 400, "invalid_request"),
    (ToolError, 400, "invalid_request"),
    (KajitoriError, 500, "failed"),
)


class Problem(BaseModel):
    message: str
    type: str
    code: str
    param: str | None = None


class Error(BaseModel):
    error: Problem


class ApiError(KajitoriError):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] = {}, param: str | None = None
    ) -> None:
        super().__init__(mend(message))
        self.status, self.code, self.headers, self.param = status, code, headers, param

    def body(self) -> Error:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return Error(error=Problem(message=str(self), type=kind, code=self.code, param=self.param))

    def response(self) -> JSONResponse:
        # OpenAI's clients would otherwise send a request again after any 409 or 5xx.
        retry = {"x-should-retry": "true" if self.status in (429, 503) else "false"}
        return JSONResponse(self.body().model_dump(), self.status, {**retry, **self.headers})


def missing(what: str, name: str, code: str = "not_found") -> ApiError:
    """Returns the same error for what does not exist and for what is someone else's."""
    return ApiError(404, code, f"There is no {what} {shorten(name, 140)!r}.")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):  # whose own text would repeat the input
        found = [(".".join(map(str, each["loc"][1:])) or "body", each["msg"]) for each in error.errors()[:5]]
        message = "; ".join(f"{shorten(place, 100)}: {problem}" for place, problem in found)
        return ApiError(400, "invalid_request", f"{message}.", param=shorten(found[0][0], 100))
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{error.detail}. /api/openapi.json lists the routes."
        return ApiError(error.status_code, code, message, error.headers or {})
    for kind, status, code in _OURS:
        if isinstance(error, kind):
            return ApiError(status, code, str(error))
    return ApiError(500, "failed", f"The server met a {type(error).__name__}. Its log has the details.")


async def answer(request: Request, error: Exception) -> JSONResponse:
    return as_api_error(error).response()
