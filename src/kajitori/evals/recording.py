"""Makes a case of a past run, and adds it to a cases file whose other lines stay as they are."""

from __future__ import annotations

import codecs
import csv
import io
import json
import os
import re
import textwrap
from pathlib import Path
from typing import Any

from kajitori.core import saving
from kajitori.core.errors import UsageError
from kajitori.core.events import creation
from kajitori.core.text import decode
from kajitori.core.yaml_reader import Problem
from kajitori.evals.answers import answer_of, as_text
from kajitori.evals.cases import field_named
from kajitori.evals.reading import MAX_BYTES, delimiter_of, format_of, parse_cases
from kajitori.journal.journal import current_journal
from kajitori.text import read_bytes, read_text


async def add_case(
    run_id: str, path: str | os.PathLike[str], *, expected: str | None = None
) -> dict[str, Any]:
    """Append the run's input, with its output and tool calls as the checks, and return those fields.

    `expected` is the right answer, for a run that gave a wrong one or none. Its tool calls are then left out.
    """
    fields = await _fields(run_id, expected)
    file = Path(path).expanduser().resolve()
    kind = format_of(file)
    content, text = (read_bytes(path, MAX_BYTES), read_text(path, MAX_BYTES)) if file.exists() else (b"", "")
    if fields["id"] in re.findall(r"[\w.:-]+", text):
        raise UsageError(f"{path} has run {fields['id']} already.")
    text += "\n" if text and not text.endswith("\n") else ""
    longer = {"yaml": _yaml, "json": _json, "jsonl": _json_line, "csv": _csv}[kind](text, fields)
    try:
        if parse_cases(longer, path).cases[-1].id != fields["id"]:
            raise UsageError("Its list of cases does not come last.")
        encoded = _like(content, longer)
    except (UsageError, UnicodeError) as error:
        cause = "Save it as UTF-8." if isinstance(error, UnicodeError) else error
        raise UsageError(f"Cannot add a case to {path}, which is unchanged. {cause}") from None
    try:
        saving.save_shared(file, encoded)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return fields


async def _fields(run_id: str, expected: str | None) -> dict[str, Any]:
    journal = current_journal()
    row = await journal.find(run_id)
    answer, events = await answer_of(row.id), await journal.events(row.id)
    created = creation(events)
    if "message" in created and any(part["type"] != "text" for part in created["message"]["parts"]):
        raise UsageError(f"Run {row.id} was given an image, which a cases file cannot hold.")
    if any(event.kind == "run.started" and event.data.get("previous") for event in events):
        raise UsageError(
            f"Run {row.id} follows earlier turns of its thread, and a case is a single turn. "
            f"To score it as it is, write a case with `run: {row.id}`."
        )
    fields: dict[str, Any] = {"id": row.id, "input": answer.input}
    if packet := answer.run.notes.get("packet"):
        fields = {"id": row.id, "packet": packet["path"] or packet["fields"]}
    if folder := (created.get("options") or {}).get("dir"):
        fields["dir"] = folder
    if expected is not None:
        return {**fields, "expected": expected}
    if answer.status != "completed":
        raise UsageError(
            f"Run {row.id} is {answer.status}, and has no output. Give the right one as --expected."
        )
    tools = [{"name": call.name, "arguments": call.arguments} for call in answer.calls]
    return fields if packet else {**fields, "expected": answer.output, **({"tools": tools} if tools else {})}


def _yaml(text: str, fields: dict[str, Any]) -> str:
    import yaml

    after = (
        text[found.end() :] if (found := re.search("^cases:", text, re.MULTILINE | re.IGNORECASE)) else text
    )
    first = re.search("^( *)-[ \n]", after, re.MULTILINE)
    item: str = yaml.safe_dump([fields], allow_unicode=True, sort_keys=False, width=10_000)
    return text + textwrap.indent(item, first[1] if first else "")


def _json(text: str, fields: dict[str, Any]) -> str:
    item = json.dumps(fields, ensure_ascii=False)
    before, bracket, after = (text if text.strip() else "[]\n").rpartition("]")
    comma = "" if before.rstrip().endswith("[") else ","
    return f"{before.rstrip()}{comma}\n  {item}\n{bracket}{after}"


def _json_line(text: str, fields: dict[str, Any]) -> str:
    return text + json.dumps(fields, ensure_ascii=False) + "\n"


def _csv(text: str, fields: dict[str, Any]) -> str:
    """The columns that it lacks are added at the end of its first row."""
    lines = (text if text.strip() else "id\n").split("\n")
    at = next(
        n for n, line in enumerate(lines) if line.strip(",;\t ") and not line.lower().startswith("sep=")
    )
    delimiter = delimiter_of(lines[at])
    header = [cell.strip() and _column(cell) for cell in next(csv.reader([lines[at]], delimiter=delimiter))]
    lacking = [name for name in fields if name not in header]
    lines[at] = delimiter.join([lines[at], *lacking])
    row = io.StringIO()
    cells = [as_text(fields[name]) if name in fields else "" for name in (*header, *lacking)]
    # The space keeps a spreadsheet from running the cell as a formula, and is dropped when cases are read.
    cells = [f" {cell}" if cell.startswith(tuple("=+-@")) else cell for cell in cells]
    csv.writer(row, delimiter=delimiter, lineterminator="\n").writerow(cells)
    return "\n".join(lines) + row.getvalue()


def _column(cell: str) -> str:
    try:
        return field_named(cell)
    except Problem:  # reading the longer file will say so, with the line
        return cell


def _like(content: bytes, text: str) -> bytes:
    """In the encoding, and with the line endings, that the file had."""
    old = decode(content)
    text = text.replace("\n", "\r\n") if "\r\n" in old else text
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.encode("utf-16")
    if content.startswith(codecs.BOM_UTF8):
        return text.encode("utf-8-sig")
    return text.encode("utf-8" if old.encode() == content else "cp932")
