"""This module describes a tool in about half the tokens of its JSON Schema, since every one takes time to read."""

from __future__ import annotations

import json
from typing import Any

from kajitori.core.model import ToolSpec

_FORMATS = {"date": "YYYY-MM-DD", "time": "hh:mm:ssZ", "date-time": "YYYY-MM-DDThh:mm:ssZ"}
_LIMITS = ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems")


def signature(tool: ToolSpec) -> str:
    root = tool.parameters
    arguments = _shape(root, root, ("#",)) if root.get("properties") or "$ref" in root else "{}"
    description = f', "description": {_json(" ".join(tool.description.split()))}' if tool.description else ""
    return f'{{"name": {_json(tool.name)}{description}, "parameters": {arguments}}}'


def resolve(reference: str, root: dict[str, Any]) -> Any:
    """Returns what a `$ref` within the same schema points at, or None."""
    head, *path = reference.split("/")
    node: Any = root if head == "#" else None
    for key in path:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _shape(schema: Any, root: dict[str, Any], inside: tuple[str, ...]) -> str:
    if not isinstance(schema, dict):
        return "any"
    if isinstance(reference := schema.get("$ref"), str):
        if reference in inside:
            return "object"
        return _shape(resolve(reference, root), root, (*inside, reference))
    if "const" in schema:
        return _json(schema["const"])
    if "enum" in schema:
        return "|".join(map(_json, schema["enum"]))
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return "|".join(_shape(option, root, inside) for option in options)
    if properties := schema.get("properties"):
        required = schema.get("required", ())
        fields = [
            f"{_json(name)}: {_shape(field, root, inside)}{_notes(field, name in required)}"
            for name, field in properties.items()
        ]
        return f"{{{', '.join(fields)}}}"
    if items := schema.get("prefixItems"):
        return f"[{', '.join(_shape(item, root, inside) for item in items)}]"
    if schema.get("items"):
        return f"[{_shape(schema['items'], root, inside)}, ...]"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"{{string: {_shape(values, root, inside)}}}"
    kind = schema.get("type", "any")
    return "|".join(kind) if isinstance(kind, list) else str(kind)


def _notes(field: Any, required: bool) -> str:
    field = field if isinstance(field, dict) else {}
    notes = []
    if not required:
        default = field.get("default")
        notes.append("optional" if default in (None, "") else f"default {_json(default)}")
    for part in (field, *field.get("anyOf", ())):
        if isinstance(part, dict):
            if name := part.get("format"):
                notes.append(_FORMATS.get(name, f"format {name}"))
            notes += [f"{key} {part[key]}" for key in (*_LIMITS, *_SIZES) if key in part]
    if description := field.get("description"):
        notes.append(" ".join(str(description).split()).removesuffix("."))
    return f" ({'; '.join(notes)})" if notes else ""


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
