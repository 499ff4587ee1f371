"""The flow rule: what a run has read limits where it may send data, and whether it may write files."""

from __future__ import annotations

from collections.abc import Sequence

from kajitori.control.action import Action, Verdict
from kajitori.control.rules import Rule, is_within
from kajitori.core.text import shorten

_QUOTED = 120
_IF_PUBLIC = (
    "; if those files are public, say so with public=True on Files, Workspace or Knowledge, "
    "or with --public-files"
)


def forbidden_use(action: Action) -> Verdict | None:
    """What the owner of some data has ruled out. Only a person can let that through."""
    for label in action.labels:
        is_secret, source = label.sensitivity == "secret", shorten(label.source, _QUOTED)
        if action.carries_data_out and (is_secret or "send" in label.forbidden_use):
            return Verdict(
                "ask", f"{_carries(action)}, and the run holds {source}, which may not be sent out"
            )
        if action.writes_files and (is_secret or "write" in label.forbidden_use):
            return Verdict("ask", f"it writes files, and the run holds {source}, which may not be copied")
    return None


def flow(action: Action, allowing: Sequence[Rule], search: Sequence[str]) -> Verdict | None:
    """None if the run's labels have no bearing on the call."""
    private = next((label for label in action.labels if label.is_private), None)
    if not action.carries_data_out:
        if private and not allowing:
            return Verdict("ask", f"it writes files, and the run has read {_private(private.source)}")
        return None
    untrusted = next((label for label in action.labels if label.trust == "untrusted"), None)
    local = next((label for label in action.labels if label.sensitivity == "local"), None)
    if not (private or untrusted or local):
        return None
    for rule in allowing:
        if rule.says_where(action):
            return Verdict("allow", f"rule: allow {rule}")
    if action.effect == "read":
        if action.url_was_seen and not (private and untrusted):
            return Verdict("allow", "the URL was seen verbatim")
        if not (private or local) and any(is_within(endpoint, action.destination) for endpoint in search):
            return Verdict("allow", "a configured search endpoint")
    read = [_private(private.source)] if private else []
    read += [f"{shorten(local.source, _QUOTED)} (local)"] if local and not private else []
    if untrusted and (private or untrusted is not local):
        read.append(f"{shorten(untrusted.source, _QUOTED)} (untrusted)")
    hint = f"; the rule that allows {allowing[0]} names no destination" if allowing else ""
    hint = (
        f"; {action.name} declares no destination= that a rule could allow"
        if allowing and not action.destination
        else hint
    )
    if local and not private and action.effect == "read":
        hint += _IF_PUBLIC
    return Verdict("ask", f"{_carries(action)}, and the run has read {' and '.join(read)}{hint}")


def _carries(action: Action) -> str:
    return (
        f"it carries data to {shorten(action.destination, _QUOTED)}"
        if action.destination
        else "it sends data"
    )


def _private(source: str) -> str:
    return f"{shorten(source, _QUOTED)} (private)"
