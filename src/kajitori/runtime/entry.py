"""An entry point says where an agent is defined, so that another process can find it again and resume its run."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from kajitori.core.errors import UsageError

_loading: ContextVar[str | None] = ContextVar("kajitori_loading", default=None)


def defining_module() -> list[dict[str, Any]]:
    """Returns the globals of the nearest caller outside this package and, if that is a factory, of those that called
    it.
    """
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001 (it is documented)
    namespaces: dict[int, dict[str, Any]] = {}
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(
            ("kajitori.agent.", "kajitori.runtime.", "typing")
        ):
            namespaces[id(frame.f_globals)] = frame.f_globals
            if frame.f_code.co_name == "<module>":
                break
        frame = frame.f_back
    return list(namespaces.values())


def locate(program: object, namespaces: list[dict[str, Any]]) -> str | None:
    """Returns `file.py:name` or `package.module:name`, if the object is a global of a module that had it made."""
    for namespace in namespaces:
        name = next((name for name, value in list(namespace.items()) if value is program), None)
        spec, file = namespace.get("__spec__"), namespace.get("__file__")
        if name is not None and str(file).endswith(".py"):
            return f"{spec.name if spec and spec.parent else Path(str(file)).absolute()}:{name}"
    return None


def refuse_while_loading() -> None:
    if source := _loading.get():
        raise UsageError(
            f"{source} starts a run as soon as it is imported, which would repeat that run's effects. "
            'Move those lines under `if __name__ == "__main__":`.'
        )


def load_module(source: str) -> dict[str, Any]:
    """Returns the globals of a file or a module. Errors in the user's own code keep their traceback."""
    with _guarded(source):
        if source.endswith(".py"):
            return vars(_import_file(Path(source).expanduser().absolute()))
        if not all(part.isidentifier() for part in source.split(".")):
            raise UsageError(f"{source!r} is neither a .py file nor a module. Write it as file.py:name.")
        if "" not in sys.path:
            sys.path.insert(0, "")
        try:
            return vars(importlib.import_module(source))
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise UsageError(f"There is no module {source}. For a file, write file.py:name.") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Name the agent with --agent file.py:name.")
    loaded = sys.modules.get(path.stem)
    if loaded and getattr(loaded, "__file__", None) == str(path):
        return loaded
    # A file called email.py must not take the place of the standard library's.
    name = f"_{path.stem}" if loaded or path.stem in sys.stdlib_module_names else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _guarded(source: str) -> Iterator[None]:
    token = _loading.set(source)
    try:
        yield
    finally:
        _loading.reset(token)
