"""`kajitori mcp serve`."""

from __future__ import annotations

import sys
from argparse import Namespace

from kajitori.cli.programs import program_for
from kajitori.cli.terminal import say, show_json
from kajitori.core.errors import UsageError
from kajitori.core.labels import Trust
from kajitori.mcp.server import AgentServer, stdio
from kajitori.network.http import is_loopback


async def serve(arguments: Namespace) -> int:
    if arguments.port is None:
        if not is_loopback(arguments.host):
            raise UsageError("--host goes with --port. Without them the server speaks on stdin and stdout.")
        if sys.stdin.isatty():
            say("Waiting for an MCP client on stdin. For HTTP, add --port 8000. Ctrl-C ends it.")
        stdio.claim()  # before the user's code is imported, since that may print
    programs = [program_for(spec, arguments.dir) for spec in dict.fromkeys(arguments.agents or [None])]
    trust: Trust = "trusted" if arguments.trust_input else "untrusted"
    server = AgentServer(*programs, user=arguments.user, model=arguments.model, trust=trust)
    for program in programs:
        program._check({"model": arguments.model}, None)
    if arguments.port is None:
        await server.run_stdio_async()
    else:
        on_ready = (lambda url: show_json({"url": url}, indent=None)) if arguments.json else None
        await server.run_streamable_http_async(host=arguments.host, port=arguments.port, on_ready=on_ready)
    return 0
