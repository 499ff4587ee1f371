"""`kajitori memory`."""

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

from pydantic_core import to_json, to_jsonable_python

from kajitori import memory
from kajitori.cli import terminal
from kajitori.cli.progress import Progress
from kajitori.cli.terminal import inert, read_line, say, show_json, show_table, write_new
from kajitori.core.errors import UsageError
from kajitori.core.model import Listener
from kajitori.core.text import decode, shorten
from kajitori.memory import Note, Said
from kajitori.memory.transcripts import day
from kajitori.memory.working import notes
from kajitori.memory.working.changes import as_text, lookup, retyped, sections


async def show(arguments: Namespace) -> int:
    user, thread = arguments.user, arguments.thread
    found = [note for note in await memory.notes(user) if not thread or note.thread in (None, thread)]
    ids = [thread] if thread else [each.id for each in await memory.threads(user)]
    logs = {each: log for each in ids if (log := await memory.observations(each, user=user))}
    if arguments.json:
        show_json(to_jsonable_python({"notes": [*map(_note_data, found)], "observations": logs}))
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
    terminal.show(inert("\n".join(lines).strip())) if lines else say(
        f"User {user} has no notes or observations."
    )
    return 0


async def threads(arguments: Namespace) -> int:
    if arguments.rename:
        await memory.rename(*arguments.rename, user=arguments.user)
    found = await memory.threads(arguments.user)
    if arguments.json:
        show_json(to_jsonable_python(found))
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
        show_json([{"id": hit.said.ref, **to_jsonable_python(hit)} for hit in found.hits])
    elif not found.hits:
        say("Nothing relevant is remembered.")
    else:
        for hit in found.hits:
            lines = [f"{hit.said.ref}, thread {hit.said.thread or '(none)'}"]
            lines += [f"  {_line(said, 100)}" for said in hit.before]
            lines += [f"> {_line(hit.said, 600)}", *(f"  {_line(said, 100)}" for said in hit.after), ""]
            terminal.show(inert("\n".join(lines)))
    return 0


async def edit(arguments: Namespace) -> int:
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
    show_json(to_jsonable_python(_note_data(note))) if arguments.json else terminal.show(inert(note.text))
    return 0


async def export(arguments: Namespace) -> int:
    write_new(arguments.output, to_json(await memory.export(arguments.user), indent=2) + b"\n")
    return 0


async def prepare(arguments: Namespace) -> int:
    bar = Progress(quiet=False, as_json=True)

    class Showing(Listener):
        def notice(self, text: str) -> None:
            bar._line(text)

        def progress(self, what: str, done: int, total: int, unit: str) -> None:
            bar._draw(what, done, total, unit)

    await memory.prepare(listener=Showing())
    bar.clear()
    show_json({"ready": True}) if arguments.json else say("There is nothing more to download.")
    return 0


async def forget(arguments: Namespace) -> int:
    if not arguments.yes:
        if not sys.stdin.isatty():
            raise UsageError("This cannot be undone. Add --yes to go ahead.")
        question = inert(f"Erase all runs, memory and documents of {arguments.user}, for good? [y/N] ")
        if (read_line(question) or "").lower() not in ("y", "yes"):
            say("Nothing was erased.")
            return 1
    count = await memory.forget(arguments.user)
    if arguments.json:
        show_json({"user": arguments.user, "runs": count})
    else:
        terminal.show(inert(f"User {arguments.user} is forgotten. Runs erased: {count}."))
    return 0


def _line(said: Said, limit: int) -> str:
    doubt = " (untrusted)" * (said.label.trust == "untrusted")
    return f"{day(said.time)} {said.speaker}{doubt}: {shorten(said.text, limit)}"


def _note_data(note: Note) -> dict[str, Any]:
    return {"version": note.version, "text": note.text, "label": note.label, **to_jsonable_python(note)}


def _note_lines(note: Note, history: bool) -> Iterator[str]:
    whose = f" of thread {note.thread}" if note.thread else ""
    doubt = f", untrusted (from {note.label.source})" if note.label.trust == "untrusted" else ""
    yield f"Note {note.name}{whose}, version {note.version}{doubt}\n{note.text}\n"
    for update in note.updates if history else ():
        who = f"run {update.run}" if update.run else "a person"
        for how, path, value in update.changes:
            what = f"{how} {'/'.join(map(as_text, path))} {'' if value is None else as_text(value)}"
            yield f"  {update.version} {update.time.astimezone():%Y-%m-%d %H:%M} {who}: {shorten(what, 100)}"


def _path(note: Note, text: str) -> list[str]:
    """A field's name alone is enough where only one section has it. A dot after a section's name is a slash."""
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


def _in_editor(note: Note) -> dict[str, Any]:
    import yaml

    from kajitori.core.yaml_reader import Problem, parse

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
