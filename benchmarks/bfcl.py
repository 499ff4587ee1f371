"""Tool calls of the local model on a sample of BFCL, with its grammar and without."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import json
import random
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import command
from kajitori.core.errors import KajitoriError, ModelError
from kajitori.core.messages import Message, Text
from kajitori.core.model import Epoch, Listener, ModelSettings, Request, ToolSpec
from kajitori.models.local import LocalModel
from kajitori.models.local.chatml import Transcript
from kajitori.models.local.model import generate, render

CATEGORIES = ("simple_python", "multiple", "parallel", "irrelevance")
MODES = ("constrained", "unconstrained")
SETTINGS = ModelSettings(max_output_tokens=384)
TYPES = {"dict": "object", "float": "number", "tuple": "array"}

Call = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Case:
    id: str
    category: str
    request: Request
    truth: list[dict[str, Any]]


def sample(folder: Path, size: int, seed: int) -> list[Case]:
    """`size` cases of each category, taken in turns. A larger sample contains a smaller one."""
    columns = []
    for category in CATEGORIES:
        name = f"BFCL_v4_{category}.json"
        rows = _rows(folder / name)
        random.Random(seed).shuffle(rows)
        answers = [] if category == "irrelevance" else _rows(folder / "possible_answer" / name)
        truths = {answer["id"]: answer["ground_truth"] for answer in answers}
        columns.append([Case(r["id"], category, _request(r), truths.get(r["id"], [])) for r in rows[:size]])
    return [case for turn in zip(*columns, strict=True) for case in turn]


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in command.require(path).read_bytes().splitlines() if line]


def _request(row: dict[str, Any]) -> Request:
    tools = tuple(ToolSpec(f["name"], f["description"], _schema(f["parameters"])) for f in row["function"])
    turn = row["question"][0]
    instructions = "\n".join(m["content"] for m in turn if m["role"] == "system")
    messages = [Message(m["role"], (Text(m["content"]),)) for m in turn if m["role"] != "system"]
    return Request(Epoch(instructions, tools, SETTINGS), messages)


def _schema(node: Any) -> Any:
    """BFCL's Python type names as JSON Schema."""
    if not isinstance(node, dict):
        return node
    schema = {key: _schema(value) for key, value in node.items() if (key, value) != ("type", "any")}
    if isinstance(schema.get("type"), str):
        schema["type"] = TYPES.get(schema["type"], schema["type"])
    return schema


def lenient_calls(text: str) -> list[Call] | None:
    """Calls wherever they are: with or without tags or fences, as JSON or Python. None if one is broken."""
    text = re.sub(r"<tools>(?:(?!arguments).)*?</tools>", "", text, flags=re.DOTALL)  # the list, echoed
    calls, position = [], 0
    for match in re.finditer(r"""\{\s*["']name["']\s*:""", text):
        if match.start() < position:
            continue
        data, position = _object_at(text, match.start())
        if data is None:
            return None
        arguments = data.get("arguments", data.get("parameters"))
        if isinstance(arguments, dict) and "description" not in data:
            calls.append((data["name"], arguments))
    return None if "<tool_call>" in text and not calls else calls


def _object_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    for end in (index + 1 for index in range(start, len(text)) if text[index] == "}"):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return parse(text[start:end]), end
    return None, start


def is_right(calls: list[Call], truth: list[dict[str, Any]]) -> bool:
    """Whether calls and expected calls pair off, in any order."""
    if not calls or not truth:
        return not calls and not truth
    name, arguments = calls[0]
    return any(
        name in expected
        and _accepts(expected[name], arguments)
        and is_right(calls[1:], truth[:index] + truth[index + 1 :])
        for index, expected in enumerate(truth)
    )


def _accepts(accepted: dict[str, list[Any]], given: dict[str, Any]) -> bool:
    return given.keys() <= accepted.keys() and all(
        any(_same(value, given[key]) for value in values) if key in given else "" in values
        for key, values in accepted.items()
    )


def _same(expected: Any, given: Any) -> bool:
    if isinstance(expected, dict):
        return isinstance(given, dict) and _accepts(expected, given)
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(_same, expected, given))
    if isinstance(expected, str) and isinstance(given, str):
        return _plain(expected) == _plain(given)
    return expected == given and isinstance(expected, bool) == isinstance(given, bool)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


def without_quotations(text: str) -> str:
    """Code that follows prose is an example for the reader, which the harness never runs."""
    return text if text.lstrip().startswith("`") else re.sub(r"(?s)```.*?(?:```|\Z)|`[^`\n]*`", "", text)


Readings = tuple[list[list[Call] | None], str]


async def constrained(model: LocalModel, request: Request) -> Readings:
    """One reading: what the harness would run. A call that got out as text is a failure to parse."""
    try:
        message = (await model.complete(request, Listener())).message
    except ModelError as error:
        if error.fault != "cut":
            raise
        return [None], str(error)
    calls = [(call.name, call.arguments) for call in message.calls]
    return [calls if lenient_calls(without_quotations(message.text)) == [] else None], message.text


async def unconstrained(model: LocalModel, request: Request) -> Readings:
    """Two readings, of which the better counts: with a quoted call taken as a call, and as text."""
    server, recipe = await model.load(Listener())
    epoch = replace(request.epoch, settings=replace(SETTINGS, extra_body={"grammar": ""}))
    transcript = Transcript(has_tools=False)
    await generate(server, render(recipe, replace(request, epoch=epoch)), transcript, Listener())
    text = transcript.written
    return [lenient_calls(text), lenient_calls(without_quotations(text))], text


async def measure(model: LocalModel, cases: list[Case]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in cases:
        for mode, ask in zip(MODES, (constrained, unconstrained), strict=True):
            readings, text = await ask(model, case.request)
            parsed = [calls for calls in readings if calls is not None]
            right = any(is_right(calls, case.truth) for calls in parsed)
            counts[f"{mode}_parseable"] += bool(parsed)
            counts[f"{mode}_accuracy"] += right
            counts[f"{mode}_quotes_a_call"] += lenient_calls(text) != lenient_calls(without_quotations(text))
            counts[f"{mode}_{case.category}"] += right
            detail = "" if right else f" {readings[0] or text!r}"
            print(f"{case.id} {mode}: {'right' if right else 'wrong'}{detail}", file=sys.stderr)
    return counts


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--per-category", type=int, default=10, metavar="N", help="default: 10")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--gguf", metavar="FILE", help="another model than the default")
    options = parser.parse_args()
    if options.per_category < 1:
        parser.error("--per-category must be 1 or more")
    cases = sample(options.data / "bfcl", options.per_category, options.seed)
    began = time.monotonic()
    try:
        counts = asyncio.run(measure(LocalModel(options.gguf), cases))
    except KajitoriError as error:
        raise SystemExit(str(error)) from None
    figures: command.Figures = {"cases": len(cases), "seed": options.seed}
    for mode in MODES:
        for name in ("parseable", "accuracy", "quotes_a_call", *CATEGORIES):
            among = len(cases) // len(CATEGORIES) if name in CATEGORIES else len(cases)
            figures[f"{mode}_{name}"] = counts[f"{mode}_{name}"] / among
    command.report(figures | {"seconds": time.monotonic() - began}, options.json)


if __name__ == "__main__":
    main()
