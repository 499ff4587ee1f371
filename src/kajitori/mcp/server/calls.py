"""This module attends one call of a tool: the run that it starts or resumes, its progress, and how it ended."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import anyio
from mcp import types

from kajitori.core.errors import RunFailed
from kajitori.core.events import APPROVALS, Event, Pause
from kajitori.core.prompts import prompt
from kajitori.core.text import mend, shorten
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.mcp.server.offers import Offer
from kajitori.runtime.run import Run, shown_output

RESUME = "resume_run"
HEARTBEAT = 10.0  # seconds; clients give up on a call that stays silent
_BACKLOG = 100  # a slow client misses the oldest steps rather than holding the run back
Report = Callable[[float, float | None, str], Awaitable[None]]


class Call:
    """A call relays one run's progress: give `hear` to the run as its `on_event`, and the run to `attend`."""

    def __init__(self, run_id: str, report: Report | None, is_closing: Callable[[], bool]) -> None:
        self._run_id, self._report, self._is_closing = run_id, report, is_closing
        self._lines: deque[str] = deque(maxlen=_BACKLOG)
        self._news = asyncio.Event()
        self._is_ours = False
        self._task: asyncio.Task[Run[Any]] | None = None

    def hear(self, event: Event) -> None:
        self._is_ours = True
        if line := _progress(event, self._run_id):
            self._lines.append(line)
            self._news.set()

    def interrupt(self) -> None:
        """Leaves the run stopped, and lets the call say so."""
        if self._task:
            self._task.cancel()

    async def attend(self, working: Coroutine[Any, Any, Run[Any]]) -> Run[Any]:
        # In a context of its own: a client in this process may itself be inside a run.
        task = self._task = asyncio.create_task(working, context=current_runtime().new_context())
        task.add_done_callback(lambda _: self._news.set())
        try:
            await self._relay(task)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self._abandon(task)
            raise
        if task.cancelled():
            return await current_runtime().get(self._run_id)
        try:
            return task.result()
        except RunFailed as failure:
            failed: Run[Any] = failure.run
            return failed

    async def _relay(self, task: asyncio.Task[Any]) -> None:
        numbers, line = itertools.count(1), f"run {self._run_id}"
        while self._lines or not task.done():
            if not self._lines:
                self._news.clear()
                with anyio.move_on_after(HEARTBEAT):
                    await self._news.wait()
            if self._lines:
                line = self._lines.popleft()
            elif task.done():
                return
            if self._report:
                await self._report(next(numbers), None, line)

    async def _abandon(self, task: asyncio.Task[Any]) -> None:
        """A client's cancel ends the run for good. A server that shuts down leaves it to be resumed."""
        try:
            # In the fleet, it may be yet to start.
            is_ours = self._is_ours or await current_journal().in_fleet(self._run_id)
            if is_ours and not self._is_closing() and not task.done():
                await current_runtime().cancel(self._run_id, reason="The MCP client cancelled the call.")
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


async def result_of(run: Run[Any], offer: Offer) -> types.CallToolResult:
    """All but an output is an error, so that no program takes a notice for the answer."""
    waiting = [pause for pause in run.pauses if not await current_journal().answered(pause.id)]
    pauses = [{key: getattr(pause, key) for key in ("id", "kind", "name", "reason")} for pause in waiting]
    meta = {"kajitori": {"run": run.id, "status": run.status, "pauses": pauses}}
    if run.status != "completed":
        return error_result(await _status_text(run, waiting), meta)
    text, structured = offer.content(shown_output(run))
    result = types.CallToolResult(content=[types.TextContent(type="text", text=text)], _meta=meta)
    if structured is not None:
        result.structured_content = structured
    return result


def error_result(text: str, meta: dict[str, Any] | None = None) -> types.CallToolResult:
    content = types.TextContent(type="text", text=mend(text))
    return types.CallToolResult(content=[content], is_error=True, _meta=meta)


async def _status_text(run: Run[Any], waiting: list[Pause]) -> str:
    section: str = run.status
    if run.status in ("queued", "running", "stopped"):
        section = "interrupted" if await current_runtime().was_cut_short(run.id) else "stopped"
    questions = "\n".join(_question(run, pause) for pause in waiting)
    lines = [prompt(__file__, section, run=run.id, reason=run.reason, tool=RESUME, pauses=questions)]
    if section == "stopped" and run.partial:
        lines.append(prompt(__file__, "partial", partial=run.partial))
    return "\n".join(lines)


def _question(run: Run[Any], pause: Pause) -> str:
    if pause.kind == "sleep":
        return prompt(__file__, "for a time", time=pause.expires_at)
    if pause.kind == "input":
        command = f"`kajitori runs resume {run.id} --answer TEXT --pause {pause.id}`"
    elif pause.kind in APPROVALS:
        command = f"`kajitori approvals list`, then `kajitori approvals approve {pause.id}` or `reject`"
    else:
        command = f"`kajitori runs resume {run.id} {'|'.join(pause.choices)} --pause {pause.id}`"
    return prompt(__file__, "for a person", reason=pause.reason, command=command)


def _progress(event: Event, run_id: str) -> str | None:
    """Returns names only. What the steps are given and find stays in the journal."""
    match event.kind:
        case "run.started" if event.run_id == run_id:
            return f"run {run_id}"
        case "model.started":
            return "asking the model"
        case "tool.started" | "step.started" | "child.started":
            return shorten(mend(event.data["name"]), 100)
        case "progress" if event.data["unit"] == "bytes":
            return f"downloading: {event.data['done'] // 10**6:,} of {event.data['total'] // 10**6:,} MB"
    return None
