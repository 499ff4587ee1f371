"""This module defines a packet in its one normal shape. A spec never holds a field that `do_not_include` names."""

from __future__ import annotations

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationInfo, model_validator

from kajitori.control.packet.normalize import Shaper, plain, unwrap
from kajitori.control.packet.withholding import Withholding, texts

_JAPANESE = re.compile("[\u3041-\u30ff\u4e00-\u9fff\uff66-\uff9f]")


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


class Condition(_Part):
    """This is one entry of `done_when`."""

    text: str
    check: str | None = None
    """This command line succeeds when the condition holds."""


class Goal(_Part):
    """This says what the job is to bring about, and how to tell that it has."""

    outcome: str = ""
    done_when: list[Condition] = []


class Scope(_Part):
    """This says where the job may write, and what it must leave alone."""

    allowed_paths: list[str] = []
    scratch_paths: list[str] = []
    out_of_scope: list[str] = []


class RuleSpec(_Part):
    """This is a rule of the gate, as a packet writes it."""

    tool: str = "*"
    args: dict[str, str] = {}
    destination: str | None = None
    then: Literal["allow", "ask", "deny"]

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={pattern}" for name, pattern in self.args.items())
        call = f"{self.tool}({arguments})" if arguments else self.tool
        return f"{self.then} {call}" + (f" -> {self.destination}" if self.destination else "")


class Constraints(_Part):
    """This says what the job must keep to, in sentences and in rules."""

    approval: list[str] = []
    content: list[str] = []
    other: dict[str, list[str]] = {}
    """These are lists under names of the author's own, such as `security`."""
    rules: list[RuleSpec] = []

    @property
    def sentences(self) -> list[str]:
        return [*self.approval, *self.content, *texts(self.other)]


class CurrentState(_Part):
    """This says where the work stands at the start."""

    branch: str | None = None
    base: str | None = None
    dirty: list[str] = []
    files: list[str] = []
    last_error: str | None = None


class _Source(_Part):
    trust_level: str | None = None
    sensitivity: str | None = None
    allowed_use: list[str] = []
    forbidden_use: list[str] = []


class Evidence(_Source):
    """This is one source, with what was seen in it and what follows from that."""

    source: str = ""
    observed_at: str | None = None
    relevant_lines: list[str] = []
    ruled_out: list[str] = []
    implication: str | None = None

    @property
    def is_pointer(self) -> bool:
        """Tells whether it only names a source, as a plain name under `primary_sources` does."""
        return not (self.relevant_lines or self.ruled_out or self.implication)


class McpContext(_Source):
    """This is something taken from an MCP server, with its owner and its age."""

    server_id: str = ""
    owner: str | None = None
    resource: str | None = None
    freshness: str | None = None


class Memory(_Part):
    """This says which memory is always given, given on request, or never given."""

    always: list[str] = []
    if_needed: list[str] = []
    never: list[str] = []


class ContextLint(_Part):
    """This holds the lint rules that fail this packet, and those that only warn."""

    fail_if: list[str] = []
    warn_if: list[str] = []


class PacketSpec(_Part):
    """A spec is a packet in its normal shape. It takes any form that a file may have; `reading.load` adds lines."""

    run_id: str | None = None
    goal: Goal
    scope: Scope
    constraints: Constraints
    current_state: CurrentState
    domain_facts: list[str]
    evidence: list[Evidence]
    memory: Memory
    mcp_context: list[McpContext]
    customer_context: dict[str, Any]
    context_lint: ContextLint
    tool_results: list[str]
    do_not_include: list[str]
    """These are gathered from every list of that name in the packet."""

    _withholding: Withholding = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _normalise(cls, data: Any, validate: Any, info: ValidationInfo) -> PacketSpec:
        if isinstance(data, cls):
            return data
        shaper = info.context if isinstance(info.context, Shaper) else Shaper()
        fields = unwrap(plain(data))
        withholding = Withholding(fields, shaper.notices)
        shaped = shaper.packet(withholding.apply(fields))
        spec: PacketSpec = validate(shaped | {"do_not_include": withholding.names})
        spec._withholding = withholding
        return spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PacketSpec) and self.__dict__ == other.__dict__

    def to_data(self) -> dict[str, Any]:
        """Returns JSON that loads back to an equal spec."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        return {name: value for name, value in data.items() if value or name == "goal"}

    def scrub(self, text: str) -> str:
        """Returns other text without the withheld values. A spec made from `to_data()` no longer knows them."""
        return self._withholding.scrub(text)

    def withholds(self, field: str) -> bool:
        return self._withholding.covers(field)

    @property
    def language(self) -> Literal["en", "ja"]:
        """Returns the language of the goal, or of the constraints and facts where there is no goal."""
        goal = self.goal.outcome + "".join(condition.text for condition in self.goal.done_when)
        text = (goal or "".join([*self.constraints.sentences, *self.domain_facts]))[:2000]
        return "ja" if len(_JAPANESE.findall(text)) * 8 > len(text) else "en"
