"""This module defines the label that everything entering a run carries."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Literal, get_args

from kajitori.core.errors import UsageError

if TYPE_CHECKING:
    from kajitori.events import LabelJson

Trust = Literal["trusted", "untrusted"]
Sensitivity = Literal["public", "internal", "local", "private", "secret"]
Use = Literal["send", "write"]
_TRUSTS, _SENSITIVITIES, _USES = get_args(Trust), get_args(Sensitivity), get_args(Use)


@dataclass(frozen=True, slots=True)
class Label:
    """A label says where data came from and how far it can be believed. `observed_at` defaults to its arrival."""

    source: str
    trust: Trust = "trusted"
    sensitivity: Sensitivity = "internal"
    observed_at: datetime | None = None
    forbidden_use: tuple[Use, ...] = ()
    """Once a run has this data, what may not be done without a person's approval, whatever the rules allow."""

    def __post_init__(self) -> None:
        if self.trust not in _TRUSTS:
            raise UsageError(f"A label's trust is one of {', '.join(_TRUSTS)}; got {self.trust!r}.")
        if self.sensitivity not in _SENSITIVITIES:
            raise UsageError(
                f"A label's sensitivity is one of {', '.join(_SENSITIVITIES)}; got {self.sensitivity!r}."
            )
        if uses := self.forbidden_use:
            named = {uses} if isinstance(uses, str) else set(uses)
            if not named.issubset(_USES):
                raise UsageError(f"A label's forbidden_use holds {' or '.join(_USES)}; got {uses!r}.")
            object.__setattr__(self, "forbidden_use", tuple(sorted(named)))

    @property
    def is_private(self) -> bool:
        return self.sensitivity in ("private", "secret")

    def to_data(self) -> LabelJson:
        data: LabelJson = {"source": self.source, "trust": self.trust, "sensitivity": self.sensitivity}
        if self.observed_at:
            data["observed_at"] = self.observed_at.isoformat()
        if self.forbidden_use:
            data["forbidden_use"] = list(self.forbidden_use)
        return data

    @classmethod
    def from_data(cls, data: LabelJson, arrived: datetime | None = None) -> Label:
        observed = datetime.fromisoformat(data["observed_at"]) if "observed_at" in data else arrived
        return cls(
            data["source"], data["trust"], data["sensitivity"], observed, tuple(data.get("forbidden_use", ()))
        )


def file_label(source: str, *, public: bool = False) -> Label:
    """Returns the label of text from this machine's files, which may be carried out only if they are public."""
    return Label(f"public {source}", "untrusted", "public") if public else Label(source, "untrusted", "local")


def as_held(label: Label) -> Label:
    """Returns the label as a run holds it. Stored labels of files may be from before there was `local`."""
    is_of_a_file = label.source.startswith("file:") or label.source in ("tool:shell", "tool:edit_file")
    return replace(label, sensitivity="local") if is_of_a_file and label.sensitivity == "internal" else label


def kind_of(label: LabelJson) -> tuple[str, ...]:
    """Returns all of a stored label that the gate acts on."""
    return label["trust"], label["sensitivity"], *label.get("forbidden_use", ())


def representatives(labels: Iterable[Label]) -> list[LabelJson]:
    """Returns one label of each kind, as data: what crosses into another run, however much was read."""
    kinds: dict[tuple[str, ...], LabelJson] = {}
    for label in labels:
        kinds.setdefault(kind_of(data := label.to_data()), data)
    return list(kinds.values())


def joined(labels: Iterable[Label], source: str = "") -> Label:
    """Returns the label of what was made from these: the strictest in each respect, named for the least trusted."""
    given = list(map(as_held, labels)) or [Label(source)]
    weakest = next((label for label in given if label.trust == "untrusted"), None)
    return Label(
        weakest.source if weakest else source or given[0].source,
        "untrusted" if weakest else "trusted",
        max((label.sensitivity for label in given), key=_SENSITIVITIES.index),
        (weakest or given[0]).observed_at,
        tuple({use for label in given for use in label.forbidden_use}),
    )
