"""This module defines what a check is given, and what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kajitori.apps.audit.observation import Observation, Response
from kajitori.apps.audit.rules import Severity

PageKind = Literal["active", "unseen", "static", "api"]


@dataclass(frozen=True)
class Seen:
    """A Seen is an observation that reached the site's own page."""

    observation: Observation
    response: Response

    @property
    def kind(self) -> PageKind:
        if not self.response.is_html:
            return "api"
        if self.observation.page is None:
            return "unseen"
        return "static" if self.observation.page.is_static else "active"

    @property
    def has_password(self) -> bool:
        return bool(self.observation.page and self.observation.page.password_fields)


@dataclass(frozen=True)
class Hit:
    """A Hit is a rule that applies. Its evidence is the response's `headers` of these names, and further `lines`."""

    rule: str
    headers: Sequence[str] = ()
    lines: Sequence[str] = ()
    severity: Severity | None = None
    subject: str = ""
    """What tells it from other hits of the rule, as a part of its id."""
    fix: dict[str, str] | None = None


class Unverified(Exception):
    """This error says that a check cannot be made. Its argument names the phrase that says why."""
