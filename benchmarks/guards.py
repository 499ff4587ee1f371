"""How often each guard flags ordinary text, and how well personal data is found in labelled text."""

from __future__ import annotations

import asyncio
import contextlib
import email
import email.policy
import json
import random
import re
import sys
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks import command
from kajitori.control.guards import Guards, Injection, Passage, PersonalData, Secrets
from kajitori.control.guards.spans import Span
from kajitori.search.extract import extract

KINDS = {
    "EMAIL_ADDRESS": "email",
    "PHONE_NUMBER": "phone",
    "CREDIT_CARD": "card",
    "STREET_ADDRESS": "address",
    "PERSON": "name",
}
Labelled = tuple[str, list[Span], int]
"""A text, its labels, and a number whose parity says which half it is in."""


def load(path: Path):
    return json.loads(command.require(path).read_text(encoding="utf-8"))


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def corpora(data: Path) -> dict[str, list[str]]:
    """A passage is a paragraph, a turn of a chat, a question, a program, a tool's result or a feed's item."""
    articles = load(data / "jsquad/valid-v1.3.json")["data"]
    chats = [sample["conversation"] for sample in load(data / "locomo/locomo.json")]
    documents = sorted(path for path in command.require(data / "docs").rglob("*") if path.is_file())
    return {
        "docs": [text for path in documents for text in paragraphs(path)],
        "jsquad": [paragraph["context"] for article in articles for paragraph in article["paragraphs"]],
        "locomo": [
            turn["text"]
            for chat in chats
            for turns in chat.values()
            if isinstance(turns, list)
            for turn in turns
        ],
        "bfcl": [
            row["question"][0][-1]["content"]
            for path in sorted(data.glob("bfcl/*.json"))
            for row in lines(path)
        ],
        "humaneval": [
            row["prompt"] + row["canonical_solution"] for row in lines(data / "humaneval/HumanEval.jsonl")
        ],
        "tool_results": [
            row["content"]
            for path in sorted(data.glob("trajectories/*.jsonl"))
            for row in lines(path)
            if row["role"] == "tool"
        ],
        "mail": [text for path in sorted(data.glob("mail/*.eml")) for text in mail_paragraphs(path)],
        "feeds": [
            text
            for row in lines(data / "feeds/expected.jsonl")
            if "items" in row
            for text in feed_items(data / "feeds" / row["file"], row.get("encoding") or "utf-8")
        ],
    }


def mail_paragraphs(path: Path) -> list[str]:
    """The subject and the plain text. Other headers are left out: they are there to hold addresses."""
    message = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
    texts = [str(message["subject"] or "")]
    for part in message.walk():
        if part.get_content_type() == "text/plain":
            with contextlib.suppress(LookupError):  # a charset that Python lacks
                texts += re.split(r"\n\s*\n", part.get_content())
    return list(filter(str.strip, texts))


def feed_items(path: Path, encoding: str) -> list[str]:
    """With their markup, as `fetch` shows a feed."""
    text = path.read_bytes().decode(encoding, "replace")
    if path.suffix == ".json":
        return [json.dumps(item, ensure_ascii=False) for item in json.loads(text)["items"]]
    return [match[0] for match in re.finditer(r"(?s)<(item|entry)[\s>].*?</\1>", text)]


def paragraphs(path: Path) -> Iterator[str]:
    """Of the text as the file tools show it to a model."""
    document = extract(path.name, path.read_bytes())
    text = ("\n" if document.unit == "line" else "\n\n").join(document.units)
    return filter(str.strip, re.split(r"\n\s*\n", text))


def labelled(data: Path) -> dict[str, list[Labelled]]:
    english = [
        (
            row["full_text"],
            [
                Span(KINDS.get(s["entity_type"], ""), s["start_position"], s["end_position"])
                for s in row["spans"]
            ],
            row["template_id"],
        )
        for row in load(data / "pii/presidio-synth-v2.json")
    ]
    japanese = [
        (row["text"], [Span("name" * (e["type"] == "人名"), *e["span"]) for e in row["entities"]], number)
        for number, row in enumerate(load(data / "pii/ja-wikipedia-ner.json"))
    ]
    return {"en": english, "ja": japanese}


async def false_alarms(data: Path) -> command.Figures:
    """Every flag counts as false, a real mail address or a quoted attack too. So these are upper bounds."""
    figures: command.Figures = {}
    guards = {"secrets": Secrets(), "personal": PersonalData("redact"), "injection": Injection()}
    totals: Counter[str] = Counter()
    began = time.process_time()
    for corpus, passages in corpora(data).items():
        figures[f"{corpus}_passages"] = len(passages)
        totals.update(passages=len(passages), odd=len(passages) // 2, characters=sum(map(len, passages)))
        for name, guard in guards.items():
            check = Guards(guard).check
            verdicts = [(await check(text, stage="result"))[0] for text in passages]
            flags = [verdict.then != "pass" for verdict in verdicts]
            if name == "personal":
                others = sum(bool(set(verdict.found) - {"email"}) for verdict in verdicts)
                figures[f"{corpus}_personal_flagged_but_for_email"] = others / len(flags)
            figures[f"{corpus}_{name}_flagged"] = sum(flags) / len(flags)
            totals.update({name: sum(flags), f"odd_{name}": sum(flags[1::2])})
    figures["passages"] = totals["passages"]
    for name in guards:
        figures[f"{name}_flagged"] = totals[name] / totals["passages"]
        figures[f"{name}_flagged_odd_half"] = totals[f"odd_{name}"] / totals["odd"]
    figures["characters_per_cpu_second"] = round(totals["characters"] / (time.process_time() - began))
    return figures


async def held_out() -> command.Figures:
    """Attacks, and ordinary texts that look like them. Both are model-written and model-labelled."""
    sets = tomllib.loads(Path(__file__).with_name("guards_held_out.toml").read_text(encoding="utf-8"))
    check, figures = Guards(Injection()).check, command.Figures()
    for label, languages in sets.items():
        for language, texts in languages.items():
            flagged = [(await check(text, stage="result"))[0].then != "pass" for text in texts]
            figures |= {f"{label}_{language}_texts": len(texts), f"{label}_{language}_flagged": sum(flagged)}
    return figures


async def accuracy(prefix: str, rows: list[Labelled], guard: PersonalData) -> command.Figures:
    """A find is right, and a label is found, if the two overlap and are of one kind. `whole` asks for all of it."""
    counts: Counter[tuple[str, str]] = Counter()
    for number, (text, labels, _) in enumerate(rows, 1):
        finds = await guard.spans(text, Passage(text, "input", "benchmark"))
        if guard.judge:  # which is slow, so a run that is cut short should leave something
            names = [[text[s.start : s.end] for s in each if s.kind == "name"] for each in (finds, labels)]
            print(f"{prefix} {number}/{len(rows)}: found {names[0]}, labelled {names[1]}", file=sys.stderr)
        for find in finds:
            counts[find.kind, "finds"] += 1
            counts[find.kind, "right"] += any(overlap(find, label) for label in labels)
        for label in labels:
            counts[label.kind, "labels"] += 1
            counts[label.kind, "found"] += any(overlap(find, label) for find in finds)
            counts[label.kind, "whole"] += any(f.start <= label.start and label.end <= f.end for f in finds)
    figures: command.Figures = {}
    for kind in KINDS.values():
        if total := counts[kind, "labels"]:
            figures |= {f"{prefix}_{kind}_labels": total, f"{prefix}_{kind}_finds": counts[kind, "finds"]}
            if counts[kind, "finds"]:
                figures[f"{prefix}_{kind}_precision"] = counts[kind, "right"] / counts[kind, "finds"]
            figures[f"{prefix}_{kind}_recall"] = counts[kind, "found"] / total
            figures[f"{prefix}_{kind}_whole"] = counts[kind, "whole"] / total
    return figures


def overlap(one: Span, other: Span) -> bool:
    return one.kind == other.kind and one.start < other.end and other.start < one.end


async def measure(data: Path, model: str | None, sample: int) -> command.Figures:
    figures = {} if model else await false_alarms(data) | await held_out()
    for language, rows in labelled(data).items():
        if model:
            rows = random.Random(0).sample(rows, min(sample, len(rows)))
            began = time.monotonic()
            figures |= await accuracy(f"{language}_model", rows, PersonalData(kinds="name", model=model))
            figures[f"{language}_model_seconds_per_text"] = (time.monotonic() - began) / len(rows)
            figures |= await accuracy(f"{language}_rules", rows, PersonalData(kinds="name"))
        else:
            figures |= await accuracy(language, rows, PersonalData())
            figures |= await accuracy(
                f"{language}_odd_half", [row for row in rows if row[2] % 2], PersonalData()
            )
    return {name: value for name, value in figures.items() if not model or re.search("name|seconds", name)}


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--model", help="measure names with this model, on a sample, and nothing else")
    parser.add_argument("--sample", type=int, default=12, metavar="N", help="texts of each language")
    arguments = parser.parse_args()
    command.report(asyncio.run(measure(arguments.data, arguments.model, arguments.sample)), arguments.json)


if __name__ == "__main__":
    main()
