"""Checks arguments against a schema that a stranger wrote: nothing is fetched, and no check runs away."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from kajitori.core.errors import ToolError
from kajitori.core.text import shorten

_MAX_REFERENCES = 20_000
_SHOWN = 5


def check_arguments(tool: str, schema: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Checks the arguments against the schema, and raises `ToolError`.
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
        if (
            isinstance(value, str)
            and (linear := _linear_time_matcher(regex))
            and not linear.isinstance_python(value)
        ):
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
