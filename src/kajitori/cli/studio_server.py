"""This process loads the user's code for `kajitori studio`, and serves it until it is told to close."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import sys
import traceback
from argparse import Namespace
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from kajitori.agent.agent import Agent
from kajitori.cli.dispatch import telemetry_if_set
from kajitori.cli.programs import program_for, programs_in, split_spec
from kajitori.core.errors import KajitoriError
from kajitori.models import local
from kajitori.models.providers import found_keys
from kajitori.network.listening import WebServer
from kajitori.runtime.program import Program
from kajitori.studio import watching
from kajitori.studio.app import create_studio
from kajitori.studio.routes import Project
from kajitori.terminal.console import say

_POLL_SECONDS = 0.1


def serve(arguments: Namespace, listener: socket.socket, parent: Any, problem: str | None) -> None:
    """Serves Studio. `parent` is a pipe. It is sent the files to watch, and closes when this process is to end."""
    source = Path(split_spec(arguments.file)[0]).expanduser().absolute() if arguments.file else None
    project, suspects = Project(file=source.name if source else None, problem=problem), set()
    # Python would take its cached copy of a file that was saved twice in a second at the same size.
    sys.dont_write_bytecode = True
    app = None
    try:
        app = None if problem else _app(arguments, project)
    except (Exception, SystemExit) as error:
        project.problem = _describe(error)
        suspects = watching.files_behind(error) | ({source.parent} if source else set())
    if project.problem:
        say(project.problem)
    with telemetry_if_set():
        asyncio.run(
            _until_told(app or create_studio([], project, key=arguments.key), listener, parent, suspects)
        )


async def _until_told(app: FastAPI, listener: socket.socket, parent: Any, suspects: set[Path]) -> None:
    server = WebServer(app, app.state.supervisor.interrupt)
    server.capture_signals = contextlib.nullcontext  # type: ignore[assignment, method-assign]
    serving, modules = asyncio.create_task(server.serve([listener])), 0
    with contextlib.suppress(OSError):
        parent.send(suspects)  # before any run resumes: from now on this process is given time to close
        while not (serving.done() or parent.poll()):
            if modules != len(sys.modules):  # a tool may import a module only when it is called
                modules = len(sys.modules)
                parent.send(await asyncio.to_thread(watching.imported_files))
            await asyncio.sleep(_POLL_SECONDS)
    server.should_exit = True
    await serving


def _app(arguments: Namespace, project: Project) -> FastAPI:
    if arguments.file:
        programs = [_with_files(each, arguments.dir) for each in programs_in(arguments.file)]
    else:
        from kajitori.studio import ready

        programs = [program_for(None, arguments.dir), *ready.agents(project.owners), *ready.workflows()]
    return create_studio(
        programs, project, model=arguments.model, models=_models(arguments), key=arguments.key
    )


def _with_files(program: Program[Any], folder: str | None) -> Program[Any]:
    is_wanted = folder is not None and isinstance(program, Agent)
    return program_for(program.origin["entry"], folder) if is_wanted else program


def _models(arguments: Namespace) -> list[str]:
    """Returns the named models, one for each provider that has a key, and the local one if it is downloaded."""
    keyed = [model for _, model in found_keys() if "<" not in model]  # not azure/<deployment>
    default = os.environ.get("KAJITORI_MODEL", "").split()
    return [*arguments.allow_model, *default, *keyed, *(["local"] if local.is_ready() else [])]


def _describe(error: BaseException) -> str:
    """Returns the traceback from the user's own code on, without the frames that loaded it."""
    start = error.__traceback__
    while start and not watching.own_files([start.tb_frame.f_code.co_filename]):
        start = start.tb_next
    if start is None and isinstance(error, KajitoriError):
        return str(error)
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
