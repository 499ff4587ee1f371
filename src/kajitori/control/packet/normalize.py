"""This module brings the many ways in which people write a packet to the one shape that `PacketSpec` has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from os import PathLike, fspath
from typing import Any

from pydantic import BaseModel

from kajitori.control.packet.problems import UnknownName, dotted, nearest, quotable
from kajitori.core.text import mend
from kajitori.core.yaml_reader import Place, Problem, SizeLimit, bare

WRAPPER = "run_input_packet"
MAX_MEMORY_ENTRIES = 500
TOP = (
    *("run_id", "goal", "scope", "constraints", "current_state", "domain_facts", "evidence", "memory"),
    *("mcp_context", "customer_context", "context_lint", "tool_results", "recent_tool_results"),
)
_LABEL = ("trust_level", "sensitivity")
_USES = ("allowed_use", "forbidden_use")
_EVIDENCE = ("source", "observed_at", "implication", *_LABEL), ("relevant_lines", "ruled_out", *_USES)
_MCP = ("server_id", "owner", "resource", "freshness", *_LABEL), _USES
_RULE = ("tool", "args", "destination", "then")
_RESTRICTING = {
    "constraints": "the top of the packet",
    "never": "memory or constraints",
    "out_of_scope": "scope",
    **dict.fromkeys(("approval", "rules"), "constraints"),
    **dict.fromkeys(("forbidden_use", "sensitivity"), "an entry of evidence or mcp_context"),
}
_CUSTOMER = ("customer_ref", "plan", "region")
_CLEAN = (["false"], ["no"], ["none"], ["clean"], ["なし"])
_MAX_NOTICES = 200


def plain(data: Any) -> Any:
    """Returns a Python object as the YAML reader would have given it, within the same limits."""
    budget = SizeLimit()

    def convert(value: Any, place: Place) -> Any:
        budget.spend(1, len(value) if isinstance(value, str) else 0, len(place))
        if isinstance(value, BaseModel):
            value = dict(value)
        if isinstance(value, Mapping):
            return {mend(str(key)): convert(each, (*place, str(key))) for key, each in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = value if isinstance(value, list | tuple) else sorted(value, key=str)
            return [convert(each, (*place, index)) for index, each in enumerate(items)]
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, date):
            return value.isoformat()
        if isinstance(value, str | int | float | PathLike):
            return mend(str(fspath(value) if isinstance(value, PathLike) else value))
        if value is not None:
            raise Problem(f"{dotted(place)} is a {type(value).__name__}.", "Give text, a list or a mapping.")
        return None

    return convert(data, ())


def unwrap(data: Any) -> dict[str, Any]:
    """Returns the packet's fields, whether they are under the wrapper, beside it, or both."""
    if not isinstance(data, dict | None):
        raise Problem(
            "A packet is a mapping of fields.", "Start with `goal:`, or run `kajitori packet init`."
        )
    fields = dict(data or {})
    for key in [key for key in fields if bare(key) == bare(WRAPPER)]:
        inner = fields.pop(key) or {}
        if not isinstance(inner, dict):
            raise Problem(f"{WRAPPER} is a mapping of fields.", "Indent `goal:` and the rest below it.")
        for name in inner.keys() & fields.keys():
            message = f"{quotable(name)} is both inside {WRAPPER} and beside it."
            raise Problem(message, "Keep one of them.", place=(name,))
        fields |= inner
    return fields


def sentence(value: Any) -> str:
    """Returns any value as text. YAML takes `- Note: keep it short` for a mapping, which its author did not mean."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {sentence(each)}".strip() for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(filter(None, map(sentence, value)))
    return (value or "").strip()


def sentences(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [{key: each} for key, each in value.items()]
    return list(filter(None, map(sentence, value if isinstance(value, list) else [value])))


def members(value: Any, place: Place) -> Iterator[tuple[Any, Place]]:
    """Yields the entries of a list, or the one that stands in for a list."""
    if isinstance(value, list):
        yield from ((each, (*place, index)) for index, each in enumerate(value) if each)
    elif value:
        yield value, place


class Shaper:
    """A shaper collects the unknown names in `notices`, and where each entry of a list was written in `origins`."""

    def __init__(self) -> None:
        self.notices: list[UnknownName] = []
        self.origins: dict[str, list[Place]] = {"evidence": [], "mcp_context": []}

    def packet(self, data: dict[str, Any]) -> dict[str, Any]:
        top = self.fields(data, (), TOP)
        scope = ("allowed_paths", "scratch_paths", "out_of_scope")
        state = self.record(
            top.get("current_state"), ("current_state",), ("branch", "base", "last_error"), ("dirty", "files")
        )
        if [each.lower() for each in state["dirty"]] in _CLEAN:
            state["dirty"] = []
        return {
            "run_id": sentence(top.get("run_id")) or None,
            "goal": self.goal(top.get("goal")),
            "scope": self.record(top.get("scope"), ("scope",), (), scope),
            "constraints": self.constraints(top.get("constraints")),
            "current_state": state,
            "domain_facts": sentences(top.get("domain_facts")),
            "evidence": list(self.evidence(top.get("evidence"), ("evidence",))),
            "memory": self.memory(top.get("memory")),
            "mcp_context": list(self.servers(top.get("mcp_context"))),
            "customer_context": self.customer(top.get("customer_context")),
            "context_lint": self.record(
                top.get("context_lint"), ("context_lint",), (), ("fail_if", "warn_if")
            ),
            "tool_results": sentences(top.get("tool_results")) + sentences(top.get("recent_tool_results")),
        }

    def notice(self, place: Place, key: str, known: Iterable[str], cutoff: float = 0.0) -> None:
        if len(self.notices) < _MAX_NOTICES and (near := nearest(key, known, cutoff)):
            self.notices.append(UnknownName((*place, key), key, near))

    def fields(self, value: Any, place: Place, known: tuple[str, ...]) -> dict[str, Any]:
        """Returns the known fields of a mapping, under their proper spelling."""
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):  # a dash on each field
            pairs = [pair for each in value for pair in each.items()]
        elif isinstance(value, dict | None):
            pairs = list((value or {}).items())
        else:
            fix = f"Write its fields below it, each with a space after the colon: {', '.join(known)}."
            raise Problem(f"{dotted(place)} is a mapping of fields.", fix, place=place)
        spellings = {bare(name): name for name in known}
        found: dict[str, Any] = {}
        for key, each in pairs:
            name = spellings.get(bare(key))
            if name is None:
                self.notice(place, key, (*known, *_elsewhere(key, place)))
                name = _restriction(key, known, place) if each else None
            if name is None:
                continue
            if name in found:
                raise Problem(f"{name} is given twice.", "Join the two into one.", place=(*place, key))
            found[name] = each
        return found

    def record(
        self, value: Any, place: Place, texts: tuple[str, ...], lists: tuple[str, ...]
    ) -> dict[str, Any]:
        found = self.fields(value, place, (*texts, *lists))
        record: dict[str, Any] = {name: sentence(found.get(name)) or None for name in texts}
        return record | {name: sentences(found.get(name)) for name in lists}

    def goal(self, value: Any) -> dict[str, Any]:
        is_text_list = isinstance(value, list) and not any(isinstance(each, dict) for each in value)
        if isinstance(value, str) or is_text_list:
            value = {"outcome": value}
        found = self.fields(value, ("goal",), ("outcome", "done_when"))
        conditions = [
            self.condition(*each) for each in members(found.get("done_when"), ("goal", "done_when"))
        ]
        return {"outcome": sentence(found.get("outcome")), "done_when": [c for c in conditions if c["text"]]}

    def condition(self, value: Any, place: Place) -> dict[str, Any]:
        if not (isinstance(value, dict) and any(nearest(key, ("text", "check"), 0.85) for key in value)):
            return {"text": sentence(value), "check": None}
        found = self.fields(value, place, ("text", "check"))
        if not isinstance(check := found.get("check"), str | None):
            fix = "Write one command line, in quotes; join several with &&."
            raise Problem("check is not a command line.", fix, place=(*place, "check"))
        return {"text": sentence(found.get("text")) or sentence(check), "check": sentence(check) or None}

    def constraints(self, value: Any) -> dict[str, Any]:
        shaped: dict[str, Any] = {"approval": [], "content": [], "other": {}, "rules": []}
        groups = dict(value) if isinstance(value, dict) else {"content": value}
        nested = groups.pop("other") if isinstance(groups.get("other"), dict) else {}
        for key, group in (*nested.items(), *groups.items()):
            name, place = bare(key), ("constraints", key) if isinstance(value, dict) else ("constraints",)
            if name not in ("approval", "content", "rules"):
                self.notice(("constraints",), key, ("approval", "content", "rules"), 0.75)
            for each, where in members(group, place):
                if isinstance(each, dict) and (name == "rules" or {"tool", "then"} <= set(map(bare, each))):
                    shaped["rules"].append(_rule(each, where))
                elif name in ("approval", "content"):
                    shaped[name] += sentences(each)
                elif texts := sentences(each):
                    shaped["other"].setdefault("prohibitions" if name == "rules" else key, []).extend(texts)
        return shaped

    def evidence(self, value: Any, place: Place) -> Iterator[dict[str, Any]]:
        for each, where in members(value, place):
            entry = dict(each) if isinstance(each, dict) else {"source": each}
            for key in [key for key in entry if bare(key) == "primarysources"]:
                yield from self.evidence(entry.pop(key), (*where, key))
            known = set(map(bare, sum(_EVIDENCE, ())))
            if len(entry) == 1 and isinstance(where[-1], int) and not known & set(map(bare, entry)):
                entry = {"source": entry}  # a name with a colon in it
            record = self.record(entry, where, *_EVIDENCE)
            if any(record.values()):
                self.origins["evidence"].append(where)
                yield record | {"source": record["source"] or ""}

    def memory(self, value: Any) -> dict[str, Any]:
        classes = value if isinstance(value, dict) else {"always": value}
        record = self.record(classes, ("memory",), (), ("always", "if_needed", "never"))
        for name, entries in record.items():
            if len(entries) > MAX_MEMORY_ENTRIES:
                message = f"memory.{name} has over {MAX_MEMORY_ENTRIES} entries."
                raise Problem(message, "Keep only what this run needs.", place=("memory", name))
        return record

    def servers(self, value: Any) -> Iterator[dict[str, Any]]:
        for each, where in members(value, ("mcp_context",)):
            record = self.record({"server_id": each} if isinstance(each, str) else each, where, *_MCP)
            if any(record.values()):
                self.origins["mcp_context"].append(where)
                yield record | {"server_id": record["server_id"] or ""}

    def customer(self, value: Any) -> dict[str, Any]:
        """Reads `customer_context`. Each business has its own fields here, so only a near miss of ours is warned of."""
        if not isinstance(value, dict):
            return {"about": value} if value else {}
        for key in value:
            if key not in _CUSTOMER:
                self.notice(("customer_context",), key, _CUSTOMER, 0.85)
        return value


def _restriction(key: str, known: tuple[str, ...], place: Place) -> str | None:
    """Returns the restricting field that an unknown name is meant for. To ignore it would drop the restriction."""
    name = nearest(key, _RESTRICTING, 0.85)
    if name and name not in known:
        fix = f"Move it under {_RESTRICTING[name]}."
        raise Problem(f"{name} has no effect in {dotted(place)}.", fix, place=(*place, key))
    return name


def _elsewhere(key: str, place: Place) -> list[str]:
    """Returns names that are known, though not here: the field may only be indented wrongly."""
    homes = {"goal": ("outcome", "done_when"), "scope": ("allowed_paths", "scratch_paths", "out_of_scope")}
    paths = [f"{home}.{name}" for home, names in homes.items() for name in names if place != (home,)]
    misplaced = [path for path in paths if bare(path.partition(".")[2]) == bare(key)]
    return misplaced + ([WRAPPER] if not place else ["primary_sources"] if place == ("evidence",) else [])


def _rule(value: dict[str, Any], place: Place) -> dict[str, Any]:
    """Reads a rule strictly: a field that was ignored would widen the rule or drop it."""
    rule = {bare(key): each for key, each in value.items()}
    for key in value:
        if bare(key) not in _RULE:
            fix = f"Did you mean {nearest(key, _RULE)}? A rule has {', '.join(_RULE)}."
            raise Problem(f"A rule has no field {quotable(key)}.", fix, place=(*place, key))
    if len(rule) < len(value):
        raise Problem("A rule gives a field twice.", "Keep one of them.", place=place)
    then, arguments = sentence(rule.get("then")).lower(), rule.get("args") or {}
    if then not in ("allow", "ask", "deny"):
        raise Problem("A rule needs a verdict.", "Set `then` to allow, ask or deny.", place=(*place, "then"))
    if not (rule.get("tool") or rule.get("destination")):
        raise Problem("A rule names no tool.", 'Add `tool`, or `tool: "*"` for all of them.', place=place)
    if not all(isinstance(rule.get(name), str | None) for name in ("tool", "destination")):
        raise Problem("A rule has one tool and one destination.", "Write a rule for each.", place=place)
    if not (isinstance(arguments, dict) and all(isinstance(each, str) for each in arguments.values())):
        fix = 'Write it like `args: {command: "git push*"}`, with a rule for each pattern.'
        raise Problem("args gives one pattern for each argument.", fix, place=(*place, "args"))
    tool, destination = sentence(rule.get("tool")) or "*", sentence(rule.get("destination")) or None
    return {"tool": tool, "args": arguments, "destination": destination, "then": then}
