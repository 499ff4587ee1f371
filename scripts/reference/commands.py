"""This module lists every command and flag, read from the parser.

argparse's own help is not used, since it differs with the terminal's width and the version of Python.
"""

import argparse
from collections.abc import Iterator

from kajitori.cli.parser import build
from kajitori.terminal.flags import EXIT_CODES, Commands, Parser, add_running
from scripts.reference.markdown import prose, table

EVERYWHERE = ("--help", "--json")
SHARED = "Model and budget flags"


def reference() -> str:
    running = Parser()
    add_running(running)
    shared = rows(running)
    sections = [_section(*command, shared) for command in walk(build(), "kajitori")]
    return "\n\n".join([f"## {SHARED}", table(("flag", ""), shared), "## Every command", *sections])


def walk(parser: Parser, name: str) -> Iterator[tuple[str, Parser]]:
    """Yields the commands that do something, without the words that only group them."""
    if parser.get_default("handler"):
        yield name, parser
    inner = dict(parser.get_default("branches") or {})
    for action in parser._actions:
        if isinstance(action, Commands):
            inner |= action.choices
    for word, command in inner.items():
        yield from walk(command, f"{name} {word}")


def rows(parser: Parser) -> list[tuple[str, str]]:
    return [
        (f"`{_spelling(action)}`", prose((action.help or "").replace("%%", "%"))) for action in _own(parser)
    ]


def _section(name: str, parser: Parser, shared: list[tuple[str, str]]) -> str:
    needed = [_spelling(action) for action in _own(parser) if action.required or not action.option_strings]
    text = f"`{' '.join([name, *needed])}`: {prose(parser.description or '')}"
    own = rows(parser)
    if all(row in own for row in shared):
        own = [row for row in own if row not in shared]
        text += f" It takes the [{SHARED.lower()}](#{SHARED.lower().replace(' ', '-')})."
    for group in parser._mutually_exclusive_groups:
        text += (
            f" Only one of {', '.join(f'`{action.option_strings[-1]}`' for action in group._group_actions)}."
        )
    parts = [f"### `{name.removeprefix('kajitori ')}`", text]
    if own:
        parts.append(table(("argument", ""), own))
    if parser.epilog and EXIT_CODES not in parser.epilog:
        parts.append(prose(parser.epilog.replace("exit codes:", "Exit codes:")) + ".")
    return "\n\n".join(parts)


def _own(parser: Parser) -> list[argparse.Action]:
    return [
        action
        for action in parser._actions
        if not isinstance(action, Commands)
        and action.help != argparse.SUPPRESS
        and not any(flag in EVERYWHERE for flag in action.option_strings)
    ]


def _spelling(action: argparse.Action) -> str:
    value = action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper()
    value = " ".join(value) if isinstance(value, tuple) else value
    if action.nargs in ("*", "+"):
        value += "..."
    if action.nargs in ("?", "*") or not (action.option_strings or action.required):
        value = f"[{value}]"
    return " ".join(filter(None, [", ".join(action.option_strings), value if action.nargs != 0 else ""]))
