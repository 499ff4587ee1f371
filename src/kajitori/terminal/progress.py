"""This module shows a run as it works: its steps on stderr and, to a person at a terminal, its words as they come."""

from __future__ import annotations

import logging
import shutil
import sys
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import JournalError, RunFailed
from kajitori.core.events import FINAL, Event, creation, purpose_of
from kajitori.core.model import Listener
from kajitori.core.text import shorten
from kajitori.durable.keys import is_memory_step
from kajitori.terminal import wording
from kajitori.terminal.console import inert, say, show, show_json, width

if TYPE_CHECKING:
    from kajitori.control.enforcement.report import PacketReport
    from kajitori.runtime.run import Run


_ASK_SECONDS = 2.0
_SILENT = logging.NullHandler()
_BAR = 20
_LOG_EVERY = 5.0  # seconds between the lines of one bar, where it cannot be redrawn
_UNITS = {"bytes": (10**6, "MB"), "tokens": (1, "tokens"), "items": (1, "")}


class Progress(Listener):
    """A Progress shows a run's events, and the notices and bars of work that is no run, such as a download."""

    def __init__(self, *, quiet: bool, as_json: bool) -> None:
        logging.getLogger("kajitori.mcp").addHandler(_SILENT)  # its warnings come here as notices too
        self.run_id: str | None = None
        self._quiet, self._as_json = quiet, as_json
        self._streams = sys.stdout.isatty() and not as_json
        self._streamed = ""  # of the reply that is being written
        self._is_mid_line = False
        self._drawn = 0  # columns of the bar that is on the screen
        self._bar, self._bar_time = "", 0.0
        self._cause = ""
        self._is_queued = False

    def await_workers(self, run_id: str) -> None:
        """Notes that the run is about to be submitted, and may wait a while before it starts."""
        self.run_id, self._is_queued = run_id, True

    def __call__(self, event: Event) -> None:
        self.run_id = self.run_id or event.run_id
        is_own = event.run_id == self.run_id
        indent = "" if is_own else "  "
        match event.kind:
            case "text.delta" if is_own and self._streams:
                self.clear()
                show(event.data["text"], end="")
                self._streamed, self._is_mid_line = self._streamed + event.data["text"], True
            case "reset" if is_own and self._streamed:
                self._streamed = ""
                self._line("(that reply was lost)")
            case "progress":
                self.progress(**event.data)
            case "notice":
                self.notice(event.data["text"])
            case "run.created" if is_own and self._is_queued:
                self._line(f"run {event.run_id} is with the workers")
            case "run.started" if is_own:
                self._line(" on ".join(filter(None, [f"run {event.run_id}", wording.describe(event)])))
            case "run.paused":  # a question to the user may come next
                self._end_line()
            case "run.stopped" if is_own:
                self._cause = event.data["cause"]
            case "model.started" if is_own:
                self._streamed = ""
            case "model.failed" if event.data["then"]:
                self._line(f"{indent}! {shorten(event.data['error'], 200)} ({event.data['then']})")
            case "gate.decided" if event.data["then"] == "deny":
                self._line(
                    f"{indent}x {wording.invocation(event.data['name'], event.data['arguments'])[:200]}"
                )
            case "pruning" | "compaction" | "clipping":
                self._line(f"{indent}~ {wording.describe(event)}")
            case "step.started" if is_memory_step(event.step):
                pass
            case "message" if purpose_of(event.data) in ("recall", "working memory"):
                self._line(f"{indent}~ given {event.data['reason']}")
            case "tool.started" | "step.started" | "child.started":
                self._line(f"{indent}> {wording.describe(event)}")
            case "tool.finished" | "step.failed":
                self._line(f"{indent}  {wording.describe(event)}")

    def finish(self, run: Run[Any], more: dict[str, Any] | None = None, after: str = "") -> int:
        """Prints the result, and returns the exit code."""
        from kajitori.runtime.run import shown_output

        self.clear()
        data = {**run.to_data(), **(more or {})}
        result = (
            data["output"] if run.status == "completed" else run.partial if run.status == "stopped" else ""
        )
        if run.status == "completed" and hasattr(output := shown_output(run), "to_markdown"):
            result = output.to_markdown().rstrip("\n")
        if self._as_json:
            show_json(data, indent=None)
        elif not isinstance(result, str):
            self._end_line()
            show_json(result)
        elif self._is_mid_line and self._streamed and result.startswith(self._streamed.rstrip()):
            show(result.removeprefix(self._streamed.rstrip()))
            self._is_mid_line = False
        elif result:
            self._end_line()
            show(result)
        if after and not self._as_json:
            self._end_line()
            show(f"\n{after}" if result else after)
        return self.account(run)

    def account(self, run: Run[Any]) -> int:
        """Says how the run ended, what it cost and what to do next, and returns the exit code."""
        self._line(
            f"run {run.id} {run.status}: {wording.spending(run.usage)}", always=run.status != "completed"
        )
        for line in wording.advice(run, self._cause):
            say(line)
        return wording.EXIT_CODES.get(run.status, 1)

    async def interrupted(self) -> None:
        """Says what Ctrl-C did.

        Ctrl-C stops a run that is in this process, and only the following of one that is in the fleet.
        """
        import asyncio

        from kajitori.journal.journal import current_journal

        if not (run_id := self.run_id):
            return
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                is_in_fleet = await current_journal().in_fleet(run_id)
        except (TimeoutError, JournalError):
            self._line(f"Interrupted. To see how it stands: kajitori runs show {run_id}", always=True)
            return
        if is_in_fleet:
            self._line(f"Run {run_id} goes on in the fleet. {ways_to_attend(run_id)}", always=True)
        elif not self._is_queued:
            self._line(f"Interrupted. To go on: kajitori runs resume {run_id}", always=True)

    def _line(self, text: str, *, always: bool = False) -> None:
        if always or not self._quiet:
            self.clear()
            self._end_line()
            say(text)

    def _end_line(self) -> None:
        if self._is_mid_line:
            show("")
            self._is_mid_line = False

    def notice(self, text: str) -> None:
        """Says what even --quiet must not hide, such as the size of a download."""
        self._line(text, always=True)

    def progress(self, what: str, done: int, total: int, unit: str) -> None:
        if self._quiet and unit != "bytes":
            return None
        now, share = time.monotonic(), min(1.0, done / total) if total else 1.0
        is_tty = sys.stderr.isatty()
        if what == self._bar and share < 1 and now - self._bar_time < (0.1 if is_tty else _LOG_EVERY):
            return None
        self._bar, self._bar_time = what, now
        scale, name = _UNITS[unit]
        bar = ("#" * round(share * _BAR)).ljust(_BAR, ".")
        text = inert(f"[{bar}] {done // scale:,}/{total // scale:,} {name} {what}")
        self._end_line()
        if not is_tty:
            return say(text)
        self.clear()
        text = text[: shutil.get_terminal_size().columns - 1]
        print(text, end="", file=sys.stderr, flush=True)
        self._drawn = width(text)
        return None

    def clear(self) -> None:
        if self._drawn:
            print(f"\r{' ' * self._drawn}\r", end="", file=sys.stderr, flush=True)
            self._drawn = 0


def ways_to_attend(run_id: str) -> str:
    return f"To follow it: kajitori runs follow {run_id}\nTo end it: kajitori runs cancel {run_id}"


async def report(progress: Progress, working: Awaitable[Run[Any]]) -> int:
    return await conclude(progress, await outcome(progress, working))


async def conclude(progress: Progress, run: Run[Any]) -> int:
    """Prints a run's result. A packet's run ends with its report and its diff."""
    if "packet" not in run.notes:
        return progress.finish(run)
    data, lines, diff = await _packet_ending(run)
    return progress.finish(run, {"packet": data}, "\n".join([*lines, "", diff]).strip("\n"))


async def outcome(progress: Progress, working: Awaitable[Run[Any]]) -> Run[Any]:
    import asyncio

    try:
        return await working
    except RunFailed as failure:
        failed: Run[Any] = failure.run
        return failed
    except asyncio.CancelledError:
        await progress.interrupted()
        raise


def _packet_summary(report: PacketReport) -> list[str]:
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


async def _packet_ending(run: Run[Any]) -> tuple[dict[str, Any], list[str], str]:
    """Returns the report as data and as lines, and the diff. Of a run that is not over, the diff is that of now."""
    from kajitori.control.enforcement.packet import Packet
    from kajitori.control.enforcement.report import PacketReport
    from kajitori.journal.journal import current_journal

    report = PacketReport.of(run)
    data = report.model_dump() if report else {}
    created = creation(await current_journal().events(run.id, upto=1))
    if run.status not in FINAL and (folder := (created.get("options") or {}).get("dir")):
        changes = await Packet.from_record(run.notes["packet"], folder).workspace.changes(run.id)
        data |= {"changed": [change.path for change in changes.files], "diff": changes.diff}
    return data, _packet_summary(report) if report else [], data.get("diff", "")
