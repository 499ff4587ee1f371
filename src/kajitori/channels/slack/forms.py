"""This module builds the dialogs behind Edit and Answer, and reads them back as decisions."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from kajitori.channels.slack.api import Json
from kajitori.channels.slack.cards import ACTION, Card, visible
from kajitori.channels.slack.messages import cut
from kajitori.core.events import Decision
from kajitori.core.text import shorten

MAX_FIELDS = 100
_FIELD_SIZE = 2_000  # Slack's fields take 3,000 characters, and this leaves room to add some
_ANSWER = "answer"


class Invalid(Exception):
    """This error says what is wrong, by field. The dialog stays open and shows it."""

    def __init__(self, problems: dict[str, str]) -> None:
        self.problems = problems


def form_for(card: Card) -> Json:
    if card.pause.kind == "input":
        question = shorten(visible(card.revealed(card.pause.reason)), 1_000)
        title, submit, fields = "button_answer", "send", [_field(_ANSWER, question, "", optional=False)]
    else:
        title, submit, fields = "button_edit", "button_approve", _argument_fields(card)
    return {
        "type": "modal",
        "callback_id": ACTION + "form",
        "private_metadata": card.reference,
        "title": _label(card.words(title)),
        "submit": _label(card.words(submit)),
        "close": _label(card.words("cancel")),
        "blocks": fields,
    }


def decision_from(card: Card, state: Json) -> Decision:
    """Raises `Invalid`. An edit that changes nothing is an approval."""
    typed = {field: inputs["value"].get("value") or "" for field, inputs in state["values"].items()}
    if card.pause.kind == "input":
        return Decision("answer", card.pause.id, result=typed[_ANSWER])
    changes, problems = {}, {}
    for index, (name, value) in enumerate(card.pause.arguments.items()):
        parts = _parts(card, value)
        text = "".join(_retyped(part, typed.get(f"{index}.{n}", part)) for n, part in enumerate(parts))
        if text != "".join(parts):
            try:
                changes[name] = _parsed(_concealed(text, card.values), value)
            except (ValueError, RecursionError):
                problems[f"{index}.0"] = card.words(f"expected_{_kind(value)}")
    if problems:
        raise Invalid(problems)
    return Decision("edit" if changes else "approve", card.pause.id, arguments=changes or None)


def _argument_fields(card: Card) -> list[Json]:
    fields = []
    for index, (name, value) in enumerate(card.pause.arguments.items()):
        parts, kind = _parts(card, value), _kind(value)
        for n, part in enumerate(parts):
            label = shorten(name, 200) + (f" ({n + 1}/{len(parts)})" if len(parts) > 1 else "")
            field = _field(
                f"{index}.{n}", label or "?", part.strip(), multiline=kind not in ("number", "bool")
            )
            fields.append(
                field if kind == "text" else {**field, "hint": _label(card.words(f"expected_{kind}"))}
            )
    return fields


def _field(name: str, label: str, text: str, *, multiline: bool = True, optional: bool = True) -> Json:
    element: Json = {"type": "plain_text_input", "action_id": "value", "multiline": multiline}
    if text:
        element["initial_value"] = text
    return {
        "type": "input",
        "block_id": name,
        "label": _label(label),
        "element": element,
        "optional": optional,
    }


def _label(text: str) -> Json:
    return {"type": "plain_text", "text": text, "emoji": False}


def _kind(value: Any) -> str:
    if isinstance(value, str) or value is None:
        return "text"
    if isinstance(value, int | float):
        return "bool" if isinstance(value, bool) else "number"
    is_lines = isinstance(value, list) and all(
        isinstance(item, str) and item.strip().splitlines() == [item] for item in value
    )
    return "lines" if is_lines else "json"


def _parts(card: Card, value: Any) -> list[str]:
    """Returns the value as text, in as many fields as it needs."""
    match _kind(value):
        case "text":
            text = value or ""
        case "lines":
            text = "\n".join(value)
        case _:
            text = json.dumps(value, ensure_ascii=False, indent=1)
    return list(cut(card.revealed(text), _FIELD_SIZE)) or [""]


def _retyped(before: str, typed: str) -> str:
    """The space around a part joins it to its neighbours, and is not left to Slack to keep."""
    old, new = before.strip(), typed.replace("\r\n", "\n").strip()
    if new == old.replace("\r\n", "\n"):
        return before
    return before.replace(old, new, 1) if new else ""


def _concealed(text: str, values: Mapping[str, str]) -> str:
    """Personal values go back behind their placeholders, because a decision is journalled."""
    if not values:
        return text
    placeholders = {value: placeholder for placeholder, value in values.items()}
    known = "|".join(map(re.escape, sorted(placeholders, key=len, reverse=True)))
    return re.sub(known, lambda match: placeholders[match[0]], text)


def _parsed(text: str, before: Any) -> Any:
    """Returns a value of the type that it had. The tool checks the rest, and the run asks again if that fails."""
    kind = _kind(before)
    if kind == "text":
        if before is None and text.startswith(("[", "{")):
            try:
                return json.loads(text)
            except ValueError:
                return text
        return text
    if kind == "lines" and (before or not text.startswith("[")):
        return [line.strip() for line in text.splitlines() if line.strip()]
    if kind in ("number", "bool"):
        text = unicodedata.normalize("NFKC", text).lower()
        text = text.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", text) else text
    value = json.loads(text)
    fits = type(value) is type(before) if kind != "number" else _kind(value) == "number"
    if not fits or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(kind)
    return value
