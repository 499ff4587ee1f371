"""This module defines the LLGuidance grammar of a reply: text, calls with valid arguments, or one then the other."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from kajitori.core.model import ToolChoice, ToolSpec
from kajitori.models.local.chatml import CLOSE_CALL, OPEN_CALL, as_json, resolve

# The spacing of `json.dumps`, so that a call is written back into the next prompt as it was generated.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
_KEPT = {"type", "enum", "const", "required", "minLength", "maxLength", "minItems", "maxItems"}
_KEPT |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BEYOND_AUTOMATA = re.compile(r"\(\?<?[=!]|\\[bBZ1-9]")

# Left alone, the model often echoes the tool list, or writes a call bare or fenced. So text has none of the
# prompt's tags, does not open with a fence, and starts no line with a JSON object until a fence has come.
_TEXT = (
    r"TEXT: /[^<{`\s](?s:.*)/"
    r" & ~/(?s:.*)<\/?(tools>|tool_call|tool_response|think>)(?s:.*)/"
    r" & ~/[^`]*\n\{(?s:.*)/"
)


def grammar(tools: Sequence[ToolSpec], choice: ToolChoice, loose: bool = False) -> str:
    """Returns the grammar of a reply. With `loose`, arguments are any JSON object."""
    if choice == "none":
        return "%llguidance {}\nstart: TEXT\n" + _TEXT
    rules = ["%llguidance {}"]
    if choice == "required":
        # Such as a typed answer. Allowed to, the model gives it over and over until its tokens run out.
        rules.append(f'start: "{OPEN_CALL}" {"call" if len(tools) == 1 else "calls"}')
    else:
        rules += ["start: TEXT | opening calls", f'opening[lazy]: TEXT? "{OPEN_CALL}"', _TEXT]
    rules += [
        f'calls: call ("\\n{OPEN_CALL}" call)*',
        f'call: "\\n{{\\"name\\": " tool "}}\\n{CLOSE_CALL}"',
        "tool: " + " | ".join(f"tool{index}" for index in range(len(tools))),
    ]
    for index, tool in enumerate(tools):
        schema = {} if loose else _enforceable(tool.parameters, tool.parameters)
        if not loose and not tool.parameters.keys() & {"properties", "additionalProperties", "$ref", "anyOf"}:
            schema["additionalProperties"] = False
        schema |= {"type": "object", "x-guidance": _STYLE}
        head = as_json(as_json(tool.name) + ', "arguments": ')
        rules += [f"tool{index}: {head} arguments{index}", f"arguments{index}: %json {as_json(schema)}"]
    return "\n".join(rules)


def _enforceable(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a schema that a grammar can hold. The tool's own validation sees to the rest."""
    if not isinstance(schema, dict):
        return {}
    kept = {key: value for key, value in schema.items() if key in _KEPT}
    if isinstance(schema.get("$ref"), str) and resolve(schema["$ref"], root) is not None:
        kept["$ref"] = schema["$ref"]
    if schema.get("format") in _FORMATS:
        kept["format"] = schema["format"]
    if "pattern" in schema and not _BEYOND_AUTOMATA.search(schema["pattern"]):
        kept["pattern"] = schema["pattern"]
    for key in ("properties", "$defs", "definitions"):
        if key in schema:
            kept[key] = {name: _enforceable(child, root) for name, child in schema[key].items()}
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        if key in schema:
            kept["anyOf" if key == "oneOf" else key] = [_enforceable(child, root) for child in schema[key]]
    if "items" in schema:
        kept["items"] = _enforceable(schema["items"], root)
    # JSON Schema allows unlisted keys unless told otherwise, and a small model would invent some.
    extra = schema.get("additionalProperties", "properties" not in schema or "patternProperties" in schema)
    if extra is not True:
        kept["additionalProperties"] = extra is not False and _enforceable(extra, root)
    return kept
