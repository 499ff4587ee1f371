"""This module reads and extends files of cases in YAML, JSON, JSON Lines or CSV. A mistake names its line."""

from __future__ import annotations

import codecs
import csv
import io
import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kajitori.control.packet.problems import quotable
from kajitori.control.packet.reading import content_at
from kajitori.core import saving
from kajitori.core.errors import UsageError
from kajitori.core.events import creation
from kajitori.core.text import decode
from kajitori.core.yaml_reader import Content, Doubt, Place, Problem, bare, notices, parse
from kajitori.evals.answers import answer_of, as_text
from kajitori.evals.cases import SPELLINGS, Case, case_of, field_named, spelled
from kajitori.journal.journal import current_journal
from kajitori.text import read_bytes, read_text

MAX_BYTES = 20_000_000
MAX_CASES = 10_000
Cases = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
_FORMATS = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".txt": "csv"}
_TOP = ("name", "instructions", "defaults", "cases")
_CONTENTS: dict[str, Content] = {"schema": "typed", "note": "ignored"}
_CONTENTS |= dict.fromkeys(("input", "instructions", "rubric", "expected", "regex"), "prose")
_CONTENTS |= dict.fromkeys(("contains", "contains_any", "not_contains"), "prose")
_LISTS = ("contains", "contains_any", "not_contains", "tools", "forbidden_tools", "function")


@dataclass(frozen=True, slots=True)
class CaseFile:
    name: str
    cases: list[Case]
    folder: Path
    instructions: str = ""
    notices: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class _Row:
    """A row is a case as it was written. `lines` has the line of each field, where those differ."""

    line: int
    fields: Any
    lines: dict[str, int] = field(default_factory=dict)


def read_cases(source: Cases) -> CaseFile:
    """Raises `UsageError`."""
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, list | tuple):
            raise UsageError(f"Cases are a file's name or a list of dicts; got {source!r:.80}.")
        given = [_Row(number, fields) for number, fields in enumerate(source, 1)]
        return CaseFile("cases", _cases(given, {}, "case ", Path.cwd()), Path.cwd())
    return parse_cases(read_text(source, MAX_BYTES), source)


def parse_cases(text: str, source: str | os.PathLike[str]) -> CaseFile:
    name, path = os.fspath(source), Path(source).expanduser().absolute()
    top: dict[str, Any] = {}
    doubts: list[Doubt] = []
    try:
        match _format_of(path):
            case "csv":
                rows = list(_table(text))
            case "jsonl":
                rows = list(_json_lines(text))
            case _:
                top, rows = _document(text, doubts)
    except Problem as problem:
        raise UsageError(f"{name}:{problem.line or 1}: {problem}".rstrip()) from None
    if not rows:
        raise UsageError(f"{name} has no case. One is an `input` and a check, such as `expected`.")
    cases = _cases(rows, top.get("defaults", {}), f"{name}:", path.parent)
    return CaseFile(
        top.get("name") or path.name, cases, path.parent, top.get("instructions") or "", notices(name, doubts)
    )


def _format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(
            f"Cases are in a .yaml, .json, .jsonl or .csv file. Save {path.name} as one of those."
        )
    return _FORMATS[path.suffix.lower()]


def _cases(rows: Sequence[_Row], defaults: Mapping[str, Any], prefix: str, folder: Path) -> list[Case]:
    if not 0 < len(rows) <= MAX_CASES:
        raise UsageError(f"An eval has 1 to {MAX_CASES:,} cases; got {len(rows):,}.")
    cases: dict[str, Case] = {}
    for row in rows:
        try:
            case = case_of(row.fields, defaults, f"{prefix}{row.line}", folder)
        except Problem as problem:
            line = row.lines.get(bare(str(problem.place[0])), row.line) if problem.place else row.line
            raise UsageError(f"{prefix}{line}: {problem}".rstrip()) from None
        if (first := cases.setdefault(case.id, case)) is not case:
            raise UsageError(
                f"{case.place}: This case has the id of {first.place}, or the same input and no id. "
                "Join the two, or give each an id of its own."
            )
    return list(cases.values())


def _document(text: str, doubts: list[Doubt]) -> tuple[dict[str, Any], list[_Row]]:
    if _is_json_list(text):
        text = f'{{"cases": {text}}}'  # YAML's parser would refuse some of JSON's escapes
    data, lines = parse(text, _content_at, doubts)
    if not isinstance(data, dict):
        return {}, _rows(data, (), lines)
    if "cases" not in map(bare, data):
        if not {"input", "packet", "run"} & set(map(bare, data)):
            raise Problem(
                "There is no list of cases.", "Put them under `cases:`, each with a dash before it."
            )
        return {}, [_row(data, (), lines)]
    top: dict[str, Any] = {}
    for key, value in data.items():
        name, line = bare(key), lines[bare(key),]
        if name not in _TOP:
            raise Problem(
                f"There is no field {quotable(key)!r}.", f"The top has {', '.join(_TOP)}.", line=line
            )
        if name == "cases":
            value = _rows(value, (key,), lines)
        elif name == "defaults":
            row = _row(value or {}, (key,), lines)
            try:
                value = spelled(row.fields)
            except Problem as problem:
                problem.line = row.lines.get(bare(str(problem.place[0])), line) if problem.place else line
                raise
        elif not isinstance(value, str | None):
            raise Problem(f"{name} is text.", "Put quotes around it.", line=line)
        top[name] = value
    return top, top["cases"]


def _rows(items: Any, place: Place, lines: dict[Place, int]) -> list[_Row]:
    if not isinstance(items, list | None):
        fix = "Start each with a dash, as in `- input: What is 2+2?`."
        raise Problem("The cases are not a list.", fix, line=lines.get(_bare(place)))
    return [_row(each, (*place, n), lines) for n, each in enumerate(items or ()) if each is not None]


def _row(fields: Any, place: Place, lines: dict[Place, int]) -> _Row:
    line = lines.get(_bare(place), 1)
    if not isinstance(fields, dict):
        return _Row(line, fields)
    own = {bare(key): lines.get(_bare((*place, key)), line) for key in fields}
    return _Row(line, fields, own)


def _bare(place: Place) -> Place:
    return tuple(bare(step) if isinstance(step, str) else step for step in place)


def _content_at(place: Place) -> Content:
    """Scalars stay as they were written, so that `1.10` and `no` do. Only a schema needs its numbers."""
    steps = [step for step in place if isinstance(step, str)]
    name, *inner = (steps[1:] if steps[:1] in (["cases"], ["defaults"]) else steps) or [""]
    field = SPELLINGS.get(name, name)
    if field == "packet" and inner:
        return content_at(tuple(inner))
    return "any" if inner and field != "schema" else _CONTENTS.get(field, "any")


def _is_json_list(text: str) -> bool:
    try:
        return text.lstrip().startswith("[") and isinstance(json.loads(text, parse_int=str), list)
    except (ValueError, RecursionError):
        return False


def _json_lines(text: str) -> Iterator[_Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield _Row(number, parse(line, _content_at)[0])
            except Problem as problem:
                raise Problem(problem.message, "Write each case as JSON, on one line.", line=number) from None


def _table(text: str) -> Iterator[_Row]:
    named = re.match(r"sep=(.)\n", text, re.IGNORECASE)  # a line that Excel reads, and some programs write
    body = "\n" + text[named.end() :] if named else text
    reader = csv.reader(io.StringIO(body), delimiter=named[1] if named else _delimiter_of(body), strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if header:
                    yield _Row(line, _fields(header, cells))
                else:
                    header = _header(cells)
            line = reader.line_num + 1
    except csv.Error as error:
        fix = "Check its quotes. A cell holds 131,072 characters at most."
        raise Problem(f"This row cannot be read: {error}.", fix, line=line) from None
    except Problem as problem:
        problem.line = line
        raise


def _delimiter_of(text: str) -> str:
    first = next((line for line in text.split("\n") if line.strip()), "")
    return max(",;\t", key=first.count)


def _header(cells: list[str]) -> list[str]:
    try:
        names = [field_named(cell) if cell.strip() else "" for cell in cells]
    except Problem as problem:
        fix = f"{problem.fix} A column called note is ignored."
        raise Problem(f"The first row names the columns. {problem.message}", fix) from None
    if twice := next((name for name in names if name not in ("", "note") and names.count(name) > 1), None):
        raise Problem(f"There are two columns for {twice}.", "Keep one. For a list, put each item on a line.")
    return names


def _fields(header: list[str], cells: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, cell in zip([*header, *[""] * len(cells)], map(str.strip, cells), strict=False):
        if cell and not name:
            raise Problem("A cell is under no column's name.", "Put quotes around a cell that holds a comma.")
        if cell:
            fields[name] = _cell(name, cell)
    return fields


def _cell(name: str, cell: str) -> Any:
    """A list is JSON, or an item on each line."""
    if name == "schema" or (name in _LISTS and cell[0] in "[{"):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            if name in ("schema", "tools", "forbidden_tools"):
                raise Problem(f"{name} is not valid JSON.", "Check its quotes and brackets.") from None
    if name in _LISTS:
        parts = re.split("[\n,、]" if name.endswith("tools") else "\n", cell)
        return [part.strip() for part in parts if part.strip()]
    return (
        cell.replace(",", ".") if name.startswith("max_") and re.fullmatch(r"0,\d+|\d+,\d\d?", cell) else cell
    )


async def add_case(
    run_id: str, path: str | os.PathLike[str], *, expected: str | None = None
) -> dict[str, Any]:
    """Appends the run's input, with its output and tool calls as the checks, and returns those fields.

    `expected` is the right answer, for a run that gave a wrong one or none. Its tool calls are then left out.
    """
    fields = await _fields_of_run(run_id, expected)
    file = Path(path).expanduser().resolve()
    kind = _format_of(file)
    content, text = (read_bytes(path, MAX_BYTES), read_text(path, MAX_BYTES)) if file.exists() else (b"", "")
    if fields["id"] in re.findall(r"[\w.:-]+", text):
        raise UsageError(f"{path} has run {fields['id']} already.")
    text += "\n" if text and not text.endswith("\n") else ""
    longer = {"yaml": _with_yaml, "json": _with_json, "jsonl": _with_json_line, "csv": _with_csv}[kind](
        text, fields
    )
    try:
        if parse_cases(longer, path).cases[-1].id != fields["id"]:
            raise UsageError("Its list of cases does not come last.")
        encoded = _encoded_like(content, longer)
    except (UsageError, UnicodeError) as error:
        cause = "Save it as UTF-8." if isinstance(error, UnicodeError) else error
        raise UsageError(f"Cannot add a case to {path}, which is unchanged. {cause}") from None
    try:
        saving.save_shared(file, encoded)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return fields


async def _fields_of_run(run_id: str, expected: str | None) -> dict[str, Any]:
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


def _with_yaml(text: str, fields: dict[str, Any]) -> str:
    import yaml

    after = (
        text[found.end() :] if (found := re.search("^cases:", text, re.MULTILINE | re.IGNORECASE)) else text
    )
    first = re.search("^( *)-[ \n]", after, re.MULTILINE)
    item: str = yaml.safe_dump([fields], allow_unicode=True, sort_keys=False, width=10_000)
    return text + textwrap.indent(item, first[1] if first else "")


def _with_json(text: str, fields: dict[str, Any]) -> str:
    item = json.dumps(fields, ensure_ascii=False)
    before, bracket, after = (text if text.strip() else "[]\n").rpartition("]")
    comma = "" if before.rstrip().endswith("[") else ","
    return f"{before.rstrip()}{comma}\n  {item}\n{bracket}{after}"


def _with_json_line(text: str, fields: dict[str, Any]) -> str:
    return text + json.dumps(fields, ensure_ascii=False) + "\n"


def _with_csv(text: str, fields: dict[str, Any]) -> str:
    """The columns that it lacks are added at the end of its first row."""
    lines = (text if text.strip() else "id\n").split("\n")
    at = next(
        n for n, line in enumerate(lines) if line.strip(",;\t ") and not line.lower().startswith("sep=")
    )
    delimiter = _delimiter_of(lines[at])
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


def _encoded_like(content: bytes, text: str) -> bytes:
    """Returns the text in the encoding, and with the line endings, that the file had."""
    old = decode(content)
    text = text.replace("\n", "\r\n") if "\r\n" in old else text
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.encode("utf-16")
    if content.startswith(codecs.BOM_UTF8):
        return text.encode("utf-8-sig")
    return text.encode("utf-8" if old.encode() == content else "cp932")
