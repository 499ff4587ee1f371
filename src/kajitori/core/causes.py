"""What an exception from a user's client means, read through all that wraps it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from concurrent.futures import Future
from traceback import walk_tb
from typing import Any, Literal, TypeVar

from kajitori.core.error_shapes import Shape, attribute, is_timeout_shape, message_of, package_of, shape_of
from kajitori.core.errors import RunFailed, ToolError

Fate = Literal["failed", "unknown", "doubtful"]
E = TypeVar("E", bound=BaseException)

# The attribute of an error whose fate cannot be read from it, such as a rebuilt one that has no traceback.
RECORDED_FATE = "__kajitori_fate__"

_MAX_DEPTH = 100
_MAX_LINKS = 2_000
_SHORTEST_QUOTE = 12
_PROOFS = (Shape.INVALID, Shape.UNCONNECTED, Shape.REJECTED)
_NETWORK = (Shape.UNCONNECTED, Shape.BROKEN, Shape.LOST)


def fate_of(error: BaseException, ignoring: Container[int] = ()) -> Fate:
    """Says what became of the effect that raised `error`.

    It is `failed` if the effect provably did not happen, `unknown` if a request may have left, and `doubtful`
    if the error does not say. Exceptions whose `id` is in `ignoring` count as absent, with all behind them.
    """
    if id(error) in ignoring:
        return "doubtful"
    walk = _Walk(ignoring)
    fate = walk.fate(error)
    return "doubtful" if fate == "failed" and walk.is_cut else fate


def doubtful(error: E) -> E:
    """Marks an error as proving nothing, such as a `ToolError` that only passes on another program's words."""
    vars(error)[RECORDED_FATE] = "doubtful"
    return error


def is_network_error(error: BaseException) -> bool:
    """Whether the transport failed, so that the same read may succeed a moment later."""
    shapes = {shape_of(link) for link in _links(error)}
    return Shape.INVALID not in shapes and not shapes.isdisjoint(_NETWORK)


def is_timeout(error: BaseException) -> bool:
    return any(is_timeout_shape(link) for link in _links(error))


class _Walk:
    """One pass over an error and all that lies behind it, which judges each link once."""

    def __init__(self, ignoring: Container[int]) -> None:
        self._ignoring = ignoring
        self._fates: dict[int, Fate] = {}
        self._path: set[int] = set()
        self.is_cut = False

    def fate(self, error: BaseException, proof: Shape | None = None) -> Fate:
        """`proof` is what a wrapper of this error has already established about it."""
        if id(error) not in self._fates:
            if len(self._path) >= _MAX_DEPTH or len(self._fates) >= _MAX_LINKS:
                self.is_cut = True
                return "doubtful"
            self._path.add(id(error))
            self._fates[id(error)] = self._judge(error, proof)
            self._path.remove(id(error))
        return self._fates[id(error)]

    def _judge(self, error: BaseException, proof: Shape | None) -> Fate:
        if recorded := vars(error).get(RECORDED_FATE):
            return "failed" if recorded == "failed" else "unknown" if recorded == "unknown" else "doubtful"
        if isinstance(error, ToolError):  # which stays a failure, and cannot vouch for a reply that was lost
            cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
            is_lost = cause is not None and self._counts(cause) and self.fate(cause) == "unknown"
            return "doubtful" if is_lost else "failed"
        if isinstance(error, RunFailed):  # its cause speaks for one step of the run only
            return "doubtful"
        shape = shape_of(error)
        if proof and (shape is None or _explains(proof, shape)):
            shape = proof
        proof = shape if shape in _PROOFS else None
        wrapped = _wrapped(error)
        context = error.__context__
        if context is not None and not wrapped and _translates(error, context, shape):
            wrapped = [context]
        # The system's own errors wrap nothing: what they were raised from is another request.
        passed = None if _is_from_the_system(error) else proof
        inner = [self.fate(each, passed) for each in wrapped if self._counts(each)]
        # What was merely being handled at the time can cast doubt, and proves nothing.
        earlier = self.fate(context) if context is not None and self._counts(context) else None
        if earlier == "unknown" or "unknown" in inner:
            return "unknown"
        if proof or (shape in (None, Shape.BROKEN) and set(inner) == {"failed"}):
            return "failed"
        return "unknown" if shape else "doubtful"

    def _counts(self, error: BaseException) -> bool:
        return id(error) not in self._ignoring and id(error) not in self._path


def _explains(proof: Shape, shape: Shape) -> bool:
    """A connect timeout accounts for the timeout inside it, and a 404 for a body that was not JSON."""
    return shape is (Shape.UNREADABLE if proof is Shape.REJECTED else Shape.BROKEN)


def _translates(error: BaseException, context: BaseException, shape: Shape | None) -> bool:
    """Whether `error` stands for `context`, although it was raised without `from`.

    Otherwise it comes from whatever the handler did next, such as a request to a fallback.
    """
    kind = type(error)
    if shape is not None and _is_from_the_system(error):
        return False
    quote = message_of(context)
    if len(quote) >= _SHORTEST_QUOTE and kind is not type(context) and quote in message_of(error):
        return True
    if shape is None or context.__traceback__ is None or error.__traceback__ is None:
        return False
    handler = context.__traceback__.tb_frame
    *_, (raiser, _) = walk_tb(error.__traceback__)
    is_from_helper = raiser.f_back is handler and package_of(handler) == kind.__module__.partition(".")[0]
    return raiser is handler or is_from_helper


def _is_from_the_system(error: BaseException) -> bool:
    return isinstance(error, OSError) and type(error).__module__ in ("builtins", "socket", "ssl")


def _wrapped(error: BaseException) -> list[BaseException]:
    """The errors that `error` was made from: its cause, and any that it holds."""
    held: list[Any] = [error.__cause__, *error.args, *vars(error).values()]
    held += [attribute(error, name) for name in ("reason", "original_error", "exceptions")]
    found: dict[int, BaseException] = {}
    for value in held:
        if issubclass(type(value), Future) and value.done() and not value.cancelled():
            value = value.exception()  # tenacity's last attempt
        if type(value) is dict:
            value = list(value.values())
        for each in value if type(value) in (list, tuple) else [value]:
            if isinstance(each, BaseException):
                found[id(each)] = each
    return list(found.values())


def _links(error: BaseException) -> Iterator[BaseException]:
    """The error and all behind it. A `ToolError` is its author's last word, so the walk stops there."""
    pending, seen = [error], set[int]()
    while pending and len(seen) < _MAX_LINKS:
        link = pending.pop()
        if id(link) not in seen and not isinstance(link, ToolError):
            seen.add(id(link))
            yield link
            pending += _wrapped(link)
            if link.__context__ is not None:
                pending.append(link.__context__)
