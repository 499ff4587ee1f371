"""`kajitori serve` offers agents and workflows over HTTP."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from kajitori.core.errors import UsageError
from kajitori.core.usage import LIMITS, Budget
from kajitori.terminal.console import say, show_json
from kajitori.terminal.flags import Parser, count, set_handler

if TYPE_CHECKING:
    from fastapi import FastAPI


def configure(command: Parser) -> None:
    set_handler(command, serve)
    command.add_argument(
        "files", nargs="*", metavar="FILE.py[:NAME]", help="what to serve (default: the built-in agents)"
    )
    command.add_argument("--port", type=count, default=8000, metavar="N", help="0 for any (default: 8000)")
    command.add_argument("--host", default="127.0.0.1", help="any but loopback needs tokens")
    command.add_argument("--tokens", metavar="FILE", help="lines of TOKEN USER (default: KAJITORI_TOKENS)")
    command.add_argument("--model", action="append", help="in place of the agents' own; repeat for fallbacks")
    for flag, metavar, summary in (
        ("--allow-model", "MODEL", "another model that clients may choose"),
        ("--allow-host", "NAME", "a name that the Host header may have"),
        ("--allow-origin", "URL", "a site whose pages may call the API"),
    ):
        command.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{summary}; may be repeated"
        )
    budget = command.add_argument_group("the most that a client may give a run (default: the agent's budget)")
    for limit in ("steps", "tool-calls", "tokens"):
        summary = f"the most {limit.replace('-', ' ')} for a run"
        budget.add_argument(f"--max-{limit}", type=count, metavar="N", help=summary)
    budget.add_argument("--max-usd", type=float, metavar="DOLLARS", help="the most dollars for a run")
    budget.add_argument("--max-seconds", type=float, metavar="S", help="the most seconds for a run")


async def serve(arguments: Namespace) -> int:
    from kajitori.network.listening import WebServer, listen

    app = app_for(arguments)
    listener, url = listen(arguments.host, arguments.port)
    with listener:
        if arguments.json:
            show_json({"url": url}, indent=None)
        else:
            say(f"Serving {', '.join(app.state.catalog.served)} at {url}")
            say(f"The API is described at {url}/api/openapi.json. OpenAI clients take {url}/v1.")
        await WebServer(app, app.state.supervisor.interrupt).serve([listener])
    return 0


def app_for(arguments: Namespace) -> FastAPI:
    from kajitori.cli.programs import program_for, programs_in
    from kajitori.network.auth import HOW_TO_MAKE
    from kajitori.network.http import is_loopback
    from kajitori.server import create_app
    from kajitori.server.caller import TOKENS_VARIABLE, tokens_from

    tokens = tokens_from(arguments.tokens)
    if tokens is None and not is_loopback(arguments.host):
        raise UsageError(
            f"Other machines could reach {arguments.host or 'every address'} and run your agents. "
            f"Give --tokens FILE or set {TOKENS_VARIABLE}, with a line of TOKEN USER for each user. {HOW_TO_MAKE}"
        )
    limits = {name: most for name in LIMITS if (most := getattr(arguments, f"max_{name}")) is not None}
    return create_app(
        [program for spec in arguments.files for program in programs_in(spec)] or [program_for(None, None)],
        tokens=tokens,
        hosts=arguments.allow_host,
        origins=arguments.allow_origin,
        model=arguments.model,
        models=arguments.allow_model,
        max_budget=Budget(**limits),
    )
