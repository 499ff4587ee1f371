"""This module reads an organisation's own requirements, and the findings that it has accepted for a time."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from kajitori.apps.audit import urls
from kajitori.apps.audit.checks import HSTS, Hit, Seen, max_age
from kajitori.apps.audit.observation import is_kept_whole
from kajitori.apps.audit.rules import RULES, Severity, removing, setting
from kajitori.text import expand, read_config


def _half_width(value: object) -> object:
    return unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else value


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("A header's name has letters, digits and hyphens only")
    return name


def _header_value(value: str) -> str:
    """Checks a header's value. It is written into the fixes, where these characters would mean something."""
    if not (value.isascii() and value.isprintable()) or re.search(r'["\\$%]', value):
        raise ValueError('Use plain ASCII, without " \\ $ or %')
    return value


def _finding_id(name: str) -> str:
    if name.lower().partition(":")[0] not in RULES:
        raise ValueError(f"No finding has the id {name!r}. A report shows each id, such as csp-unsafe-inline")
    return name.lower()


def _day(value: object) -> object:
    parts = re.fullmatch(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?", str(_half_width(value)))
    if not parts:
        raise ValueError("Write a day as 2027-03-31")
    return date(*map(int, parts.groups()))


def _site_now(written: str) -> str:
    url = expand(written, "A waiver's url")
    return url and urls.public(url.rstrip("*")) + "*" * url.endswith("*")


def _site_as_written(url: str) -> str:
    """Checks a waiver's URL. Variables stay, since the policy is journalled."""
    site = _site_now(url)
    return url if "${" in url else site


_Name = Annotated[str, BeforeValidator(_half_width), AfterValidator(_header_name)]
_Severity = Annotated[Severity, BeforeValidator(lambda text: str(_half_width(text)).capitalize())]


class RequiredHeader(BaseModel, extra="forbid"):
    name: _Name
    contains: Annotated[str, AfterValidator(_header_value)] = ""
    severity: _Severity = "Medium"

    @model_validator(mode="after")
    def _can_be_checked(self) -> RequiredHeader:
        if self.contains and not is_kept_whole(self.name):
            raise ValueError(f"The value of {self.name} may hold a secret and is not read. Remove `contains`")
        return self


class Requirements(BaseModel, extra="forbid"):
    hsts_max_age: Annotated[int, BeforeValidator(_half_width), Field(ge=0)] = 0
    headers: list[RequiredHeader] = []
    forbidden_headers: list[_Name] = []


class Waiver(BaseModel, extra="forbid"):
    finding: Annotated[str, BeforeValidator(_half_width), AfterValidator(_finding_id)]
    url: Annotated[str, AfterValidator(_site_as_written)] = ""
    """One URL, or with `*` at its end all that start so. By default, every site."""
    reason: str = Field(min_length=1)
    expires: Annotated[date, BeforeValidator(_day)]
    """The last day on which it holds, in UTC."""

    def covers(self, finding: str, url: str) -> bool:
        if finding != self.finding:
            return False
        site = _site_now(self.url)
        return site in ("", url) or (site.endswith("*") and url.startswith(site[:-1]))


class Policy(BaseModel, extra="forbid"):
    """A Policy holds an organisation's own requirements, and the findings that it waives."""

    require: Requirements = Requirements()
    waivers: list[Waiver] = []

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Policy:
        """Reads a YAML or JSON file. Raises `UsageError`, with the line."""
        return read_config(path, cls)


def requirements(wanted: Requirements, seen: Seen) -> Iterator[tuple[Hit, bool]]:
    """Yields each requirement as the hit that it would be, and whether it is met."""
    response = seen.response
    if age := wanted.hsts_max_age:
        fix = setting(HSTS, f"max-age={age}; includeSubDomains")
        hit = Hit("policy-hsts", [HSTS], [f"policy: max-age >= {age}"], fix=fix)
        yield hit, response.is_https and (max_age(response) or 0) >= age
    for header in wanted.headers:
        name, part = header.name, header.contains
        fix, lines = setting(name, part or "YOUR-VALUE"), [f"policy: {part}"] if part else []
        hit = Hit("policy-required", [name], lines, header.severity, name.lower(), fix)
        yield hit, any(part.lower() in value.lower() for value in response.all(name))
    for name in wanted.forbidden_headers:
        hit = Hit("policy-forbidden", [name], subject=name.lower(), fix=removing(name))
        yield hit, not response.all(name)
