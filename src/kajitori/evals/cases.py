"""A case says what an agent is asked, and what is checked. Anything wrong with one is found before a run starts."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kajitori.control.packet.problems import nearest, quotable
from kajitori.core.errors import UsageError
from kajitori.core.yaml_reader import Problem, bare
from kajitori.runtime import entry

CHECKS = (
    *("expected", "contains", "contains_any", "not_contains", "schema", "tools", "forbidden_tools"),
    *("max_usd", "max_seconds", "rubric", "faithful", "function"),
)
_OTHER_KEYWORDS = {"minContains", "maxContains", "$dynamicAnchor", "$defs"}  # each resembles another
_OTHER_NAMES = {
    "id": "name 番号",
    "input": "question prompt 入力 質問",
    "expected": "exact equals answer expected_output 期待値 正解",
    "tools": "trajectory",
    "forbidden_tools": "forbidden",
    "max_usd": "cost max_cost",
    "rubric": "judge",
    "faithful": "faithfulness",
    "note": "notes comment remarks description category tags 備考 メモ",
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> Any:
    """From Python, a number may stand for its digits."""
    return str(value) if isinstance(value, int | float) else value


def _typed(value: Any) -> Any:
    """Returns a text as it would be typed with the IME off."""
    return (
        unicodedata.normalize("NFKC", value).strip().lstrip("$").lower() if isinstance(value, str) else value
    )


def _call(value: Any) -> Any:
    """Accepts `search`, `{search: {query: tea}}` or `{name: search, arguments: {query: tea}}`."""
    if isinstance(value, str):
        return {"name": value}
    if isinstance(value, Mapping) and len(value) == 1 and "name" not in value:
        ((name, arguments),) = value.items()
        return {"name": name, "arguments": arguments or {}}
    if isinstance(value, Mapping):
        return {"arguments" if key == "args" else key: each for key, each in value.items()}
    return value


def _calls(value: Any) -> Any:
    """`search, fetch` is two names."""
    if not isinstance(value, str):
        return _listed(value)
    return [name.strip() for name in re.split("[\n,，、]", value) if name.strip()] or [value]


def _tool_name(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).strip()
    if re.search(r"[\s,、(){}]", name):
        raise ValueError("That is no tool's name. Write a list, as in [search, {refund: {order: 7}}]")
    return name


def _schema(value: Any) -> Any:
    import jsonschema  # type: ignore[import-untyped]

    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if not isinstance(value, dict):
        raise ValueError("Write a JSON Schema, such as {type: object, required: [total]}")
    dialect = jsonschema.validators.validator_for(value, jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(value)
    except jsonschema.SchemaError as error:
        raise ValueError(f"This is no JSON Schema: {error.message[:200]}") from None
    if not value.keys() & dialect.VALIDATORS.keys():
        raise ValueError(
            "Any answer would fit this. Write a JSON Schema, such as {type: object, required: [total]}"
        )
    for key in value.keys() - dialect.VALIDATORS.keys() - _OTHER_KEYWORDS:
        if close := nearest(str(key), dialect.VALIDATORS, 0.8):
            raise ValueError(f"JSON Schema would ignore {key!r:.40}. Write {close}")
    # Both keywords say nothing of a value that is no object, so `42` would fit {required: [total]}.
    return {"type": "object", **value} if value.keys() & {"required", "properties"} else value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("It is empty")
    return text


_Text = Annotated[str, BeforeValidator(_text), AfterValidator(_not_blank)]
_Texts = Annotated[list[_Text], BeforeValidator(_listed)]
_Limit = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_typed)]


class Call(BaseModel, frozen=True, extra="forbid"):
    """A tool call matches this if it fits the glob `name` and has these arguments, whatever others it has."""

    name: Annotated[_Text, AfterValidator(_tool_name)]
    arguments: dict[str, Any] = {}


_Calls = Annotated[list[Annotated[Call, BeforeValidator(_call)]], BeforeValidator(_calls)]


class Case(BaseModel):
    """A case is an input with its checks. `place` is where it was written, for messages."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    place: str
    id: Annotated[_Text, Field(max_length=200)]
    note: Any = None
    input: Any = None
    packet: Path | dict[str, Any] | None = None
    dir: Path | None = None
    run: _Text | None = None

    expected: Any = None
    contains: _Texts = []
    contains_any: _Texts = []
    not_contains: _Texts = []
    json_schema: Annotated[Any, AfterValidator(_schema)] = Field(None, alias="schema")
    tools: _Calls | None = None
    tool_order: Annotated[Literal["ordered", "any", "exact"], BeforeValidator(_typed)] = "ordered"
    forbidden_tools: _Calls = []
    max_usd: _Limit | None = None
    max_seconds: _Limit | None = None
    rubric: Annotated[_Text, Field(max_length=10_000)] | None = None
    faithful: Annotated[bool, BeforeValidator(_typed)] = False
    function: list[Callable[..., Any]] = []

    @property
    def has_checks(self) -> bool:
        limits = (self.expected, self.json_schema, self.tools, self.max_usd, self.max_seconds)
        lists = (self.contains, self.contains_any, self.not_contains, self.forbidden_tools, self.function)
        return self.needs_judge or any(lists) or any(each is not None for each in limits)

    @property
    def needs_judge(self) -> bool:
        return bool(self.rubric or self.faithful)


FIELDS = tuple(field.alias or name for name, field in Case.model_fields.items() if name != "place")
SPELLINGS = {bare(other): name for name in FIELDS for other in (name, *_OTHER_NAMES.get(name, "").split())}


def field_named(name: str) -> str:
    """Raises `Problem`."""
    if found := SPELLINGS.get(bare(name)):
        return found
    close = nearest(name, FIELDS, 0.6)
    fix = f"Did you mean {close}?" if close else f"The fields are {', '.join(FIELDS)}."
    raise Problem(f"There is no field {quotable(name)!r}.", fix, place=(name,))


def spelled(fields: Any) -> dict[str, Any]:
    """Returns the fields that are not empty, under their own names. Raises `Problem`."""
    if not isinstance(fields, Mapping):
        raise Problem("A case is a set of fields.", "Write one as {input: What is 2+2?, expected: 4}.")
    found: dict[str, Any] = {}
    for given, value in fields.items():
        if (name := field_named(str(given))) in found and name != "note":
            raise Problem(f"{name} is given twice.", "Keep one.", place=(given,))
        if value is not None:
            found[name] = value
    return found


def case_of(fields: Any, defaults: Mapping[str, Any], place: str, folder: Path) -> Case:
    """Paths are from `folder`. Raises `Problem`, whose place is the field."""
    data = {**defaults, **spelled(fields)}
    if len(data.keys() & {"input", "packet", "run"}) != 1:
        raise Problem("A case needs exactly one of input, packet and run.", "Say what the agent is asked.")
    asked = data.get("input", data.get("packet"))
    if "id" not in data:
        data["id"] = data.get("run") or (asked if isinstance(data.get("packet"), str) else digest(asked)[:8])
    for name in ("packet", "dir"):
        if isinstance(data.get(name), str | Path):
            data[name] = (folder / Path(data[name]).expanduser()).absolute()
    data["function"] = [_function(each, folder) for each in _listed(data.get("function", []))]
    try:
        case = Case.model_validate({**data, "place": place})
    except ValidationError as error:
        first = error.errors()[0]
        name, cause = str(first["loc"][0]), first["msg"].removeprefix("Value error, ").rstrip(".")
        written = next((key for key in fields if SPELLINGS[bare(str(key))] == name), name)
        raise Problem(f"{name}: {cause}.", "", place=(written,)) from None
    if not case.has_checks and case.packet is None:
        raise Problem("This case checks nothing, so it could not fail.", f"Add one of {', '.join(CHECKS)}.")
    return case


def digest(*parts: Any) -> str:
    return blake2b(json.dumps(parts, default=str).encode(), digest_size=16).hexdigest()


def _function(given: Any, folder: Path) -> Any:
    if not isinstance(given, str):
        return given
    source, _, name = given.strip().rpartition(":")
    try:
        if not source:
            raise UsageError("Write it as file.py:name.")
        if source.endswith(".py") and not (folder / source).is_file():
            raise UsageError(f"There is no file {folder / source}.")
        found = _module(str(folder / source) if source.endswith(".py") else source).get(name)
        if not callable(found):
            raise UsageError(f"{source} has no function {name}.")
    except UsageError as error:
        raise Problem(f"function: {error}", "", place=("function",)) from None
    return found


_module = functools.cache(entry.load_module)  # once, however many cases name it
