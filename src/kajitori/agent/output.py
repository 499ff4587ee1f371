"""Typed output is asked for as a tool call.

A response format would be the obvious way, but several servers stop calling tools once they are sent one.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, TypeAdapter, create_model
from pydantic_core import from_json

from kajitori.core.errors import NotStorable, ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import Message, ToolCall
from kajitori.core.model import ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.tools import Tool
from kajitori.core.typed import Codec
from kajitori.durable.execution import Execution
from kajitori.tools.define import CompactSchema, validated

if TYPE_CHECKING:
    from kajitori.events import MessageData, ModelFinishedData

FINAL_ANSWER = "final_answer"
_FENCE = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL)


class TypedOutput:
    def __init__(self, kind: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = self._adapter.json_schema(schema_generator=CompactSchema)
            # A tool's arguments are an object with named fields, so anything else goes inside one.
            self._wrapped = "properties" not in schema
            if self._wrapped:
                schema = create_model("Answer", value=(kind, ...)).model_json_schema(
                    schema_generator=CompactSchema
                )
        except PydanticUserError:
            raise UsageError(
                f"output={kind!r} cannot be written as JSON. Use a pydantic model, a dataclass or a built-in type."
            ) from None
        spec = ToolSpec(FINAL_ANSWER, prompt(__file__, "final answer"), schema)
        self.tool: Tool[..., Any] = Tool(spec, self.parse, dict, _accept, Label("harness"), "read")

    def parse(self, arguments: dict[str, Any]) -> Any:
        if self._wrapped and "value" not in arguments:
            raise ToolError("The answer is invalid: value is required.")
        data = arguments["value"] if self._wrapped else arguments
        return validated(self._adapter.validate_json, data, "The answer is invalid")

    def as_arguments(self, text: str) -> Any:
        """A model that answers in text has often written the right JSON all the same."""
        fenced = _FENCE.search(text)
        try:
            data = from_json(fenced[1] if fenced else text)
        except ValueError:
            raise ToolError("That is not the typed answer that was asked for.") from None
        is_bare = self._wrapped and not (isinstance(data, dict) and list(data) == ["value"])
        return {"value": data} if is_bare else data


class Answers:
    """This holds the typed answers of one execution. Each is validated once, and is the same value from then on."""

    def __init__(self, typed: TypedOutput, codec: Codec, execution: Execution) -> None:
        self._typed, self._codec, self._execution = typed, codec, execution
        self.tool = replace(typed.tool, validate=self._check)
        self._accepted: tuple[object, Any] = (None, None)  # the arguments of a call, and their value

    def value(self, final: ModelFinishedData | MessageData | ToolCall, key: str) -> Any:
        """Returns the value of the reply or the call that may end the run. Raises `ToolError` if it is invalid."""
        codec, recorded = self._codec, self._execution.recorded.values
        if key in recorded:
            with contextlib.suppress(ValueError):  # the type has changed, and has its own say
                return codec.decode(recorded[key])
        if isinstance(final, ToolCall):
            arguments = final.arguments
        else:
            arguments = self._typed.as_arguments(Message.from_data(final["message"]).text)
        checked, value = self._accepted
        if checked is None or arguments is not checked:
            value = self._typed.parse(arguments)
        with contextlib.suppress(NotStorable):  # a hook may yet replace it
            stored = codec.encode(value, source=arguments)
            if codec.has_code:  # a resume or a replay would get another id or time from it
                self._execution.log.append("value", key, {"value": stored})
        return value

    def _check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self._accepted = arguments, self._typed.parse(arguments)
        return {}


async def _accept(arguments: dict[str, Any], make_context: Any) -> str:
    return prompt(__file__, "accepted")
