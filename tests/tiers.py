"""This module decides which tests are `slow`. The others are the quick tier, `pytest -m "not slow"`.

A test is slow if it says so, uses the embedded model or a data set, needs a server, or starts another Python. The last
two are read from the names in its code, and in that of the fixtures and helpers under `tests/` that it leads to.
"""

import functools
import inspect
from types import CodeType, ModuleType

import pytest

_servers = set()
_quick_test = None


def server(helper):
    """Declares that a helper starts or finds a server or a browser, which a quick test must do without."""

    @functools.wraps(helper)
    def guarded(*args, **kwargs):
        if _quick_test:
            pytest.fail(
                f"{_quick_test} is in the quick tier, and asks for {helper.__name__}. Mark it `slow`."
            )
        return helper(*args, **kwargs)

    _servers.add(guarded)
    return guarded


def begin(item):
    global _quick_test
    _quick_test = None if item.get_closest_marker("slow") else item.name


def is_slow(item, store):
    if store == "postgres" or item.get_closest_marker("local_model") or "data" in item.fixturenames:
        return True
    fixtures = [each[-1].func for each in item._fixtureinfo.name2fixturedefs.values()]
    needs = set().union(*map(_needs, [item.function, *fixtures]))
    return "server" in needs or ("python" in needs and not item.get_closest_marker("quick"))


@functools.cache
def _needs(start):
    found, seen, waiting = set(), set(), [start]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or not callable(value):
            continue
        seen.add(id(value))
        if inspect.isfunction(value) and value in _servers:
            found.add("server")
        elif inspect.isclass(value) and _is_ours(value.__module__):
            waiting += [*vars(value).values(), *value.__bases__]
        elif inspect.isfunction(value) and _is_ours(value.__module__):
            value = inspect.unwrap(value)
            names = _names(value.__code__)
            if {"sys", "executable"} <= names:
                found.add("python")
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [each for each in used if isinstance(each, ModuleType) and _is_ours(each.__name__)]
            waiting += [*used, *(vars(module).get(name) for module in modules for name in names)]
    return found


def _names(code):
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _is_ours(module):
    return str(module).startswith(("tests.", "benchmarks."))
