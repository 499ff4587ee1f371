"""This module gives signatures as the source spells them, since `inspect` differs between versions of Python."""

import ast
import functools
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from kajitori import Tool, Workflow

Function = ast.FunctionDef | ast.AsyncFunctionDef


def definition(value: Any) -> ast.Module | ast.ClassDef | Function | None:
    """Returns the node that defines it: the last of a function's overloads, or None for plain data."""
    if inspect.ismodule(value):
        return _source(value)
    if isinstance(value, Tool | Workflow):
        value = value.function
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return None
    top = _source(sys.modules[value.__module__]).body
    at_run_time = [inner for node in top if isinstance(node, ast.If) for inner in node.orelse]
    body = [*top, *(node for node in at_run_time if isinstance(node, ast.ClassDef))]  # as `Event` is
    found = [
        node for node in body if isinstance(node, ast.ClassDef | Function) and node.name == value.__name__
    ]
    return found[-1] if found else None


def signature(name: str, value: Any) -> str:
    node = definition(value)
    if isinstance(node, ast.ClassDef):
        return f"class {name}({_constructor(value)})".removesuffix("()")
    if not isinstance(node, Function):
        return name
    kind = "@tool " if isinstance(value, Tool) else "@workflow " if isinstance(value, Workflow) else ""
    kind = kind or ("async " if isinstance(node, ast.AsyncFunctionDef) else "")
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"{kind}{name}({ast.unparse(node.args)}){returns}"


def _constructor(cls: type) -> str:
    """Returns the parameters of the nearest `__init__` of ours, or else the fields."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kajitori.")]
    bodies = [node.body for node in map(definition, ours) if node]
    for body in bodies:
        if inits := [node for node in body if isinstance(node, Function) and node.name == "__init__"]:
            return ast.unparse(inits[-1].args).partition(", ")[2]  # without self
    names = getattr(cls, "model_fields", None) or getattr(cls, "__dataclass_fields__", None)
    names = names or getattr(cls, "_fields", ())
    fields = {
        ast.unparse(node.target): _field(node)
        for body in reversed(bodies)
        for node in body
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
    }
    return ", ".join(text for name, text in fields.items() if name in names and not name.startswith("_"))


def _field(node: ast.AnnAssign) -> str:
    default = ast.unparse(node.value) if node.value else ""
    if isinstance(call := node.value, ast.Call) and ast.unparse(call.func) in ("field", "Field"):
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        value = call.args[0] if call.args else given.get("default")
        default = ast.unparse(value) if value else "..." if "default_factory" in given else ""
    return f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}" + (f"={default}" if default else "")


@functools.cache
def _source(module: ModuleType) -> ast.Module:
    return ast.parse(Path(module.__file__).read_text(encoding="utf-8"))
