"""This module puts a paused run's questions to the person at the terminal."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.events import Decision, Pause
from kajitori.journal.vault import Vault
from kajitori.runtime.run import Run
from kajitori.terminal import wording
from kajitori.terminal.console import read_line, say
from kajitori.text import read_text

MAX_EDITED_BYTES = 1_000_000


async def question(pause: Pause, user: str) -> list[str]:
    """Words a pause's question with the real values of placeholders: nobody can approve a mail to `<EMAIL_1>`."""
    return [await Vault().reveal(user, line) for line in wording.question(pause)]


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
            changes[name] = text if isinstance(value, str) else json_or_text(text)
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


def json_or_text(text: str) -> Any:
    """Parses an argument that is no string. What is no JSON is left to the tool's own validation."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
