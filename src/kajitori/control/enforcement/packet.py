"""This module gives a run its packet, turns on the tools that act, and holds the run to what the packet says."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from hashlib import blake2b
from pathlib import Path
from typing import Any

from kajitori.control.enforcement import checks, triggers
from kajitori.control.enforcement.report import idle_rules
from kajitori.control.gate import Action, Gate, Governing
from kajitori.control.packet import constraints
from kajitori.control.packet.lint import Finding, lint
from kajitori.control.packet.paths import named_paths
from kajitori.control.packet.reading import load
from kajitori.control.packet.render import as_text, if_needed, render
from kajitori.control.packet.spec import PacketSpec
from kajitori.control.rules import Rule
from kajitori.core.capability import RunContext
from kajitori.core.errors import KajitoriError, ToolError
from kajitori.core.events import Pause
from kajitori.core.labels import file_label
from kajitori.core.messages import ToolCall, ToolResult
from kajitori.core.model import Reply
from kajitori.core.prompts import prompt
from kajitori.core.threads import in_thread
from kajitori.core.tools import Tool
from kajitori.core.yaml_reader import MAX_NOTICES
from kajitori.sandbox.paths import Folder
from kajitori.sandbox.retention import drop_record
from kajitori.tools.define import tool
from kajitori.tools.files import Files
from kajitori.tools.git import Git, is_repository
from kajitori.tools.leading import EditJob, Leading
from kajitori.tools.workspace import Limits, Workspace

NOTE = "packet"
RUN_NOTICES = ("maybe-cut", "unread-path")
"""A run gives these findings of the lint as notices too."""
_GIT_WORK = re.compile(r"commit|push|pull.request|\bPR\b|コミット|プッシュ|プルリク|PR", re.IGNORECASE)
_OUTPUT_CHARACTERS = 1_000_000  # of which the model is shown the findings


class LintFailed(KajitoriError):
    """A packet has findings of the level `fail`, so nothing was run."""

    findings: Sequence[Finding] = ()


class Packet(Governing):
    """This capability holds a run to a packet's scope, rules and checks, and gives it the tools that act.

    Raises `LintFailed` for a packet that `kajitori lint` would fail.

    Args:
        source: A YAML or JSON file, or the same fields as a mapping.
        folder: Where the work is done.
        confined: States that this process is confined already, so commands may run where no sandbox can start.
        check_timeout: Seconds for each `check:`.
        public: Anyone may know what the folder's files say, so the run may search the web unasked after reading them.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        folder: str | os.PathLike[str] = ".",
        *,
        confined: bool | None = None,
        check_timeout: float = 600.0,
        public: bool = False,
    ) -> None:
        loaded, root = load(source), Folder(folder).root
        self.findings = lint(loaded, folder=root)
        if failures := [finding for finding in self.findings if finding.level == "fail"]:
            error = LintFailed(
                "\n".join(["The packet fails its lint, so nothing was run.", *map(_told, failures)])
            )
            error.findings = self.findings
            raise error
        self._set_up(loaded.spec, root, loaded.path, confined, check_timeout, public)

    @classmethod
    def from_record(cls, record: Mapping[str, Any], folder: str) -> Packet:
        """Builds the packet as a run has it in its journal, whatever has become of the file since."""
        packet = cls.__new__(cls)
        packet.findings = []
        path = Path(record["path"]) if record["path"] else None
        spec, root = load(record["fields"]).spec, Folder(folder).root
        cls._set_up(packet, spec, root, path, None, record["check_timeout"], record.get("public", False))
        return packet

    def _set_up(
        self,
        spec: PacketSpec,
        root: Path,
        path: Path | None,
        confined: bool | None,
        check_timeout: float,
        public: bool,
    ) -> None:
        self._spec, self._check_timeout = spec, check_timeout
        self.goal, self.run_id = spec.goal.outcome, spec.run_id
        own = Path(os.path.realpath(os.path.expanduser(path))) if path else None
        self.record = {"fields": spec.to_data(), "path": own and str(own), "check_timeout": check_timeout}
        self.record |= {"public": True} if public else {}
        # The file itself may hold what `do_not_include` names.
        inside = []
        if own and own.is_relative_to(root):
            inside = [re.sub(r"([*?\[])", r"[\1]", own.relative_to(root).as_posix())]
        never = [path for entry in spec.memory.never for path in named_paths(entry, root)[0]]
        withheld = [*(inside if spec.do_not_include or spec.memory.never else ()), *never]
        self._withholds = bool(withheld)
        self.workspace = Workspace(
            root,
            allowed=spec.scope.allowed_paths,
            scratch=spec.scope.scratch_paths,
            protected=[*inside, *withheld, *constraints.protected_paths(spec, root)],
            withheld=withheld,
            confined=confined,
            public=public,
            limits=Limits(output_characters=_OUTPUT_CHARACTERS),
        )
        sections = render(spec, Folder(root, withheld=withheld))
        self._text = as_text(sections)
        labels = [
            file_label(label.source, public=public) if label.source.startswith("file:") else label
            for label in (each.label for each in sections)
        ]
        self._labels = list(dict.fromkeys([*labels, *constraints.labels(spec)]))
        self.files = Files(root, withheld=withheld, public=public)
        may_write = spec.scope.allowed_paths or spec.scope.scratch_paths
        acting = [each for each in self.workspace.acting_tools if may_write or each.name == "shell"]
        self._tools = (*self.files.reading_tools, *acting, *_note_reader(if_needed(spec)))
        self._git = _git(spec, self.workspace) if is_repository(root) else ()
        self._leading = _leading(spec, self.workspace, self._git)

    def govern(self, gate: Gate) -> Gate:
        rules: dict[str, list[Rule]] = {"allow": [], "ask": [], "deny": []}
        for rule in self._spec.constraints.rules:
            rules[rule.then].append(Rule(rule.tool, rule.args, rule.destination))
            if rule.then != "allow" and "path" in rule.args:
                for path in named_paths(rule.args["path"], self.workspace.scope.root)[0]:
                    bare = path.removeprefix("**/").rstrip("/")
                    for pattern in (bare, f"{bare}/*"):
                        rules[rule.then].append(
                            Rule(rule.tool, {**rule.args, "path": pattern}, rule.destination)
                        )
        rules["ask"] += map(Rule, constraints.asking_git_tools(self._spec))
        if constraints.asks_before_sending(self._spec):
            rules["ask"].append(Rule(effect="send"))
        allow, ask, deny = rules.values()
        return gate.extended(allow=allow, ask=ask, deny=deny, scope=self.workspace.scope, veto=self._veto)

    def _veto(self, action: Action) -> str | None:
        """Refuses other file tools, a sub-agent's included, since they know nothing of what the packet withholds."""
        folder, root = action.reach.folder, self.workspace.scope.root
        if not (self._withholds and folder) or action.tool in (*self._tools, *self._git):
            return None
        if folder.is_relative_to(root) or root.is_relative_to(folder):
            return "it could show what the packet withholds; use packet.files and packet.workspace instead"
        return None

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self._leading.offered(ctx, (*self._tools, *self._git))

    def instructions(self, ctx: RunContext) -> str:
        return self._leading.prompt(ctx, __file__, "instructions")

    async def before_run(self, ctx: RunContext) -> None:
        if not ctx.is_replay:
            await self.workspace.remember(ctx.run_id)
        given = [
            event.data["value"] for event in ctx.events if event.kind == "note" and event.data["name"] == NOTE
        ]
        if not given or given[-1]["fields"] != self.record["fields"]:
            revision, text = len(given) + 1, self._text
            ctx.note(NOTE, {**self.record, "revision": revision})
            if given:
                triggers.note(
                    ctx, "scope changed", "the scope changed: there is a new packet", revision=revision
                )
                text = f"{prompt(__file__, 'changed packet', revision=revision)}\n{text}"
            for each in [each for each in self.findings if each.rule in RUN_NOTICES][:MAX_NOTICES]:
                ctx.notice(_told(each))
            ctx.add(text, reason="packet", purpose="packet", label=self._labels, pin=NOTE)
        await self._leading.before_run(ctx)

    async def before_model(self, ctx: RunContext) -> None:
        triggers.before_model(ctx)
        if ctx.turn == 1:
            for rule, problem in idle_rules(self._spec, ctx.events).items():
                ctx.notice(f"The rule '{rule}' matches none of this agent's calls: {problem}")
        await self._leading.before_model(ctx)

    async def after_model(self, ctx: RunContext, reply: Reply) -> Reply | None:
        return await self._leading.after_model(ctx, reply)

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> None:
        await self._leading.before_tool(ctx, call)

    async def before_approval(self, ctx: RunContext, pause: Pause) -> None:
        triggers.before_approval(ctx, pause)

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult:
        return replace(result, text=self._spec.scrub(result.text))

    def condense(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> str | None:
        return triggers.condense(ctx, result)

    async def before_finish(self, ctx: RunContext, output: Any) -> None:
        await self._leading.before_finish(ctx, output)
        await checks.verify(ctx, self._spec, self.workspace, self._check_timeout)

    async def after_run(self, ctx: RunContext, run: Any) -> None:
        if run.status in ("completed", "cancelled"):
            await in_thread(drop_record, ctx.run_id)


def _told(finding: Finding) -> str:
    return f"{finding.file}:{finding.line}: {finding.rule}: {finding.message} {finding.fix}"


def _leading(spec: PacketSpec, workspace: Workspace, git: Sequence[Tool[..., Any]]) -> Leading:
    files = spec.current_state.files
    unneeded = ["search_files", "list_files"] if files else []
    if not _GIT_WORK.search(" ".join([spec.goal.outcome, *(each.text for each in spec.goal.done_when)])):
        unneeded += [each.name for each in git]
    goal = "\n".join(filter(None, [spec.goal.outcome, spec.current_state.last_error]))
    edit = EditJob(goal, workspace.scope, triggers.has_yet_to_act) if spec.scope.allowed_paths else None
    return Leading(files=files, edit=edit, unneeded=unneeded)


def _note_reader(notes: dict[str, str]) -> list[Tool[..., Any]]:
    @tool(effect="read", description=prompt(__file__, "read note"))
    async def read_note(name: str) -> str:
        if name not in notes:
            raise ToolError(f"The notes are {', '.join(notes)}.")
        return notes[name]

    return [read_note] if notes else []


def _git(spec: PacketSpec, workspace: Workspace) -> Sequence[Tool[..., Any]]:
    """Returns the git tools. Work that starts on a protected branch, or on none, goes to a branch of its own."""
    protected = ["main", "master", *constraints.protected_branches(spec)]
    head = subprocess.run(
        ["git", "symbolic-ref", "--short", "-q", "HEAD"],
        cwd=workspace.scope.root,
        capture_output=True,
        check=False,
    )
    branch = spec.current_state.branch or head.stdout.decode(errors="replace").strip()
    if not branch or any(fnmatchcase(branch.casefold(), name.casefold()) for name in protected):
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", spec.run_id or "").strip("-")
        branch = f"kajitori/{name or blake2b(spec.goal.outcome.encode(), digest_size=4).hexdigest()}"
    base = spec.current_state.base and constraints.local_name(spec.current_state.base)
    return Git(
        workspace.scope, branch=branch, base=base, protected=protected, public=workspace.public
    ).git_tools
