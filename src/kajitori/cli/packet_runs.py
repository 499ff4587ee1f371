"""`kajitori run --packet`, and the report that ends a packet's run."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from kajitori.agent.agent import Agent
from kajitori.cli.terminal import say
from kajitori.control.enforcement.packet import RUN_NOTICES, Packet
from kajitori.control.enforcement.report import PacketReport
from kajitori.core.errors import RunNotFound, UsageError
from kajitori.core.events import FINAL
from kajitori.journal.journal import current_journal
from kajitori.runtime.program import ResumeOptions, RunOptions
from kajitori.runtime.run import Run


def packet_of(arguments: Namespace) -> Packet:
    if arguments.input or arguments.handoff or arguments.image:
        raise UsageError("A packet is all that its run is given. Put the rest in it, under goal or evidence.")
    packet = Packet(arguments.packet, arguments.dir or ".", public=arguments.public_files)
    for finding in packet.findings:
        if finding.rule not in RUN_NOTICES:
            say(f"{finding.file}:{finding.line}: {finding.rule}: {finding.message} {finding.fix}")
    return packet


async def start_or_continue(agent: Agent[Any], packet: Packet, options: RunOptions) -> Run[Any]:
    """A `run_id` that the journal knows continues that run, or reports it if it is over."""
    journal, run_id = current_journal(), options.get("id") or packet.run_id
    try:
        row = await journal.row(run_id) if run_id else None
    except RunNotFound:
        row = None
    if row:
        await journal.outwait_dead_owner(row.id)
    if row is None or await journal.is_owned(row.id):
        options["id"] = run_id
        return await agent.run(packet.goal, **options)
    created = (await journal.events(row.id, upto=1))[0].data
    was = created.get("options") or {}
    if not was.get("packet") or row.user != (options.get("user") or row.user):
        raise UsageError(
            f"The id {row.id} belongs to another user's run, or to one with no packet. Choose another."
        )
    if not row.imported and was["dir"] != agent._entry["options"]["dir"]:
        raise UsageError(f"Run {row.id} works in {was['dir']}. Pass that as --dir, or choose another run_id.")
    if row.status in FINAL:
        say(f"Run {row.id} is {row.status} already, so nothing was run. For another run, change the run_id.")
    resuming: Any = {
        name: value for name, value in options.items() if name in ResumeOptions.__optional_keys__
    }
    return await agent.resume(row.id, **resuming)


def summary(report: PacketReport) -> list[str]:
    lines = []
    for each in report.conditions:
        lines.append(f"{each.status:8}  {each.text}" + (f" ({each.check})" if each.check else ""))
        lines += [f"{'':10}| {line}" for line in each.findings]
    if report.since_fork:
        lines.append("This is a fork: changes are counted from where it began.")
    if report.not_in_diff:
        lines.append(f"Changed, and not in the diff: {', '.join(report.not_in_diff[:20])}")
    if report.changed_check_files:
        lines.append(
            f"The run changed files that a check names or runs: {', '.join(report.changed_check_files)}"
        )
    elif any(each.check for each in report.conditions):
        lines.append("The run changed no file that a check names or runs.")
    if report.changed_outside:
        lines.append(f"Changed, and outside the present scope: {', '.join(report.changed_outside[:20])}")
    lines += [
        f"external  {write['tool']}: {write.get('result', 'its outcome is unknown')}"
        for write in report.external_writes
    ]
    lines += [f"enforced  {text}" for text in report.enforced]
    lines += [f"advice    {text}" for text in report.advice]
    return lines if report.changed else [*lines, "No file in the scope was changed."]


async def ending(run: Run[Any]) -> tuple[dict[str, Any], list[str], str]:
    """The report as data and as lines, and the diff. Of a run that is not over, the diff is that of now."""
    report = PacketReport.of(run)
    data = report.model_dump() if report else {}
    created = (await current_journal().events(run.id, upto=1))[0].data
    if run.status not in FINAL and (folder := (created.get("options") or {}).get("dir")):
        changes = await Packet._recorded(run.notes["packet"], folder).workspace.changes(run.id)
        data |= {"changed": [change.path for change in changes.files], "diff": changes.diff}
    return data, summary(report) if report else [], data.get("diff", "")
