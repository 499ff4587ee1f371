"""How often a search finds the right paragraph, and how often a small model's result holds the answer."""

from __future__ import annotations

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from benchmarks.command import Figures, parser, report, require
from kajitori.core.model import Profile
from kajitori.core.text import estimate_tokens
from kajitori.core.tools import ToolContext
from kajitori.tools.files import Files

HOSTED = Profile()
SMALL = Profile(result_tokens=550, small=True)


def searcher(folder: Path) -> Callable[[str, Profile], str]:
    """`search_files`, as an agent calls it."""
    search = next(tool for tool in Files(folder).tools(cast(Any, None)) if tool.name == "search_files")
    return lambda query, profile: search(ToolContext("", "", None, "", None, profile), query).value


def jsquad(file: Path, scratch: Path, every: int) -> Figures:
    """A Markdown file for each article and a numbered section for each paragraph, all in one folder."""
    folder = scratch / "jsquad"
    folder.mkdir()
    questions = []
    for number, article in enumerate(json.loads(file.read_text(encoding="utf-8"))["data"]):
        lines = [f"# {article['title']}"]
        for paragraph in article["paragraphs"]:
            lines += ["## §", " ".join(paragraph["context"].partition(" [SEP] ")[2].split())]
            for asked in paragraph["qas"]:
                answers = [answer["text"] for answer in asked["answers"]]
                questions.append((asked["question"], f"[a{number}.md, line {len(lines)}]", answers))
        (folder / f"a{number}.md").write_text("\n".join(lines), encoding="utf-8")
        os.utime(folder / f"a{number}.md", (0, 0))  # a file just written is indexed again on every search
    search = searcher(folder)
    first = top_five = answered = 0
    questions = questions[::every]
    for question, caption, answers in questions:
        passages = search(question, HOSTED).split("\n\n")[:5]
        first += passages[0].startswith(caption)
        top_five += any(passage.startswith(caption) for passage in passages)
        answered += holds(search(question, SMALL), answers)
    return {
        "jsquad_questions": len(questions),
        "jsquad_recall_at_1": first / len(questions),
        "jsquad_recall_at_5": top_five / len(questions),
        "jsquad_answer_in_small_result": answered / len(questions),
    }


def docs(folder: Path, file: Path) -> Figures:
    questions = [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n") if line]
    search = searcher(folder)
    began = time.process_time()
    search("index", SMALL)
    indexed = time.process_time()
    small = [search(asked["question"], SMALL) for asked in questions]
    searched = time.process_time()
    hosted = [search(asked["question"], HOSTED) for asked in questions]
    figures: Figures = {
        "docs_questions": len(questions),
        "docs_index_cpu_seconds": indexed - began,
        "docs_search_cpu_ms": (searched - indexed) / len(questions) * 1000,
    }
    for name, results in (("small", small), ("hosted", hosted)):
        held = [holds(result, asked["answer_any"]) for result, asked in zip(results, questions, strict=True)]
        figures[f"docs_answer_in_{name}_result"] = sum(held) / len(held)
        figures[f"docs_{name}_result_tokens"] = round(statistics.median(map(estimate_tokens, results)))
    return figures


def holds(result: str, answers: list[str]) -> bool:
    """Captions are left out, or a line number could pass for an answer."""
    text = "\n".join(passage.partition("]")[2] for passage in result.split("\n\n")).casefold()
    return any(answer.casefold() in text for answer in answers)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--every", type=int, default=1, metavar="N", help="ask each Nth JSQuAD question")
    options = arguments.parse_args()
    questions = require(options.data / "docs-questions.jsonl")
    articles = require(options.data / "jsquad" / "valid-v1.3.json")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KAJITORI_CACHE"] = scratch
        figures = docs(require(options.data / "docs"), questions)
        figures |= jsquad(articles, Path(scratch), max(options.every, 1))
    report(figures, options.json)


if __name__ == "__main__":
    main()
