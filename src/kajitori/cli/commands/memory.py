"""`kajitori memory` shows, searches, changes and erases what is remembered of a user."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kajitori import memory
from kajitori.core.errors import UsageError
from kajitori.core.text import decode, shorten
from kajitori.terminal.console import inert, say, says_yes, show, show_json, show_table, write_new
from kajitori.terminal.flags import Handler, Parser, add_command, count
from kajitori.terminal.progress import Progress


def configure(parser: Parser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def of_a_user(name: str, handler: Handler, summary: str) -> Parser:
        command = add_command(commands, name, handler, summary)
        command.add_argument("--user", default="default", help="whose (default: default)")
        return command

    show_parser = of_a_user("show", show_memory, "show working memory and observations")
    show_parser.add_argument("--thread", help="only this thread's, with the messages behind each observation")
    show_parser.add_argument("--history", action="store_true", help="list each version of a note")

    threads_parser = of_a_user("threads", threads, "list threads, the latest first")
    threads_parser.add_argument(
        "--rename", nargs=2, metavar=("THREAD", "TITLE"), help="give a thread a title"
    )

    search_parser = of_a_user("search", search, "find past messages, as recall does")
    search_parser.add_argument("query", help="a question, or key words")
    search_parser.add_argument("--thread", help="only in this thread")
    search_parser.add_argument("--limit", type=count, default=10, metavar="N", help="how many (default: 10)")
    search_parser.add_argument("--embeddings", metavar="MODEL", help="local, none or a hosted model")

    edit_parser = of_a_user("edit", edit, "change working memory: in your editor, or by flags")
    edit_parser.add_argument("--name", default="memory", help="which note (default: memory)")
    edit_parser.add_argument("--thread", help="a thread's note, and not the user's")
    edit_parser.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="such as User/Hobbies=Go"
    )
    edit_parser.add_argument(
        "--remove", action="append", default=[], metavar="PATH", help="a field, an entry or an item"
    )
    edit_parser.add_argument(
        "--trust", action="store_true", help="vouch for all of the note, as if you had written it"
    )

    export_parser = of_a_user("export", export, "write all that is remembered of a user as JSON")
    export_parser.add_argument("-o", "--output", metavar="FILE", help="where (default: stdout)")

    add_command(commands, "prepare", prepare, "download the embedding model")

    forget_parser = add_command(
        commands, "forget", forget, "erase a user's runs, memory and documents for good"
    )
    forget_parser.add_argument("--user", required=True, help="whom")
    forget_parser.add_argument("--yes", action="store_true", help="do not ask")


async def show_memory(arguments: Namespace) -> int:

    user, thread = arguments.user, arguments.thread
    found = [note for note in await memory.notes(user) if not thread or note.thread in (None, thread)]
    ids = [thread] if thread else [each.id for each in await memory.threads(user)]
    logs = {each: log for each in ids if (log := await memory.observations(each, user=user))}
    if arguments.json:
        show_json(_plain({"notes": [*map(_note_data, found)], "observations": logs}))
        return 0
    lines = [line for note in found for line in _note_lines(note, arguments.history)]
    said = (
        {each.ref: each for each in await memory.messages(thread, user=user, results=True)} if thread else {}
    )
    for each, log in logs.items():
        lines.append(f"Observations of thread {each}")
        for observation in log:
            lines.append(f"{observation}{' (untrusted)' * (observation.label.trust == 'untrusted')}")
            lines += [f"    {ref} {_line(said[ref], 80)}" for ref in observation.messages[:5] if ref in said]
    show(inert("\n".join(lines).strip())) if lines else say(f"User {user} has no notes or observations.")
    return 0


async def threads(arguments: Namespace) -> int:

    if arguments.rename:
        await memory.rename(*arguments.rename, user=arguments.user)
    found = await memory.threads(arguments.user)
    if arguments.json:
        show_json(_plain(found))
    elif found:
        rows = [
            (each.id, f"{each.updated_at.astimezone():%Y-%m-%d %H:%M}", str(each.turns), each.title)
            for each in found
        ]
        show_table([("ID", "LAST TURN", "TURNS", "TITLE"), *rows])
    else:
        say(f"User {arguments.user} has no threads.")
    return 0


async def search(arguments: Namespace) -> int:

    if not arguments.query.strip():
        raise UsageError("The query is empty. Say what to look for.")
    found = await memory.search(
        arguments.query,
        user=arguments.user,
        thread=arguments.thread,
        limit=arguments.limit,
        embeddings=arguments.embeddings,
    )
    if found.note:
        say(found.note)
    if arguments.json:
        show_json([{"id": hit.said.ref, **_plain(hit)} for hit in found.hits])
    elif not found.hits:
        say("Nothing relevant is remembered.")
    else:
        for hit in found.hits:
            lines = [f"{hit.said.ref}, thread {hit.said.thread or '(none)'}"]
            lines += [f"  {_line(said, 100)}" for said in hit.before]
            lines += [f"> {_line(hit.said, 600)}", *(f"  {_line(said, 100)}" for said in hit.after), ""]
            show(inert("\n".join(lines)))
    return 0


async def edit(arguments: Namespace) -> int:
    from kajitori.memory.working import notes
    from kajitori.memory.working.changes import lookup, retyped

    where = {"user": arguments.user, "name": arguments.name, "thread": arguments.thread}
    note = await memory.edit(**where)
    changes: dict[str, Any] = {}
    remove = [_path(note, text) for text in arguments.remove]
    if arguments.trust and (arguments.set or remove):
        raise UsageError("Make the changes first, and then use --trust by itself.")
    key = notes.Key(arguments.user, arguments.name, arguments.thread or "")
    if arguments.trust:
        await notes.trust(key)
    for text in arguments.set:
        path, equals, value = text.partition("=")
        if not (equals and path.strip("/ ") and value.strip()):
            raise UsageError(f"--set takes PATH=VALUE, such as User/Hobbies=Go; got {text!r:.80}.")
        *above, last = _path(note, path)
        if lookup(note.data, [*above, last]) is None:
            say(f"{'/'.join([*above, last])} is a new field. A path has / between its names.")
        place = changes
        for name in above:
            if not isinstance(place := place.setdefault(name, {}), dict):
                raise UsageError(f"{name} is set both as a field and as a section.")
        place[last] = value.strip()
    if not (arguments.set or remove or arguments.trust):
        await notes.replace(key, retyped(_in_editor(note), [note.data]), base=note.data)
    note = await memory.edit(changes, remove=remove, **where)
    show_json(_plain(_note_data(note))) if arguments.json else show(inert(note.text))
    return 0


async def export(arguments: Namespace) -> int:
    from pydantic_core import to_json

    write_new(arguments.output, to_json(await memory.export(arguments.user), indent=2) + b"\n")
    return 0


async def prepare(arguments: Namespace) -> int:

    bar = Progress(quiet=False, as_json=True)
    await memory.prepare(listener=bar)
    bar.clear()
    show_json({"ready": True}) if arguments.json else say("There is nothing more to download.")
    return 0


async def forget(arguments: Namespace) -> int:

    if not arguments.yes:
        if not sys.stdin.isatty():
            raise UsageError("This cannot be undone. Add --yes to go ahead.")
        question = inert(f"Erase all runs, memory and documents of {arguments.user}, for good? [y/N] ")
        if not says_yes(question):
            say("Nothing was erased.")
            return 1
    count = await memory.forget(arguments.user)
    if arguments.json:
        show_json({"user": arguments.user, "runs": count})
    else:
        show(inert(f"User {arguments.user} is forgotten. Runs erased: {count}."))
    return 0


def _plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def _line(said: memory.Said, limit: int) -> str:
    from kajitori.memory.transcripts import day

    doubt = " (untrusted)" * (said.label.trust == "untrusted")
    return f"{day(said.time)} {said.speaker}{doubt}: {shorten(said.text, limit)}"


def _note_data(note: memory.Note) -> dict[str, Any]:
    return {"version": note.version, "text": note.text, "label": note.label, **_plain(note)}


def _note_lines(note: memory.Note, history: bool) -> Iterator[str]:
    from kajitori.memory.working.changes import as_text

    whose = f" of thread {note.thread}" if note.thread else ""
    doubt = f", untrusted (from {note.label.source})" if note.label.trust == "untrusted" else ""
    yield f"Note {note.name}{whose}, version {note.version}{doubt}\n{note.text}\n"
    for update in note.updates if history else ():
        who = f"run {update.run}" if update.run else "a person"
        for how, path, value in update.changes:
            what = f"{how} {'/'.join(map(as_text, path))} {'' if value is None else as_text(value)}"
            yield f"  {update.version} {update.time.astimezone():%Y-%m-%d %H:%M} {who}: {shorten(what, 100)}"


def _path(note: memory.Note, text: str) -> list[str]:
    """Parses a path in a note.

    A field's name alone is enough where only one section has it. A dot after a section's name is a slash.
    """
    from kajitori.memory.working.changes import lookup, sections

    path = [name.strip() for name in text.split("/") if name.strip()]
    if len(path) != 1 or lookup(note.data, path) is not None:
        return path
    dotted = path[0].split(".")
    if dotted[-1] and len(dotted) > 1 and isinstance(lookup(note.data, dotted[:1]), dict | list):
        return dotted
    holders = [list(above) for above, fields in sections(note.data) if lookup(fields, path) is not None]
    if len(holders) > 1:
        raise UsageError(
            f"{text} could be {' or '.join('/'.join([*each, text]) for each in holders[:5])}. Say which."
        )
    return [*holders[0], *path] if holders else path


def _in_editor(note: memory.Note) -> dict[str, Any]:
    import yaml

    from kajitori.core.yaml_reader import Problem, parse
    from kajitori.memory.working import notes

    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    if not editor:
        raise UsageError("Set EDITOR to edit the note there, or use --set PATH=VALUE and --remove PATH.")
    handle, name = tempfile.mkstemp(suffix=".yaml", prefix="kajitori-note-")
    with open(handle, "w", encoding="utf-8") as file:
        yaml.safe_dump(note.data, file, allow_unicode=True, sort_keys=False, width=10_000)
    try:
        if subprocess.run([*shlex.split(editor, posix=os.name == "posix"), name], check=False).returncode:
            raise UsageError("the editor ended with an error")
        content = Path(name).read_bytes()
        if len(content) > notes.MAX_NOTE_BYTES * 2:
            raise UsageError("it is too large")
        edited = (
            parse(decode(content).replace("\r\n", "\n"), lambda place: "prose")[0] if content.strip() else {}
        )
        if not isinstance(edited, dict):
            raise UsageError("it is not a list of names with their values")
    except (OSError, ValueError, Problem) as error:
        raise UsageError(f"The note was not changed: {error}. What you wrote is in {name}.") from None
    os.unlink(name)
    return edited
