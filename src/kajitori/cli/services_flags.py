"""The flags of `kajitori services`."""

import argparse

from kajitori.cli.flags import Commands, Parser, add_command, count


def add_services(root: "Commands[Parser]") -> None:
    command = add_command(root, "services", "services:services", "run a local PostgreSQL and Temporal")
    command.description = "Run a local PostgreSQL and Temporal for trying the fleet, until Ctrl-C."
    for name, port in (("postgres", 15432), ("temporal", 7233)):
        command.add_argument(
            f"--{name}-port", type=_port, default=port, metavar="N", help=f"0 for any (default: {port})"
        )


def _port(text: str) -> int:
    if (port := count(text)) > 65_535:
        raise argparse.ArgumentTypeError(f"{text} is not a port from 0 to 65535")
    return port
