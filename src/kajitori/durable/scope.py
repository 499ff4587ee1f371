"""This module keeps the tree of the steps that are under way, and the keys of the steps inside each."""

from __future__ import annotations

import asyncio
import operator
from collections.abc import Iterator, Sequence
from contextvars import ContextVar, Token
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

from kajitori.core.errors import UsageError
from kajitori.core.threads import settle
from kajitori.durable.keys import (
    is_inside,
    join_key,
    namesakes_key,
    part_and_count,
    step_part,
    with_count,
    with_origin,
)

if TYPE_CHECKING:
    from kajitori.durable.execution import Execution
    from kajitori.durable.step_index import StepRecord

_EMPTY: Any = MappingProxyType({})
current: ContextVar[Scope | None] = ContextVar("kajitori_scope", default=None)
_try: ContextVar[object] = ContextVar("kajitori_try", default=None)


def enclosing_scope() -> Scope | None:
    """Returns where the calling code is. A task that has outlived its run's completion is in no run."""
    scope = current.get()
    ending = scope and scope.execution.ending
    return None if ending and ending.status == "completed" else scope


def here() -> Scope:
    """Returns the scope of code that can only be running inside one."""
    scope = current.get()
    assert scope is not None
    return scope


async def linger() -> None:
    """Waits a moment, but not with `sleep`, which would count as the run being busy."""
    loop = asyncio.get_running_loop()
    loop.call_later(0.01, settle, later := loop.create_future())
    await later


class Scope:
    """A scope is a step that is under way, or a hook.

    Entering one makes it the parent of every step that starts in this task or in tasks made from it.
    """

    is_once = False  # its step cannot simply be done again
    is_reconciling = False
    has_returned = False  # its tool has, and the steps inside it are now those of hooks
    is_key_used = False  # its code has asked for its idempotency key
    timeout: float | None = None
    tried_at = 0.0  # where a try has begun with no event of its own
    _try: object = None  # in the context of the tasks of its latest try, if that is not the first
    _first_try: Token[object] | None = None

    # Most scopes hold no steps, so these are shared and empty until `rewind` gives one its own.
    _is_ready = False
    order: dict[str, int] = _EMPTY  # finished steps that have not had their result, by when they finished
    skips_before = 0  # results no longer wait for those before this event, which the code has dropped
    unmatched: dict[str, None] = _EMPTY  # effects that the code has not asked for again
    dismissed: dict[str, None] = _EMPTY  # those that a person has let it go on without
    passed: list[StepRecord] = cast(Any, ())  # the steps that have had their result
    newest = 0  # where the latest of those ended
    arrivals: dict[str, int] = _EMPTY  # for steps that were held up: how many had passed when each was called
    arrival = 0

    def __init__(self, execution: Execution, parent: Scope | None, key: str, is_effect: bool = False) -> None:
        self.execution = execution
        self.parent = parent
        self.key = key
        self.is_effect = is_effect
        self.acting = False  # its work is being done right now
        self.is_cut_off = False  # an effect inside it was given up on
        self.waiting = False  # for a person, or for its turn
        self.children: set[Scope] = set()
        if parent and parent.passed:
            self.arrival = parent.arrivals.get(key, len(parent.passed))
        if key in execution.recorded.inside:
            self.rewind()

    def rewind(self) -> None:
        """Gets ready for the code in this scope to run from its start, meeting the steps it has recorded."""
        self._is_ready = True
        self._counts: dict[str, int] = {}
        self._callers: dict[str, tuple[object, object, Sequence[object]]] = {}
        self._origins: dict[str, str] = {}  # of the function that has each plain key
        self.questions: set[str] = set()  # the keys of those that the code has put to a person
        self.order, self.unmatched, self.dismissed, self.passed, self.arrivals = {}, {}, {}, [], {}
        self.skips_before = self.newest = 0
        if recorded := self.execution.recorded.inside.get(self.key):
            dismissed = self.execution.recorded.dismissed
            self.dismissed = {key: None for key in dismissed if key in recorded}
            wanted = [(key, record) for key, record in recorded.items() if key not in dismissed]
            ended = sorted((record.ended.seq, key) for key, record in wanted if record.ended)
            self.order = {key: seq for seq, key in ended}
            self.unmatched = {key: None for key, record in wanted if record.effects}

    async def end_try(self) -> None:
        """Ends the try. Tasks that it has left behind, as `gather` does, finish their effects and start no more."""
        self._try = object()
        token = _try.set(self._try)
        self._first_try = self._first_try or token
        while any(inner.is_effect and not inner.is_blocked() for inner in self.children):
            await linger()

    async def next_try(self) -> None:
        await self.end_try()
        while self.children:
            await linger()
        self.rewind()

    def __enter__(self) -> Scope:
        self.task = asyncio.current_task()
        self._token = current.set(self)
        if self.parent:
            self.parent.children.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        current.reset(self._token)
        if self._first_try:
            _try.reset(self._first_try)
        if self.parent:
            self.parent.children.discard(self)
        if self.execution.has_waits:
            self.execution.waits.poke()

    def key_for(
        self,
        name: str,
        identity: bytes = b"",
        function: object = None,
        objects: Sequence[object] = (),
        origin: str = "",
    ) -> str:
        """Returns the key of the next call that has this name and `identity`.

        `objects` are what the function acts on and the identity leaves out. `origin` tells it from other functions
        of the same identity.
        """
        if not self._is_ready:
            self.rewind()
        if self.is_reconciling:
            raise UsageError("A reconcile function only asks its service, and runs no step.")
        if self._try and self._try is not _try.get():
            raise asyncio.CancelledError
        part = step_part(name, identity, self.execution.recorded.seed)
        if origin:
            part = self._part_for(part, origin)
        if function is not None:
            first, task, held = self._callers.setdefault(part, (function, asyncio.current_task(), objects))
            is_concurrent = first != function and task is not asyncio.current_task()
            if is_concurrent or any(map(operator.is_not, held, objects)):
                raise UsageError(
                    f"Two {'concurrent ' * is_concurrent}steps are both {name} with the same arguments, on different "
                    "objects or closures. After a restart they could change places, so give each its own key=."
                )
        count = self._counts[part] = self._counts.get(part, 0) + 1
        return join_key(self.key, with_count(part, count))

    def next_key(self, name: str, later: int = 0) -> str:
        """Returns what `key_for(name)` would give, now or so many calls later."""
        if not self._is_ready:
            self.rewind()
        return join_key(self.key, with_count(name, self._counts.get(name, 0) + 1 + later))

    def _part_for(self, part: str, origin: str) -> str:
        """Returns the part of a key that tells a function from its namesakes.

        The first function to come has the plain key, and keeps it when it is moved or configured anew.

        Once there are two, each is known by its origin alone.
        """
        execution, key = self.execution, join_key(self.key, part)
        record, holder = execution.recorded.steps.get(key), self._origins.get(part)
        recorded = record and record.started and record.started.data.get("origin")
        is_shared = namesakes_key(key) in execution.recorded.values
        if holder is None and (recorded == origin or not is_shared):
            holder = self._origins[part] = origin
        if holder == origin:
            return part
        if not is_shared:
            execution.log.append("value", namesakes_key(key), {"value": True})
        if recorded == origin:
            execution.start_over(f"Another function was taken for the recorded step {key}. Resume the run.")
        return with_origin(part, origin)

    def give_back(self, key: str) -> None:
        """Frees the key of a step cancelled with its outcome unknown, so that the same call again is that step."""
        part, count = part_and_count(key)
        if count and self._counts.get(part) == count:
            self._counts[part] -= 1

    def idempotency_key(self) -> str:
        """Returns the key to hand to a service. A fork keeps its base's key for a step that had begun there."""
        self.is_key_used = True
        record = self.execution.recorded.steps.get(self.key)
        return f"{record.first.run_id if record else self.execution.log.run_id}/{self.key}"

    def acts_as(self, run_id: str, key: str) -> bool:
        return self.execution.log.run_id == run_id and (self.key == key or is_inside(self.key, key))

    def ancestors(self) -> Iterator[Scope]:
        scope = self.parent
        while scope:
            yield scope
            scope = scope.parent

    def reach(self) -> Iterator[Scope]:
        """Yields the scopes whose effects a new one could be taken for. Those around a running effect are cleared."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = None if scope.is_effect else scope.parent

    def descendants(self) -> Iterator[Scope]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def may_start(self) -> bool:
        """Tells whether the code around it has caught up with the journal."""
        above = self.parent
        while above:
            if above.order or (self.is_effect and above.unmatched):
                return False
            above = above.parent
        return True

    def is_blocked(self) -> bool:
        return self.waiting or (bool(self.children) and all(child.is_blocked() for child in self.children))
