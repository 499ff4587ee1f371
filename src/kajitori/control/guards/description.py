"""The built-in guards as data, so that a process without a run's code can tell a person at once what it would block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kajitori.control.guards.guard import Guard
from kajitori.control.guards.injection import Injection
from kajitori.control.guards.redaction import DataGuard, PersonalData, Secrets

if TYPE_CHECKING:
    from kajitori.control.guards.capability import Guards


def described(guards: Sequence[Guard]) -> list[dict[str, Any]]:
    """Up to the first that is code or asks a model, since that may change the text. None, unless one blocks."""
    found: list[dict[str, Any]] = []
    for guard in guards:
        if type(guard) is Injection and not guard.judge:
            found.append({"action": guard.action, "types": list(guard.types), "threshold": guard.threshold})
        elif isinstance(guard, DataGuard) and _is_plain(guard):
            found.append({"action": guard.action, "kinds": list(guard.kinds), "allow": list(guard.allow)})
        else:
            break
    return found if any(each["action"] == "block" for each in found) else []


def rebuilt(descriptions: Sequence[Sequence[dict[str, Any]]]) -> list[Guards]:
    from kajitori.control.guards.capability import Guards

    return [Guards(*map(_guard, each)) for each in descriptions if each]


def _is_plain(guard: DataGuard) -> bool:
    has_only_strings = all(isinstance(each, str) for each in guard.allow)
    return type(guard) in (Secrets, PersonalData) and guard.judge is None and has_only_strings


def _guard(data: dict[str, Any]) -> Guard:
    if "types" in data:
        return Injection(data["action"], types=data["types"], threshold=data["threshold"])
    return PersonalData(data["action"], kinds=data["kinds"], allow=data["allow"])  # which knows secrets too
