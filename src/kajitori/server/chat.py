"""This module reads a Chat Completions request as an agent's input, and writes a run as the reply."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kajitori.agent.agent import Agent
from kajitori.agent.client_history import Earlier
from kajitori.core.errors import UsageError
from kajitori.core.events import APPROVALS, Status
from kajitori.core.labels import Label
from kajitori.core.messages import Image, Message, Text
from kajitori.core.model import Effort, ModelSettings
from kajitori.core.prompts import prompt
from kajitori.core.text import dump
from kajitori.runtime.program import to_message
from kajitori.server.errors import ApiError
from kajitori.server.views import PauseView, RunView, image_from

MAX_MESSAGES = 5_000
END_USER_HEADER = "X-OpenWebUI-User-Id"  # Open WebUI names its user here, and not in the body
_OWN_TOOLS = "An agent calls its own tools, on the server."
# Each field that is refused: the values that ask for nothing, and why.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "tools": (([],), _OWN_TOOLS),
    "functions": (([],), _OWN_TOOLS),
    "tool_choice": (("auto", "none"), _OWN_TOOLS),
    "n": ((1,), "A request is one run."),
    "response_format": (({"type": "text"},), "The agent's own `output=` decides the form."),
    "logprobs": ((False,), "A run has none."),
    "modalities": ((["text"],), "The reply is text."),
    "audio": ((), "The reply is text."),
}
# An earlier reply may repeat a web page or a mail, and the client does not send its labels back.
_REPLY = Label("an earlier reply", "untrusted")


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ClientMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | str | None = None

    def items(self) -> list[str | Image]:
        if not isinstance(self.content, list):
            return [self.content] if self.content and self.content.strip() else []
        found = [
            part.text if part.type == "text" else image_from(part.image_url.url) for part in self.content
        ]
        return [item for item in found if isinstance(item, Image) or item.strip()]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(BaseModel):
    """`safety_identifier`, or else `user`, names an end user, whose memory is kept apart from everyone else's."""

    model_config = ConfigDict(extra="allow")

    model: str = Field(description="The name of an agent.")
    messages: list[ClientMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    reasoning_effort: Effort | None = None

    def check(self) -> None:
        for name, (harmless, why) in _REFUSED.items():
            if (self.model_extra or {}).get(name) not in (None, *harmless):
                raise ApiError(400, "unsupported_parameter", f"Leave `{name}` out. {why}", param=name)
        if self.messages[-1].role != "user":
            raise UsageError("The last message must be the user's.")

    def end_user(self) -> str | None:
        """Returns the person whom the client says that it asks for. OpenAI is replacing `user` with the other field."""
        for field in ("safety_identifier", "user"):
            name = (self.model_extra or {}).get(field)
            if name is not None and type(name) not in (str, int):
                raise ApiError(400, "invalid_request", f"`{field}` is a string.", param=field)
            if name not in (None, ""):
                return str(name)
        return None

    def history(self) -> list[Earlier]:
        """Returns all but the last message. The calls and results of another model's tools are left out."""
        found = []
        for each in self.messages[:-1]:
            if each.role in ("tool", "function") or not (items := each.items()):
                continue
            message = to_message(items)
            if each.role == "user":
                found.append(Earlier(message, Label("user")))
            elif each.role == "assistant":
                found.append(Earlier(Message("assistant", (Text(message.text),)), _REPLY))
            else:
                text = prompt(__file__, "system", text=message.text)
                found.append(Earlier(to_message(text), Label("user"), pin=True))
        return found

    def settings(self, agent: Agent[Any]) -> ModelSettings | None:
        """A client may shorten the agent's replies, and not lengthen them."""
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if most is not None:
            most = min(most, agent.settings.max_output_tokens or most)
        settings = ModelSettings(self.temperature, most, self.reasoning_effort)
        return settings if settings.to_data() else None


class Reply(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class ReplyChoice(BaseModel):
    index: int = 0
    message: Reply
    finish_reason: Literal["stop", "length"]


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class RunNote(BaseModel):
    run: str
    status: Status
    pauses: list[PauseView]


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[ReplyChoice]
    usage: CompletionUsage
    kajitori: RunNote


def completion_of(run: RunView) -> Completion:
    if run.status == "failed":
        raise ApiError(502, "run_failed", f"Run {run.id} failed: {run.reason}")
    usage, reply = run.usage, Reply(content=_text(run))
    return Completion(
        id=f"chatcmpl-{run.id}",
        created=int(run.created_at.timestamp()),
        model=run.name,
        choices=[ReplyChoice(message=reply, finish_reason="length" if run.status == "stopped" else "stop")],
        usage=CompletionUsage(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            total_tokens=usage.tokens,
            prompt_tokens_details={"cached_tokens": usage.cache_read_tokens},
            completion_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
        ),
        kajitori=RunNote(run=run.id, status=run.status, pauses=run.pauses),
    )


def _text(run: RunView) -> str:
    if run.status == "completed":
        return run.output if isinstance(run.output, str) else dump(run.output).decode()
    partial = run.partial if run.status == "stopped" else None
    lines = [partial, f"Run {run.id} is {run.status}. {run.reason or ''}".strip()]
    for pause in run.pauses:
        if pause.kind in APPROVALS:
            how = (
                f"`kajitori approvals approve {pause.id}` (or `reject`), or `POST /api/approvals/{pause.id}`"
            )
            lines.append(f"Answer with {how}. A message in this chat does not answer it.")
        elif pause.kind != "sleep":
            lines.append(f"Answer pause {pause.id} with `POST /api/runs/{run.id}/resume`.")
    return "\n\n".join(filter(None, lines))


class StreamedText:
    """This class tracks what a stream has sent of the latest reply. The format cannot take text back, only go on."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._step = self._sent = self._draft = ""
        self._has_spoken = self._is_from_a_lost_try = False

    def try_again(self, step: str) -> None:
        """A try of that model call has begun or failed, so what has been sent of it is an earlier try's."""
        self._is_from_a_lost_try |= step == self._step and bool(self._sent)

    def replace(self, text: str, step: str | None = None, *, is_whole: bool = False) -> str:
        """Returns what to send for the stream to end with this text. A try that repeats the last is not doubled."""
        if step not in (None, self._step):
            self._step, self._sent, self._is_from_a_lost_try = str(step), "", False
        if self._is_from_a_lost_try:
            if text.startswith(self._sent):
                self._is_from_a_lost_try = False
            elif is_whole or not self._sent.startswith(text):
                message = (
                    "The model broke off, and its next try says something else. Discard this reply. "
                    f"Run {self._run_id} goes on, and its answer will be at /api/runs/{self._run_id}."
                )
                raise ApiError(502, "reply_withdrawn", message)
        self._draft = text
        if self._sent.startswith(text):
            return ""
        goes_on = bool(self._sent) and text.startswith(self._sent)
        more = text[len(self._sent) :] if goes_on else "\n\n" * self._has_spoken + text
        self._sent, self._has_spoken = text, True
        return more

    def add(self, delta: str) -> str:
        return self.replace(self._draft + delta)
