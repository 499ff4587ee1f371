"""This module keeps what earlier audits found: a file for each site, with finding ids and nothing that it said."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kajitori import home
from kajitori.apps.audit.report import Changes, Site
from kajitori.text import save

# Findings that hide the others of their check: a CSP that was removed no longer has 'unsafe-inline'.
_NO_PROTECTION = {
    *("csp-missing", "csp-report-only", "csp-scripts-unrestricted"),
    *("https-missing", "hsts-missing", "hsts-invalid", "hsts-no-https"),
    *("framing-missing", "framing-invalid", "framing-wildcard"),
    *("nosniff-missing", "nosniff-invalid", "permissions-missing", "permissions-invalid"),
}


class Record(BaseModel):
    format: Literal[1] = 1
    at: datetime
    open: dict[str, str]
    """The check of each finding that was not known to be fixed, by its id."""


def key_of(source: str, url: str) -> str:
    """Returns the key of a site's history. Pasted headers show less than a visit does, so the two are not compared."""
    return hashlib.sha256(f"{source} {url}".encode()).hexdigest()[:32]


def compare(site: Site, earlier: Record | None, now: datetime) -> tuple[Changes | None, Record]:
    """Returns what has changed, and what to remember. A finding whose check was not made stays open."""
    found = {finding.id: finding.check for finding in site.findings if finding.severity != "Info"}
    if earlier is None:
        return None, Record(at=now, open=found)
    gone = {name: check for name, check in earlier.open.items() if name not in found}
    unchecked = {name: check for name, check in gone.items() if not _was_checked(site, name, check)}
    unprotected = {check for name, check in found.items() if name in _NO_PROTECTION}
    changes = Changes(
        since=earlier.at,
        fixed=[name for name, check in gone.items() if name not in unchecked and check not in unprotected],
        new=[name for name in found if name not in earlier.open],
        unverified=list(unchecked),
    )
    return changes, Record(at=now, open=found | unchecked)


def read_history(sites: list[str]) -> dict[str, Record]:
    records = {}
    for key in sites:
        with contextlib.suppress(OSError, ValueError):  # none, or a damaged one: this audit is then the first
            records[key] = Record.model_validate_json(_path(key).read_bytes())
    return records


def save_history(records: dict[str, Record]) -> None:
    for key, record in records.items():
        save(_path(key), record.model_dump_json().encode())


def forget(urls: Sequence[str]) -> int:
    """Removes the records of these URLs, or all if there are none, and says how many there were."""
    named = [_path(key_of(source, url)) for url in urls for source in ("fetched", "pasted")]
    paths = [path for path in named or (home() / "audit").glob("[0-9a-f]" * 32 + ".json") if path.is_file()]
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def _was_checked(site: Site, finding: str, check: str) -> bool:
    if check == "policy":
        return finding in site.requirements
    return site.checks.get(check, "unverified") != "unverified"


def _path(key: str) -> Path:
    return home() / "audit" / f"{key}.json"
