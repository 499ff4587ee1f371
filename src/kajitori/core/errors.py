"""This module defines every error that kajitori raises on purpose. A message says what happened and what to do next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from kajitori.core.events import PastEffect, listed

if TYPE_CHECKING:
    from kajitori.core.usage import Usage

ModelFault = Literal["transient", "too_long", "cut", "auth", "invalid"]


class KajitoriError(Exception):
    """`KajitoriError` is the base of our errors. The CLI prints these without a traceback."""


class UsageError(KajitoriError, ValueError):
    """The caller asked for something that cannot be done as asked."""


class NotStorable(UsageError):
    """A value cannot be written to the journal and read back as the same type."""


class WouldRepeat(UsageError):
    """A fork was refused, because it would do these `effects` again."""

    def __init__(self, run_id: str, at: int, effects: Sequence[PastEffect]) -> None:
        super().__init__(
            f"A fork of run {run_id} at event {at} would do again: {listed(effects)}. Fork after that, resume the "
            "run itself, or pass repeat_effects=True (--repeat-effects)."
        )
        self.effects = tuple(effects)


class Blocked(KajitoriError):
    """A guard refused some text. The message is for the user, and does not repeat what was private."""


class RunNotFound(UsageError):
    """The journal has no such run."""


class JournalError(KajitoriError):
    """The journal cannot be opened, read or written."""


class RunBusy(KajitoriError):
    """A live process owns the run."""


class LeaseLost(JournalError):
    """Another owner took the run over, so this one may record nothing more."""


class RunFailed(KajitoriError):
    """A run ended in an error. `run` is the failed run, which can be resumed."""

    def __init__(self, run: Any) -> None:
        names = ", ".join(dict.fromkeys(effect.name for effect in run.effects))  # their data is not for a log
        done = f"\nIt has had effects, which `.run.effects` lists: {names}." if names else ""
        super().__init__(f"Run {run.id} failed: {run.reason}{done}")
        self.run = run

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(self), (self.run,)


class NoOutput(KajitoriError):
    """`run.output` was read on a run that has not completed."""

    run_id: str = ""


class StepFailed(KajitoriError):
    """A step did not take effect because a person or the gate said so."""


class ToolError(KajitoriError):
    """A tool or a hook raises this to tell the model what was wrong, in exactly these words."""


class ModelError(KajitoriError):
    """A model call gave no usable reply. Only a `transient` fault is worth sending again unchanged."""

    def __init__(
        self,
        message: str,
        *,
        fault: ModelFault = "invalid",
        status: int | None = None,
        retry_after: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.status = status
        self.retry_after = retry_after
        self.usage = usage  # a reply that was cut is still billed
        self.window: int | None = None  # what a provider that says `too_long` says would fit
        self.fallback = ""  # the other model that is asked next
        self.sent: tuple[dict[str, Any], int] | None = None  # the body's recipe and length, as in `Reply`
