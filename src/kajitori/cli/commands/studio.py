"""`kajitori studio` keeps the port, and replaces the process that serves when the code changes."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import socket
import threading
import time
import webbrowser
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.terminal.console import say, show, show_json
from kajitori.terminal.flags import Parser, count, set_handler

if TYPE_CHECKING:
    from kajitori.studio.watching import Watch


DEFAULT_PORT = 4777
_HOST = "127.0.0.1"
_PORTS_TRIED = 20
_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 15.0  # above what a server gives its streams and its effects


def configure(command: Parser) -> None:
    set_handler(command, studio)
    command.add_argument(
        "file", nargs="?", metavar="FILE.py[:NAME]", help="your agents (default: the built-in ones)"
    )
    command.add_argument(
        "--port", type=count, metavar="N", help=f"0 for any (default: the first free one from {DEFAULT_PORT})"
    )
    command.add_argument("--no-browser", action="store_true", help="only print the address")
    command.add_argument(
        "--link", action="store_true", help="print a secret link, for a browser that is not seen to be yours"
    )
    command.add_argument("--model", action="append", help="in place of the agents' own; repeat for fallbacks")
    command.add_argument(
        "--allow-model",
        action="append",
        default=[],
        metavar="MODEL",
        help="another model for the model switch; may be repeated",
    )
    command.add_argument("--dir", metavar="FOLDER", help="files that the agents may list, search and read")


def studio(arguments: Namespace) -> int:
    from kajitori.studio.watching import Watch

    files = _check(arguments)
    # Under WSL the browser is Windows's, whose requests come through a relay.
    wants_link = arguments.link or "WSL_DISTRO_NAME" in os.environ
    arguments.key = secrets.token_urlsafe(24) if wants_link else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _listen(arguments.port) as listener, contextlib.suppress(KeyboardInterrupt):
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        link = f"{url}/{arguments.key}/" if arguments.key else None
        if arguments.json:
            show_json({"url": url, **({"link": link} if link else {})}, indent=None)
        else:
            show(f"Studio is at {link or url}")
            if link:
                say("Whoever has this link can read every run and approve its calls, until Studio stops.")
            say("Press Ctrl-C to stop it.")
        # Every account can read a browser's command line, so it is given no link.
        if not (arguments.no_browser or link):  # its request waits at the port until there is a server
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        problem = None
        while True:
            watch = Watch(files)
            problem = _serve_until_changed(arguments, listener, watch, problem)
            files = [path for path in watch.stamps if not path.is_dir()]
    return 0


def _serve_until_changed(
    arguments: Namespace, listener: socket.socket, watch: Watch, problem: str | None
) -> str | None:
    """Serves until a file changes or, if the server dies instead, returns what to tell the page."""
    import multiprocessing

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(arguments, listener, theirs, problem))
    server.start()
    theirs.close()
    has_loaded = False
    try:
        while not (changed := watch.changed()):
            try:
                if ours.poll(_POLL_SECONDS):
                    watch.add(ours.recv())
                    has_loaded = True
            except (EOFError, OSError):
                server.join(_CLOSING_SECONDS)
                if problem or not watch.stamps:
                    raise KajitoriError(f"Studio's server ended with code {server.exitcode}.") from None
                return f"The process ended with code {server.exitcode}. Save the file to load it again."
        say(f"{changed.name} has changed. Reloading.")
        time.sleep(_POLL_SECONDS)  # an editor may save in several steps
        return None
    finally:
        ours.close()  # which tells the server to close
        try:
            server.join(_CLOSING_SECONDS if has_loaded else 0)
        finally:
            server.kill()
            server.join()


def _serve(*arguments: object) -> None:
    from kajitori.cli.studio_server import serve

    # Ctrl-C reaches both processes, and the first one decides. SIG_IGN would be passed on to a tool's commands.
    signal.signal(signal.SIGINT, lambda *_: None)
    serve(*arguments)  # type: ignore[arg-type]


def _check(arguments: Namespace) -> list[Path]:
    """Refuses what no edit of the code could mend, and gives the files to watch at first."""
    from kajitori.cli.programs import split_spec
    from kajitori.models import resolve

    for name in (*(arguments.model or [None]), *arguments.allow_model):
        resolve(name)
    if arguments.dir is not None and not Path(arguments.dir).expanduser().is_dir():
        raise UsageError(f"There is no folder {arguments.dir}. Give --dir one that exists.")
    if arguments.file is None:
        return []
    path = Path(split_spec(arguments.file)[0]).expanduser().absolute()
    if path.suffix != ".py" or not path.is_file():
        raise UsageError(f"There is no Python file {path}. Name one that defines an agent or a workflow.")
    return [path]


def _listen(port: int | None) -> socket.socket:
    ports = range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED) if port is None else [port]
    for each in ports:
        try:
            return socket.create_server((_HOST, each))
        except (OSError, OverflowError) as error:
            problem = error
    raise UsageError(f"Cannot listen on port {ports[-1]}: {problem}. Choose another with --port.")
