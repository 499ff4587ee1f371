"""A run's Temporal workflow has the run advanced whenever that is asked for, or a deadline has come.

Its history holds a run's id, statuses and waits, and nothing else of the run. Workflows that are under way
replay this code, so a change to what it does needs `workflow.patched`.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from datetime import timedelta
from hashlib import blake2b

from temporalio import workflow
from temporalio.common import RetryPolicy

ADVANCE = "kajitori.advance"
SIGNAL = "advance"
ROUNDS = 8  # before the workflow starts afresh: workers cache none, and read its whole history at each task
_LONGEST_ACTIVITY = timedelta(days=3_650)  # it is the heartbeat that notices a dead worker
_RETRY = RetryPolicy(timedelta(seconds=0.5), backoff_coefficient=1.5, maximum_interval=timedelta(seconds=10))


@dataclass(frozen=True)
class Order:
    run_id: str
    journal: str
    heartbeat_seconds: float


@dataclass(frozen=True)
class Rest:
    status: str
    wait: float | None = None
    """The seconds after which the run is advanced again unasked."""


@workflow.defn(name="kajitori.run", sandboxed=False)
class Delivery:
    def __init__(self) -> None:
        self._is_asked = False

    @workflow.signal(name=SIGNAL)
    def ask(self) -> None:
        self._is_asked = True

    @workflow.run
    async def run(self, order: Order) -> str:
        for _ in range(ROUNDS):
            self._is_asked = False
            rest: Rest = await workflow.execute_activity(
                ADVANCE,
                order,
                result_type=Rest,
                start_to_close_timeout=_LONGEST_ACTIVITY,
                heartbeat_timeout=timedelta(seconds=order.heartbeat_seconds),
                retry_policy=_RETRY,
            )
            if rest.wait is None and not self._is_asked:
                # Temporal refuses a completion that a signal has overtaken, and a later one starts a new workflow.
                return rest.status
            if rest.wait:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._is_asked, timeout=rest.wait)
            if workflow.info().is_continue_as_new_suggested():
                break
        return workflow.continue_as_new(order)


def journal_tag(key: bytes) -> str:
    """Tells apart the journals that share a namespace, and says nothing of their keys."""
    return blake2b(b"", digest_size=6, key=key, person=b"fleet").hexdigest()


def workflow_id(queue: str, journal: str, run_id: str) -> str:
    return f"{queue}/{journal}/{run_id}"
