"""This module defines the one gate that every tool call passes: allow, ask a person, or deny.

It also warns of rules that would let an agent with private data and untrusted input send that data out.
"""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

from kajitori.control.rules import Rule, is_within
from kajitori.core.capability import Capability
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.text import shorten
from kajitori.core.tools import Effect, Reach, Tool
from kajitori.sandbox.scope import WriteScope

T = TypeVar("T")
Rules = str | Rule | Iterable[str | Rule]
OnAsk = Literal["pause", "deny"]
Then = Literal["allow", "ask", "deny"]
STRICTNESS: dict[Then, int] = {"allow": 0, "ask": 1, "deny": 2}
NOWHERE = Reach()
MAX_EXPIRY = timedelta(days=3_650)

_QUOTED = 120
_IF_PUBLIC = (
    "; if those files are public, say so with public=True on Files, Workspace or Knowledge, "
    "or with --public-files"
)


@dataclass(frozen=True, slots=True)
class Action:
    """An action is what is about to be done: a tool call that a model chose, or a step that the user's code calls."""

    name: str
    arguments: dict[str, Any]
    effect: Effect
    labels: Sequence[Label]
    """These label everything that has entered the run so far."""
    reach: Reach = NOWHERE
    chosen_by: Literal["model", "code"] = "model"
    values: dict[str, Any] = field(default_factory=dict)
    """These are a tool's arguments as its function gets them: converted, and with their defaults."""
    tool: Tool[..., Any] | None = None
    url_was_seen: bool = False
    """All that the call carries is a URL which came from outside the model, letter for letter."""

    @property
    def destination(self) -> str | None:
        """Returns where the call's arguments travel, if anywhere."""
        return self.reach.destination

    @property
    def carries_data_out(self) -> bool:
        """Tells whether it sends, or has a destination as a fetch does."""
        return self.effect == "send" or self.reach.destination is not None

    @property
    def writes_files(self) -> bool:
        """Tells whether it may change the files or the folder that it names."""
        return self.effect != "read" and bool(self.reach.files or self.reach.folder)

    @property
    def bare_url(self) -> str | None:
        """Returns the destination, if it is a URL and the model has said nothing else in this call."""
        url = self.reach.destination
        is_bare = all(value in (url, None, "") for value in self.arguments.values())
        return url if url and is_bare and url.startswith(("http://", "https://")) else None


@dataclass(frozen=True, slots=True)
class Verdict:
    """A verdict is the gate's answer to an action (allow, ask or deny), and why."""

    then: Then
    reason: str


Veto = Callable[[Action], str | None]
_OWN_CODE = Verdict("allow", "own code")
_DEFAULT = Verdict("allow", "default")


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
        """Returns a copy with more rules. Whatever they allow, `scope` bounds file writes and `veto` says why not."""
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
    if allowing and not action.destination:
        hint = f"; {action.name} declares no destination= that a rule could allow"
    if local and not private and action.effect == "read":
        hint += _IF_PUBLIC
    return Verdict("ask", f"{_carries(action)}, and the run has read {' and '.join(read)}{hint}")


def _carries(action: Action) -> str:
    to = action.destination
    return f"it carries data to {shorten(to, _QUOTED)}" if to else "it sends data"


def _private(source: str) -> str:
    return f"{shorten(source, _QUOTED)} (private)"


class ExposureWarning(UserWarning):
    """Text that an outsider wrote could have this agent send private data to them."""


def warn_of_exposure(
    name: str, gate: Gate, tools: Sequence[Tool[..., Any]], use: Sequence[Capability]
) -> None:
    """Warns if an allow rule opens a way out. By default the flow rule guards them all."""
    if not gate.allow_rules:
        return
    offered = [*tools, *held_by(use, Tool)]
    labels = held_by(use, Label)
    labels += [label for tool in offered for label in (tool.label, tool.origin) if label]
    private = next((label for label in labels if label.is_private), None)
    untrusted = next((label for label in labels if label.trust == "untrusted"), None)
    if not (private and untrusted):
        return
    for tool in offered:
        if any(_covers(rule, tool) for rule in (*gate.ask_rules, *gate.deny_rules)):
            continue
        for rule in gate.allow_rules:
            if _lets_data_out(rule, tool):
                message = (
                    f"Agent {name} reads private data ({private.source}) and untrusted input "
                    f"({untrusted.source}), and the rule 'allow {rule}' lets {tool.name} carry data out with no "
                    "approval. Name the destinations, as in Rule(tool, destination='*@example.com'), or read the "
                    "untrusted input through quarantined()."
                )
                warnings.warn(message, ExposureWarning, stacklevel=3)
                return


def _lets_data_out(rule: Rule, tool: Tool[..., Any]) -> bool:
    if tool.destination is None or not _covers(rule, tool):
        return False
    return "{" not in tool.destination or bool(rule.destination or rule.args)


def _covers(rule: Rule, tool: Tool[..., Any]) -> bool:
    """Tells whether the rule is about all of the tool's calls, with no pattern that narrows it."""
    patterns = [str(pattern) for pattern in (rule.destination, *rule.args.values()) if pattern is not None]
    is_narrow = any(pattern.rpartition("://")[2].strip("*@./:") for pattern in patterns)
    return rule.names(tool.name, tool.effect) and not is_narrow


def held_by(use: Sequence[Capability], kind: type[T]) -> list[T]:
    """Returns the objects of this type that the capabilities keep in attributes, since their `tools` needs a run."""
    values = [value for capability in use for value in getattr(capability, "__dict__", {}).values()]
    held = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return [each for each in held if isinstance(each, kind)]
