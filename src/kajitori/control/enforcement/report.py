"""This module reports what a packet's run has shown to be true, what it only says, and what it changed."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel

from kajitori.control.packet.spec import PacketSpec
from kajitori.core.events import Event

NOTE = "packet.report"

# What decides how tests and builds run, without being named on their command line.
_HARNESS = re.compile(
    r"(^|/)(conftest\.py|sitecustomize\.py|pytest\.ini|tox\.ini|noxfile\.py|setup\.(cfg|py)|pyproject\.toml"
    r"|package\.json|(GNU)?[Mm]akefile|[Jj]ustfile|Cargo\.toml|build\.rs|mkdocs\.ya?ml|[^/]+\.config\.[^/]+)$"
)
_TEST = re.compile(r"(^|/)((tests?|specs?|__tests__)/|test_[^/]*$)|[._](test|spec)\.[^/.]+$")


class Outcome(BaseModel, frozen=True):
    """An outcome says whether one condition holds. `claimed` has no check, so there is only the model's word for it."""

    text: str
    check: str | None
    status: Literal["verified", "claimed", "failed", "not run"]
    findings: list[str] = []


class PacketReport(BaseModel, frozen=True):
    """The report says what a packet's run verified, changed and sent."""

    conditions: list[Outcome]
    changed: list[str]
    changed_check_files: list[str]
    """A check names or may run these changed files, and its passing says less if the run has rewritten it."""
    changed_outside: list[str]
    """A person, or a tool that does not declare its writes, changed these outside the scope during the run."""
    external_writes: list[dict[str, str]]
    enforced: list[str]
    advice: list[str]
    """The model was told these constraints, and no code holds it to them."""
    diff: str
    not_in_diff: list[str]
    """The diff cannot show these changed files: secret, very large, or outside the scope when the run began."""
    since_fork: bool
    """The run is a fork, so what its base had changed is not counted."""

    @classmethod
    def of(cls, run: Any) -> PacketReport | None:
        """Returns the report as of the last time that the model said it was done. None before that."""
        notes: Mapping[str, Any] = run.notes
        return cls.model_validate(notes[NOTE]) if NOTE in notes else None


def idle_rules(spec: PacketSpec, events: Sequence[Event]) -> dict[str, str]:
    """Returns the rules that name a tool or an argument which the run was not offered, with what it was."""
    tools = {
        tool["name"]: list(tool["parameters"].get("properties", ()))
        for event in events
        if event.kind == "epoch"
        for tool in event.data["tools"]
    }
    idle = {}
    for rule in spec.constraints.rules:
        named = [arguments for name, arguments in tools.items() if fnmatchcase(name, rule.tool)]
        if not named:
            idle[str(rule)] = f"its tools are {', '.join(tools)}."
        elif not any(rule.args.keys() <= set(arguments) for arguments in named):
            idle[str(rule)] = f"the arguments are {', '.join(sorted(set().union(*named))) or 'none'}."
    return idle


def check_files(commands: Iterable[str], changed: Iterable[str]) -> list[str]:
    names: set[str] = set()
    commands = list(commands)
    for word in words_of(commands):
        names |= {posixpath.normpath(word), word.replace(".", "/")}  # the second for `python -m a.b`
    runs_tests = any(re.search("test|spec|jest|tox|nox|make|check|just", command) for command in commands)
    return [
        path
        for path in (changed if commands else ())
        if _HARNESS.search(path)
        or (runs_tests and _TEST.search(path))
        or any(_names(name, path) for name in names)
    ]


def words_of(commands: Iterable[str]) -> list[str]:
    return [word for command in commands for word in re.findall(r"[^\s\"'`;&|<>()=,:]+", command)]


def _names(name: str, path: str) -> bool:
    """Tells whether a word names a path, also after a `cd`, where the name is only the end of the path."""
    ends = (name, f"{name}.py")
    return (
        any(path == end or (path.endswith(f"/{end}") and "." in name) for end in ends)
        or path.startswith(f"{name}/")
        or ("*" in name and fnmatchcase(path, name))
    )
