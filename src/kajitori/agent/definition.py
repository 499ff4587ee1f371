"""Agents and workflows share these shortcuts to the current runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack

from kajitori.core.capability import Capability
from kajitori.core.errors import UsageError
from kajitori.defaults import current_runtime
from kajitori.runtime import sync
from kajitori.runtime.commands import Decisions
from kajitori.runtime.program import Deps, Program, ResumeOptions
from kajitori.runtime.run import Run

if TYPE_CHECKING:
    from kajitori.runtime.replay import Replay

T = TypeVar("T")
C = TypeVar("C", bound=Capability)


class Definition(Program[T], Generic[T, Deps]):
    async def resume(
        self, run_id: str, decision: Decisions | None = None, **options: Unpack[ResumeOptions[Deps]]
    ) -> Run[T]:
        """Goes on after a crash, a pause, a failure or a limit, in any process. A final run is just returned.

        `decision` answers a pause: a word such as `"approve"`, or `Decision`s that name their pauses.
        """
        return await current_runtime().resume(self, run_id, decision, **options)

    def resume_sync(
        self, run_id: str, decision: Decisions | None = None, **options: Unpack[ResumeOptions[Deps]]
    ) -> Run[T]:
        return sync.wait_for(self.resume(run_id, decision, **options))

    async def cancel(self, run_id: str) -> Run[T]:
        """Ends a run for good, with its sub-agents, whichever process it is in."""
        return await current_runtime().cancel(run_id, self)

    async def replay(self, run_id: str, *, deps: Any = None) -> Replay:
        """Runs today's code on a run's recorded results, with no network and no effects."""
        return await current_runtime().replay(self, run_id, deps=deps)


def only(kind: type[C], use: Sequence[Capability]) -> C:
    """Returns the one capability of this kind, or a default one if there is none."""
    found = [capability for capability in use if isinstance(capability, kind)]
    if len(found) > 1:
        raise UsageError(f"use= has {len(found)} of {kind.__name__}, and a run has exactly one.")
    return found[0] if found else kind()
