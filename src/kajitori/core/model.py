"""This module defines what the harness asks of a model, and what it gets back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Protocol, get_args

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Message
from kajitori.core.secrets import Unavailable, mask_data, opened
from kajitori.core.usage import Usage

Effort = Literal["none", "minimal", "low", "medium", "high"]
ToolChoice = Literal["auto", "required", "none"]
Stop = Literal["end", "length", "refusal"]

SLOW: dict[str, Any] = {"read_speed": 20, "write_speed": 6}
"""The speeds of the embedded model on two cores."""
_WAIT_SECONDS = 100  # for the reading, and again for the writing, of a call that the user did not ask for
_MOST_READ, _UNLIMITED_FROM = 60_000, 4_000


@dataclass(frozen=True, slots=True)
class ModelSettings:
    """Model settings say how a model is asked to generate.

    None leaves a setting to the provider. `extra_body` is merged into the request last.
    """

    temperature: float | None = None
    max_output_tokens: int | None = None
    reasoning_effort: Effort | None = None
    extra_body: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature <= 2:
            raise UsageError(f"temperature must be between 0 and 2; got {self.temperature!r}.")
        if self.max_output_tokens is not None and self.max_output_tokens < 1:
            raise UsageError(f"max_output_tokens must be 1 or more; got {self.max_output_tokens!r}.")
        if self.reasoning_effort not in (None, *get_args(Effort)):
            raise UsageError(
                f"reasoning_effort is one of {', '.join(get_args(Effort))}; got {self.reasoning_effort!r}."
            )

    def to_data(self) -> dict[str, Any]:
        """Returns the settings that are set. `ModelSettings(**data)` reads them back. A key in them is masked."""
        given = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        given["extra_body"] = mask_data(dict(self.extra_body), restorable=True) if self.extra_body else None
        return {name: value for name, value in given.items() if value is not None}

    def sent_extra_body(self) -> dict[str, Any]:
        """Returns `extra_body` with its secrets filled in."""
        try:
            return opened(self.extra_body)
        except Unavailable as error:
            raise UsageError(f"extra_body cannot be sent: {error}.") from None


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool spec is a tool as a model sees it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Epoch:
    """An epoch is the part of a request that stays the same from call to call, as one object for as long as it does."""

    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    settings: ModelSettings = ModelSettings()
    encoded: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Cache:
    """A cache hint says what is worth a provider's prompt cache.

    `points` are prefixes that a later request will start with, as numbers of messages, in rising order and four
    at most: 0 is the tools and instructions alone. `key` is the same for all requests of a conversation.
    """

    key: str
    points: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Request:
    """A request is what one model call is sent.

    `messages` is already valid: every call has its result, and no message or text is empty.
    """

    epoch: Epoch
    messages: Sequence[Message]
    tool_choice: ToolChoice = "auto"
    stream: bool = False
    cache: Cache | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply is what one model call gave.

    `stop` is `length` only for cut text: a reply cut inside a tool call is a `ModelError`.

    `recipe` is the JSON from which `kajitori.models.render` rebuilds the body that was sent, given the same
    request, and `sent_bytes` is that body's length, to check the rebuilt one against.
    """

    message: Message
    usage: Usage
    model: str
    stop: Stop = "end"
    recipe: dict[str, Any] | None = None
    sent_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Profile:
    """A profile holds the sizes, speeds and prices that shape a model's context.

    A `small` model is weak and needs to be led. Unless its speeds are given, they are those of the embedded model.
    """

    NOT_IN_STEP_KEYS: ClassVar = ("read_speed", "write_speed")
    result_tokens: int = 8_000
    small: bool = False
    window: int | None = None
    """Tokens of request and reply together. If None, the model's `served_window()` is asked, where it has one."""
    cache_minimum: int = 1_024
    """The shortest prefix that the provider caches."""
    cache_read: float = 0.1
    cache_write: float = 1.25
    """What a token costs to read from the cache and to write to it, as multiples of the plain price."""
    read_speed: float | None = None
    write_speed: float | None = None
    """Tokens a second. None is fast enough not to matter."""

    def __post_init__(self) -> None:
        for name, slow in SLOW.items():
            speed = getattr(self, name)
            if speed is None and self.small:
                object.__setattr__(self, name, slow)
            elif speed is not None and not (isinstance(speed, int | float) and 0 < speed < math.inf):
                raise UsageError(f"{name} is a number of tokens a second, above zero; got {speed!r}.")

    @property
    def read_tokens(self) -> int:
        """Returns the most that the harness gives it to read in a call of its own, such as for a summary."""
        return int(min(max(1_000, (self.read_speed or math.inf) * _WAIT_SECONDS), _MOST_READ))

    @property
    def write_tokens(self) -> int | None:
        """Returns the most that it may write in such a call, or None if it is fast enough to need no limit."""
        tokens = (self.write_speed or math.inf) * _WAIT_SECONDS
        return int(max(400, tokens)) if tokens < _UNLIMITED_FROM else None

    @property
    def reads_slowly(self) -> bool:
        return self.read_tokens < _MOST_READ

    def to_data(self) -> dict[str, Any]:
        """Returns what `Profile(**data)` reads back. A speed that `small` implies is left out."""
        data = {each.name: getattr(self, each.name) for each in fields(self)}
        for name, slow in SLOW.items():
            if data[name] == (slow if self.small else None):
                del data[name]
        return data


class Listener:
    """A listener hears a model call as it happens. This one ignores it all."""

    def text(self, delta: str) -> None: ...

    def reasoning(self, delta: str) -> None: ...

    def notice(self, text: str) -> None:
        """Hears something that the user should know, such as a setting that was left out."""

    def progress(
        self, what: str, done: int, total: int, unit: Literal["bytes", "tokens", "items"]
    ) -> None: ...

    def failed(self, model: str, error: ModelError, then: str | None) -> None:
        """Hears that a try failed, so the deltas it sent are void. `then` says what comes next, if anything does."""


class Model(Protocol):
    """This protocol is what an agent needs of a language model.

    Making one needs no key, network or download: only `complete` does.
    """

    @property
    def name(self) -> str:
        """Returns the model string, such as `anthropic/claude-sonnet-4-5`."""

    @property
    def profile(self) -> Profile: ...

    def is_priced(self) -> bool:
        """Tells whether every reply will come with a known `usage.usd`."""

    async def complete(self, request: Request, listener: Listener) -> Reply:
        """Makes one try. Raises `ModelError`."""
