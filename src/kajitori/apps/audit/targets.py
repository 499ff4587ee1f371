"""What to audit: a URL to fetch, or a URL with headers that were pasted."""

from __future__ import annotations

from pydantic import BaseModel, field_validator

from kajitori.apps.audit import scanning, urls
from kajitori.apps.audit.observation import Observation
from kajitori.apps.audit.pasted import read_pasted


class Target(BaseModel):
    """A URL to audit, with its headers if they were pasted.

    It is journalled, so it holds no password and no cookie's value. Make one with `Target.of`.
    """

    url: str
    pasted: Observation | None = None

    @classmethod
    def of(cls, url: str, headers: str | None = None) -> Target:
        """With `headers`, as curl prints them or a browser copies them, no request is made. Raises `UsageError`."""
        url = cls._without_login(url)
        return cls(url=url, pasted=None if headers is None else read_pasted(url, headers))

    @field_validator("url")
    @classmethod
    def _without_login(cls, typed: str) -> str:
        url = urls.parse(typed)
        if url.user or url.password:
            scanning.logins[url.origin()] = url
        return str(url.with_user(None))
