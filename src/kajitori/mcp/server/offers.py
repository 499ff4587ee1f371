"""This module describes an agent or a workflow as an MCP tool: its name, description, schemas and result."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable
from hashlib import blake2b
from typing import Annotated, Any

from mcp import types
from pydantic import Field

from kajitori.agent.agent import Agent
from kajitori.agent.workflow import Workflow
from kajitori.context.guidance.structured import Prompt
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.prompts import prompt
from kajitori.core.text import dump, shorten
from kajitori.core.tools import Tool
from kajitori.runtime.program import Program, RunInput
from kajitori.tools.define import CompactSchema, tool

MAX_THREAD_CHARACTERS = 200

_OPENING = 160
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # narrower than MCP's rule: model providers refuse the rest
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[。！？\n]")
_Input = Annotated[str, Field(description=prompt(__file__, "input"))]
_Thread = Annotated[
    str | None, Field(description=prompt(__file__, "thread"), max_length=MAX_THREAD_CHARACTERS)
]


class Offer:
    def __init__(self, program: Program[Any], server: str, name: str | None, description: str | None) -> None:
        if not isinstance(program, Agent | Workflow):
            raise UsageError(
                f"An agent or a workflow can be offered; got {program!r:.80}. For a function, use @server.tool()."
            )
        if name is not None and not _NAME.fullmatch(name):
            raise UsageError(f"A tool's name is 1 to 64 ASCII letters, digits, _ and -; got {name!r:.80}.")
        self.program: Agent[Any] | Workflow[Any] = program
        origin = program.origin
        self.name = name or _name_of(program.name, origin["entry"])
        # The same after a restart, and another for other code or other files under the same name.
        self.mark = blake2b(dump([server, self.name, origin]), digest_size=6).hexdigest()
        self._parameters: Tool[..., Any] = tool(name=self.name)(_signature_of(program))
        output, self._is_wrapped = _output_schema(program)
        self.tool = types.Tool(
            name=self.name,
            title=program.name,
            description=description or self._description(),
            input_schema=self._parameters.spec.parameters,
            output_schema=output,
            annotations=types.ToolAnnotations(read_only_hint=program.effect == "read"),
        )

    def run_input(self, arguments: dict[str, Any], label: Label) -> tuple[RunInput, str | None]:
        """Returns what starts a run on a client's arguments, and its thread. Raises `ToolError` if they do not fit."""
        values, thread = self._parameters.validate(arguments), None
        if isinstance(self.program, Agent):
            plain = self.program.input_from(values["input"])
            # A client's names are kept apart, or it could read and supersede the user's other threads.
            thread = f"mcp:{self.mark}:{values['thread']}" if values["thread"] else None
        else:
            plain = self.program.input_from((), {name: values[name] for name in arguments})
        return plain.extended([label.to_data()], mcp=self.mark), thread

    def content(self, output: Any) -> tuple[str, dict[str, Any] | None]:
        """Returns the output as text, and as structured content."""
        adapter = self.program.codec.adapter
        (data,) = json.loads(adapter.dump_json([output], by_alias=True), parse_constant=lambda _: None)
        text = data if isinstance(data, str) else dump(data).decode()
        return text, {"result": data} if self._is_wrapped else data if isinstance(data, dict) else None

    def _description(self) -> str:
        program = self.program
        if isinstance(program, Workflow):
            return self._parameters.spec.description or prompt(__file__, "workflow", name=program.name)
        if own := vars(program).get("__doc__"):
            return inspect.cleandoc(own)
        sentences = [prompt(__file__, "agent", name=program.name)]
        if opening := _opening(program.instructions):
            sentences.append(prompt(__file__, "instructed", opening=opening))
        if folder := program.origin.get("options", {}).get("dir"):
            sentences.append(prompt(__file__, "files", folder=re.split(r"[/\\]", folder)[-1]))
        return " ".join(sentences)


def _name_of(name: str, origin: str | None) -> str:
    """A name in Japanese gives way to that of its variable."""
    variable = origin.rpartition(":")[2] if origin else ""
    chosen = name if name.isascii() or not (variable and variable.isascii()) else variable
    return re.sub(r"[^A-Za-z0-9_-]+", "_", chosen).strip("_")[:64] or "agent"


def _ask(input: _Input, thread: _Thread = None) -> None:
    """The parameters of an agent."""


def _signature_of(program: Agent[Any] | Workflow[Any]) -> Callable[..., Any]:
    return program.function if isinstance(program, Workflow) else _ask


def _opening(instructions: object) -> str:
    """The first sentence says what an agent is for. The rest is its owner's business."""
    text = instructions.role if isinstance(instructions, Prompt) else instructions
    if not isinstance(text, str):
        return ""
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith(("#", "<"))), "")
    end = _SENTENCE_END.search(first)
    return shorten(first[: end.end()] if end else first, _OPENING)


def _output_schema(program: Program[Any]) -> tuple[dict[str, Any] | None, bool]:
    """Returns the schema, and whether the value goes under `result`: before 2026, it had to be an object."""
    listed = program.codec.adapter.json_schema(mode="serialization", schema_generator=CompactSchema)
    schema, definitions = listed.get("items", {}), listed.get("$defs", {})
    if schema in ({}, {"type": "string"}, {"type": "null"}):
        return None, False
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = definitions[name]
        if dump(reference) not in dump(definitions):
            del definitions[name]
    if is_wrapped := schema.get("type") != "object":
        schema = {"type": "object", "properties": {"result": schema}, "required": ["result"]}
    return {**schema, "$defs": definitions} if definitions else schema, is_wrapped
