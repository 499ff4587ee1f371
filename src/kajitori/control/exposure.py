"""This module warns of an agent that has private data, untrusted input and a way out that nothing guards."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from kajitori.control.gate import Gate
from kajitori.control.rules import Rule
from kajitori.core.capability import Capability
from kajitori.core.labels import Label
from kajitori.core.tools import Tool

T = TypeVar("T")


class ExposureWarning(UserWarning):
    """Text that an outsider wrote could have this agent send private data to them."""


def warn_of_exposure(
    name: str, gate: Gate, tools: Sequence[Tool[..., Any]], use: Sequence[Capability]
) -> None:
    """Warns if an allow rule opens a way out. By default the flow rule guards them all."""
    if not gate.allow_rules:
        return
    offered = [*tools, *held_by(use, Tool)]
    labels = held_by(use, Label)
    labels += [label for tool in offered for label in (tool.label, tool.origin) if label]
    private = next((label for label in labels if label.is_private), None)
    untrusted = next((label for label in labels if label.trust == "untrusted"), None)
    if not (private and untrusted):
        return
    for tool in offered:
        if any(
            rule.names(tool.name, tool.effect) and not _is_narrow(rule)
            for rule in (*gate.ask_rules, *gate.deny_rules)
        ):
            continue
        for rule in gate.allow_rules:
            if _lets_data_out(rule, tool):
                message = (
                    f"Agent {name} reads private data ({private.source}) and untrusted input "
                    f"({untrusted.source}), and the rule 'allow {rule}' lets {tool.name} carry data out with no "
                    "approval. Name the destinations, as in Rule(tool, destination='*@example.com'), or read the "
                    "untrusted input through quarantined()."
                )
                warnings.warn(message, ExposureWarning, stacklevel=3)
                return


def _lets_data_out(rule: Rule, tool: Tool[..., Any]) -> bool:
    if not rule.names(tool.name, tool.effect) or _is_narrow(rule):
        return False
    return tool.destination is not None and (
        "{" not in tool.destination or bool(rule.destination or rule.args)
    )


def _is_narrow(rule: Rule) -> bool:
    patterns = [str(pattern) for pattern in (rule.destination, *rule.args.values()) if pattern is not None]
    return any(pattern.rpartition("://")[2].strip("*@./:") for pattern in patterns)


def held_by(use: Sequence[Capability], kind: type[T]) -> list[T]:
    """Returns the objects of this type that the capabilities keep in attributes, since their `tools` needs a run."""
    values = [value for capability in use for value in getattr(capability, "__dict__", {}).values()]
    held = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return [each for each in held if isinstance(each, kind)]
