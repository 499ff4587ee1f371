"""This module lists every public name, with its signature, the first sentence of its docstring and its page."""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kajitori
from scripts.reference.markdown import prose, table
from scripts.reference.signatures import definition, signature

# For each page, what it explains: modules, with all below them, or single names. The longest match counts.
PAGES = {
    "agents": "agent runtime core.errors core.usage core.messages",
    "audit": "apps.audit",
    "building-apps": "text core.text core.saving core.config_values core.prompts core.paths core.own_files"
    " core.url_credentials web.sealing sandbox.parser_process",
    "capabilities": "core.capability agent.extending",
    "cli": "cli",
    "context": "context",
    "digest": "apps.digest",
    "digest-aws": "apps.digest.aws_lambda",
    "durability": "durable core.events.Decision core.events.Pause core.errors.StepFailed core.errors.NotStorable",
    "deploying": "runs.check runtime.rehearsal",
    "effects": "core.events.PastEffect durable.steps.step_deadline",
    "evals": "evals apps.digest.suite apps.mail.suite apps.research.suite",
    "files": "tools.files sandbox.process",
    "fleet": "fleet",
    "gate": "control core.labels core.tools.Labelled agent.quarantine runs.approvals runs.audit_log",
    "git": "tools.git",
    "guards": "control.guards journal.vault core.errors.Blocked",
    "http-api": "server",
    "journal": "journal runs core.events runtime.replay core.errors.JournalError core.errors.RunNotFound"
    " core.errors.WouldRepeat",
    "knowledge": "memory.knowledge search.embedding",
    "lint": "control.packet.lint",
    "local-model": "models.local",
    "logs": "apps.logs models.text_tool_calls models.prices",
    "mail": "apps.mail",
    "mailboxes": "apps.mail.post",
    "mcp": "mcp",
    "mcp-server": "mcp.server",
    "memory": "memory",
    "models": "models core.model core.errors.ModelError",
    "packet-format": "control.packet",
    "packets": "control.enforcement",
    "patterns": "patterns",
    "planning": "context.focus",
    "prompts": "context.guidance",
    "reflexion": "patterns.reflexion",
    "research": "apps.research",
    "runtime": "defaults runtime.runtime",
    "schedule": "schedule",
    "search": "search",
    "slack": "channels.slack",
    "teams": "patterns.blackboard patterns.group_chat patterns.orchestrator patterns.swarm",
    "testing": "testing",
    "tools": "tools core.tools core.errors.ToolError",
    "tracing": "telemetry",
    "tree-search": "patterns.tree_search agent.branches",
    "web": "web network tools.web tools.web_text tools.crawler sandbox.fetch",
    "workflows": "agent.workflow agent.mapping runtime.attempt durable.questions durable.steps.sleep",
    "workspace": "sandbox tools.workspace",
}

# Names that cannot have a docstring: plain data, and types whose docstring would be sent to a model with their schema.
SUMMARIES = {
    "events.DATA_TYPES": "This maps each kind of event to the type of its data.",
    "events.PartJson": "A part of a message is one of five kinds, which its `type` tells apart.",
    "text.Language": "The languages that the ready agents write in.",
    "control.packet.lint.RULES": "The default level and the phrase of each rule, by its id.",
    "patterns.plans.Condition": "A test on an earlier result, which decides whether a step runs.",
    "patterns.plans.PlanStep": "One call in a plan, and the steps that it waits for.",
    "patterns.reflexion.Evaluation": "Whether an answer passes, and what is wrong with it if not.",
    "patterns.review.Brief": "The approach and the criteria, fixed before any work exists.",
    "patterns.tree_search.Score": "How good a branch is, from 0 to 1.",
}


def reference() -> str:
    sections, listed = [], {}
    for module in public_modules():
        if module == "kajitori.events":
            sections += [f"## `{module}`", "[Events](events.md) lists its types, field by field."]
            continue
        rows, again = [], []
        for name, value in public_names(module):
            if first := listed.get((name, id(value))):
                again.append(f"[`{name}`](#{first.replace('.', '')})")
                continue
            listed[name, id(value)] = module
            page, line = page_of(module, name, value), summary(module, name, value)
            rows.append((f"`{signature(name, value)}`", prose(line), f"[{page}]({page}.md)"))
        sections.append(f"## `{module}`")
        if rows:
            sections.append(table(("name", "", "page"), rows))
        if again:
            sections.append(f"{'Also' if rows else 'As above:'} {', '.join(again)}.")
    return "\n\n".join(sections)


def public_modules() -> list[str]:
    """A module is public if it has an `__all__`, and only then."""
    root = Path(kajitori.__file__).parent
    return sorted(
        ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for file in root.rglob("*.py")
        if re.search(r"^__all__\b", file.read_text(encoding="utf-8"), re.M)
    )


def public_names(module: str) -> Iterator[tuple[str, Any]]:
    loaded = importlib.import_module(module)
    for name in sorted(loaded.__all__, key=lambda name: (name.lower(), name)):
        yield name, getattr(loaded, name)


def summary(module: str, name: str, value: Any) -> str:
    """Reads the docstring from the source, since a dataclass makes one up and a subclass would inherit one."""
    if isinstance(value, kajitori.Tool):
        return value.spec.description
    found = definition(value)
    text = (found and ast.get_docstring(found)) or SUMMARIES.get(_path(module, name, value), "")
    paragraph = " ".join(text.split("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]


def page_of(module: str, name: str, value: Any) -> str:
    path = _path(module, name, value)
    matches = [
        (len(start), page)
        for page, starts in PAGES.items()
        for start in starts.split()
        if f"{path}.".startswith(f"{start}.")
    ]
    if not matches:
        raise LookupError(f"No page explains kajitori.{path}. Add its module to PAGES in {__file__}.")
    return max(matches)[1]


def _path(module: str, name: str, value: Any) -> str:
    """Returns where it is defined or, for plain data, where it is offered."""
    if inspect.ismodule(value):
        return value.__name__.removeprefix("kajitori.")
    home = getattr(getattr(value, "function", value), "__module__", "")
    return f"{home if home.startswith('kajitori.') else module}.{name}".removeprefix("kajitori.")
