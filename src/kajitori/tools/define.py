"""This module makes a function a tool: its schema, the validation of its arguments, and the text of its result."""

from __future__ import annotations

import asyncio
import base64
import functools
import inspect
import os
import re
import typing
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import ErrorDetails, PydanticSerializationError, to_json

from kajitori.core import threads
from kajitori.core.error_reports import summary
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import Image, ToolCall, ToolResult, image_type
from kajitori.core.model import ToolSpec
from kajitori.core.secrets import mask
from kajitori.core.text import decode, dump, mend, shorten
from kajitori.core.tools import Effect, Reach, Reconcile, Tool, ToolContext, check_effect, check_reconcile
from kajitori.core.typed import type_hints

P = ParamSpec("P")
R = TypeVar("R")
D = TypeVar("D")
T = TypeVar("T")

DEFAULT_TIMEOUT = 120.0
_PROBLEMS_SHOWN = 5
MAX_CHARACTERS = 50_000_000
MAX_IMAGES = 8
_BASE64_IMAGE = r"(?:data:image/\w+;base64,)?((?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{20,}={0,2})"
_WHOLE_IMAGE, _QUOTED_IMAGE = re.compile(_BASE64_IMAGE + r"\s*"), re.compile(f'"{_BASE64_IMAGE}"')
# The last bytes of a whole image. A provider would refuse a cut one, in this request and in every later one.
_ENDINGS = (b"IEND\xaeB`\x82", b"\xff\xd9", b"\x00;")


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[ToolContext[D], P], R], /
    ) -> Tool[Concatenate[ToolContext[D], P], R, D]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R, object]: ...


@overload
def tool(
    function: Callable[Concatenate[ToolContext[D], P], R], /
) -> Tool[Concatenate[ToolContext[D], P], R, D]: ...


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R, object]: ...


@overload
def tool(
    *,
    effect: Effect = "write",
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
    destination: str | None = None,
    writes: str | None = None,
    label: Label | None = None,
    origin: Label | None = None,
    reconcile: Callable[..., Any] | None = None,
    keeps_placeholders: bool = False,
) -> _Decorator: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    effect: Effect = "write",
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
    destination: str | None = None,
    writes: str | None = None,
    label: Label | None = None,
    origin: Label | None = None,
    reconcile: Callable[..., Any] | None = None,
    keeps_placeholders: bool = False,
) -> Any:
    """Makes a function, sync or async, a tool.

    Args:
        effect: `read`, `write` (changes local state), `send` (leaves the system) or `destroy`.
        name: The name that the model calls, if not the function's.
        description: What the model is told, if not the docstring.
        idempotent: Doing it twice is the same as doing it once, so it may be tried again.
        timeout: Seconds for one try.
        destination: Where the arguments travel: a host, or `"{url}"` for what an argument names.
            A fetch reads, yet carries data out.
        writes: The argument that holds the path of the file that it writes, for the gate to keep in scope.
        label: The label of the results. By default they are trusted.
        origin: The label of the description, if someone else wrote it.
        reconcile: Settles an unknown outcome. It takes the tool's parameters, only reads, and returns the result if
            the effect happened or None if it did not.
        keeps_placeholders: It reads and writes only text for a model, such as notes, so a call that holds a guard's
            placeholder needs no approval and gets no real value.
    """
    check_effect(effect)
    if timeout is not None and not timeout > 0:
        raise UsageError(f"A tool's timeout is a number of seconds above zero, or None; got {timeout!r}.")

    def define(function: Callable[..., Any]) -> Tool[..., Any]:
        if not callable(function):
            raise UsageError(
                f'A tool is a function; got {function!r}. Options go by name: @tool(effect="read").'
            )
        inner = function.func if isinstance(function, functools.partial) else function
        called = name or getattr(inner, "__name__", type(inner).__name__)
        summary, notes = _documented(inspect.getdoc(inner) or "")
        schema, validate, context_name = _parameters(function, called, notes)
        if reconcile is not None:
            fixed = function.keywords if isinstance(function, functools.partial) else {}
            check_reconcile(
                called, reconcile, (), dict.fromkeys(inspect.signature(function).parameters.keys() - fixed)
            )
        return Tool(
            ToolSpec(called, description or summary, schema),
            function,
            validate,
            _invoker(function, context_name),
            label or Label(f"tool:{called}"),
            effect,
            idempotent,
            timeout,
            destination,
            _declared_reach(called, function, destination, writes),
            origin,
            reconcile=Reconcile(reconcile, _invoker(reconcile, context_name)) if reconcile else None,
            keeps_placeholders=keeps_placeholders,
        )

    return define if function is None else define(function)


def _documented(docstring: str) -> tuple[str, dict[str, str | None]]:
    """Returns the description, and the note on each parameter."""
    if "\n" not in docstring and docstring[:1].isalnum():  # one line of prose has no sections
        return docstring.strip(), {}
    import docstring_parser

    doc = docstring_parser.parse(docstring)
    return (doc.description or "").strip(), {param.arg_name: param.description for param in doc.params}


def _parameters(
    function: Callable[..., Any], name: str, notes: dict[str, str | None]
) -> tuple[dict[str, Any], Callable[[dict[str, Any]], dict[str, Any]], str | None]:
    """Returns the schema of the arguments, their validator, and the name of the context parameter."""
    hints = type_hints(function)
    context_name = None
    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    for parameter in inspect.signature(function).parameters.values():
        if isinstance(function, functools.partial) and parameter.name in function.keywords:
            continue  # the developer has fixed it, so the model may neither see nor change it
        hint = hints.get(parameter.name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"Tool {name}: a model passes arguments by name, so it cannot fill {parameter}.")
        if (typing.get_origin(hint) or hint) is ToolContext:
            context_name = parameter.name
            continue
        # Behind an alias, a parameter may have a name that pydantic keeps for itself, such as `schema`.
        field = f"field_{len(fields)}"
        names[field] = parameter.name
        options: dict[str, Any] = {"description": note} if (note := notes.get(parameter.name)) else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[field] = (Annotated[hint, Field(alias=parameter.name, **options)], default)
    try:
        model = create_model(
            name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields
        )
        schema = model.model_json_schema(schema_generator=CompactSchema)
    except PydanticUserError as error:
        raise UsageError(
            f"Tool {name} has a parameter that a model cannot write as JSON: {error.message.split('. ')[0]}. "
            "Pass such objects in `deps=` and take a ToolContext."
        ) from None

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        values = validated(model.model_validate_json, arguments, f"Bad arguments for {name}").__dict__
        return {parameter: values[field] for field, parameter in names.items()}

    return schema, validate, context_name


def _invoker(function: Callable[..., Any], context_name: str | None) -> Callable[..., Any]:
    call = function if inspect.iscoroutinefunction(function) else functools.partial(threads.call, function)

    async def invoke(arguments: dict[str, Any], make_context: Callable[[], ToolContext[Any]]) -> Any:
        if context_name is None:
            return await call(**arguments)
        context = make_context()
        try:
            return await call(**arguments, **{context_name: context})
        except asyncio.CancelledError:
            context.cancelled.set()
            raise

    return invoke


_RECIPIENTS = frozenset({"to", "cc", "bcc"})
_FIELD = re.compile(r"\{(\w+)\}")


def _declared_reach(
    name: str, function: Callable[..., Any], destination: str | None, writes: str | None
) -> Callable[[dict[str, Any]], Awaitable[Reach]] | None:
    if not destination and not writes:
        return None
    chosen_in = tuple(_FIELD.findall(destination or ""))
    parameters = inspect.signature(function).parameters
    for argument in (*chosen_in, *([writes] if writes else ())):
        if argument not in parameters:
            raise UsageError(
                f"Tool {name} has no parameter {argument!r}, which destination= or writes= names."
            )
    if chosen_in and (forgotten := sorted(_RECIPIENTS.intersection(parameters).difference(chosen_in))):
        raise UsageError(
            f"Tool {name} also sends to {forgotten[0]}, which a rule on its destination would miss. "
            f'Write destination="{destination}, {{{forgotten[0]}}}".'
        )

    async def reach(arguments: dict[str, Any]) -> Reach:
        def filled(field: re.Match[str]) -> str:
            return ", ".join(map(str, _as_list(arguments.get(field[1]))))

        where = (_FIELD.sub(filled, destination) or "nowhere") if destination else None
        try:
            files = tuple(Path(os.path.realpath(str(path))) for path in _as_list(arguments.get(writes or "")))
        except ValueError:
            raise ToolError(f"{writes} is not a valid path.") from None
        # The tool and the gate might each read these in their own way.
        for path in map(str, _as_list(arguments.get(writes or ""))):
            if path.startswith("~") or ("\\" in path and os.sep == "/"):
                raise ToolError(f"{writes} may not start with ~ or hold a backslash. Give a plain path.")
        return Reach(where, chosen_in, files)

    return reach


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]


class CompactSchema(GenerateJsonSchema):
    """This generator leaves out the titles that only repeat a name, so that a schema spends few tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        generated = super().generate(schema, mode)
        for definition in (generated, *generated.get("$defs", {}).values()):
            definition.pop("title", None)
        return generated


def validated(validate_json: Callable[[bytes], T], data: Any, heading: str) -> T:
    """Validates in JSON mode, where a string may stand for a date or an enum even in a strict type."""
    try:
        return validate_json(dump(data))
    except ValidationError as error:
        problems = [_problem(details) for details in error.errors(include_url=False)]
        if len(problems) > _PROBLEMS_SHOWN:
            problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
        raise ToolError(f"{heading}: {'; '.join(problems)}.") from None


def _problem(details: ErrorDetails) -> str:
    place = shorten(".".join(map(str, details["loc"])), 80) or "the value"
    if details["type"] == "missing":
        return f"{place} is required"
    if details["type"] == "extra_forbidden":
        return f"there is no parameter {place}"
    return f"{place}: {shorten(details['msg'], 200)} (got {shorten(repr(details['input']), 60)})"


def to_result(call: ToolCall, value: Any) -> ToolResult:
    """Turns whatever a tool returns into a result that can be stored and shown to a model."""
    images: list[Image] = []
    text = mask(mend(_text(value, images)))
    if len(text) > MAX_CHARACTERS:
        text = (
            f"{text[:MAX_CHARACTERS]}\n[Cut here: a result may have {MAX_CHARACTERS:,} characters at most.]"
        )
    return ToolResult(call.id, call.name, text, tuple(images))


def to_error(call: ToolCall, error: BaseException | str) -> ToolResult:
    text = (str(error) or "The call was refused.") if isinstance(error, str | ToolError) else summary(error)
    return ToolResult(call.id, call.name, mask(mend(text)), is_error=True)


def _text(value: Any, images: list[Image]) -> str:
    if isinstance(value, str):
        match = _WHOLE_IMAGE.fullmatch(value)
        return (match and _attach_base64(match[1], images)) or value
    if value is None:
        return ""
    if isinstance(value, Image | bytes | bytearray):
        return _leaf(value, images)
    try:
        plain = _without_binary(value, images)
        try:
            text = to_json(plain, bytes_mode="base64", fallback=str).decode()
        except (PydanticSerializationError, UnicodeError):
            text = dump(plain).decode()
    except (TypeError, ValueError, RecursionError):
        return repr(value)  # the tool has run, so the model must hear something
    return _QUOTED_IMAGE.sub(lambda m: f'"{name}"' if (name := _attach_base64(m[1], images)) else m[0], text)


def _without_binary(value: Any, images: list[Image]) -> Any:
    if isinstance(value, dict):
        return {key: _without_binary(item, images) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_binary(item, images) for item in value]
    return _leaf(value, images) if isinstance(value, Image | bytes | bytearray) else value


def _leaf(value: Image | bytes | bytearray, images: list[Image]) -> str:
    if isinstance(value, Image):
        return _attach(value, images)
    content = bytes(value)
    try:
        return _attach(Image.from_bytes(content), images) if image_type(content) else decode(content)
    except (UnicodeError, UsageError):
        return f"[{len(content):,} bytes that are neither text nor an image that fits, in base64] " + (
            base64.b64encode(content).decode()
        )


def _attach_base64(encoded: str, images: list[Image]) -> str | None:
    try:
        content = base64.b64decode(encoded, validate=True)
        whole = content.endswith(_ENDINGS) or int.from_bytes(content[4:8], "little") + 8 == len(content)
        return _attach(Image.from_bytes(content), images) if whole and len(images) < MAX_IMAGES else None
    except ValueError:
        return None


def _attach(image: Image, images: list[Image]) -> str:
    if len(images) == MAX_IMAGES:
        return f"[an image, left out: a result may have {MAX_IMAGES} at most]"
    images.append(image)
    return f"[image {len(images)}]"
