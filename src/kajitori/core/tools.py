"""This module defines a tool, as the loop and the gate know it. `kajitori.tool` makes one from a function."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, ParamSpec, get_args

from typing_extensions import TypeVar

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.model import Profile, ToolSpec

Effect = Literal["read", "write", "send", "destroy"]
EFFECTS: tuple[Effect, ...] = get_args(Effect)

P = ParamSpec("P")
R = TypeVar("R")
Deps = TypeVar("Deps")
Needs = TypeVar("Needs", contravariant=True, default=Any)
"""The `deps` that a tool asks for, from which a type checker learns those of an agent."""


def check_effect(effect: str) -> None:
    if effect not in EFFECTS:
        raise UsageError(f"An effect is one of {', '.join(EFFECTS)}; got {effect!r}.")


def check_reconcile(name: str, reconcile: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuses a `reconcile` that does not fit now, and not on the day that an outcome is unknown."""
    try:
        inspect.signature(reconcile).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"reconcile= takes a function with the parameters of {name}: {error}.") from None
    except ValueError:  # a built-in with no signature
        return


@dataclass(frozen=True, slots=True)
class ToolContext(Generic[Deps]):
    """A `ToolContext` is what a tool gets in a parameter of this type. The model never sees that parameter."""

    run_id: str
    user: str
    thread: str | None
    step_key: str
    """Unique to this call and the same on every try: hand it to a service as an idempotency key."""
    deps: Deps
    profile: Profile
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set when nobody waits for the call. Python cannot stop a thread: a long sync tool checks it."""
    labels: Sequence[Label] = ()
    """These label everything that has entered the run. What a tool stores for later should keep them."""


@dataclass(frozen=True, slots=True)
class Reach:
    """`Reach` holds what one call would touch, for the gate to judge."""

    destination: str | None = None
    """Where its arguments travel: a URL, a host, an address."""
    chosen_in: tuple[str, ...] = ()
    """The arguments that decide the destination. With none, the model cannot change it."""
    files: tuple[Path, ...] = ()
    """What it writes, as absolute paths. A tool that keeps to its scope by itself may name just `folder`."""
    folder: Path | None = None
    """The folder that the tool works in, if not the process's."""
    subject: str = ""
    """What the arguments do not show, such as the commit to be pushed. An approval is bound to it too."""
    doubt: str = ""
    """Why a person must be asked each time, whatever the rules allow."""


Invoke = Callable[[dict[str, Any], Callable[[], ToolContext[Any]]], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Reconcile:
    """`Reconcile` holds a tool's `reconcile` function, and how to run that on the tool's validated arguments."""

    function: Callable[..., Any]
    invoke: Invoke


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R, Needs]):
    """`Tool` is a function that a model may call, with what the gate needs to know of it.

    Calling a tool directly calls its function, outside any run.
    """

    spec: ToolSpec
    function: Callable[P, R]
    validate: Callable[[dict[str, Any]], dict[str, Any]]
    """Turns the model's JSON arguments into the function's own. Raises `ToolError`."""
    invoke: Invoke
    """Runs the function on validated arguments without blocking the event loop."""
    label: Label
    effect: Effect = "write"
    idempotent: bool = False
    timeout: float | None = None
    destination: str | None = None
    reach: Callable[[dict[str, Any]], Awaitable[Reach]] | None = None
    """Reads the validated arguments, before the gate. It has no effect, and may refuse with `ToolError`."""
    origin: Label | None = None
    """This labels the name, description and schema, if someone else wrote them. It enters each run that offers it."""
    width: int | None = None
    """How many neighbouring calls run together, whatever their effect. For a tool that only runs a sub-agent."""
    reconcile: Reconcile | None = None
    """What asks its service whether a call of unknown outcome has happened."""
    keeps_placeholders: bool = False
    """It reads and writes only text for a model, such as a plan, so it needs no real value behind a placeholder."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def repeatable(self) -> bool:
        return self.effect == "read" or self.idempotent

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


@dataclass(frozen=True, slots=True)
class Labelled:
    """`Labelled` is a tool's result with a label of its own, in place of the tool's."""

    value: Any
    label: Label
