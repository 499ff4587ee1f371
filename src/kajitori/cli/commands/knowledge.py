"""`kajitori knowledge` indexes documents and searches them."""

from __future__ import annotations

import argparse
import contextlib
import json
import textwrap
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori.core.errors import ModelError, UsageError
from kajitori.terminal.console import say, show, show_json, show_table
from kajitori.terminal.flags import Parser, add_command, count
from kajitori.terminal.progress import Progress

if TYPE_CHECKING:
    from kajitori.memory.knowledge import Added, Passage


_NAMED = 20
_OUTCOMES = ("added", "updated", "unchanged", "removed", "skipped", "failed")


def configure(parser: Parser) -> None:
    inner = parser.add_subparsers(metavar="COMMAND", required=True)

    add_parser = add_command(inner, "add", add, "index documents, or what has changed in them")
    add_parser.add_argument("locations", nargs="+", metavar="PATH|URL", help="files, folders and web pages")
    add_parser.add_argument(
        "--meta",
        action="append",
        type=_pair,
        metavar="NAME=VALUE",
        help="to filter by later; may be repeated",
    )
    add_parser.add_argument(
        "--allow-private",
        action="append",
        default=[],
        metavar="HOST",
        help="a host, host:port or network that may be fetched though not public; may be repeated",
    )
    add_parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    search_parser = add_command(inner, "search", search, "print the passages that best match a query")
    search_parser.add_argument("query", nargs="+", help="a question, or key words")
    search_parser.add_argument("--limit", type=count, default=5, metavar="N", help="how many (default: 5)")
    search_parser.add_argument("--under", metavar="PATH|URL", help="only this document, or those below it")
    search_parser.add_argument(
        "--where",
        action="append",
        default=[],
        type=_pair,
        metavar="NAME=VALUE",
        help="only documents added with this --meta; repeat a name to allow either value",
    )
    search_parser.add_argument(
        "--nearest", action="store_true", help="show passages even if none is relevant"
    )
    search_parser.add_argument(
        "--rerank", action="store_true", help="reorder with a slower model; English only"
    )

    listing = add_command(inner, "list", list_, "list the documents")
    remove_parser = add_command(inner, "remove", remove, "erase documents from the index")
    remove_parser.add_argument(
        "locations", nargs="+", metavar="PATH|URL", help="documents, or the folders above them"
    )

    for command in (add_parser, search_parser):
        command.add_argument(
            "--embeddings",
            metavar="MODEL",
            help="local, none, openai/<model> or ollama/<model> (default: KAJITORI_EMBEDDINGS, then local)",
        )
    for command in (add_parser, search_parser, listing, remove_parser):
        command.add_argument("--collection", default="default", metavar="NAME", help="(default: default)")
        also = ", beside the shared ones" if command is search_parser else ", in place of the shared ones"
        command.add_argument("--user", help=f"this user's documents{also}")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


async def add(arguments: Namespace) -> int:
    import asyncio

    from kajitori.memory.knowledge import NotAdded

    knowledge = kajitori.Knowledge(arguments.collection, user=arguments.user, embeddings=arguments.embeddings)
    if arguments.meta and len(dict(arguments.meta)) < len(arguments.meta):
        raise UsageError("A name of --meta can have one value only.")
    bar = Progress(quiet=arguments.quiet, as_json=arguments.json)
    try:
        report = await knowledge.add(
            *arguments.locations,
            metadata=arguments.meta and dict(arguments.meta),
            allow_private=arguments.allow_private,
            on_progress=None if arguments.quiet else bar.progress,
            on_notice=bar.notice,
        )
    except NotAdded as error:
        report = error.report
    except asyncio.CancelledError:
        bar.notice("Interrupted. What was indexed is kept, and the same command goes on from there.")
        raise
    finally:
        bar.clear()
    _explain(report)
    if arguments.json:
        show_json(asdict(report))
    else:
        counts = [f"{len(each):,} {name}" for name in _OUTCOMES if (each := getattr(report, name))]
        show(", ".join(counts) or "No documents there. Hidden files and those in .gitignore are left out.")
    return int(bool(report.failed))


async def search(arguments: Namespace) -> int:

    if not (query := " ".join(arguments.query)).strip():
        raise UsageError("The query is empty. Give a question or a few key words.")
    if arguments.rerank:
        bar = Progress(quiet=False, as_json=arguments.json)
        try:
            reranking = kajitori.Knowledge(embeddings="none", rerank="local")
            await reranking.prepare(on_progress=bar.progress, on_notice=bar.notice)
        except ModelError as error:
            bar.notice(str(error))
        bar.clear()
    knowledge = kajitori.Knowledge(
        arguments.collection,
        user=arguments.user,
        embeddings=arguments.embeddings,
        rerank="local" if arguments.rerank else None,
    )
    where: dict[str, list[Any]] = {}
    for name, value in arguments.where:
        where.setdefault(name, []).extend(_possible_values(value))
    passages = await knowledge.search(
        query, limit=arguments.limit, under=arguments.under, where=where, relevant_only=not arguments.nearest
    )
    if passages.note:
        say(passages.note)
    if arguments.json:
        show_json([{**asdict(passage), "label": passage.label.to_data()} for passage in passages])
    elif passages:
        show("\n\n".join(map(_passage, passages)))
    elif await knowledge.list() or await kajitori.Knowledge(arguments.collection, embeddings="none").list():
        say("Nothing relevant." + ("" if arguments.nearest else " --nearest shows what comes closest."))
    else:
        say(_empty(arguments))
    return 0


async def list_(arguments: Namespace) -> int:

    documents = await kajitori.Knowledge(arguments.collection, user=arguments.user, embeddings="none").list()
    if arguments.json:
        show_json([{"id": document.source, **asdict(document)} for document in documents])
    elif documents:
        rows = [
            [f"{each.passages:,}", each.source, " ".join(f"{k}={v}" for k, v in each.metadata.items())]
            for each in documents
        ]
        show_table([["PASSAGES", "SOURCE", "META" if any(row[2] for row in rows) else ""], *rows])
    else:
        say(_empty(arguments))
    return 0


async def remove(arguments: Namespace) -> int:

    knowledge = kajitori.Knowledge(arguments.collection, user=arguments.user, embeddings="none")
    removed = await knowledge.remove(*arguments.locations)
    if arguments.json:
        show_json({"removed": removed})
    else:
        show(f"{len(removed):,} removed")
    return 0


def _explain(report: Added) -> None:
    # Documents come before pictures and binaries, which nobody expects to be read.
    skipped = sorted(report.skipped.items(), key=lambda item: "picture" in item[1] or "binary" in item[1])
    for source, cause in skipped[:_NAMED]:
        say(f"Skipped: {source} {cause}.")
    if skipped[_NAMED:]:
        say(f"Skipped {len(skipped) - _NAMED:,} more; --json names them all.")
    for source, cause in report.failed.items():
        say(f"kajitori: {source} {cause.replace('with allow_private', 'with --allow-private HOST')}.")
    if report.note:
        say(report.note)


def _possible_values(value: str) -> list[Any]:
    """Returns the values that a text may stand for.

    Metadata given in Python may hold the number 2026, which a command line cannot tell from the text.
    """
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(value, parse_constant=str), int | float) and abs(parsed) < 2**63:
            return [value, parsed]
    return [value]


def _passage(passage: Passage) -> str:
    heading = f"[{passage.name}, {passage.place}] {' > '.join(passage.headings)}".strip()
    return f"{heading}\n{textwrap.indent(passage.text, '  ')}"


def _empty(arguments: Namespace) -> str:
    whose = "shared documents" if arguments.user is None else f"documents of {arguments.user}"
    return f"The collection {arguments.collection!r} has no {whose}. Add some: kajitori knowledge add PATH"
