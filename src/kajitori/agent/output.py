"""Typed output, asked for as a tool call.

A response format would be the obvious way, but several servers stop calling tools once they are sent one.
"""

from __future__ import annotations

import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, create_model
from pydantic_core import from_json

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.model import ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.tools import Tool
from kajitori.tools.schemas import CompactSchema, validated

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
        self.tool: Tool[..., Any] = Tool(spec, self.parse, self._check, _accept, Label("harness"), "read")

    def parse(self, arguments: dict[str, Any]) -> Any:
        if self._wrapped and "value" not in arguments:
            raise ToolError("The answer is invalid: value is required.")
        return self._validated(arguments["value"] if self._wrapped else arguments)

    def parse_text(self, text: str) -> Any:
        """A model that answers in text has often written the right JSON all the same."""
        fenced = _FENCE.search(text)
        try:
            data = from_json(fenced[1] if fenced else text)
        except ValueError:
            raise ToolError("That is not the typed answer that was asked for.") from None
        as_arguments = self._wrapped and isinstance(data, dict) and list(data) == ["value"]
        return self._validated(data["value"] if as_arguments else data)

    def _validated(self, data: Any) -> Any:
        return validated(self._adapter.validate_json, data, "The answer is invalid")

    def _check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self.parse(arguments)
        return {}


async def _accept(arguments: dict[str, Any], make_context: Any) -> str:
    return prompt(__file__, "accepted")
