"""`kajitori packet` writes and previews what a run is given."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from datetime import datetime
from pathlib import Path

from kajitori.core import own_files
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.text import decode, dump, estimate_tokens, mend
from kajitori.terminal.console import piped_input, say, show, show_bytes, show_json
from kajitori.terminal.flags import Parser, add_command

MAX_LOG_BYTES = 20_000_000


def configure(parser: Parser) -> None:
    inner = parser.add_subparsers(metavar="COMMAND", required=True)
    init_parser = add_command(inner, "init", init, "start a packet, with the git state filled in")
    init_parser.add_argument("file", nargs="?", metavar="FILE", help="where (default: stdout)")
    init_parser.add_argument("--goal", help="the outcome")
    init_parser.add_argument(
        "--dir", default=".", metavar="FOLDER", help="the working folder (default: here)"
    )
    evidence_parser = add_command(inner, "evidence", evidence, "turn a raw log into an evidence entry")
    evidence_parser.add_argument("log", metavar="LOG", help="a file, or - for stdin")
    evidence_parser.add_argument("--source", help="what to call it (default: the file's name)")
    show_parser = add_command(inner, "show", show_packet, "print a packet as the model is given it")
    show_parser.add_argument("file", metavar="FILE", help="the packet")
    show_parser.add_argument(
        "--dir", default=".", metavar="FOLDER", help="the working folder (default: here)"
    )


async def init(arguments: Namespace) -> int:
    from kajitori.control.packet.starter import git_state, starter
    from kajitori.sandbox.paths import Folder

    try:
        state = await git_state(Folder(arguments.dir).root)
    except UsageError:
        raise
    except KajitoriError as error:
        state = {}
        say(f"current_state is left out: {error}.")
    outcome = mend(arguments.goal or "")
    data = {
        "goal": {"outcome": outcome, "done_when": []},
        "scope": {"allowed_paths": []},
        "current_state": state,
    }
    if not arguments.file:
        show_json(data) if arguments.json else show_bytes(starter(outcome, state).encode())
        return 0
    path = Path(arguments.file).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            file.write(
                dump(data) + b"\n" if path.suffix.lower() == ".json" else starter(outcome, state).encode()
            )
    except OSError as error:
        cause = "it exists" if os.path.lexists(path) else error.strerror
        raise UsageError(f"{path} was not written: {cause}. Name another file.") from None
    show_json({"id": str(path), **data}) if arguments.json else show(str(path))
    say("Fill it in, then check it with `kajitori lint`.")
    return 0


def evidence(arguments: Namespace) -> int:
    import yaml

    from kajitori.control.packet.evidence import evidence_from

    content, saved_at = _log(arguments.log)
    try:
        log = decode(content)
    except UnicodeError:
        log = content.decode(errors="replace")  # programs with different encodings write to one log
    source = arguments.source or ("stdin" if arguments.log == "-" else Path(arguments.log).name)
    entry = evidence_from(log, mend(source), saved_at.astimezone())
    if not entry.relevant_lines or log.count("\x00") * 100 > len(log):
        raise UsageError(f"{source} holds no text. Give a log as plain text; unpack it if it is compressed.")
    data = entry.model_dump(include={"source", "observed_at", "relevant_lines", "ruled_out"})
    data["implication"] = ""
    if arguments.json:
        show_json(data)
    else:
        show_bytes(yaml.safe_dump([data], allow_unicode=True, sort_keys=False, width=1000).encode())
        say("Put this under `evidence:`, and fill in the implication.")
    return 0


def show_packet(arguments: Namespace) -> int:
    from kajitori.control.packet.evidence import without_secrets
    from kajitori.control.packet.reading import load
    from kajitori.control.packet.render import as_text, render

    loaded = load(arguments.file)
    for warning in loaded.warnings:
        say(warning)
    if not loaded.spec.goal.outcome:
        raise UsageError(f"{loaded.name}:{loaded.line('goal')}: The goal is empty. Fill in goal.outcome.")
    sections = render(loaded.spec, arguments.dir)
    text = without_secrets(as_text(sections))
    if arguments.json:
        parts = [
            {"title": each.title, "text": without_secrets(each.text), "label": each.label.to_data()}
            for each in sections
        ]
        show_json({"text": text, "tokens": estimate_tokens(text), "sections": parts})
    else:
        show_bytes(text.encode() if sys.stdout.isatty() else f"{text}\n".encode())
        say(f"About {estimate_tokens(text):,} tokens.")
    return 0


def _log(name: str) -> tuple[bytes, datetime]:
    if name == "-":
        return piped_input(MAX_LOG_BYTES, needed=True), datetime.now()
    try:
        with open(os.path.expanduser(name), "rb", opener=own_files.opener) as file:
            content, saved_at = file.read(MAX_LOG_BYTES + 1), os.fstat(file.fileno()).st_mtime
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    if len(content) > MAX_LOG_BYTES:
        raise UsageError(f"{name} is over {MAX_LOG_BYTES // 10**6} MB. Pipe in its end, with `tail` and `-`.")
    return content, datetime.fromtimestamp(saved_at)
