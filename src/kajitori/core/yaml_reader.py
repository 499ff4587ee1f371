"""This module is the one reader of YAML and JSON files. It gives plain data in which every scalar is text, and the line
of each value.

The data is built from the parser's events, so that `no`, `1.10` and `2026-12-01` stay as they were written and
the limits apply before anything is expanded. Text that YAML has nearly surely cut short is refused, and the caller
is told of text that it may have.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kajitori.core.errors import KajitoriError
from kajitori.core.text import mend

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value

Content = Literal["any", "prose", "command", "typed", "ignored"]
"""What a place holds. In `prose`, even one word before a `#` may start a sentence. In `typed`, an unquoted
number, `true` or `false` is not text. In a `command`, a `#` outside quotes is a comment to the shell too.
What is `ignored` may be cut with no harm."""

MAX_BYTES = 2_000_000
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_NOTICES = 10

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s\[\]{},:"]+')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "timestamp", "map", "seq")}
_TOO_DEEP = f"It is nested over {MAX_DEPTH} levels deep."
_QUOTE = "Put quotes around a value that starts with *, !, @, ` or {, or that holds a colon and a space."
_SEPARATORS = re.compile(r"[\s_-]+")
_COMMENT = re.compile(r"([ \t]+)(#.*)|[ \t]*\n( *)(#.*)|[ \t]*, (#\w.*)")
_COMMENT_BEFORE = re.compile(r"\s*[:-] (#\w.*)\n\s*")
_OWN_LINE = re.compile(r"#+( |$|- |[\w-]+:)")
_CHANNELS = ("slack", "channel")  # whose values do start with #
_MAYBE_SECRET = re.compile(
    r"[A-Za-z0-9+/_-]{20}|[A-Za-z]\d+[A-Za-z]|\d{7}|://|\w[@=]|pass(word|wd|phrase)|secret|token|key|パスワード",
    re.IGNORECASE,
)


class Problem(KajitoriError):
    """A file cannot be used. This is no `ValueError`, which pydantic would wrap together with the input."""

    def __init__(self, message: str, fix: str, *, place: Place = (), line: int | None = None) -> None:
        super().__init__(f"{message} {fix}")
        self.message, self.fix, self.place, self.line = message, fix, place, line


@dataclass(frozen=True, slots=True)
class Doubt:
    """A doubt is unquoted text that a `#` or a comma may have cut. `kept` is how it was read, fit to be shown."""

    line: int
    sign: str
    kept: str

    def __str__(self) -> str:
        otherwise = (
            "two spaces before the # and one after it" if self.sign == "#" else "quotes around each item"
        )
        return (
            f"YAML ends this text at the `{self.sign}`, so it is read as {self.kept}. "
            f"If more belongs to it, put it all in quotes. If not, put {otherwise}."
        )


def notices(file: str, doubts: Sequence[Doubt]) -> list[str]:
    """Returns a line for each of the first doubts, and one for the rest."""
    told = [f"{file}:{doubt.line}: {doubt}" for doubt in doubts[:MAX_NOTICES]]
    if rest := doubts[MAX_NOTICES:]:
        told.append(f"{file}: The same goes for line {', '.join(str(doubt.line) for doubt in rest)}.")
    return told


@dataclass(frozen=True, slots=True)
class _Event:
    kind: Literal["map", "list", "end", "text", "alias"]
    line: int
    text: str | None = None
    anchor: str | None = None
    start: int = 0
    end: int = 0
    column: int = 0
    is_bare: bool = False  # text without quotes, or a collection without brackets


def parse(
    text: str, content: Callable[[Place], Content] = lambda place: "any", doubts: list[Doubt] | None = None
) -> tuple[Any, dict[Place, int]]:
    """Returns the data, and the line of each place in it, with keys in their `bare` spelling. Raises `Problem`.

    Text that may have been cut is added to `doubts`, or without that list is refused.
    """
    text = text.removeprefix("\ufeff")  # the parsers differ in whether they count it
    if _is_json(text):
        builder = _Builder(_json_events(text), content, None)
    else:
        builder = _Builder(_yaml_events(text), content, _Cuts(text, doubts))
    return builder.document(), builder.lines


def bare(name: str) -> str:
    """Returns a name without its letter case, width, spaces, underscores and hyphens."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


class SizeLimit:
    """`SizeLimit` holds data to the limits on its size and depth."""

    def __init__(self) -> None:
        self.values = self.characters = 0

    def spend(self, values: int, characters: int, depth: int, line: int | None = None) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise Problem(_TOO_DEEP, "Flatten it.", line=line)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise Problem(
                f"It holds over {MAX_VALUES:,} values or {MAX_BYTES:,} characters, aliases included.",
                "Keep only what this run needs.",
                line=line,
            )


class _Cuts:
    """`_Cuts` looks at what stands around each unquoted value, and raises if that was meant to be part of it."""

    def __init__(self, text: str, doubts: list[Doubt] | None) -> None:
        self.text, self.doubts = text, doubts

    def check(self, event: _Event, place: Place, parent: _Event, previous: _Event, content: Content) -> None:
        value, lead = self.text[event.start : event.end], self.text[previous.end : event.start]
        if event.anchor:
            value = event.text or ""
        if value and (before := _COMMENT_BEFORE.fullmatch(lead)):
            verdict = _comment_replaces(before[1], bool(re.match(r"#\d", before[1])))
            self.judge(verdict, "#", value, f"{before[1]} {value}", place, event.line - 1)
        if found := _COMMENT.match(self.text, event.end):
            self.check_comment(found, value, event, place, parent, content)
        if parent.is_bare or not (previous.kind == "text" and previous.is_bare):
            return
        if parent.kind == "map" and not value and ":" not in lead:
            fix = "Put quotes around the value before it, or give it a value after a colon."
            raise Problem(
                f"A comma ends the text before {_shown(previous.text, place)}.", fix, line=event.line
            )
        if parent.kind == "list":
            kept = previous.text or ""
            verdict = _comma_cuts(kept, lead, value, content == "prose")
            self.judge(verdict, ",", kept, f"{kept}{lead}{value}", place, event.line)

    def check_comment(
        self, found: re.Match[str], value: str, event: _Event, place: Place, parent: _Event, content: Content
    ) -> None:
        spaces, beside, indent, below, after_comma = found.groups()
        line = event.line + self.text.count("\n", event.start, found.end())
        if after_comma and content == "prose":
            verdict = _comment_replaces(after_comma, after_comma.rstrip()[-1] in ",]")
            self.judge(verdict, "#", value, after_comma.rstrip(",] "), place, line)
        # A line that is indented below a value would have continued it.
        continues = below and parent.is_bare and len(indent) > parent.column and not _OWN_LINE.match(below)
        if not (comment := beside or (continues and (value or below[1:2].isdigit()) and below)):
            return
        if not value:
            verdict = _comment_replaces(comment, parent.kind == "list" or place[-1] in _CHANNELS)
        elif content == "command":
            verdict = "cut" if _closes(value.replace("'", '"'), comment.replace("'", '"')) else None
        else:
            gap = len((spaces or " ").replace("\t", "  "))
            verdict = _comment_cuts(value, gap, comment, content == "prose")
        rest = comment if parent.is_bare else comment.rstrip(",]} ")
        self.judge(verdict, "#", value, f"{value} {rest}", place, line)

    def judge(self, verdict: Verdict, sign: str, kept: str, whole: str, place: Place, line: int) -> None:
        if verdict == "doubt" and self.doubts is not None:
            self.doubts.append(Doubt(line, sign, _shown(kept, place)))
        elif verdict and sign == ",":
            quoted = _shown(whole, place, '"…, …"')
            fix = f"Write {quoted} in quotes. If they are two items, put quotes around each."
            raise Problem("Between [ and ], a comma cuts this text in two.", fix, line=line)
        elif verdict:
            quoted = _shown(whole, place, '"… #…"')
            raise Problem(
                "An unquoted # starts a comment, so the text from there on would be lost.",
                f"Write {quoted} in quotes. If it is a comment, put two spaces before the # and one after it.",
                line=line,
            )


def _shown(text: str | None, place: Place = (), otherwise: str = '"…"') -> str:
    """Returns text of the file in quotes, unless it is long or anything in it or its field's name hints at a secret."""
    text = " ".join((text or "").split())
    name = next((step for step in reversed(place) if isinstance(step, str)), "")
    is_safe = len(text) <= 200 and not _MAYBE_SECRET.search(f"{name[:19]} {text}")
    return json.dumps(mend(text), ensure_ascii=False) if is_safe else otherwise


class _Builder:
    def __init__(
        self, events: Iterator[_Event], content: Callable[[Place], Content], cuts: _Cuts | None
    ) -> None:
        self.events, self.content, self.cuts = events, content, cuts
        self.unused: dict[str | None, _Event] = {}
        self.lines: dict[Place, int] = {}
        self.anchors: dict[str | None, Any] = {}
        self.budget = SizeLimit()

    def document(self) -> Any:
        data = None
        for event in self.events:
            if data is None:
                data = self.value(event, ())
            elif event.kind != "text" or event.text is not None:  # a closing `---` starts an empty document
                raise Problem(
                    "A second document starts here.", "Keep one document in a file.", line=event.line
                )
        for event in self.unused.values():
            whole = _shown(f"&{event.anchor} {event.text}")
            message = "A value starts with &, so YAML drops its first word."
            raise Problem(message, f"Write {whole} in quotes.", line=event.line)
        return data

    def value(self, event: _Event, place: Place) -> Any:
        self.lines.setdefault(place, event.line)
        self.budget.spend(1, len(event.text or ""), len(place), event.line)
        value: Any
        if event.kind == "alias":
            if event.anchor not in self.anchors:
                raise Problem("A value starts with *, but names no earlier anchor.", _QUOTE, line=event.line)
            self.charge(self.anchors[event.anchor], len(place), event.line)
            self.unused.pop(event.anchor, None)
            return self.anchors[event.anchor]
        if event.kind == "map":
            value = self.mapping(event, place)
        elif event.kind == "list":
            value = self.sequence(event, place)
        else:
            value = event.text and mend(event.text)
            if event.anchor and event.is_bare and " " in (value or "") and value[0].islower():
                self.unused[event.anchor] = event
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def member(self, event: _Event, place: Place, parent: _Event, previous: _Event) -> Any:
        if event.kind != "text" or not event.is_bare:
            return self.value(event, place)
        content = self.content(place)
        if self.cuts and content != "ignored":
            self.cuts.check(event, place, parent, previous, content)
        value = self.value(event, place)
        return _typed(value) if value and content == "typed" else value

    def members(self) -> Iterator[_Event]:
        while (event := next(self.events)).kind != "end":
            yield event

    def sequence(self, start: _Event, place: Place) -> list[Any]:
        items: list[Any] = []
        previous = start
        for event in self.members():
            items.append(self.member(event, (*place, len(items)), start, previous))
            previous = event
        return items

    def mapping(self, start: _Event, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self.members():
            if event.kind != "text":
                raise Problem("A field's name must be text.", _QUOTE, line=event.line)
            key = mend(event.text or "")
            inner = (*place, bare(key))
            if key in own:
                message = f"{_shown(key)[1:-1]} is given twice, first on line {self.lines[inner]}."
                raise Problem(message, "Join the two into one.", line=event.line)
            self.lines.setdefault(inner, event.line)
            self.budget.spend(0, len(key), 0, event.line)
            own[key] = self.member(next(self.events), inner, start, event)
        merged = own.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise Problem("<< merges mappings only.", "Remove it.", line=self.lines[*place, "<<"])
            own.update({key: value for key, value in base.items() if key not in own})
        return own

    def charge(self, value: Any, depth: int, line: int) -> None:
        self.budget.spend(1, len(value) if isinstance(value, str) else 0, depth, line)
        if isinstance(value, dict | list):
            for each in (*value, *value.values()) if isinstance(value, dict) else value:
                self.charge(each, depth + 1, line)


def _typed(text: str) -> Any:
    """Returns the value as JSON would read it, so that `no`, `off` and a date stay text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return json.loads(text) if _NUMBER.fullmatch(text) else text


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith("{"):
        return False
    try:
        json.loads(text, parse_int=str, strict=False)
    except (ValueError, RecursionError):
        return False  # it may be YAML's flow style, and that parser reports the line too
    return True


def _json_events(text: str) -> Iterator[_Event]:
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token in ("{", "["):
            yield _Event("map" if token == "{" else "list", line)
        elif token in ("}", "]"):
            yield _Event("end", line)
        elif token[0] == '"':
            yield _Event("text", line, json.loads(token, strict=False))
        elif token != "\n":
            yield _Event("text", line, _text_or_null(token), is_bare=True)
        line += token.count("\n")


def _text_or_null(token: str) -> str | None:
    return None if token in _NULLS else token


def _yaml_events(text: str) -> Iterator[_Event]:
    import yaml

    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            start: Any = event.start_mark
            end: Any = event.end_mark
            line, span = start.line + 1, (start.index, end.index, start.column)
            if getattr(event, "tag", None) not in (None, *_TAGS):
                raise Problem("A value starts with !, which YAML takes for a tag.", _QUOTE, line=line)
            if isinstance(event, yaml.ScalarEvent):
                value = event.value if event.style else _text_or_null(event.value)
                yield _Event("text", line, value, event.anchor, *span, is_bare=not (event.style or event.tag))
            elif isinstance(event, yaml.AliasEvent):
                yield _Event("alias", line, None, event.anchor, *span)
            elif isinstance(event, yaml.CollectionStartEvent):
                kind: Literal["map", "list"] = "map" if isinstance(event, yaml.MappingStartEvent) else "list"
                yield _Event(kind, line, None, event.anchor, *span, is_bare=not event.flow_style)
            elif isinstance(event, yaml.CollectionEndEvent):
                yield _Event("end", line)
    except yaml.MarkedYAMLError as error:
        raise _explained(error, text) from None
    except yaml.YAMLError:
        control = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else 1
        fix = "Remove it. `kajitori packet evidence` cleans a pasted log."
        raise Problem("There is a control character, such as a colour code.", fix, line=line) from None


def _explained(error: Any, text: str) -> Problem:
    """Explains an error without the parser's own message, which quotes a line that may hold a secret."""
    if "nesting" in error.problem:  # the parser's own limit, met while it looked ahead
        return Problem(_TOO_DEEP, "Flatten it.", line=error.problem_mark.line + 1)
    lines = text.rstrip("\n").split("\n")
    unclosed = error.context_mark and any(word in error.context for word in ("quoted", "simple key", "flow"))
    mark = error.context_mark if unclosed and not text.lstrip().startswith("{") else error.problem_mark
    number = min(mark.line + 1, len(lines))
    near = lines[max(number - 2, 0) : number]
    indents = "".join(line[: len(line) - len(line.lstrip())] for line in near)
    if "\t" in indents or "\u3000" in indents:
        fix = "Indent with ordinary spaces, not tabs or full-width spaces."
    elif any(line.startswith("```") for line in near):
        fix = "Remove the ``` lines around the text."
    elif any(mistyped in line for line in near for mistyped in (":\xa0", ":\u3000", "：")):
        fix = "After a field's name, type an ordinary colon and space, not full-width or no-break ones."
    elif any(re.search(r"[\[{].*\$\{", line) for line in near):
        fix = 'Between brackets, put quotes around a value that holds a variable: ["${NAME}"].'
    elif any(re.search(r"[\[{].*#", line) for line in near):
        fix = 'An unquoted # starts a comment. Put quotes around each value that holds one: ["#news"].'
    elif text.lstrip().startswith(("{", "//")):
        fix = "Check the commas, quotes and brackets. JSON has no comments."
    else:
        fix = f"Check the indentation, and that quotes and brackets are closed. {_QUOTE}"
    return Problem(f"This is not valid YAML or JSON: {error.problem}.", fix, line=number)


Verdict = Literal["cut", "doubt"] | None  # nearly surely cut, perhaps cut, or surely whole

# No sentence ends with one of the first, and few with one of the second.
_UNFINISHED = re.compile(r"(?<![\w'./-])(the|(?-i:an?)|every|and|or|containing)$|[を、]$", re.IGNORECASE)
_DANGLING = re.compile(
    r"(?<![\w'./-])(the|(?-i:a)|an|any|each|every|of|with|without|by|to|into|(?<!log )(?<!sign )in|at|from|as"
    r"|and|or|like|until|before|after|than|no|never|using|adding|containing|contains?)$"
    r"|(?<!\w)(marked|named|called|tagged|labell?ed|prefixed|starting|beginning|saying)$"
    r"|(^|not |n't |never |always )(add|remove|delete|use|write|keep|leave|insert|put|avoid|strip|touch)$"
    r"|([はをがや、]|(?<!も)の|(?<![こあ])と)$",
    re.IGNORECASE,
)
_PRAGMA = re.compile(r"noqa|nosec|(type|pragma|pylint|pyright|fmt|ruff):|(signs?|characters?|symbols?)\b")
_PARTICLE = r"((から|[ではがのにへやと])(?![ぁ-ん])|を)"
_CONTINUES = re.compile(rf"#+ ?({_PARTICLE}|[,)、。）」])|#[\w-]+ {_PARTICLE}")
_NUMBERED = re.compile(
    r"(?<![a-z])(prs?|mrs?|requests?|issues?|tickets?|bugs?|orders?|invoices?|rooms?|チケット|注文|課題|プルリク)$",
    re.IGNORECASE,
)
_REMINDER = re.compile(
    r"#+(todo|tbd|fixme|xxx|note|none|optional|n/a|未定|なし|後で|あとで)(?![a-z-])", re.IGNORECASE
)
_PAIRS = (("(", ")"), ("（", "）"), ("「", "」"), ("[", "]"), ("{", "}"))
_NO_TEXT = re.compile(r"[-+$¥]?\d[\d_.,:/+TZ%-]*|true|false|yes|no|on|off|null|~|\w+://\S+", re.IGNORECASE)
_CHOICE = re.compile(r"[a-z]+|Critical|High|Medium|Low|Info")
_NAME = re.compile(r"[!-~]*[/@._*$-][!-~]*[^\W_]|\S+[/*}]", re.ASCII)
_SUBORDINATE = re.compile(r"(Until|Unless|If|When|While|Before|After|Without|Except) ")
_PROHIBITION = re.compile(r"(Never|Do not|Don't|No|Ask) ")
_CONJUNCTION = re.compile(r"(and|or|nor|but|unless|except|until|even|including|especially) ")
_BAN_OF_NAME = re.compile(r"[!-~]+ ?[にへはをで].*(ない|禁止)(こと)?")
_SHORT = re.compile(r"\S+( (or|and) \S+)?")


def _comment_cuts(value: str, gap: int, comment: str, is_prose: bool) -> Verdict:
    """Returns whether `comment`, which stands `gap` spaces after an unquoted value, is the rest of it.

    Two spaces before the `#` and one after it always make a comment. In a field that `is_prose`, even one word
    may be the start of a sentence. Elsewhere one word is taken for a name or a choice.
    """
    words = comment.lstrip("#")
    is_spaced, words, end = not words[:1].strip(), words.strip(), value[-20:]
    if _NO_TEXT.fullmatch(value) and not (is_prose and value == "No"):
        return None
    is_name = len(value) < 500 and _NAME.fullmatch(value)
    if (is_name and is_spaced and "/" in value) or (not is_prose and (is_name or _CHOICE.fullmatch(value))):
        return None
    if gap > 1:
        return "doubt" if not is_spaced and words[:1].isdigit() else None
    is_number = re.match(r"\d+(?![\d./-]*[./-]\d)" + r"$" * is_spaced, words)
    if (
        _closes(value, comment)
        or _UNFINISHED.search(end)
        or _CONTINUES.match(comment)
        or (is_number and (_NUMBERED.search(end) or (_SUBORDINATE.match(value) and "," not in value)))
        or (_DANGLING.search(end) and (not is_spaced or not words or _PRAGMA.match(words)))
    ):
        return "cut"
    return None if is_spaced and value[-1] in ".?!。？！" else "doubt"


def _comment_replaces(comment: str, needs_value: bool) -> Verdict:
    """Returns whether a comment that stands where a value would was meant as the value."""
    if not comment.lstrip("#")[:1].strip() or _REMINDER.match(comment):
        return None
    return "cut" if needs_value or re.match(r"#\d+ ", comment) else "doubt"


def _closes(value: str, comment: str) -> bool:
    """Returns whether the comment closes a quote or a bracket that the value has opened."""
    is_quoting = any(value.count(mark) % 2 and comment.count(mark) % 2 for mark in '"`')
    return is_quoting or any(
        value.count(left) > value.count(right) and right in comment for left, right in _PAIRS
    )


def _comma_cuts(before: str, between: str, after: str, is_prose: bool) -> Verdict:
    """Returns whether two unquoted neighbours in `[...]` are one number or one sentence."""
    if between == "," and re.search(r"(?<![\d.])\d{1,3}$", before[-4:]) and re.match(r"\d{3}(?!\d)", after):
        if after[0] == "0" or before[0] in "$¥￥€£" or (is_prose and " " in before):
            return "cut"
        return "doubt" if is_prose else None
    if is_prose and before.isascii() and " " not in before and _BAN_OF_NAME.fullmatch(after[:200]):
        return "doubt"
    if not (is_prose and " " in before and after[:1].islower()):
        return None
    is_joined = _CONJUNCTION.match(after)
    if _SUBORDINATE.match(before) or (_PROHIBITION.match(before) and (is_joined or _SHORT.fullmatch(after))):
        return "cut"
    return "doubt" if is_joined else None
