"""Finds the code of a run: the user's agent or workflow, or the built-in assistant."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from kajitori.agent import entry
from kajitori.agent.agent import Agent
from kajitori.agent.run import RunState
from kajitori.agent.runnable import Runnable
from kajitori.cli.dispatch import read_dotenv
from kajitori.cli.terminal import say
from kajitori.core import places
from kajitori.core.errors import UsageError
from kajitori.core.prompts import prompt
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store

ASSISTANT = "assistant"


def program_for(spec: str | None, folder: str | None) -> Runnable[Any]:
    """Its runs record `spec` and `folder`, from which `program_of` makes it again."""
    program: Runnable[Any]
    if spec is None:
        # The file tools bring instructions of their own, and the local model pays for every word.
        program, spec = (
            Agent(ASSISTANT, instructions="" if folder else prompt(__file__, ASSISTANT)),
            ASSISTANT,
        )
    else:
        program, spec = _load(spec)
    if folder is not None:
        from kajitori.tools.files import Files

        if not isinstance(program, Agent):
            raise UsageError(
                "--dir gives tools to an agent, and this is a workflow. Give its agents Files(...)."
            )
        program, folder = program._using(Files(folder)), str(Path(folder).expanduser().absolute())
    program._entry = {"entry": spec, "options": {"dir": folder}}
    return program


async def program_of(row: RunRow, spec: str | None, chosen_folder: str | None) -> Runnable[Any]:
    """Also moves to the folder that the run worked in, since its tools may use relative paths."""
    if row.parent:
        raise UsageError(f"Run {row.id} is part of run {row.parent}. Use that one.")
    created = RunState(await Store().events(row.id)).created.data
    recorded, folder = created.get("entry"), (created.get("options") or {}).get("dir")
    is_imported = row.imported or created.get("imported")
    if spec is None and recorded != ASSISTANT:
        if recorded is None:
            raise UsageError(
                f"Run {row.id} does not say where {row.name!r} is defined. Add --agent file.py:name."
            )
        if is_imported:
            raise UsageError(
                f"Run {row.id} was imported, so it may not choose what code runs here. "
                f"It names {recorded}: if that is right, pass it as --agent."
            )
        spec = recorded
    elif spec is not None:
        source, name = _split(spec)
        spec = f"{Path(source).expanduser().absolute()}:{name}" if source.endswith(".py") else spec
    if chosen_folder is not None:
        folder = str(Path(chosen_folder).expanduser().absolute())
    elif folder and is_imported:
        raise UsageError(
            f"Run {row.id} was imported, so it may not choose which files are read here. "
            f"It names {folder}: if that is right, pass it as --dir."
        )
    if not is_imported:
        _enter(created["cwd"])
    return program_for(spec, folder)


def _enter(folder: str) -> None:
    os.environ["KAJITORI_HOME"] = str(places.home())
    if os.environ.get("KAJITORI_CACHE"):
        os.environ["KAJITORI_CACHE"] = str(places.cache())
    try:
        os.chdir(folder)
    except OSError:
        say(f"The run's folder {folder} is gone, so it goes on in this one.")
    else:
        read_dotenv()


def _split(spec: str) -> tuple[str, str]:
    source, colon, name = spec.rpartition(":")
    return (source, name) if colon and (name.isidentifier() or not name) else (spec, "")  # as in C:\agent.py


def _load(spec: str) -> tuple[Runnable[Any], str]:
    source, name = _split(spec)
    absolute = str(Path(source).expanduser().absolute()) if source.endswith(".py") else source
    found = {key: value for key, value in entry.load_module(source).items() if isinstance(value, Runnable)}
    if not name and len(found) == 1:
        (name,) = found
    if name not in found:
        choices = ", ".join(f"{source}:{key}" for key in found)
        problem = f"has no agent or workflow called {name}" if name else "does not have exactly one agent"
        raise UsageError(
            f"{source} {problem}. " + (f"Use one of: {choices}." if found else "Define one at its top level.")
        )
    return found[name], f"{absolute}:{name}"
