"""`kajitori approvals`, and the same questions asked inline when a person is at the terminal."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kajitori import runs
from kajitori.agent import following
from kajitori.cli import wording
from kajitori.cli.programs import program_of
from kajitori.cli.progress import Progress, report, ways_to_attend
from kajitori.cli.terminal import inert, read_line, say, show, show_json
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.events import APPROVALS, Decision, Pause
from kajitori.core.text import mend
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.vault import Vault, reveal
from kajitori.runtime.run import Run, RunState
from kajitori.text import read_text

MAX_EDITED_BYTES = 1_000_000


async def list_(arguments: Namespace) -> int:
    waiting = await runs.approvals(user=arguments.user)
    if arguments.json:
        values = [await Vault().values_in(run.user, [each.reason, each.arguments]) for run, each in waiting]
        show_json(
            [{**_data(*each), "placeholders": real} for each, real in zip(waiting, values, strict=True)]
        )
    elif not waiting:
        say("Nothing waits for approval.")
    else:
        for run, pause in waiting:
            heading = f"{pause.id}  run {run.id} of {run.name}, for {run.user}"
            show(inert("\n".join([heading, *await question(pause, run.user), ""])))
    return 0


async def approve(arguments: Namespace) -> int:
    changes = dict(map(_assignment, arguments.set))
    return await _answer(arguments, Decision("edit" if changes else "approve", arguments=changes or None))


async def reject(arguments: Namespace) -> int:
    return await _answer(arguments, Decision("reject"))


async def question(pause: Pause, user: str) -> list[str]:
    """With the real values of placeholders: nobody can approve a mail to `<EMAIL_1>`."""
    return [await reveal(user, line) for line in wording.question(pause)]


async def ask_inline(run: Run[Any]) -> list[Decision]:
    questions = {pause.id: await question(pause, run.user) for pause in run.pauses}
    # The event loop's own handler would leave Ctrl-C unheard until the next Enter.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _prompted(run.pauses, questions)
    finally:
        signal.signal(signal.SIGINT, handler)


def _prompted(pauses: Sequence[Pause], questions: dict[str, list[str]]) -> list[Decision]:
    decisions = []
    for pause in [pause for pause in pauses if pause.kind != "sleep"]:
        say("\n".join(questions[pause.id]))
        if pause.kind == "input":
            if text := read_line("Your answer, or Enter to give it later: "):
                decisions.append(Decision("answer", pause.id, result=text))
            continue
        while answer := (read_line(f"{', '.join(pause.choices)}, or Enter to decide later: ") or "").lower():
            answer = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}.get(answer, answer)
            if len(meant := [choice for choice in pause.choices if choice.startswith(answer)]) == 1:
                decision = Decision(meant[0], pause.id)
                if decision.choice == "reject":
                    decision = replace(decision, note=read_line("Why (the model is told): ") or "")
                if decision.choice == "edit" and not (decision := _edited(decision, pause)).arguments:
                    continue
                decisions.append(decision)
                break
    return decisions


def _edited(decision: Decision, pause: Pause) -> Decision:
    changes = {}
    for name, value in pause.arguments.items():
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
        if editor and isinstance(value, str) and "\n" in value:
            if (written := _in_editor(editor, value)) != value.strip():
                changes[name] = written
        elif text := read_line(f"{name} (Enter keeps it): "):
            changes[name] = text if isinstance(value, str) else _parsed(text)
    return replace(decision, arguments=changes)


def _in_editor(editor: str, text: str) -> str:
    with tempfile.TemporaryDirectory(prefix="kajitori-") as folder:
        path = Path(folder, "text.txt")
        path.write_text(f"{text}\n", encoding="utf-8")
        try:
            subprocess.run([*shlex.split(editor, posix=os.name == "posix"), path], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError):
            raise UsageError(f"{editor} failed, so nothing was decided. Check VISUAL and EDITOR.") from None
        return read_text(path, MAX_EDITED_BYTES).strip()


async def _answer(arguments: Namespace, decision: Decision) -> int:
    journal = current_journal()
    run, pause = await _find(journal, arguments.approval)
    if changes := decision.arguments:
        changes = {
            name: text if isinstance(pause.arguments.get(name, ""), str) else _parsed(text)
            for name, text in changes.items()
        }
    signed = replace(decision, pause=pause.id, note=arguments.reason, by=arguments.by, arguments=changes)
    is_in_fleet = await journal.in_fleet(run.id)
    heard = await following.heard_so_far(journal, run.id) if is_in_fleet else {}
    if not await runs.decide(run.id, signed):
        raise KajitoriError(f"Someone has just answered {pause.id}, and the first answer stands.")
    if is_in_fleet:  # the answer has woken it
        if arguments.no_resume:
            if arguments.json:
                show_json({**_data(run, pause), "decision": signed.choice})
            say(f"Recorded. The workers go on with the run. {ways_to_attend(run.id)}")
            return 0
        say("Recorded. The run goes on.")
        return await _follow(journal, run.id, heard, arguments)
    created = RunState(await journal.events(run.id, upto=1)).created.data
    row = await journal.row(run.id)
    is_resumable = created.get("entry") and not (
        created.get("deps") or row.imported or created.get("imported")
    )
    if arguments.no_resume or not is_resumable:
        if arguments.json:
            show_json({**_data(run, pause), "decision": signed.choice})
        how = (
            f"kajitori runs resume {run.id}"
            if is_resumable
            else f'agent.resume("{run.id}") in its own program'
        )
        say(f"Recorded. To go on: {how}")
        return 0
    say("Recorded. The run goes on.")
    progress = Progress(quiet=False, as_json=arguments.json)
    return await report(progress, (await program_of(row, None, None)).resume(run.id, on_event=progress))


async def _follow(journal: Journal, run_id: str, heard: following.Heard, arguments: Namespace) -> int:
    progress = Progress(quiet=False, as_json=arguments.json)
    progress.run_id = run_id

    async def at_rest() -> Run[Any]:
        await following.follow(journal, run_id, progress, heard)
        return await runs.get(run_id)

    return await report(progress, at_rest())


async def _find(journal: Journal, given: str) -> tuple[Run[Any], Pause]:
    waiting = [
        (run, pause)
        for run in [await runs.get(run_id) for run_id in await _paused_near(journal, given)]
        for pause in run.pauses
        if pause.kind in APPROVALS and not await journal.answered(pause.id)
    ]
    exact = [(run, pause) for run, pause in waiting if given in (pause.id, run.id)]
    found = exact or [
        (run, pause)
        for run, pause in waiting
        if given and any(id.startswith(given) for id in (pause.id, run.id))
    ]
    if len(found) == 1:
        return found[0]
    if found:
        listing = "".join(f"\n  {pause.id}: {pause.reason}" for _, pause in found)
        raise UsageError(f"{given} could mean {len(found)} approvals. Say which:{listing}")
    if await journal.answered(given):
        raise KajitoriError(f"{given} has been answered already, and the first answer stands.")
    raise UsageError(f"No approval {given!r} is waiting. `kajitori approvals list` shows those that are.")


async def _paused_near(journal: Journal, given: str) -> list[str]:
    """The paused runs that `given` could mean, so that thousands of others need not be loaded."""
    query = """
        SELECT id FROM runs WHERE status = 'paused' AND parent IS NULL AND NOT erased AND (
            (id >= ?1 AND id < ?2) OR EXISTS (
                SELECT 1 FROM events WHERE events.id > runs.n << 32 AND events.id < (runs.n + 1) << 32
                    AND kind = 'run.paused' AND instr(payload, ?3) > 0
            )
        ) ORDER BY n
    """
    start = mend(given)
    values = (start, f"{start}~", f'"{start}'.encode())
    return await journal.database.submit(lambda db: [run_id for (run_id,) in db.execute(query, values)])


def _data(run: Run[Any], pause: Pause) -> dict[str, Any]:
    extra = {"run": run.id, "agent": run.name, "user": run.user, "expired": pause.has_expired}
    return {**asdict(pause), "choices": list(pause.choices), **extra}


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"--set takes NAME=VALUE, such as --set to=sato@example.com; got {text!r:.80}.")
    return name, value


def _parsed(text: str) -> Any:
    """For an argument that is no string. What is no JSON is left to the tool's own validation."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
