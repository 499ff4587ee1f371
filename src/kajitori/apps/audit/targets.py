"""This module defines what to audit: a URL to fetch, or a URL with headers that were pasted."""

from __future__ import annotations

from typing import Self

from pydantic import BaseModel, Field, model_validator

from kajitori import home
from kajitori.apps.audit import scanning, urls
from kajitori.apps.audit.observation import Observation
from kajitori.apps.audit.pasted import read_pasted
from kajitori.web import seal_url


class Target(BaseModel, hide_input_in_errors=True):
    """A Target is a URL to audit, with its headers if they were pasted.

    It is journalled, so it holds no password, token or cookie's value in the clear. Make one with `Target.of`.
    """

    url: str
    pasted: Observation | None = None
    sealed: str = Field(default="", repr=False)
    """The URL with its credentials, encrypted."""

    @classmethod
    def of(cls, url: str, headers: str | None = None) -> Target:
        """Makes a target.

        With `headers`, as curl prints them or a browser copies them, no request is made. Raises `UsageError`.
        """
        if headers is None:
            return cls(url=url)
        whole = urls.parse(url)
        return cls(
            url=url, pasted=read_pasted(str(whole.with_user(None)), headers).without_credentials(str(whole))
        )

    @model_validator(mode="after")
    def _seal_credentials(self) -> Self:
        whole = str(urls.parse(self.url))
        self.url = urls.public(whole)
        if self.url != whole and self.pasted is None:
            self.sealed = seal_url(whole)
        if self.sealed:
            scanning.sealed_urls[home(), self.url] = self.sealed
        return self
