"""This module defines the one gate that every tool call passes: allow, ask a person, or deny."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Literal, Self

from kajitori.control.action import STRICTNESS, Action, Then, Verdict
from kajitori.control.rules import Rule, is_within
from kajitori.core.capability import Capability
from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.sandbox.scope import WriteScope

Rules = str | Rule | Iterable[str | Rule]
Veto = Callable[[Action], str | None]
OnAsk = Literal["pause", "deny"]
MAX_EXPIRY = timedelta(days=3_650)

_OWN_CODE = Verdict("allow", "own code")
_DEFAULT = Verdict("allow", "default")
_QUOTED = 120
_IF_PUBLIC = (
    "; if those files are public, say so with public=True on Files, Workspace or Knowledge, "
    "or with --public-files"
)


class Gate(Capability):
    """This capability decides each call that a model chooses: allow, ask a person, or deny.

    A rule is a `Rule`, or a tool's name or glob. `deny` beats `ask`, which beats `allow`.

    Args:
        search: The destinations of search tools, which untrusted data alone does not close.
        on_ask: `deny` refuses what would need approval, for runs that nobody attends.
        expires: How long an approval waits, in seconds or as a timedelta, before it counts as rejected.
    """

    # A subclass with an `__init__` of its own still has these.
    allow_rules: tuple[Rule, ...] = ()
    ask_rules: tuple[Rule, ...] = ()
    deny_rules: tuple[Rule, ...] = ()
    write_scopes: tuple[WriteScope, ...] = ()
    vetoes: tuple[Veto, ...] = ()
    _search: tuple[str, ...] = ()
    on_ask: OnAsk = "pause"
    expires: timedelta | None = None

    def __init__(
        self,
        *,
        allow: Rules = (),
        ask: Rules = (),
        deny: Rules = (),
        search: str | Iterable[str] = (),
        on_ask: OnAsk = "pause",
        expires: float | timedelta | None = None,
    ) -> None:
        if on_ask not in ("pause", "deny"):
            raise UsageError(f"on_ask is pause or deny; got {on_ask!r}.")
        self.on_ask, self.expires = on_ask, _expiry(expires)
        self.allow_rules += _listed("allow", allow)
        self.ask_rules += _listed("ask", ask)
        self.deny_rules += _listed("deny", deny)
        self._search += (search,) if isinstance(search, str) else tuple(search)

    def extended(
        self,
        *,
        allow: Rules = (),
        ask: Rules = (),
        deny: Rules = (),
        search: str | Iterable[str] = (),
        on_ask: OnAsk | None = None,
        expires: float | timedelta | None = None,
        scope: WriteScope | None = None,
        veto: Veto | None = None,
    ) -> Self:
        """Returns a copy with more rules.

        Whatever they allow, a `scope` bounds every file write and a `veto` says why not.
        """
        gate = copy.copy(self)
        # `Gate.__init__` adds to the rules that there are. That of a subclass may take other arguments.
        Gate.__init__(
            gate,
            allow=allow,
            ask=ask,
            deny=deny,
            search=search,
            on_ask=on_ask or self.on_ask,
            expires=self.expires if expires is None else expires,
        )
        gate.write_scopes = (*self.write_scopes, scope) if scope else self.write_scopes
        gate.vetoes = (*self.vetoes, veto) if veto else self.vetoes
        return gate

    async def decide(self, action: Action) -> Verdict:
        """Applies the allow rules, the flow rule and the defaults. Override it for logic of your own.

        If it raises, the action is denied. It cannot lift a deny or ask rule, a scope or a forbidden use.
        """
        if action.chosen_by == "code":
            return _OWN_CODE
        allowing = [rule for rule in self.allow_rules if rule.permits(action)]
        if action.reach.files and not self.write_scopes and not any(rule.args for rule in allowing):
            folder = WriteScope(action.reach.folder or os.getcwd())
            if refused := _out_of_scope(action, folder):
                return refused
        verdict = None
        if action.carries_data_out or action.writes_files:
            verdict = flow(action, allowing, self._search)
        if verdict and verdict.then == "ask":
            return verdict
        if allowing:
            return verdict or Verdict("allow", f"rule: allow {allowing[0]}")
        if action.effect in ("send", "destroy"):
            return Verdict("ask", f"its effect is {action.effect}")
        return verdict or _DEFAULT

    async def final_verdict(self, action: Action) -> Verdict:
        """Returns what `decide` says, bounded by deny and ask rules, scopes, vetoes and forbidden uses."""
        for rule in self.deny_rules:
            if rule.catches(action):
                return Verdict("deny", f"rule: deny {rule}")
        for scope in self.write_scopes:
            if refused := _out_of_scope(action, scope):
                return refused
        for veto in self.vetoes:
            if why := veto(action):
                return Verdict("deny", why)
        verdict = await self.decide(action)
        if verdict.then not in STRICTNESS:
            raise ValueError(f"it returned {verdict!r}")
        if verdict.then == "deny":
            return verdict
        if action.chosen_by == "model" and (action.carries_data_out or action.writes_files):
            verdict = forbidden_use(action) or verdict
        for rule in self.ask_rules:
            if verdict.then == "allow" and rule.catches(action):
                return Verdict("ask", f"rule: ask {rule}")
        return verdict


class Permissive(Gate):
    """This gate adds nothing to the gates of the runs below it, but for its rules and settings."""

    async def decide(self, action: Action) -> Verdict:
        return _OWN_CODE if action.chosen_by == "code" else _DEFAULT


class Governing(Capability):
    """This is a capability that brings rules of its own to the agent's gate."""

    def govern(self, gate: Gate) -> Gate:
        """Adds its rules when the agent is built. Return `gate.extended(...)`."""
        return gate


def _expiry(expires: float | timedelta | None) -> timedelta | None:
    if expires is None:
        return None
    seconds = expires.total_seconds() if isinstance(expires, timedelta) else expires
    if not (isinstance(seconds, int | float) and 0 < seconds <= MAX_EXPIRY.total_seconds()):
        raise UsageError(f"expires is above zero and ten years at most, in seconds; got {expires!r}.")
    return timedelta(seconds=seconds)


def _listed(then: Then, given: Rules) -> tuple[Rule, ...]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | dict) else [given]
    for rule in listed:
        if not isinstance(rule, str | Rule):
            raise UsageError(f"{then}= takes names of tools, and Rule objects; got {rule!r:.80}.")
    return tuple(rule if isinstance(rule, Rule) else Rule(str(rule)) for rule in listed)


def _out_of_scope(action: Action, scope: WriteScope) -> Verdict | None:
    for path in action.reach.files:
        if why := scope.refusal(path):
            return Verdict("deny", why.rstrip("."))
    return None


def forbidden_use(action: Action) -> Verdict | None:
    """Asks about a use that the owner of some data has ruled out. Only a person can let that through."""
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
    """Applies the flow rule: what a run has read limits where it may send data, and whether it may write files.

    Returns None if the run's labels have no bearing on the call.
    """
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
