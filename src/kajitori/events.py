"""This module describes the `data` of each kind of event as a `TypedDict`.

The data of `tool.started` is `ToolStartedData`, and so on; an object inside the data is named `...Json`. Only type
checkers and those who ask for it load this module, so a run does not pay for it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, NotRequired, TypeVar, get_args

from typing_extensions import TypedDict  # for `closed`, by which a key can be looked for in a union

from kajitori.core.error_kinds import Fate
from kajitori.core.events import Choice, EventKind, PauseKind, Purpose, Status, StopCause
from kajitori.core.labels import Sensitivity, Trust, Use
from kajitori.core.messages import Role
from kajitori.core.model import Effort, Stop
from kajitori.core.tools import Effect

__all__ = [
    "DATA_TYPES",
    "AliasData",
    "BudgetJson",
    "CallJson",
    "ChargeData",
    "ChildFinishedData",
    "ChildStartedData",
    "ClippingData",
    "CompactionData",
    "DecisionJson",
    "EpochData",
    "ErasedData",
    "ErrorJson",
    "GateDecidedData",
    "ImageJson",
    "LabelJson",
    "MessageData",
    "MessageJson",
    "ModelFailedData",
    "ModelFinishedData",
    "ModelStartedData",
    "NoteData",
    "NoticeData",
    "NoticeJson",
    "OverridesJson",
    "PartJson",
    "PauseDecidedData",
    "PauseJson",
    "ProfileJson",
    "ProgressData",
    "PruningData",
    "ReasoningDeltaData",
    "ReasoningJson",
    "ReopenData",
    "ReservationJson",
    "ResetData",
    "ResultJson",
    "RunCancelledData",
    "RunCompletedData",
    "RunCreatedData",
    "RunFailedData",
    "RunPausedData",
    "RunStartedData",
    "RunStoppedData",
    "SettingsJson",
    "StepFailedData",
    "StepFinishedData",
    "StepStartedData",
    "SummaryData",
    "TextDeltaData",
    "TextJson",
    "ToolFinishedData",
    "ToolJson",
    "ToolStartedData",
    "TraceJson",
    "UnsettledJson",
    "UsageJson",
    "ValueData",
    "WindowData",
]

# Objects inside the data


class LabelJson(TypedDict, closed=True):
    """A label says where data came from and how far it can be believed."""

    source: str
    """Names the origin, such as `user` or `tool:search`."""
    trust: Trust
    """Says whether a stranger may have written it."""
    sensitivity: Sensitivity
    """Says how far it may travel."""
    observed_at: NotRequired[str]
    """Gives the time in ISO 8601, if that is not the event's own."""
    forbidden_use: NotRequired[list[Use]]
    """Lists what needs a person's approval once a run has this data."""


class UsageJson(TypedDict, total=False, closed=True):
    """A usage is what one model call cost, without the fields that are zero."""

    input_tokens: int
    """Counts the request's tokens, with cache reads and writes."""
    output_tokens: int
    """Counts the reply's tokens, with reasoning."""
    cache_read_tokens: int
    """Counts the input that was read from the cache."""
    cache_write_tokens: int
    """Counts the input that was written to the cache."""
    reasoning_tokens: int
    """Counts the output that was reasoning."""
    usd: float | None
    """Gives the price in dollars, or null if it is unknown."""


class TextJson(TypedDict, closed=True):
    """A text part holds words."""

    type: Literal["text"]
    """Tells the kinds of part apart."""
    text: str
    """Holds the words."""


class ImageJson(TypedDict, closed=True):
    """An image part holds a picture exactly as the model saw it."""

    type: Literal["image"]
    """Tells the kinds of part apart."""
    media_type: str
    """Names the format, such as `image/png`."""
    data: str
    """Holds the bytes in base64."""


class ReasoningJson(TypedDict, closed=True):
    """A reasoning part holds a model's thinking."""

    type: Literal["reasoning"]
    """Tells the kinds of part apart."""
    text: str
    """Holds as much of the thinking as the provider shows."""
    origin: str
    """Names the model that may be given it again."""
    data: Any
    """Holds whatever the provider wants back."""
    signed: bool
    """Says that it is bound to the prefix that it followed."""


class _Call(TypedDict):
    id: str
    """Identifies the call within its run."""
    name: str
    """Names the tool."""


class CallJson(_Call, closed=True):
    """A call part asks for a tool."""

    type: Literal["call"]
    """Tells the kinds of part apart."""
    arguments: dict[str, Any]
    """Holds the arguments as the model wrote them."""
    malformed: NotRequired[str]
    """Holds the model's own text, if that was no JSON object."""


class _Result(_Call):
    text: str
    """Holds the whole result, or the error."""
    images: NotRequired[list[ImageJson]]
    """Holds the pictures that the tool returned."""
    is_error: NotRequired[bool]
    """Says that the call failed or was refused."""


class ResultJson(_Result, closed=True):
    """A result part holds what a tool gave."""

    type: Literal["result"]
    """Tells the kinds of part apart."""


PartJson = TextJson | ImageJson | ReasoningJson | CallJson | ResultJson


class MessageJson(TypedDict, closed=True):
    """A message is one turn of a conversation, in a form that is the same for every provider."""

    role: Role
    """Says who speaks."""
    parts: list[PartJson]
    """Holds the content in order."""


class PauseJson(TypedDict, closed=True):
    """A pause is a question that only a person can answer."""

    id: str
    """Identifies the question, and is the same in every execution."""
    run_id: str
    """Names the run that asks, which may be a sub-agent's."""
    kind: PauseKind
    """Decides which answers are possible."""
    step: str
    """Gives the key of the step that waits, and is empty for a hold of the whole run."""
    name: str
    """Names the tool, step or agent that it is about."""
    reason: str
    """Puts the question in words."""
    arguments: dict[str, Any]
    """Holds the arguments of the call that it is about."""
    editable: bool
    """Says that a person may change the arguments."""
    expires_at: str | None
    """Gives the time, in ISO 8601, at which it counts as rejected or a sleep is over."""
    replacement: NotRequired[dict[str, Any] | None]
    """Gives the `name` and `arguments` of the new effect that a diverged one could stand for."""
    reconcilable: NotRequired[bool]
    """Says that resuming with no answer asks the step's `reconcile` function."""


class DecisionJson(TypedDict, closed=True):
    """A decision is the answer to a pause."""

    choice: Choice
    """Says what was decided."""
    pause: str
    """Gives the id of the pause."""
    note: str
    """Holds the person's remark."""
    result: Any
    """Holds the answer to a question, or what a step that happened returned."""
    by: str
    """Names who decided, and is `kajitori` if nobody did."""
    arguments: dict[str, Any] | None
    """Holds the arguments that an edit changes."""
    at: str | None
    """Gives the time in ISO 8601."""


class NoticeJson(TypedDict, closed=True):
    """A notice about the input is kept until the run can give it."""

    text: str
    """Holds the words."""
    warning: bool
    """Says that a chat channel should show it too."""


class BudgetJson(TypedDict, total=False, closed=True):
    """A budget holds the limits of a run, where null is no limit."""

    steps: int | None
    """Limits the model calls."""
    tool_calls: int | None
    """Limits the tool calls."""
    tokens: int | None
    """Limits input and output tokens together."""
    usd: float | None
    """Limits the dollars."""
    seconds: float | None
    """Limits the time at work."""


class SettingsJson(TypedDict, total=False, closed=True):
    """Settings say how a model is asked to generate, and those left to the provider are absent."""

    temperature: float
    """Sets how freely the model samples."""
    max_output_tokens: int
    """Limits the length of a reply."""
    reasoning_effort: Effort
    """Sets how long the model thinks."""
    extra_body: dict[str, Any]
    """Is merged into the request last."""


class OverridesJson(TypedDict, total=False, closed=True):
    """Overrides are the options that a caller gave, which later executions keep."""

    model: list[str] | None
    """Names the models, and is null if one was given as an object."""
    settings: SettingsJson
    """Holds the settings that change."""
    budget: BudgetJson
    """Holds the limits that change."""


class ProfileJson(TypedDict, closed=True):
    """A profile holds the sizes and prices that shape a model's context."""

    result_tokens: int
    """Limits how much of a tool's result is shown at once."""
    small: bool
    """Says that the model needs to be led."""
    window: int | None
    """Gives the tokens of request and reply together, if that is known."""
    cache_minimum: int
    """Gives the shortest prefix that the provider caches."""
    cache_read: float
    """Gives the price of reading from the cache, as a multiple of the plain price."""
    cache_write: float
    """Gives the price of writing to the cache, as a multiple of the plain price."""
    read_speed: NotRequired[float | None]
    """Gives the tokens that it reads in a second, if `small` does not imply them."""
    write_speed: NotRequired[float | None]
    """Gives the tokens that it writes in a second, if `small` does not imply them."""


class TraceJson(TypedDict, closed=True):
    """A trace places a run in OpenTelemetry."""

    id: str
    """Gives the trace's id in hexadecimal."""
    caller: str | None
    """Gives the span that was current when the run began."""
    sampled: bool
    """Says whether its spans are sent."""


class ToolJson(TypedDict, closed=True):
    """A tool is described to the model by these fields."""

    name: str
    """Gives the name that the model calls."""
    description: str
    """Tells the model what it is for."""
    parameters: dict[str, Any]
    """Holds the JSON Schema of its arguments."""


class UnsettledJson(TypedDict, closed=True):
    """An unsettled call may have had its effect, so a repeat of it waits for a person."""

    name: str
    """Names the tool or step."""
    arguments: dict[str, Any]
    """Holds the arguments by which a repeat is known."""
    why: str
    """Tells the person why they are asked."""


class ErrorJson(TypedDict, closed=True):
    """An error is a step's exception, kept so that a handler takes the same branch in every execution."""

    type: str
    """Names the class, with its module."""
    message: str
    """Holds its text."""
    fate: NotRequired[Fate]
    """Says what the error alone shows about the effect."""
    objects: NotRequired[list[Any]]
    """Holds the snapshot from which it is rebuilt."""
    args: NotRequired[list[Any]]
    """Holds its arguments, in older journals, which have no `objects`."""
    attributes: NotRequired[dict[str, Any]]
    """Holds its plain attributes, in older journals."""


class ReservationJson(TypedDict, closed=True):
    """A reservation is what is known of a model call before it is made."""

    model: str
    """Names the model."""
    input_tokens: int
    """Estimates the size of the request."""
    max_output_tokens: int | None
    """Limits the length of the reply."""
    input_usd: float | None
    """Gives the price of the request, if the model quotes one."""
    usd_per_output_token: float
    """Gives the price of each token of the reply."""


# Fields that several kinds share

_Secrets = TypedDict("_Secrets", {"$secrets": dict[str, list[str] | None]}, total=False)


class _Labelled(TypedDict, total=False):
    labels: list[LabelJson]
    """Labels the data that enters the run here."""


class _Kept(TypedDict, total=False):
    kept: bool
    """Says that a fork has copied the event from its base."""


class _Commanded(TypedDict, total=False):
    command: str
    """Gives the id of the command that this event takes out of the run's inbox."""


class _Explained(TypedDict):
    reason: str
    """Says why, in words for people."""


class _Placed(TypedDict, total=False):
    skips: str
    """Holds a digest of the recorded results that the code has passed over to come here."""


class _Began(_Placed, total=False):
    after: bool
    """Says that a hook began it, after the tool around it had returned."""


class _Acting(_Kept, _Began, total=False):
    effect: Effect
    """Gives the declared effect, and is absent for a read."""
    once: bool
    """Says that it cannot simply be done again."""
    timeout: float | None
    """Gives the seconds within which the effect arrives, if it has a `reconcile` function."""


class _Ended(_Kept, _Labelled, total=False):
    reconciled: bool
    """Says that its `reconcile` function found the outcome."""


class _StepEnded(_Secrets, _Ended, total=False):
    concealed: str
    """Holds the real result or error, encrypted, where a guard has changed the visible one."""


class _Reopening(TypedDict, total=False):
    reopens: list[str]
    """Lists the failed steps behind the error, which are tried again with it."""


class _Halted(_Explained):
    pauses: list[PauseJson]
    """Lists what a paused run waits for, or else the effects of unknown outcome."""
    afterwards: NotRequired[bool]
    """Says that it was recorded while nothing executed the run."""


class _Billed(TypedDict, total=False):
    model: str
    """Names the model that wrote the summary."""
    usage: UsageJson
    """Says what the summary cost."""


class _Try(TypedDict):
    attempt: int
    """Counts the tries of this model call, from 1."""


# Runs


class RunCreatedData(_Labelled, _Secrets, closed=True):
    """A run is recorded with its input, which is a `message`, `arguments` or the run that it is a `fork` of."""

    name: str
    """Names the agent or workflow."""
    user: str
    """Names the user whom the run belongs to."""
    seed: str
    """Holds random bytes in hexadecimal, from which the run's ids are derived."""
    thread: NotRequired[str | None]
    """Names the thread that it is a turn of."""
    keys: NotRequired[int]
    """Gives the version of the rule for its steps' keys, which is 1 if absent."""
    message: NotRequired[MessageJson]
    """Holds an agent's input, as the guards have left it."""
    said: NotRequired[list[str]]
    """Holds the user's own words, if the input also has someone else's."""
    notices: NotRequired[list[str | NoticeJson]]
    """Holds what hooks told the user about the input."""
    arguments: NotRequired[dict[str, Any]]
    """Holds a workflow's arguments by name."""
    snapshots: NotRequired[dict[str, dict[str, Any]]]
    """Holds the `snapshot` of each argument that its JSON alone would change."""
    placeholders: NotRequired[list[str]]
    """Lists the placeholders that guards put in the arguments."""
    overrides: NotRequired[OverridesJson]
    """Holds the options that it was started with."""
    guards: NotRequired[list[list[dict[str, Any]]]]
    """Describes its built-in input guards, for a process that steers it without its code."""
    deps: NotRequired[bool]
    """Says that it was given `deps`, which are never stored."""
    cap: NotRequired[int]
    """Limits the tokens of the answer that a sub-agent hands back."""
    parent: NotRequired[str]
    """Names the run that it is part of."""
    entry: NotRequired[str | None]
    """Says where its code is found, as `module:name` or `file.py:name`."""
    cwd: NotRequired[str | None]
    """Gives the folder that it was started in."""
    options: NotRequired[dict[str, Any] | None]
    """Holds the command's flags that equipped the agent, such as `dir`."""
    follows: NotRequired[list[Any]]
    """Gives the run and `seq` of the history that its caller keeps, in place of a thread."""
    fork: NotRequired[list[Any]]
    """Gives the run and `seq` that it goes on from."""
    repeats: NotRequired[bool]
    """Says that a fork may repeat the effects of its base."""
    imported: NotRequired[bool]
    """Says that a fork descends from an imported run, whose `entry` is not trusted."""
    say: NotRequired[str]
    """Holds the message that a branch reads before its next reply."""
    tried: NotRequired[list[list[Any]]]
    """Lists the name and arguments of each effect that a branch's earlier tries have had."""
    digest: NotRequired[bool]
    """Says that it only summarises or judges other runs, and is erased with them."""
    mcp: NotRequired[str]
    """Identifies the tool of an MCP server that started it."""


class RunStartedData(_Labelled, closed=True):
    """An execution of the run begins."""

    models: list[str]
    """Names the model and its fallbacks."""
    profile: ProfileJson
    """Holds the first model's profile."""
    budget: BudgetJson
    """Holds every limit that is in force."""
    overrides: OverridesJson
    """Holds the options that this resume changes."""
    previous: NotRequired[list[Any]]
    """Gives the run and `seq` of the turn before, in the first execution only."""
    trace: NotRequired[TraceJson]
    """Places it in a trace, if tracing is on."""


class RunPausedData(_Halted, closed=True):
    """The run waits for a person or a time."""

    cause: Literal[""]
    """Is always empty."""


class RunStoppedData(_Halted, closed=True):
    """The run has stopped short, and can be resumed."""

    cause: StopCause
    """Names the limit of the budget that was reached, or what else stopped it."""


class RunFailedData(_Reopening, _Halted, closed=True):
    """An error has ended the run, which can be resumed."""

    cause: Literal["", "mistaken"]
    """Is `mistaken` if the code only has to be run again."""
    error_type: NotRequired[str]
    """Names the class of the exception, and is empty for one of kajitori's own."""


class RunCompletedData(_Secrets, closed=True):
    """The run has finished for good."""

    output: Any
    """Holds the output as JSON."""
    snapshot: NotRequired[Any]
    """Holds what rebuilds an output that its JSON alone would change."""


class RunCancelledData(_Commanded, _Halted, closed=True):
    """The run has been ended for good."""

    cause: Literal["", "superseded"]
    """Is `superseded` if a new turn on the thread has ended its wait for an approval."""


# The context


class MessageData(_Kept, _Commanded, _Labelled, closed=True):
    """A person, a capability or the harness adds a message to the conversation."""

    message: MessageJson
    """Holds the message, whose role is `assistant` if a capability speaks in the model's place."""
    reason: str
    """Says why it is there, in words that a capability chooses freely."""
    purpose: NotRequired[Purpose]
    """Names the built-in capability that added it, or none, where its `reason` would suggest otherwise."""
    pin: NotRequired[bool | str]
    """Keeps it through compaction, until a later message has a pin of the same name."""
    derived_from: NotRequired[list[str]]
    """Lists the runs that it was made from, and is erased with."""
    reopens: NotRequired[bool]
    """Says whether it sets the model's answer aside, and is absent from a capability's message."""


class EpochData(_Labelled, closed=True):
    """The instructions, tools or settings are set or change."""

    projection: int
    """Gives the version of the rules that turn events into a request."""
    instructions: str
    """Holds the whole system prompt."""
    tools: list[ToolJson]
    """Lists the tools on offer."""
    settings: SettingsJson
    """Holds the model's settings."""
    change: str
    """Says what differs from the epoch before, if a request was sent in that."""


class CompactionData(_Labelled, _Billed, _Explained, closed=True):
    """Earlier messages give way to a summary."""

    summary: str
    """Holds the text that the model is shown in their place."""
    keep_last: int
    """Counts the latest messages that stay."""
    messages: NotRequired[int]
    """Counts the messages that go."""
    said: NotRequired[list[str]]
    """Holds the user's sentences that are kept word for word."""
    fields: NotRequired[dict[str, Any]]
    """Holds the summary by section: `goal`, `facts`, `decisions`, `failed`, `open_items` and `files`."""
    upto: NotRequired[str]
    """Names the last turn that goes, if a thread's history is trimmed."""
    log: NotRequired[str]
    """Holds the observations that stand for those turns."""
    replaces: NotRequired[bool]
    """Says that this `log` replaces the earlier ones."""


class SummaryData(TypedDict, closed=True):
    """A handoff has been written."""

    model: str
    """Names the model that wrote it."""
    usage: UsageJson
    """Says what it cost."""


class ErasedData(_Billed, closed=True):
    """This stands for a compaction or a memory that was made from a run which has been deleted."""


class PruningData(_Explained, closed=True):
    """Old results and arguments give way to stubs."""

    keep_last: int
    """Counts the latest messages that stay whole."""
    tokens: int
    """Estimates the tokens that are saved."""


class ClippingData(_Explained, closed=True):
    """A message that is too large is cut down to its ends."""

    from_end: int
    """Gives its place, where 1 is the latest message."""
    characters: int
    """Counts the characters that stay."""
    rules: list[str]
    """Holds the user's rules from the part that is cut, which are still shown."""
    tokens: int
    """Estimates the tokens that are saved."""


class WindowData(_Explained, closed=True):
    """The size of the model's window has been learnt."""

    tokens: int
    """Gives the size."""


# Records


class NoteData(_Kept, _Labelled, closed=True):
    """A capability records some of its state."""

    name: str
    """Names the note, which replaces an earlier one of that name."""
    value: Any
    """Holds the state as JSON."""


class ChargeData(TypedDict, closed=True):
    """A capability's own model call is paid for, or a call is reserved against a budget that workers share."""

    reason: str
    """Says what was paid for, or with `call` is `reserving` and then `reserved`."""
    usage: NotRequired[UsageJson]
    """Says what was spent."""
    call: NotRequired[ReservationJson]
    """Describes the call that is reserved."""


class NoticeData(_Commanded, closed=True):
    """The user is told something."""

    text: str
    """Holds the words."""
    warning: NotRequired[bool]
    """Says that a chat channel should show it too."""


class ValueData(_Kept, _Commanded, closed=True):
    """A value is recorded under the event's `step`, as those of `now()`, `uuid()` and `random()` are."""

    value: Any
    """Holds the value as JSON."""
    site: NotRequired[str]
    """Identifies the line of code that asked for it."""


class AliasData(_Explained, closed=True):
    """A recorded step stands for the changed one whose key is the event's `step`."""

    step: str
    """Gives the key of the recorded step."""


class ReopenData(TypedDict, closed=True):
    """Failures are set aside, so that their steps are tried again."""

    reopens: list[str]
    """Lists the keys of the steps."""


# Decisions


class GateDecidedData(_Placed, _Explained, closed=True):
    """The gate has judged a call."""

    then: Literal["allow", "ask", "deny"]
    """Gives the verdict."""
    destination: NotRequired[str]
    """Says where the arguments travel."""
    name: NotRequired[str]
    """Names the tool or step, unless the call is allowed."""
    effect_asked: NotRequired[Effect]
    """Gives its effect, unless the call is allowed."""
    arguments: NotRequired[dict[str, Any]]
    """Holds its arguments, unless the call is allowed."""
    pause: NotRequired[str]
    """Gives the id of the approval that is asked for."""
    expires_at: NotRequired[str | None]
    """Gives the time, in ISO 8601, at which that approval counts as rejected."""
    round: NotRequired[int]
    """Counts how often the approval has been asked for again."""
    because: NotRequired[str]
    """Says why it is asked for again."""
    reopened: NotRequired[int]
    """Counts how often a resume had set the step's failure aside by then."""


class PauseDecidedData(_Commanded, closed=True):
    """A pause has been answered, or has expired."""

    decision: DecisionJson
    """Holds the answer."""
    kind: NotRequired[PauseKind]
    """Gives the kind of the pause."""


# Steps


class ModelStartedData(_Began, closed=True):
    """A model is called, with a request that is the projection of every event before this one."""

    epoch: int
    """Gives the number of the epoch."""
    tool_choice: NotRequired[Literal["required"]]
    """Says that the model must call a tool."""
    stream: NotRequired[bool]
    """Says that the reply is streamed."""
    cache: NotRequired[list[int]]
    """Lists the prefixes to cache, by their number of messages."""


class ModelFailedData(_Try, closed=True):
    """One try of a model call has failed."""

    model: str
    """Names the model that was tried."""
    error: str
    """Says what went wrong."""
    then: str | None
    """Says in words what comes next, and is null if the call is given up."""
    fallback: NotRequired[str]
    """Names the model that is asked next, and is empty unless that is another."""
    status: NotRequired[int | None]
    """Gives the provider's HTTP status, if there was one."""
    usage: NotRequired[UsageJson]
    """Says what the try cost."""
    recipe: NotRequired[dict[str, Any] | None]
    """Holds what rebuilds the body that was sent."""
    sent_bytes: NotRequired[int]
    """Gives the length of that body."""


class ModelFinishedData(TypedDict, closed=True):
    """A model has replied."""

    model: str
    """Names the model that answered."""
    message: MessageJson
    """Holds the reply."""
    usage: UsageJson
    """Says what the call cost."""
    stop: NotRequired[Stop]
    """Says why the reply ended, and is absent if it came to its `end`."""
    recipe: NotRequired[dict[str, Any] | None]
    """Holds what rebuilds the body that was sent, if that differs from the call before."""
    sent_bytes: int
    """Gives the length of that body."""


class ToolStartedData(_Acting, _Call, closed=True):
    """A tool call has passed the gate, and begins."""

    arguments: dict[str, Any]
    """Holds the arguments as hooks and edits have left them, with placeholders unrestored."""


class ToolFinishedData(_Ended, _Result, closed=True):
    """A tool call has returned, failed or been refused."""

    answer: NotRequired[bool]
    """Says that the call was the model's typed answer."""
    shown: NotRequired[int]
    """Counts the characters that the model is shown, if that is not all."""
    condensed: NotRequired[str]
    """Holds the text that a capability shows the model in its place."""
    fate: NotRequired[Fate]
    """Is there if the call may have had its effect in spite of the error."""
    unsettled: NotRequired[list[UnsettledJson]]
    """Lists the calls that may have happened."""


class StepStartedData(_Acting, closed=True):
    """A try of a step in the user's code begins."""

    name: str
    """Names the function."""
    arguments: dict[str, Any]
    """Holds a glimpse of an effect's arguments, for whoever must say whether it happened."""
    origin: NotRequired[str]
    """Tells apart functions that have the same name."""


class StepFailedData(_Reopening, _StepEnded, closed=True):
    """A step has raised an error, or the code has cancelled it or a sub-agent."""

    name: str
    """Names the function."""
    error: ErrorJson
    """Holds the exception."""
    fate: NotRequired[Fate]
    """Says whether the effect is known not to have happened, which is `failed`."""
    again: NotRequired[bool]
    """Says that it can be tried again with nobody asked."""
    retry_at: NotRequired[float]
    """Gives the Unix time of the next try, if one follows."""
    cancelled: NotRequired[bool]
    """Says that the code gave up on it, and that it did not happen."""
    waited: NotRequired[float]
    """Gives the seconds after which the code gave up."""


class StepFinishedData(_StepEnded, closed=True):
    """A step has returned."""

    result: NotRequired[Any]
    """Holds the result as JSON, and is absent if a person said only that it happened."""
    snapshot: NotRequired[Any]
    """Holds what rebuilds a result that its JSON alone would change."""
    name: NotRequired[str]
    """Names the function, if the step was settled without having begun."""
    unknown: NotRequired[bool]
    """Says that a check of changed code only assumes the result, and is never stored."""


class ChildStartedData(_Acting, closed=True):
    """A sub-agent or an inner workflow is entered."""

    name: str
    """Names the agent or workflow."""
    run: str
    """Gives the id of its run."""


class ChildFinishedData(_Kept, _Labelled, closed=True):
    """A sub-agent or an inner workflow has ended."""

    run: str
    """Gives the id of its run."""
    seq: int
    """Gives the last event that it had then."""
    status: Status
    """Says how it ended."""
    acted: NotRequired[bool]
    """Says that it began an effect."""
    clean: NotRequired[bool]
    """Says that it is known to have changed nothing."""


# Heard live, and never journalled


class _Delta(_Try):
    text: str
    """Holds the next piece."""


class TextDeltaData(_Delta, closed=True):
    """More of a reply has arrived, which is heard live only."""


class ReasoningDeltaData(_Delta, closed=True):
    """More of a model's thinking has arrived, which is heard live only."""


class ResetData(_Try, closed=True):
    """A try has failed and its deltas are void, which is heard live only."""


class ProgressData(TypedDict, closed=True):
    """Slow work, such as a download, has advanced, which is heard live only."""

    what: str
    """Names the work."""
    done: int
    """Counts what is done."""
    total: int
    """Counts all that there is to do."""
    unit: Literal["bytes", "tokens", "items"]
    """Says what is counted."""


K = TypeVar("K", bound=EventKind, covariant=True)
D = TypeVar("D", covariant=True)


@dataclass(frozen=True)
class EventOf(Generic[K, D]):
    """This is how type checkers see an `Event` of one kind. It has no instances."""

    run_id: str
    seq: int
    kind: K
    step: str
    time: float
    data: D


AnyEvent = (
    EventOf[Literal["run.created"], RunCreatedData]
    | EventOf[Literal["run.started"], RunStartedData]
    | EventOf[Literal["run.paused"], RunPausedData]
    | EventOf[Literal["run.stopped"], RunStoppedData]
    | EventOf[Literal["run.failed"], RunFailedData]
    | EventOf[Literal["run.completed"], RunCompletedData]
    | EventOf[Literal["run.cancelled"], RunCancelledData]
    | EventOf[Literal["message"], MessageData]
    | EventOf[Literal["epoch"], EpochData]
    | EventOf[Literal["compaction"], CompactionData]
    | EventOf[Literal["summary"], SummaryData]
    | EventOf[Literal["erased"], ErasedData]
    | EventOf[Literal["pruning"], PruningData]
    | EventOf[Literal["clipping"], ClippingData]
    | EventOf[Literal["window"], WindowData]
    | EventOf[Literal["note"], NoteData]
    | EventOf[Literal["charge"], ChargeData]
    | EventOf[Literal["notice"], NoticeData]
    | EventOf[Literal["value"], ValueData]
    | EventOf[Literal["alias"], AliasData]
    | EventOf[Literal["reopen"], ReopenData]
    | EventOf[Literal["gate.decided"], GateDecidedData]
    | EventOf[Literal["pause.decided"], PauseDecidedData]
    | EventOf[Literal["model.started"], ModelStartedData]
    | EventOf[Literal["model.failed"], ModelFailedData]
    | EventOf[Literal["model.finished"], ModelFinishedData]
    | EventOf[Literal["tool.started"], ToolStartedData]
    | EventOf[Literal["tool.finished"], ToolFinishedData]
    | EventOf[Literal["step.started"], StepStartedData]
    | EventOf[Literal["step.failed"], StepFailedData]
    | EventOf[Literal["step.finished"], StepFinishedData]
    | EventOf[Literal["child.started"], ChildStartedData]
    | EventOf[Literal["child.finished"], ChildFinishedData]
    | EventOf[Literal["text.delta"], TextDeltaData]
    | EventOf[Literal["reasoning.delta"], ReasoningDeltaData]
    | EventOf[Literal["reset"], ResetData]
    | EventOf[Literal["progress"], ProgressData]
)
CreatedEvent = EventOf[Literal["run.created"], RunCreatedData]
BeginEvent = (
    EventOf[Literal["model.started"], ModelStartedData]
    | EventOf[Literal["tool.started"], ToolStartedData]
    | EventOf[Literal["step.started"], StepStartedData]
    | EventOf[Literal["child.started"], ChildStartedData]
)
EndEvent = (
    EventOf[Literal["model.finished"], ModelFinishedData]
    | EventOf[Literal["tool.finished"], ToolFinishedData]
    | EventOf[Literal["step.finished"], StepFinishedData]
    | EventOf[Literal["step.failed"], StepFailedData]
    | EventOf[Literal["child.finished"], ChildFinishedData]
)
EndingData = RunCompletedData | RunPausedData | RunStoppedData | RunFailedData | RunCancelledData
GateEvent = EventOf[Literal["gate.decided"], GateDecidedData]
BeginData = ModelStartedData | ToolStartedData | StepStartedData | ChildStartedData
EndData = ModelFinishedData | ToolFinishedData | StepFinishedData | StepFailedData | ChildFinishedData
EventData = (
    RunCreatedData
    | RunStartedData
    | RunPausedData
    | RunStoppedData
    | RunFailedData
    | RunCompletedData
    | RunCancelledData
    | MessageData
    | EpochData
    | CompactionData
    | SummaryData
    | ErasedData
    | PruningData
    | ClippingData
    | WindowData
    | NoteData
    | ChargeData
    | NoticeData
    | ValueData
    | AliasData
    | ReopenData
    | GateDecidedData
    | PauseDecidedData
    | ModelStartedData
    | ModelFailedData
    | ModelFinishedData
    | ToolStartedData
    | ToolFinishedData
    | StepStartedData
    | StepFailedData
    | StepFinishedData
    | ChildStartedData
    | ChildFinishedData
    | TextDeltaData
    | ReasoningDeltaData
    | ResetData
    | ProgressData
)
DATA_TYPES: Mapping[EventKind, type] = {
    get_args(kind)[0]: data for kind, data in map(get_args, get_args(AnyEvent))
}
