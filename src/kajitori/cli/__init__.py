"""This package is the `kajitori` command. Nothing heavy is imported until the arguments have been read."""

import os
import sys

__all__ = ["main"]


def main(argv: list[str] | None = None) -> int:
    """Runs the command line, and returns its exit code."""
    from kajitori.cli.parser import parse

    for stream in (sys.stdout, sys.stderr):
        # A console in cp932 lacks many characters, and an answer with one of them must still be shown.
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    arguments = parse(argv)
    try:
        from kajitori.cli.dispatch import dispatch

        status = dispatch(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `kajitori runs list | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
