"""This module lists the commands, and builds the parser. Only the module of the command that is run is imported."""

import importlib
import sys
from argparse import Namespace
from collections.abc import Container

from kajitori import __version__, apps
from kajitori.terminal.flags import EXIT_CODES, Parser

COMMANDS = {
    "run": "do one task and print the answer",
    "chat": "talk to an agent",
    **apps.COMMANDS,
    "slack": "serve an agent in Slack",
    "schedule": "run an agent or a workflow on a cron line",
    "runs": "inspect and steer past and live runs",
    "approvals": "answer the runs that wait for a person",
    "audit-log": "print who did what and why, as sealed JSON Lines",
    "lint": "check packets before they are run",
    "packet": "write the packet that a run is given",
    "serve": "offer agents and workflows over HTTP",
    "studio": "work with agents and their runs in a browser",
    "worker": "execute the runs that are submitted to the fleet",
    "services": "run a local PostgreSQL and Temporal",
    "db": "copy, back up and prune the store",
    "eval": "score agents and models on cases, and compare them",
    "mcp": "check and pin MCP servers, or be one",
    "memory": "see, search, change and erase what is remembered of a user",
    "knowledge": "index documents, and search them",
    "guard": "try the guards on some text",
    "doctor": "check this machine and the settings",
    "init": "make a project with an agent and a test",
}


def parse(argv: list[str] | None) -> Namespace:
    words = sys.argv[1:] if argv is None else argv
    return build([word for word in words if not word.startswith("-")][:1]).parse_args(words)


def build(loaded: Container[str] = COMMANDS) -> Parser:
    """Returns a parser that names every command, and knows the flags of those in `loaded`."""
    root = Parser(prog="kajitori", description="Run agents that survive a crash.", epilog=EXIT_CODES)
    root.add_argument("--version", action="version", version=f"kajitori {__version__}")
    root.set_defaults(telemetry=True)
    commands = root.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in loaded and name in apps.COMMANDS:
            apps.command_of(name).configure(parser)
        elif name in loaded:
            importlib.import_module(f"kajitori.cli.commands.{name.replace('-', '_')}").configure(parser)
    return root
