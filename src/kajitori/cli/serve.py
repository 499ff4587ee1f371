"""`kajitori serve`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from fastapi import FastAPI

from kajitori.cli.programs import program_for, programs_in
from kajitori.cli.terminal import say, show_json
from kajitori.core.errors import UsageError
from kajitori.core.usage import LIMITS, Budget
from kajitori.network.auth import HOW_TO_MAKE
from kajitori.network.http import is_loopback
from kajitori.network.listening import WebServer, listen
from kajitori.runtime.program import Runnable
from kajitori.server import create_app
from kajitori.server.tokens import VARIABLE, tokens_from


def built_in() -> list[Runnable[Any]]:
    """What is served when no file is named. A ready agent is offered by adding it here."""
    return [program_for(None, None)]


async def serve(arguments: Namespace) -> int:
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
    tokens = tokens_from(arguments.tokens)
    if tokens is None and not is_loopback(arguments.host):
        raise UsageError(
            f"Other machines could reach {arguments.host or 'every address'} and run your agents. "
            f"Give --tokens FILE or set {VARIABLE}, with a line of TOKEN USER for each user. {HOW_TO_MAKE}"
        )
    limits = {name: most for name in LIMITS if (most := getattr(arguments, f"max_{name}")) is not None}
    return create_app(
        [program for spec in arguments.files for program in programs_in(spec)] or built_in(),
        tokens=tokens,
        hosts=arguments.allow_host,
        origins=arguments.allow_origin,
        model=arguments.model,
        models=arguments.allow_model,
        max_budget=Budget(**limits),
    )
