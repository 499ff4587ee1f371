"""The label that everything entering a run carries."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

from kajitori.core.errors import UsageError

Trust = Literal["trusted", "untrusted"]
Sensitivity = Literal["public", "internal", "private", "secret"]
_TRUSTS, _SENSITIVITIES = get_args(Trust), get_args(Sensitivity)


@dataclass(frozen=True, slots=True)
class Label:
    """Where data came from and how far it can be believed. `observed_at` defaults to its arrival."""

    source: str
    trust: Trust = "trusted"
    sensitivity: Sensitivity = "internal"
    observed_at: datetime | None = None

    def __post_init__(self) -> None:
        if self.trust not in _TRUSTS:
            raise UsageError(f"A label's trust is one of {', '.join(_TRUSTS)}; got {self.trust!r}.")
        if self.sensitivity not in _SENSITIVITIES:
            raise UsageError(
                f"A label's sensitivity is one of {', '.join(_SENSITIVITIES)}; got {self.sensitivity!r}."
            )

    def to_data(self) -> dict[str, Any]:
        data = {"source": self.source, "trust": self.trust, "sensitivity": self.sensitivity}
        if self.observed_at:
            data["observed_at"] = self.observed_at.isoformat()
        return data

    @classmethod
    def from_data(cls, data: dict[str, Any], arrived: datetime | None = None) -> Label:
        observed = datetime.fromisoformat(data["observed_at"]) if "observed_at" in data else arrived
        return cls(data["source"], data["trust"], data["sensitivity"], observed)


def representatives(labels: Iterable[Label]) -> list[dict[str, Any]]:
    """One label of each trust and sensitivity, as data: what crosses into another run, however much was read."""
    kinds: dict[tuple[str, str], Label] = {}
    for label in labels:
        kinds.setdefault((label.trust, label.sensitivity), label)
    return [label.to_data() for label in kinds.values()]
