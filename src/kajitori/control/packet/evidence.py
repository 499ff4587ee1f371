"""This module turns a raw log into an evidence entry: what went wrong, what did not, and when."""

from __future__ import annotations

import re
from datetime import datetime

from kajitori.control.guards.personal import find_personal
from kajitori.control.guards.secrets import find_secrets
from kajitori.control.guards.spans import replaced
from kajitori.control.packet.constraints import instant
from kajitori.control.packet.findings import clean_lines, findings
from kajitori.control.packet.spec import Evidence

_MAX_RULED_OUT = 5
_STAMP = re.compile(r"^(?:[^\t\n]{0,200}\t[^\t\n]{0,200}\t)?\W?(\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:.{2,24})", re.M)
_PASSED = re.compile(
    r"(?i)^\s*(?:successfully (?:installed|built)|(?:compiled|built) successfully|all checks passed|success: "
    r"|added \d+ packages|finished .{0,60}target|ok\s+\S+\s+(?:[\d.]+s|\(cached\)))"
    r"|\b(?:step|stage|job|install|build|lint|checkout|setup|compile)\w*\b.{0,60}"
    r"\b(?:passed|succeeded|successful(?:ly)?|success|ok)\W{0,3}(?:$|in \d|\(\d)"
    r"|(?:に成功|: ?成功|正常に(?:完了|終了))(?:しました)?。?$"
)
_DOUBT = re.compile(r"(?i)fail|error|\bnot\b|::|失敗|エラー")


def evidence_from(log: str, source: str, saved_at: datetime) -> Evidence:
    """Makes an entry from a log.

    `saved_at` stands in where the log has no timestamps. The implication is for a person to draw.
    """
    # Secrets go first: one line of a private key cannot be recognised apart from the others.
    lines = without_secrets("\n".join(clean_lines(log))).split("\n")
    stamps = _STAMP.findall(log[-100_000:].replace("\r", "\n"))
    observed = (instant(stamps[-1]) if stamps else None) or saved_at
    relevant = findings("\n".join(lines))
    return Evidence(
        source=without_secrets(source),
        observed_at=observed.isoformat(timespec="seconds"),
        relevant_lines=[masked(line) for line in relevant],
        ruled_out=[masked(step) for step in _passed(lines) if step not in relevant][-_MAX_RULED_OUT:],
    )


def _passed(lines: list[str]) -> list[str]:
    """Lists the steps that passed. In GitHub Actions, one did if the next began with no error in between."""
    steps: list[str] = []
    said, running = [], None
    for line in lines:
        if line.startswith("##[group]Run "):
            steps += [f"Passed: {running}"] if running else []
            running = line.removeprefix("##[group]Run ")
        elif line.startswith("##[error]"):
            running = None
        elif len(line) < 200 and _PASSED.search(line) and not _DOUBT.search(line):
            said.append(" ".join(line.split()))
    return list(dict.fromkeys(steps or said))[-_MAX_RULED_OUT * 4 :]


def without_secrets(text: str) -> str:
    return replaced(text, find_secrets(text), lambda span: f"[{span.kind}]")


def masked(text: str) -> str:
    text = without_secrets(text)
    return replaced(text, find_personal(text), lambda span: f"[{span.kind}]")
