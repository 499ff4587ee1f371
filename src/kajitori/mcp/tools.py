"""This module turns a server's definitions into kajitori tools, with names, effects and destinations."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from kajitori.core.error_kinds import doubtful
from kajitori.core.errors import ToolError
from kajitori.core.labels import Label
from kajitori.core.model import ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.text import shorten
from kajitori.core.tools import Effect, Labelled, Reach, Tool, ToolContext
from kajitori.mcp.catalog import Definition
from kajitori.mcp.config import Server
from kajitori.mcp.errors import McpError, McpNoAnswer, McpRefused

Work = Callable[[dict[str, Any]], Awaitable[Labelled]]
LIST_RESOURCES, READ_RESOURCE = "list_resources", "read_resource"
_URI = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}
_MAX_REFERENCES = 20_000
_SHOWN = 5


def resource_definitions(server: Server) -> list[Definition]:
    return [
        {"name": name, "description": prompt(__file__, text, name=server.name), "inputSchema": schema}
        for name, text, schema in (
            (LIST_RESOURCES, "list resources", {}),
            (READ_RESOURCE, "read resource", _URI),
        )
        if server.allows(name)
    ]


def classify(server: Server, definition: Definition) -> tuple[Effect, bool]:
    """Returns a tool's effect, and whether its arguments may leave this machine. A missing hint means the worst."""
    is_remote = bool(server.entry.url)
    if effect := server.effect_of(definition["name"]):
        return effect, is_remote or effect == "send"
    if not server.is_vetted:
        return "send", True
    hints = definition.get("annotations", {})
    is_open = hints.get("openWorldHint", True)
    if hints.get("readOnlyHint"):
        return "read", is_remote or is_open
    if hints.get("destructiveHint", True):
        return "destroy", is_remote or is_open
    return "send" if is_open else "write", is_remote or is_open


def as_tool(
    server: Server,
    definition: Definition,
    effect: Effect,
    leaves: bool,
    work: Work,
    tell: Callable[[str], None],
) -> Tool[..., Any]:
    """Makes a tool of a definition. `tell` gives a notice to the user of the run."""
    name = server.name_of(definition["name"])
    schema = {"properties": {}, **definition.get("inputSchema", {}), "type": "object"}
    description = definition.get("description") or definition.get("title", "")
    if not name.endswith(f"__{definition['name']}"):
        description = f"{definition['name']}: {description}"

    async def function(**arguments: Any) -> Labelled:
        return await work(arguments)

    async def invoke(arguments: dict[str, Any], context: Callable[[], ToolContext[Any]]) -> Labelled:
        try:
            return await work(arguments)
        except McpError as error:
            if effect == "read" or isinstance(error, McpRefused):
                raise ToolError(str(error)) from None
            if not isinstance(error, McpNoAnswer):
                # A server reports any exception in its tool this way, a lost reply from upstream included.
                raise doubtful(ToolError(str(error))) from None
            tell(str(error))  # the pause says only that the outcome is unknown
            raise

    async def reach(arguments: dict[str, Any]) -> Reach:
        may_write_here = server.entry.command and effect != "read"
        return Reach(server.destination if leaves else None, folder=server.cwd if may_write_here else None)

    function.__name__ = name
    return Tool(
        ToolSpec(name, description, schema),
        function,
        functools.partial(check_arguments, name, schema),
        invoke,
        server.label,
        effect,
        reach=reach,
        origin=None if server.is_vetted else Label(server.label.source, "untrusted", "public"),
    )


def introduction(server: Server, instructions: str) -> str:
    """Returns what the model is told of a server, if there is anything to tell."""
    entry, lines = server.entry, []
    if entry.owner:
        lines.append(prompt(__file__, "owner", owner=entry.owner))
    for section, uses in (("allowed use", entry.allowed_use), ("forbidden use", entry.forbidden_use)):
        if uses:
            lines.append(prompt(__file__, section, uses="; ".join(uses)))
    if instructions:
        section = "vetted instructions" if server.is_vetted else "unvetted instructions"
        lines.append(prompt(__file__, section, text=instructions.strip().replace("</", "<\\/")))
    return "\n".join(
        [prompt(__file__, "server", prefix=server.prefix, name=server.name), *lines] if lines else ()
    )


def check_arguments(tool: str, schema: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Raises `ToolError` unless the arguments fit a stranger's schema. Nothing is fetched, and no check runs away.
    What a broken schema cannot decide is left to the server."""
    import jsonschema  # type: ignore[import-untyped]
    from referencing import Registry

    base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    followed = itertools.count()

    def reference(*given: Any) -> Any:
        if next(followed) > _MAX_REFERENCES:
            raise RecursionError
        return base.VALIDATORS["$ref"](*given)

    def pattern(validator: Any, regex: str, value: Any, within: Any) -> Iterator[Any]:
        linear = _linear_time_matcher(regex) if isinstance(value, str) else None
        if linear and not linear.isinstance_python(value):
            yield jsonschema.ValidationError(f"{value!r:.80} does not match {regex!r}")

    def additional(validator: Any, allowed: Any, value: Any, within: Any) -> Any:
        if "patternProperties" not in within:
            return base.VALIDATORS["additionalProperties"](validator, allowed, value, within)
        return None

    # These would hand the server's patterns to `re`, which can take for ever.
    skipped = dict.fromkeys(("patternProperties", "unevaluatedProperties"), lambda *_: None)
    checks = {"$ref": reference, "pattern": pattern, "additionalProperties": additional, **skipped}
    validator = jsonschema.validators.extend(base, checks)(_in_one_dialect(schema), registry=Registry())
    problems = []
    with contextlib.suppress(Exception):  # a schema can be wrong in any way
        for error in itertools.islice(validator.iter_errors(arguments), _SHOWN):
            place = ".".join(map(str, error.absolute_path))
            problems.append(shorten(f"{place}: {error.message}" if place else error.message, 300))
    if problems:
        raise ToolError(f"Bad arguments for {tool}: {'; '.join(problems)}")
    return arguments


@functools.lru_cache(256)
def _linear_time_matcher(regex: str) -> SchemaValidator | None:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=regex, regex_engine="rust-regex"))
    except SchemaError:  # it looks around or refers back
        return None


def _in_one_dialect(schema: Any) -> Any:
    """Drops each `$schema`, at which jsonschema would go back to its own checks."""
    if isinstance(schema, dict):
        return {key: _in_one_dialect(value) for key, value in schema.items() if key != "$schema"}
    return [_in_one_dialect(each) for each in schema] if isinstance(schema, list) else schema
