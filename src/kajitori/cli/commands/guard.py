"""`kajitori guard` shows each guard's verdict on a text."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.text import decode
from kajitori.terminal.console import piped_input, say, show, show_json, show_table
from kajitori.terminal.flags import Parser, add_command

if TYPE_CHECKING:
    from kajitori.control.guards import Guards


MAX_BYTES = 10_000_000


def configure(parser: Parser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    test_parser = add_command(commands, "test", test, "show each guard's verdict on a text")
    test_parser.add_argument("text", nargs="?", help="the text (default: stdin)")
    test_parser.add_argument("--file", metavar="FILE", help="read the text from a file")
    test_parser.add_argument(
        "--stage", choices=("input", "result", "output"), default="input", help="where it is met"
    )
    test_parser.add_argument(
        "--agent", metavar="FILE.py:NAME", help="use this agent's guards, not the built-in ones"
    )
    test_parser.add_argument("--model", help="a model for names and doubtful cases (default: rules alone)")


async def test(arguments: Namespace) -> int:
    from kajitori.runtime.guarding import try_guards

    text = _text(arguments)
    verdicts = await try_guards(_guards(arguments), text, arguments.stage)
    text = verdicts[-1].text if verdicts else text
    is_blocked = any(verdict.then == "block" for verdict in verdicts)
    if arguments.json:
        # A guard's own text is left out: it still holds what a later guard removes.
        each = [{name: value for name, value in asdict(v).items() if name != "text"} for v in verdicts]
        show_json({"stage": arguments.stage, "blocked": is_blocked, "text": text, "verdicts": each})
    elif not verdicts:
        say(f"No guard works on the {arguments.stage} stage.")
    else:
        show_table([(v.guard, v.then, f"{v.score:.2f}" if v.score else "", v.notice) for v in verdicts])
        if not is_blocked:
            show(f"\n{text.rstrip()}")
    return int(any(verdict.then != "pass" for verdict in verdicts))


def _guards(arguments: Namespace) -> list[Guards]:
    from kajitori.cli.programs import program_for
    from kajitori.control.guards import Guards, Injection, PersonalData, Secrets
    from kajitori.runtime.guarding import guards_of

    if arguments.agent is None:
        return [Guards(Secrets(), PersonalData(model=arguments.model), Injection(model=arguments.model))]
    if arguments.model:
        raise UsageError(
            "--model is for the built-in guards. An agent's guards name their own: leave it out."
        )
    program = program_for(arguments.agent, None)
    if found := guards_of(program):
        return found
    raise UsageError(f"{arguments.agent} has no guards. Add Guards() to the agent's use=[...].")


def _text(arguments: Namespace) -> str:
    if arguments.text is not None and arguments.file:
        raise UsageError("Give a text or --file, not both.")
    source = arguments.file or "stdin"
    try:
        if arguments.text not in (None, "-"):
            text = str(arguments.text)
        elif arguments.file:
            with open(Path(arguments.file).expanduser(), "rb", opener=own_files.opener) as file:
                if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                    raise UsageError(f"{source} is over {MAX_BYTES // 10**6} MB. Try a part of it.")
            text = decode(content)
        else:
            text = decode(piped_input(MAX_BYTES, needed=True))
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"Cannot read {source}: it is not UTF-8, UTF-16 or cp932 text.") from None
    if not text.strip():
        raise UsageError("There is no text to check. Give it as an argument, with --file or on stdin.")
    return text
