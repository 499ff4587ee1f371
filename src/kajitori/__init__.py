"""Kajitori is an agent harness whose runs survive a crash without repeating an effect.

Every name is imported on first use, so `import kajitori` itself costs almost nothing.
"""

TYPE_CHECKING = False  # importing `typing` would double the time of `kajitori --help`
if TYPE_CHECKING:
    from kajitori import memory, runs
    from kajitori.agent.agent import Agent
    from kajitori.agent.branches import Branch, Turn, branch
    from kajitori.agent.extending import ModelWrapper, using
    from kajitori.agent.mapping import Mapped, parallel, parallel_some
    from kajitori.agent.quarantine import quarantined
    from kajitori.agent.workflow import Workflow, workflow
    from kajitori.context.engine import ContextEngine
    from kajitori.context.focus.plan import Plan, Reminders
    from kajitori.context.focus.toolgroups import ToolGroup
    from kajitori.context.guidance.rules import ProjectRules
    from kajitori.context.guidance.skills import Skills
    from kajitori.context.guidance.structured import Prompt
    from kajitori.context.handoff import Handoff
    from kajitori.control.enforcement.packet import LintFailed, Packet
    from kajitori.control.enforcement.report import PacketReport
    from kajitori.control.gate import Action, ExposureWarning, Gate, Governing, Verdict
    from kajitori.control.guards import Guard, Guards, Injection, PersonalData, Secrets
    from kajitori.control.monitor import Monitor
    from kajitori.control.rules import Rule
    from kajitori.core.capability import Capability, Notice, RunContext, Screened, TextFilter
    from kajitori.core.errors import (
        Blocked,
        JournalError,
        KajitoriError,
        ModelError,
        NoOutput,
        NotStorable,
        RunBusy,
        RunFailed,
        RunNotFound,
        StepFailed,
        ToolError,
        UsageError,
        WouldRepeat,
    )
    from kajitori.core.events import Decision, Event, PastEffect, Pause
    from kajitori.core.labels import Label
    from kajitori.core.messages import Image, Message, Reasoning, Text, ToolCall, ToolResult
    from kajitori.core.model import Listener, Model, ModelSettings, Profile, Reply, Request, ToolSpec
    from kajitori.core.paths import home
    from kajitori.core.tools import Labelled, Reach, Tool, ToolContext
    from kajitori.core.usage import Budget, Usage
    from kajitori.defaults import current_runtime
    from kajitori.durable.questions import ask_person
    from kajitori.durable.steps import now, random, sleep, step, step_deadline, step_key, uuid
    from kajitori.journal.journal import Journal
    from kajitori.mcp.capability import Mcp
    from kajitori.memory.history import History
    from kajitori.memory.knowledge import Knowledge
    from kajitori.memory.observing.capability import Observations
    from kajitori.memory.recall import Recall
    from kajitori.memory.working.capability import WorkingMemory
    from kajitori.runtime.attempt import CurrentRun, current_run
    from kajitori.runtime.handle import RunHandle
    from kajitori.runtime.replay import Replay
    from kajitori.runtime.run import Run
    from kajitori.runtime.runtime import Runtime
    from kajitori.schedule import Schedule
    from kajitori.tools.define import tool
    from kajitori.tools.files import Files
    from kajitori.tools.git import Git
    from kajitori.tools.web import Web
    from kajitori.tools.workspace import Workspace

__all__ = [
    "Action",
    "Agent",
    "Blocked",
    "Branch",
    "Budget",
    "Capability",
    "ContextEngine",
    "CurrentRun",
    "Decision",
    "Event",
    "ExposureWarning",
    "Files",
    "Gate",
    "Git",
    "Governing",
    "Guard",
    "Guards",
    "Handoff",
    "History",
    "Image",
    "Injection",
    "Journal",
    "JournalError",
    "KajitoriError",
    "Knowledge",
    "Label",
    "Labelled",
    "LintFailed",
    "Listener",
    "Mapped",
    "Mcp",
    "Message",
    "Model",
    "ModelError",
    "ModelSettings",
    "ModelWrapper",
    "Monitor",
    "NoOutput",
    "NotStorable",
    "Notice",
    "Observations",
    "Packet",
    "PacketReport",
    "PastEffect",
    "Pause",
    "PersonalData",
    "Plan",
    "Profile",
    "ProjectRules",
    "Prompt",
    "Reach",
    "Reasoning",
    "Recall",
    "Reminders",
    "Replay",
    "Reply",
    "Request",
    "Rule",
    "Run",
    "RunBusy",
    "RunContext",
    "RunFailed",
    "RunHandle",
    "RunNotFound",
    "Runtime",
    "Schedule",
    "Screened",
    "Secrets",
    "Skills",
    "StepFailed",
    "Text",
    "TextFilter",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolGroup",
    "ToolResult",
    "ToolSpec",
    "Turn",
    "Usage",
    "UsageError",
    "Verdict",
    "Web",
    "Workflow",
    "WorkingMemory",
    "Workspace",
    "WouldRepeat",
    "ask_person",
    "branch",
    "current_run",
    "current_runtime",
    "home",
    "memory",
    "now",
    "parallel",
    "parallel_some",
    "quarantined",
    "random",
    "runs",
    "sleep",
    "step",
    "step_deadline",
    "step_key",
    "tool",
    "using",
    "uuid",
    "workflow",
]
__version__ = "0.1.0"

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        from kajitori.core.lazy import exports

        return exports(__name__)(name)


def __dir__() -> list[str]:
    return list(__all__)
