"""This module runs a packet's `check:` commands when the model says that it is done, and writes the report."""

from __future__ import annotations

from typing import Any, Literal

from kajitori.control.enforcement.report import NOTE, Outcome, PacketReport, check_files, idle_rules, words_of
from kajitori.control.packet.constraints import enforcement
from kajitori.control.packet.findings import findings
from kajitori.control.packet.spec import Condition, PacketSpec
from kajitori.core.capability import RunContext
from kajitori.core.errors import ToolError
from kajitori.core.labels import file_label
from kajitori.core.prompts import prompt
from kajitori.core.text import shorten
from kajitori.core.tools import Labelled
from kajitori.durable.steps import step
from kajitori.tools.workspace import Workspace

MAX_ROUNDS = 4
MAX_DIFF_CHARACTERS = 2_000_000
_CLOCK_SLACK = 0.02  # file times are coarser than the clock
_GIT_TOOLS = ("git_commit", "git_push", "open_pull_request")


async def verify(ctx: RunContext, spec: PacketSpec, workspace: Workspace, timeout: float) -> None:
    """Raises `ToolError`, which sends the model back to work, unless every check passes."""
    commands = [each.check for each in spec.goal.done_when if each.check]
    scratch = []
    if spec.scope.scratch_paths:
        scratch = await step(list_scratch, ctx, workspace, commands, effect="read", key="")
    outcomes = [await _outcome(ctx, each, workspace, timeout) for each in spec.goal.done_when]
    failed = [each for each in outcomes if each.status == "failed"]
    unrun = [each for each in outcomes if each.status == "not run"]
    changes = await step(list_changes, ctx, workspace, not (failed or unrun), effect="read", key="")
    idle = idle_rules(spec, ctx.events)
    rules = {
        rule.text: rule.enforced and rule.text not in idle for rule in enforcement(spec, workspace.scope.root)
    }
    report = PacketReport(
        conditions=outcomes,
        changed_check_files=check_files(
            commands, [*changes["changed"], *changes["changed_outside"], *scratch]
        ),
        external_writes=_external_writes(ctx),
        enforced=[text for text, holds in rules.items() if holds],
        advice=[text for text, holds in rules.items() if not holds],
        since_fork=ctx.events[0].run_id != ctx.run_id,
        **changes,
    )
    ctx.note(NOTE, report.model_dump())
    if unrun:
        ctx.stop(f"The check `{unrun[0].check}` was not allowed to run. {await workspace.doubt()}".strip())
        raise ToolError(prompt(__file__, "checks not run"))
    if failed:
        if _rounds(ctx) >= MAX_ROUNDS:
            ctx.stop(f"The check `{failed[0].check}` still fails after {MAX_ROUNDS} tries.")
        failures = (
            prompt(__file__, "check failed", command=each.check, findings="\n".join(each.findings))
            for each in failed
        )
        raise ToolError(prompt(__file__, "checks failed", failures="\n".join(failures)))


async def _outcome(ctx: RunContext, condition: Condition, workspace: Workspace, timeout: float) -> Outcome:
    if not (command := condition.check):
        return Outcome(text=condition.text, check=None, status="claimed")
    doubt = "" if ctx.is_replay else await workspace.doubt()
    if doubt and not await ctx.ask("check", doubt, {"command": command}):
        return Outcome(text=condition.text, check=command, status="not run")

    async def check() -> Labelled:
        result = await workspace.run(command, timeout=timeout)
        passed, lines = result.exit_code == 0 and not result.timed_out, []
        if not passed:
            lines = findings(await _screened(ctx, result.output), min(20, ctx.profile.read_tokens // 300))
            lines += [f"It was ended after {timeout:g} seconds."] if result.timed_out else []
            lines = lines or [f"It exited with {result.exit_code}."]
        return Labelled(
            {"command": command, "passed": passed, "findings": lines},
            file_label("check", public=workspace.public),
        )

    ran: Any = await step(check, effect="read", key=command)
    status: Literal["verified", "failed"] = "verified" if ran["passed"] else "failed"
    return Outcome(text=condition.text, check=command, status=status, findings=ran["findings"])


def list_scratch(ctx: RunContext, workspace: Workspace, commands: list[str]) -> list[str]:
    """Lists the scratch files that a check names and that were written since the run began. They are in no diff."""
    scope, began = workspace.scope, ctx.events[0].time - _CLOCK_SLACK
    named = {scope.relative(word) for word in words_of(commands) if scope.is_scratch(word)}
    return sorted(
        path
        for path in named
        if (scope.root / path).is_file() and (scope.root / path).stat().st_ctime >= began
    )


async def list_changes(ctx: RunContext, workspace: Workspace, with_diff: bool) -> dict[str, Any]:
    changes = await workspace.changes(ctx.run_id)
    diff = changes.diff if with_diff else ""
    if len(diff) > MAX_DIFF_CHARACTERS:
        diff = f"[The diff is over {MAX_DIFF_CHARACTERS:,} characters, and is not kept.]\n"
    changed = [change.path for change in changes.files]
    return {
        "changed": changed,
        "changed_outside": changes.outside,
        "not_in_diff": changes.left_out,
        "diff": diff and await _screened(ctx, diff),
    }


async def _screened(ctx: RunContext, text: str) -> str:
    try:
        return await ctx.screen("check", text)
    except Exception as error:
        return f"[Withheld: {error if isinstance(error, ToolError) else type(error).__name__}]\n"


def _rounds(ctx: RunContext) -> int:
    """Counts how often the model has said that it is done, since the run last stopped."""
    rounds = 0
    for event in ctx.events:
        is_report = event.kind == "note" and event.data["name"] == NOTE
        rounds = 0 if event.kind == "run.stopped" else rounds + is_report
    return rounds


def _external_writes(ctx: RunContext) -> list[dict[str, str]]:
    writes: dict[str, dict[str, str]] = {}
    destinations: dict[str, str] = {}
    for event in ctx.events:
        if event.kind == "gate.decided":
            destinations[event.step] = event.data.get("destination", "")
        elif event.kind == "tool.started":
            if event.data.get("effect") == "send" or event.data["name"] in _GIT_TOOLS:
                writes[event.step] = {
                    "tool": event.data["name"],
                    "destination": destinations.get(event.step, ""),
                }
        elif event.kind == "tool.finished" and event.step in writes:
            writes[event.step]["result"] = shorten(event.data["text"], 300)
            if event.data.get("is_error"):
                del writes[event.step]
    return list(writes.values())
