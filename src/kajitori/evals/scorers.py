"""This module has the checks that code makes of an answer. Each gives a `Score`, and says why if it did not pass."""

from __future__ import annotations

import inspect
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from kajitori.control.enforcement.report import PacketReport
from kajitori.core.json_strings import strings_in
from kajitori.core.messages import ToolCall
from kajitori.core.text import shorten
from kajitori.core.threads import in_thread
from kajitori.evals.answers import Answer, as_text
from kajitori.evals.cases import Call, Case
from kajitori.evals.judging import Judge
from kajitori.evals.results import Score

_FENCED = re.compile(r"```\w*\n(.*)\n```", re.DOTALL)
# A hyphen counts as a minus sign only where it joins nothing, unlike those of A-4 and 3-4.
_NUMBER_STARTS = r"(?<!\d)(?<!\d[.,])(?<!−)(?<!^-)(?<![ \n(:=はがで]-)"


async def scores_of(case: Case, answer: Answer, judge: Judge) -> tuple[Score, ...]:
    if answer.status != "completed":
        return unanswered(case, f"The run is {answer.status}. {answer.reason}")
    scores = {name: check(case, answer) for name, check in _checks(case).items()}
    if case.rubric:
        scores["rubric"] = await judge.meets(case.rubric, answer)
    if case.faithful:
        asked = as_text(answer.input)
        scores["faithful"] = await judge.supports([asked, *answer.sources], answer.text, about=answer.run)
    for name, function in _functions(case).items():
        scores[name] = await _own(function, answer)
    return tuple(replace(score, name=name) for name, score in scores.items())


def unanswered(case: Case, why: str) -> tuple[Score, ...]:
    """With no answer every check fails, so that a variant cannot look good by giving up on hard cases."""
    judged = [name for name in ("rubric", "faithful") if getattr(case, name)]
    names = [*_checks(case), *judged, *_functions(case)]
    return tuple(Score(False, shorten(why, 500), name) for name in names)


def _checks(case: Case) -> dict[str, Callable[[Case, Answer], Score]]:
    checks = {
        "exact": (case.expected is not None, _exact),
        "contains": (bool(case.contains or case.contains_any or case.not_contains), _contains),
        "schema": (case.json_schema is not None, _schema),
        "tools": (case.tools is not None or bool(case.forbidden_tools), _trajectory),
        "cost": (case.max_usd is not None, _cost),
        "latency": (case.max_seconds is not None, _latency),
        "packet": (case.packet is not None and not case.has_checks, _packet),
    }
    return {name: check for name, (is_wanted, check) in checks.items() if is_wanted}


def _functions(case: Case) -> dict[str, Callable[..., Any]]:
    """Returns the case's functions, by names that no other score has."""
    named: dict[str, Callable[..., Any]] = {}
    for function in case.function:
        name = getattr(function, "__name__", "function").strip("<>")
        while name in (*named, *_checks(case), "rubric", "faithful"):
            name += "'"
        named[name] = function
    return named


def _pass_unless(*problems: str) -> Score:
    return Score(not any(problems), " ".join(filter(None, problems)))


def _exact(case: Case, answer: Answer) -> Score:
    expected = (
        case.expected.model_dump(mode="json") if isinstance(case.expected, BaseModel) else case.expected
    )
    output = answer.output
    if isinstance(expected, str) and isinstance(output, dict | list):
        expected = _as_json(expected)  # as a cell of a table has it
    elif isinstance(expected, Mapping | list) and isinstance(output, str):
        output = _as_json(output)
    elif isinstance(expected, str) and isinstance(output, str) and expected.lstrip().startswith(("{", "[")):
        expected, output = _as_json(expected), _as_json(output)
    return _pass_unless("" if _same(expected, output) else f"Expected {shorten(as_text(expected), 200)!r}.")


def _same(expected: Any, actual: Any) -> bool:
    """A file's scalars are all text, so each is read as the kind of value that it is compared with."""
    if isinstance(expected, Mapping):
        has_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
        return has_keys and all(_same(value, actual[key]) for key, value in expected.items())
    if isinstance(expected, list | tuple):
        return isinstance(actual, list) and len(actual) == len(expected) and all(map(_same, expected, actual))
    if isinstance(actual, bool):
        return _normalised(as_text(expected)).lower() == as_text(actual)
    if isinstance(actual, int | float):
        try:
            return Decimal(_normalised(as_text(expected))) == Decimal(str(actual))
        except InvalidOperation:
            return False
    if expected is None or actual is None:
        return expected is actual
    return _normalised(as_text(expected)) == _normalised(as_text(actual))


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _as_json(text: str) -> Any:
    """Returns the parsed value, or the text itself if it is not JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return text


def _contains(case: Case, answer: Answer) -> Score:
    # In a typed output's JSON, an escape would hide a quote, a backslash or a line break.
    forms = [answer.text] if isinstance(answer.output, str) else [answer.text, *strings_in(answer.output)]
    text = "\n".join(_normalised(form).casefold() for form in forms)

    def has(wanted: str) -> bool:
        """4 is not in 14, 4.5 or -4."""
        wanted = _normalised(wanted).casefold()
        before = _NUMBER_STARTS if wanted[0].isdigit() else ""
        after = r"(?![.,]?\d)" if wanted[-1].isdigit() else ""
        return bool(re.search(before + re.escape(wanted) + after, text))

    has_one = not case.contains_any or any(map(has, case.contains_any))
    return _pass_unless(
        *(f"It lacks {each!r:.80}." for each in case.contains if not has(each)),
        "" if has_one else f"It has none of {case.contains_any!r:.200}.",
        *(f"It has {each!r:.80}." for each in case.not_contains if has(each)),
    )


def _schema(case: Case, answer: Answer) -> Score:
    import jsonschema  # type: ignore[import-untyped]
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    value = _as_json(answer.output) if isinstance(answer.output, str) else answer.output
    if isinstance(value, str) and value is answer.output and case.json_schema.get("type") != "string":
        is_text = "enum" in case.json_schema or "pattern" in case.json_schema
        if not is_text:  # a schema with no type, such as {required: [total]}, would let any text through
            return _pass_unless("It is not JSON.")
    dialect = jsonschema.validators.validator_for(case.json_schema, jsonschema.Draft202012Validator)
    value = answer.output if case.json_schema.get("type") == "string" else value
    try:
        errors = dialect(case.json_schema, registry=Registry()).iter_errors(value)  # so nothing is fetched
        error = jsonschema.exceptions.best_match(errors)
    except (Unresolvable, RecursionError):
        return Score(None, "The schema has a $ref that leads outside it, or round in a circle.")
    return _pass_unless(shorten(f"{error.json_path}: {error.message}", 300) if error else "")


def _trajectory(case: Case, answer: Answer) -> Score:
    tried = (*answer.calls, *answer.refused)
    forbidden = [call.name for call in tried if any(_matches(each, call) for each in case.forbidden_tools)]
    problems = [f"It asked for {name}, which is forbidden." for name in dict.fromkeys(forbidden)]
    if case.tools is not None and not _follows(case.tools, answer.calls, case.tool_order):
        wanted = ", ".join(_shown(call.name, call.arguments) for call in case.tools) or "no call"
        made = ", ".join(_shown(call.name, call.arguments) for call in answer.calls[:20]) or "no call"
        problems.append(f"Expected {wanted}; it made {made}.")
    return _pass_unless(*problems)


def _follows(wanted: list[Call], calls: tuple[ToolCall, ...], order: str) -> bool:
    if order == "exact" or not wanted:
        return len(wanted) == len(calls) and all(map(_matches, wanted, calls))
    if order == "ordered":
        later = iter(calls)
        return all(any(_matches(each, call) for call in later) for each in wanted)
    owners: dict[int, Call] = {}

    def place(each: Call, seen: set[int]) -> bool:
        """Gives it a call of its own, moving an earlier one aside if another call suits that too."""
        for index, call in enumerate(calls):
            if index not in seen and _matches(each, call):
                seen.add(index)
                if index not in owners or place(owners[index], seen):
                    owners[index] = each
                    return True
        return False

    return all(place(each, set()) for each in wanted)


def _matches(wanted: Call, call: ToolCall) -> bool:
    given = call.arguments
    has_arguments = all(key in given and _same(value, given[key]) for key, value in wanted.arguments.items())
    return fnmatchcase(call.name, wanted.name) and has_arguments


def _shown(name: str, arguments: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key}={as_text(value)}" for key, value in arguments.items())
    return f"{name}({shorten(listed, 80)})" if listed else name


def _cost(case: Case, answer: Answer) -> Score:
    if (usd := answer.run.usage.usd) is None:
        return Score(None, "The run's cost is unknown.")
    return _pass_unless(
        f"It cost ${usd:g}, over ${case.max_usd:g}." if round(usd, 9) > (case.max_usd or 0) else ""
    )


def _latency(case: Case, answer: Answer) -> Score:
    seconds = answer.run.usage.seconds
    return _pass_unless(
        f"It took {seconds:.2f} s, over {case.max_seconds:g}." if seconds > (case.max_seconds or 0) else ""
    )


def _packet(case: Case, answer: Answer) -> Score:
    def failures(report: PacketReport) -> Iterator[str]:
        checked = (each for each in report.conditions if each.check)
        return (f"{each.check}: {each.status}." for each in checked if each.status != "verified")

    report = PacketReport.of(answer.run)
    return _pass_unless(*failures(report)) if report else _pass_unless("Its checks were not run.")


async def _own(function: Callable[..., Any], answer: Answer) -> Score:
    try:
        found = await in_thread(function, answer)
        found = await found if inspect.isawaitable(found) else found
    except AssertionError as error:
        return Score(False, shorten(str(error), 500) or "An assertion failed.")
    except Exception as error:
        return Score(None, shorten(f"The function raised {type(error).__name__}: {error}", 500))
    if isinstance(found, bool):
        return Score(found, "" if found else "The function returned False.")
    if isinstance(found, Score) and isinstance(found.passed, bool | None):
        return found
    return Score(None, f"The function returned {found!r:.80}. Return True, False or a Score.")
