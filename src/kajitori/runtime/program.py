"""A program is the immutable definition of what a run does. This module also holds a run's input and options."""

from __future__ import annotations

import abc
import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, cast

from typing_extensions import TypeVar

from kajitori.context.handoff import Handoff
from kajitori.control.gate import Gate, OnAsk, Permissive
from kajitori.core.capability import Capability, Screened
from kajitori.core.errors import UsageError
from kajitori.core.events import Event
from kajitori.core.labels import Label
from kajitori.core.messages import Image, Message, Text
from kajitori.core.model import Model, ModelSettings
from kajitori.core.roundtrip import validated
from kajitori.core.text import mend
from kajitori.core.tools import Effect, Labelled
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.core.users import check_name
from kajitori.models import resolve
from kajitori.runtime import entry
from kajitori.runtime.run import RunState

if TYPE_CHECKING:
    from kajitori.runtime.attempt import Attempt

T = TypeVar("T")
Deps = TypeVar("Deps", default=Any)
Models = str | Model | Sequence[str | Model]
OnEvent = Callable[[Event], object]
Item = str | Image | Handoff | Labelled
Input = Item | Sequence[Item]
MAX_INPUT_CHARACTERS = 10_000_000
MAX_INPUT_IMAGES = 100


class ResumeOptions(TypedDict, Generic[Deps], total=False):
    deps: Deps | None
    """Tools and hooks get these objects of the caller's. They are never stored, so pass them again to resume."""
    budget: Budget | None
    model: Models | None
    settings: ModelSettings | None
    on_event: OnEvent | None


class RunOptions(ResumeOptions[Deps], total=False):
    id: str | None
    """Starting a run with an id that exists starts nothing new."""
    user: str | None
    thread: str | None


@dataclass(frozen=True, slots=True)
class RunInput:
    """A program makes this of what it is called with, and the runtime records it as a new run."""

    identity: Any
    """It tells one sub-agent's step from another's."""
    data: Callable[[str], Awaitable[dict[str, Any]]]
    """It gives the input's part of `run.created` for a user. It is async because hooks see the input first."""

    def extended(self, labels: Sequence[Mapping[str, Any]] = (), **fields: Any) -> RunInput:
        """Returns the same input with more labels, and more fields for `run.created`."""

        async def data(user: str) -> dict[str, Any]:
            own = {**await self.data(user), **fields}
            return {**own, "labels": [*own.get("labels", ()), *labels]} if labels else own

        return RunInput(self.identity, data)


class Program(abc.ABC, Generic[T]):
    """A `Runtime` needs this much of an agent or a workflow.

    An attribute is set once. One program serves any number of runs at once, so a change is a copy: see `replace`.
    """

    codec: Codec
    """It stores the output and reads it back."""
    use: tuple[Capability, ...] = ()
    gate: Gate | None = None
    _is_complete = False
    is_agent = False
    """Its run is a conversation with a model."""
    takes_words = True
    """Its input is for a model and not for code, so the guards of the runs above screen it."""
    clears_labels = False
    """Its output is trusted whatever it has read."""
    result_tokens: int | None = None
    """`as_tool` has asked for a result of this size at most."""

    def __init__(self, name: str, budget: Budget, effect: Effect, model: list[Model] | None = None) -> None:
        check_name("A name", name)
        self.name, self.budget = name, budget
        self.effect = effect  # the most that a run of it can do
        self.model = model  # with its fallbacks, if it was given one
        self._namespaces = entry.defining_module()
        self._origin: dict[str, Any] = {}
        self._original: Program[T] | None = None

    if not TYPE_CHECKING:  # or a type checker would let any attribute be set

        def __setattr__(self, name: str, value: object) -> None:
            # A subclass may add attributes of its own.
            is_closed = self._is_complete and type(self).__module__.startswith("kajitori.")
            self._check_may_change(name, name in vars(self) or is_closed)
            super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            self._check_may_change(name, True)
            super().__delattr__(name)

    def _check_may_change(self, name: str, is_fixed: bool) -> None:
        """Lets `__doc__` be set, and a test patch a method."""
        if is_fixed and not (name.startswith("__") or callable(getattr(type(self), name, None))):
            raise AttributeError(
                f"{self.name} is immutable, so its {name} cannot be changed. Make another, or give the "
                "run a model=, budget= or settings= of its own."
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @abc.abstractmethod
    async def execute(self, attempt: Attempt) -> Any:
        """Runs from the top, as the root task of an execution, and returns the output as it is stored."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[RunInput, RunOptions]:
        """Sorts the arguments of `Runtime.run` into the run's input and its options."""
        raise UsageError(f"{self.name} cannot be started from here.")

    def input_from_text(self, text: str) -> RunInput:
        """Makes an input of what someone has typed, as on a command line or in a chat."""
        return self.bind((text,), {})[0]

    async def screen(self, message: Message, user: str, foreign: Sequence[int] = ()) -> Screened:
        """Shows a user's message to its hooks. `foreign` are the places of the parts that someone else wrote."""
        return Screened(message)

    def models_for(self, state: RunState | None = None, parent: Attempt | None = None) -> list[Model]:
        """Returns the model and the fallbacks of a run that is given no model now."""
        return self.model or []

    def budget_for(self, state: RunState, parent: Attempt | None) -> Budget:
        """Returns its own limits for this run, before any that the run was given."""
        return self.budget

    def helper_models(self) -> Sequence[Model]:
        """Returns the models that it calls beside the run's own, which a budget in dollars must price too."""
        return ()

    def code(self) -> Sequence[object]:
        """Returns the functions that it is made of."""
        return ()

    @property
    def output_type(self) -> Any:
        """Returns an annotation under which its output is stored, for a workflow that passes the output on."""
        return validated(self.codec.annotation)

    @property
    def original(self) -> Program[T]:
        """Returns the program that a worker needs in order to run this one, which is most often itself."""
        return self._original or self

    @property
    def origin(self) -> dict[str, Any]:
        """Returns what its runs record so that another process can find it: its `entry` and a host's options."""
        return {"entry": entry.locate(self.original, self._namespaces), **self._origin}

    @property
    def is_loadable(self) -> bool:
        """Says whether a worker can load it: it is a global of the user's module, which no changed copy is."""
        found = entry.locate(self.original, self._namespaces)
        return found is not None and not found.startswith("kajitori.")

    @property
    def source_file(self) -> str:
        return self._namespaces[0].get("__file__") or ""

    def replace(self, **attributes: Any) -> Self:
        """Returns a copy with other attributes. No worker has that copy."""
        changed = copy.copy(self)
        vars(changed).update({"_original": None, **attributes})
        return changed

    def with_origin(self, **origin: Any) -> Self:
        """Returns the same program, whose runs record this, for a host that knows where it came from."""
        return self.replace(_origin={**self._origin, **origin}, _original=self.original)

    def with_on_ask(self, on_ask: OnAsk) -> Self:
        """Returns a copy whose gate does that with what needs approval."""
        return self.replace(gate=(self.gate or Permissive()).extended(on_ask=on_ask))

    def with_result_tokens(self, tokens: int) -> Self:
        """Returns a copy that keeps its result short, if it can. A worker makes the same copy."""
        return self

    def check_is_mine(self, run_id: str, name: str) -> None:
        if name != self.name:
            raise UsageError(f"Run {run_id} is a run of {name!r}, not of {self.name!r}.")


def to_models(given: Models) -> list[Model]:
    models = [resolve(model) for model in _listed(given)]
    if not models:
        raise UsageError("The list of models is empty.")
    return models


def _listed(given: Models) -> Sequence[str | Model]:
    return given if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def recorded_models(state: RunState | None, own: Sequence[Model]) -> list[Model]:
    """Returns the models that the run was told to use in place of the program's own, if it was."""
    if state is None or "model" not in state.overrides:
        return []
    if state.overrides["model"]:
        return to_models(state.overrides["model"])
    if [model.name for model in own] != state.started.get("models"):
        raise UsageError(f"Run {state.created.run_id} was given its model as an object. Pass a model again.")
    return list(own)


def resume_options_in(options: RunOptions) -> ResumeOptions:
    """Returns those options of a start that a resume takes too."""
    kept = {name: value for name, value in options.items() if name in ResumeOptions.__optional_keys__}
    return cast(ResumeOptions, kept)


def given_models(options: ResumeOptions) -> list[Model] | None:
    return None if (given := options.get("model")) is None else to_models(given)


def overrides_in(options: ResumeOptions) -> dict[str, Any]:
    """Returns the options that a later attempt keeps. A model is recorded only if it was given as a string."""
    overrides: dict[str, Any] = {}
    if budget := options.get("budget"):
        overrides["budget"] = budget.named_limits()
    if settings := options.get("settings"):
        overrides["settings"] = settings.to_data()
    if (given := options.get("model")) is not None:
        named = all(isinstance(model, str) for model in _listed(given))
        overrides["model"] = [model.name for model in to_models(given)] if named else None
    return overrides


def has_model_object(overrides: dict[str, Any]) -> bool:
    """Says whether the run was given a model that could not be recorded, which no other process can have."""
    return overrides.get("model", ()) is None


def check_options(options: Any, known: Any) -> None:
    if unknown := options.keys() - known.__optional_keys__:
        names = ", ".join(sorted(known.__optional_keys__))
        raise UsageError(f"There is no option {min(unknown)!r}. The options are {names}.")
    for name, kind in (("budget", Budget), ("settings", ModelSettings)):
        if not isinstance(options.get(name), kind | None):
            raise UsageError(f"{name}= takes a {kind.__name__}; got {options[name]!r:.80}.")


def to_message(given: Input) -> Message:
    parts: list[Text | Image] = []
    for item in _items(given):
        item = item.value if isinstance(item, Labelled) else item
        item = item.to_markdown() if isinstance(item, Handoff) else item
        if not isinstance(item, str | Image):
            raise UsageError(
                f"Input is a string, an Image, a Handoff or a list of those; got {type(item).__name__}."
            )
        if isinstance(item, Image) or item.strip():
            parts.append(
                Text(("\n\n" if parts and isinstance(parts[-1], Text) else "") + mend(item))
                if isinstance(item, str)
                else item
            )
    if not parts:
        raise UsageError("The input is empty. Say what the agent should do.")
    if sum(len(part.text) for part in parts if isinstance(part, Text)) > MAX_INPUT_CHARACTERS:
        raise UsageError(f"Input may have {MAX_INPUT_CHARACTERS:,} characters at most. Let a tool read it.")
    if sum(isinstance(part, Image) for part in parts) > MAX_INPUT_IMAGES:
        raise UsageError(f"Input may have {MAX_INPUT_IMAGES} images at most.")
    return Message("user", tuple(parts))


def labels_of(given: Input) -> list[Label]:
    labels = [Label("user")]
    for item in _items(given):
        labels += (
            item.labels if isinstance(item, Handoff) else [item.label] if isinstance(item, Labelled) else []
        )
    return labels


def untrusted_parts(given: Input) -> list[int]:
    """Returns the places of the untrusted parts in the input's message."""
    kept = [item for item in _items(given) if not _is_blank(item)]
    return [
        place for place, item in enumerate(kept) if any(each.trust == "untrusted" for each in labels_of(item))
    ]


def _is_blank(item: Item) -> bool:
    value = item.value if isinstance(item, Labelled) else item
    return isinstance(value, str) and not value.strip()


def own_words(given: Input) -> list[str] | None:
    """Returns what the user said, if the input also holds text that is someone else's."""
    words: list[str] = []
    for item in _items(given):
        item = item.value if isinstance(item, Labelled) and item.label.trust == "trusted" else item
        words += item.said if isinstance(item, Handoff) else [item] if isinstance(item, str) else []
    is_mixed = any(isinstance(item, Handoff | Labelled) for item in _items(given))
    return [text for text in words if text.strip()] if is_mixed else None


def _items(given: Input) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]
