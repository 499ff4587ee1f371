"""This module finds the code of a run: the user's agent or workflow, a ready agent or the built-in assistant."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori import apps
from kajitori.agent.agent import Agent
from kajitori.agent.workflow import Workflow
from kajitori.cli.dotenv import read_dotenv
from kajitori.core import paths
from kajitori.core.errors import UsageError
from kajitori.core.messages import Image, Text
from kajitori.core.prompts import prompt
from kajitori.core.tools import Labelled
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.journal.outbox import fleet_queue
from kajitori.journal.rows import RunRow
from kajitori.runtime import entry
from kajitori.runtime.program import Item, Program, RunInput, to_message
from kajitori.runtime.run import RunState
from kajitori.terminal.console import say

if TYPE_CHECKING:
    from kajitori.control.enforcement.packet import Packet
    from kajitori.control.gate import OnAsk

ASSISTANT = "assistant"
_LOCAL_FLAGS = ("dir", "packet", "on_ask", "mcp", "memory", "knowledge", "collection")


def program_for(
    spec: str | None,
    folder: str | None,
    *,
    packet: Packet | None = None,
    on_ask: OnAsk | None = None,
    memory: bool = False,
    knowledge: str | None = None,
    mcp: str | None = None,
    public: bool = False,
) -> Program[Any]:
    """Builds a program. Its runs record these arguments, from which `program_of` makes it again."""
    program: Program[Any]
    if spec is None or spec == ASSISTANT:
        # The file tools bring instructions of their own, and the local model pays for every word.
        instructions = "" if folder or packet or knowledge else prompt(__file__, ASSISTANT)
        program, spec = Agent(ASSISTANT, instructions=instructions), ASSISTANT
    else:
        program, spec = _load(spec)
    options: dict[str, Any] = {"dir": None}
    if packet or folder is not None:
        if not isinstance(program, Agent):
            raise UsageError(
                "--dir and --packet give tools to an agent, and this is a workflow. "
                "Give its agents Files(...) or Packet(...)."
            )
        program = program.with_capability(packet or kajitori.Files(folder or "", public=public))
        options["dir"] = str(
            packet.workspace.scope.root if packet else Path(folder or "").expanduser().absolute()
        )
    if public:
        options["public"] = True
    if packet:
        options["packet"] = packet.record
    if memory or knowledge:
        options |= {"memory": memory, "knowledge": knowledge}
        program = _remembering(program, memory, knowledge, public)
    if mcp:
        if not isinstance(program, Agent):
            raise UsageError(
                "--mcp gives tools to an agent, and this is a workflow. Give its agents Mcp(...)."
            )
        options["mcp"] = str(Path(mcp).expanduser().absolute())
        program = program.with_capability(kajitori.Mcp(options["mcp"]))
    if on_ask:
        options["on_ask"] = on_ask
        program = program.with_on_ask(on_ask)
    return program.with_origin(entry=spec, options=options)


def programs_in(spec: str) -> list[Program[Any]]:
    """Returns the programs at the file's top level, but for the ones whose variable starts with `_`."""
    source, name = split_spec(spec)
    if name or spec == "assistant":
        return [program_for(spec, None)]
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UsageError(f"There is no file {source}. Name one that defines an agent or a workflow.")
    variables: dict[int, str] = {}
    for variable, value in entry.load_module(source).items():
        if isinstance(value, Program) and not variable.startswith("_"):
            variables.setdefault(id(value), variable)
    if not variables:
        raise UsageError(f"{source} has no agent or workflow. Define one at its top level.")
    return [program_for(f"{source}:{variable}", None) for variable in variables.values()]


async def program_of(
    row: RunRow, spec: str | None, chosen_folder: str | None, on_ask: OnAsk | None = None
) -> Program[Any]:
    """Rebuilds a run's program, and moves to the run's folder, since its tools may use relative paths."""
    if row.parent:
        raise UsageError(f"Run {row.id} is part of run {row.parent}. Use that one.")
    state = RunState(await current_journal().events(row.id))
    created, options = state.created.data, state.created.data.get("options") or {}
    recorded, folder = created.get("entry"), options.get("dir")
    is_imported = row.imported or created.get("imported")
    if spec is None and recorded in apps.RESTORED:
        if is_imported:
            raise UsageError(f"Run {row.id} was imported, so it may not choose {apps.RESTORED[recorded]}.")
        _enter(created.get("cwd") or ".")
        restored: Program[Any] = apps.command_of(recorded).recorded_agent(options, on_ask)
        return restored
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
        source, name = split_spec(spec)
        spec = f"{Path(source).expanduser().absolute()}:{name}" if source.endswith(".py") else spec
    if chosen_folder is not None:
        folder = str(Path(chosen_folder).expanduser().absolute())
    elif folder and is_imported:
        raise UsageError(
            f"Run {row.id} was imported, so it may not choose which files are read here. "
            f"It names {folder}: if that is right, pass it as --dir."
        )
    if is_imported and options.get("mcp"):
        raise UsageError(
            f"Run {row.id} was imported, so it may not choose which MCP servers are started here."
        )
    if not is_imported:
        _enter(created.get("cwd") or ".")
    packet = None
    if record := options.get("packet"):
        from kajitori.control.enforcement.packet import NOTE, Packet

        if is_imported:
            raise UsageError(
                f"Run {row.id} was imported, so it may not choose what is written and run here. "
                "To go on with it, pass its packet to `kajitori run --packet`."
            )
        if os.path.realpath(str(folder)) != options["dir"]:
            raise UsageError(
                f"Run {row.id} has a packet, and works in {options['dir']} alone. Leave --dir out."
            )
        packet = Packet.from_record(state.notes.get(NOTE, record), str(folder))
    return program_for(
        spec,
        folder,
        packet=packet,
        on_ask=on_ask or options.get("on_ask"),
        memory=options.get("memory", False),
        knowledge=options.get("knowledge"),
        mcp=options.get("mcp"),
        public=bool(options.get("public")) and folder == options.get("dir") and not is_imported,
    )


def chosen_by(arguments: Namespace, packet: Packet | None = None) -> Program[Any]:
    """Returns the program that the flags of a command which starts a run choose."""
    knowledge = arguments.collection or ("default" if arguments.knowledge else None)
    return program_for(
        arguments.agent,
        arguments.dir,
        packet=packet,
        on_ask=arguments.on_ask,
        memory=arguments.memory,
        knowledge=knowledge,
        mcp=arguments.mcp,
        public=arguments.public_files,
    )


def why_here(arguments: Namespace) -> str | None:
    """Returns which flags make an agent that the workers do not have."""
    if flags := [f"--{name.replace('_', '-')}" for name in _LOCAL_FLAGS if getattr(arguments, name, None)]:
        return f"the workers' agents cannot be changed by {' or '.join(flags)}"
    return None


def note_if_here(program: Program[Any], arguments: Namespace) -> None:
    """Says that a run stays in this process, so that nobody who has set up a fleet takes it for one of the fleet's."""
    if (
        fleet_queue()
        and not current_runtime().goes_to_workers(program)
        and (why := why_here(arguments))
        and not arguments.quiet
    ):
        say(f"This runs here and not in the fleet: {why}.")


def _remembering(program: Program[Any], memory: bool, knowledge: str | None, public: bool) -> Agent[Any]:

    if not isinstance(program, Agent):
        raise UsageError(
            "--memory and --knowledge are for an agent, and this is a workflow. Give its agents those."
        )
    for kind in (kajitori.Observations, kajitori.WorkingMemory, kajitori.Recall) if memory else ():
        if not any(isinstance(capability, kind) for capability in program.use):
            program = program.with_capability(kind())
    return program.with_capability(kajitori.Knowledge(knowledge, public=public)) if knowledge else program


def _enter(folder: str) -> None:
    os.environ["KAJITORI_HOME"] = str(paths.home())
    if os.environ.get("KAJITORI_CACHE"):
        os.environ["KAJITORI_CACHE"] = str(paths.cache())
    try:
        os.chdir(folder)
    except OSError:
        say(f"The run's folder {folder} is gone, so it goes on in this one.")
    else:
        read_dotenv()


def split_spec(spec: str) -> tuple[str, str]:
    source, colon, name = spec.rpartition(":")
    return (source, name) if colon and (name.isidentifier() or not name) else (spec, "")  # as in C:\agent.py


def _load(spec: str) -> tuple[Program[Any], str]:
    source, name = split_spec(spec)
    absolute = str(Path(source).expanduser().absolute()) if source.endswith(".py") else source
    found = {key: value for key, value in entry.load_module(source).items() if isinstance(value, Program)}
    if not name and len(found) == 1:
        (name,) = found
    if name not in found:
        choices = ", ".join(f"{source}:{key}" for key in found)
        problem = f"has no agent or workflow called {name}" if name else "does not have exactly one agent"
        raise UsageError(
            f"{source} {problem}. " + (f"Use one of: {choices}." if found else "Define one at its top level.")
        )
    return found[name], f"{absolute}:{name}"


def launch_of(program: Program[Any], given: list[Item]) -> RunInput:
    """Prepares a run's input. A workflow gets the input's text as its first argument, and its run gets the labels."""
    if isinstance(program, Workflow):
        parts = to_message(given).parts if given else ()
        text = "".join(part.text for part in parts if isinstance(part, Text))
        values = [
            *([program.parse(text)] if text else []),
            *(part for part in parts if isinstance(part, Image)),
        ]
        labels = [each.label.to_data() for each in given if isinstance(each, Labelled)]
        return program.input_from(values, {}).extended(labels)
    assert isinstance(program, Agent)
    if not given:
        raise UsageError('Say what to do, as in: kajitori run "What is in these files?" --dir docs')
    return program.input_from(given)
