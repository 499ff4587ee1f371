"""This module adapts a tool's JSON Schema to what a provider accepts. Arguments are still validated by the original."""

from __future__ import annotations

from typing import Any

from kajitori.core.text import dump

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_SCHEMA_VALUES = ("items", "prefixItems", "additionalProperties", *_UNIONS)
_PLAIN_KEYS = (
    "description",
    "minimum",
    "maximum",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "pattern",
)
_TOLD_KEYS = (
    "enum",
    "format",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "uniqueItems",
    "default",
)
_MAX_INLINED = 500  # types that each use the next one twice would otherwise double at every level


def standard(schema: Schema) -> Schema:
    """Adapts a schema to OpenAI and Anthropic: one object with `properties` at the top, and `items` on every array."""
    top = _merged(schema, schema)
    options = [_merged(option, schema) for key in ("anyOf", "oneOf") for option in top.pop(key, ())]
    properties = dict(top.get("properties") or {})
    for option in options:
        for name, value in option.get("properties", {}).items():
            known = properties.setdefault(name, value)
            if known != value:
                properties[name] = {"anyOf": [known, value]}
    top.pop("$schema", None)
    adapted: Schema = _with_items({**top, "type": "object", "properties": properties})
    return adapted


def _with_items(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_items(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = node | {key: _with_items(node[key]) for key in _SCHEMA_VALUES if key in node}
    for key in _SCHEMA_MAPS:
        if isinstance(node.get(key), dict):
            node[key] = {name: _with_items(value) for name, value in node[key].items()}
    if "array" in _types(node):
        node.setdefault("items", {})
    return node


def _types(node: Schema) -> list[str]:
    kind = node.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def _target(reference: str, root: Schema) -> Schema:
    node: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def _merged(node: Any, root: Schema, depth: int = 0) -> Schema:
    """Returns the node with its own `$ref` and `allOf` folded in."""
    if not isinstance(node, dict) or depth > 8:
        return {}
    pieces = [_target(node["$ref"], root)] if "$ref" in node else []
    own = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
    merged: Schema = {}
    for piece in (*[_merged(piece, root, depth + 1) for piece in (*pieces, *node.get("allOf", ()))], own):
        both = {}
        if "properties" in merged and "properties" in piece:
            both["properties"] = merged["properties"] | piece["properties"]
        if "required" in merged and "required" in piece:
            both["required"] = list(dict.fromkeys(merged["required"] + piece["required"]))
        merged |= piece | both
    return merged


def plain(schema: Schema) -> Schema:
    """Adapts a schema to Gemini and Ollama: the OpenAPI subset, with references inlined and the rest put in words."""
    return _Inliner(schema).node(standard(schema), ())


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._left = _MAX_INLINED

    def node(self, source: Any, inside: tuple[str, ...]) -> Schema:
        if not isinstance(source, dict):
            return {}
        references = [
            p["$ref"] for p in (source, *source.get("allOf", ())) if isinstance(p, dict) and "$ref" in p
        ]
        self._left -= len(references)
        if references and (self._left < 0 or references[0] in inside):
            return {"type": "object", "description": f"A {references[0].rpartition('/')[2]}, as above."}
        inside = (*inside, *references)
        node = _merged(source, self._root)
        types = _types(node)
        options = node.pop("anyOf", None) or node.pop("oneOf", None)
        if not options and len(types) > 1:
            options = [{**node, "type": kind, "description": ""} for kind in types]
        if not options:
            return self._single(node, inside)
        real = [self.node(option, inside) for option in options if _types(option or {}) != ["null"]]
        joined: Schema = real[0] if len(real) == 1 else {"anyOf": real}
        if len(real) < len(options):
            joined["nullable"] = True
        if node.get("description"):
            joined["description"] = node["description"]
        return joined

    def _single(self, node: Schema, inside: tuple[str, ...]) -> Schema:
        if "const" in node:
            node["enum"] = [node["const"]]
        result = {key: node[key] for key in _PLAIN_KEYS if node.get(key, "") != ""}
        if kinds := _types(node):
            result["type"] = kinds[0]
        if node.get("enum") and all(isinstance(value, str) for value in node["enum"]):
            result |= {"type": "string", "enum": node.pop("enum")}
        if properties := node.get("properties"):
            result["properties"] = {name: self.node(value, inside) for name, value in properties.items()}
            if required := [name for name in node.get("required", ()) if name in properties]:
                result["required"] = required
        if kinds == ["array"]:
            items = node.get("prefixItems") or node.get("items") or {}
            result["items"] = self.node({"anyOf": items} if isinstance(items, list) else items, inside)
        told = [f"{key}: {dump(node[key]).decode()}" for key in _TOLD_KEYS if node.get(key) is not None]
        if told:
            result["description"] = f"{result.get('description', '')} ({', '.join(told)})".strip()
        return result
