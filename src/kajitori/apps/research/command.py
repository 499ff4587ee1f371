"""`kajitori research` looks into a question, and reports with checked citations."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import UsageError
from kajitori.core.events import Event, creation
from kajitori.core.model import Listener
from kajitori.core.text import mend, shorten
from kajitori.durable.keys import step_name
from kajitori.terminal.console import ReportOutput, say
from kajitori.terminal.flags import (
    Parser,
    add_language,
    add_public_files,
    add_report,
    add_running,
    count,
    set_handler,
)
from kajitori.terminal.progress import Progress, outcome

if TYPE_CHECKING:
    from kajitori.apps.research import Report, Sources
    from kajitori.evals.results import Result
    from kajitori.runtime.run import Run


def configure(command: Parser) -> None:
    set_handler(command, run)
    command.add_argument("question", nargs="?", help="what to look into")
    where = command.add_argument_group("sources (default: the web, by TAVILY_API_KEY or SEARXNG_URL)")
    where.add_argument("--dir", metavar="FOLDER", help="local documents; needs no key")
    add_public_files(command)
    where.add_argument("--url", action="append", default=[], help="a page or PDF to read; repeat for more")
    where.add_argument("--searxng", metavar="URL", help="search with this SearXNG instance")
    where.add_argument("--web", action="store_true", help="search the web as well as --dir or --url")
    where.add_argument(
        "--allow-private",
        action="append",
        default=[],
        metavar="HOST",
        help="a private host, host:port or network that search results may lead to",
    )
    command.add_argument(
        "--depth",
        type=count,
        metavar="N",
        help="follow-up rounds, 0 to 5 (default: 2, or 0 on a small model)",
    )
    command.add_argument("--worker-model", metavar="MODEL", help="the researchers' model (default: --model)")
    command.add_argument("--follow-up", metavar="RUN", help="ask about that run's report")
    command.add_argument("--thread", help="each question in a thread follows the one before")
    command.add_argument("--user", help="whose reports to remember")
    command.add_argument("--show", metavar="RUN", help="print a past report again, with no model call")
    add_language(command, "the question's")
    add_report(command, "markdown", "html", "json")
    add_running(command)


class ResearchProgress(Progress):
    """This class says what was searched for and read, which the names of the steps do not."""

    def __call__(self, event: Event) -> None:
        step = step_name(event.step)
        match event.kind:
            case "step.finished" if step == "search_web":
                found = event.data["result"]
                self._line(f"searched the web ({len(found['urls'])} found): {found['query']}")
            case "step.finished" if step == "search_folder":
                found = event.data["result"]
                self._line(f"searched the folder ({len(found['excerpts'])} found): {found['query']}")
            case "step.finished" if step == "read_page":
                self._line(f"read {shorten(event.data['result']['page']['url'], 200)}")
            case "step.failed":
                self._line(f"! {shorten(event.data['error']['message'], 300)}")
            case "step.started" | "tool.started" | "tool.finished":
                pass
            case _:
                super().__call__(event)


async def run(arguments: Namespace) -> int:
    from kajitori import runs
    from kajitori.apps.research import past, research
    from kajitori.apps.research.flow import check_request
    from kajitori.apps.research.retrieval import Reader
    from kajitori.core.users import DEFAULT_USER
    from kajitori.journal.journal import current_journal
    from kajitori.models import resolve
    from kajitori.terminal.running import starting_options

    target = ReportOutput(arguments)
    if arguments.show:
        if arguments.question:
            raise UsageError("--show prints a past report. To ask about one, use --follow-up RUN.")
        shown = await runs.get((await current_journal().find(arguments.show)).id)
        _write(target, shown, past.report_of(shown))
        return 0
    if arguments.question is None:
        raise UsageError('Say what to look into, as in: kajitori research "Which HSTS max-age?" --dir docs')
    check_request(arguments.question, arguments.depth)
    follows = arguments.follow_up and (await current_journal().find(arguments.follow_up)).id
    before = await past.followed(arguments.user or DEFAULT_USER, arguments.thread, follows)
    if before:
        past.report_of(before)
    sources = await _sources(arguments, before)
    # What cannot work is refused before a run is recorded or a model is paid.
    Reader(sources)
    worker_model = arguments.worker_model and resolve(arguments.worker_model).name

    progress = ResearchProgress(quiet=arguments.quiet, as_json=True)
    options = starting_options(arguments, progress)
    options["model"] = arguments.model or resolve(None).name  # recorded, so that a resumed run keeps it
    working = research.run(
        mend(arguments.question),
        sources,
        depth=arguments.depth,
        worker_model=worker_model,
        language=arguments.lang,
        follows=follows,
        **options,
    )
    done = await outcome(progress, working)
    progress.clear()
    report = done.output if done.status == "completed" else None
    _write(target, done, report)
    code = progress.account(done)
    if report and report.problems and not report.sources_read:
        say(f"kajitori: Nothing was found to read, and some sources could not be used. {report.problems[0]}")
        return 1
    return code


def _write(target: ReportOutput, done: Run[Any], report: Report | None) -> None:
    """Writes the report. A run with no report leaves the file of an earlier one alone."""
    if target.format == "json" and (report or target.path is None):
        target.write(mend(json.dumps(done.to_data(), ensure_ascii=False, indent=2)))
    elif report:
        target.write(report.to_html() if target.format == "html" else report.to_markdown())


async def _sources(arguments: Namespace, before: Run[Any] | None) -> Sources:
    """Chooses the sources. A key that happens to be set sends no question about local documents to a search engine."""
    from kajitori import runs
    from kajitori.apps.research import Sources
    from kajitori.journal.journal import current_journal
    from kajitori.web import SearXNG

    is_named = arguments.dir is not None or arguments.url or arguments.searxng
    chosen: dict[str, Any] = {
        "folder": None if arguments.dir is None else str(Path(arguments.dir).expanduser().absolute()),
        "urls": list(dict.fromkeys(url.strip() for url in arguments.url)),
        "searxng": arguments.searxng,
        "allow_private": [],
    }
    is_inherited = False
    if before and not is_named:
        if (await current_journal().row(before.id)).imported:
            raise UsageError(f"Run {before.id} was imported, so it may not choose the sources. Name them.")
        chosen, is_inherited = dict(creation(await runs.events(before.id))["arguments"]["sources"]), True
    chosen["allow_private"] = [*chosen["allow_private"], *arguments.allow_private]
    chosen["public"] = arguments.public_files or chosen.get("public", False)
    has_tavily, has_searxng = (
        bool(os.environ.get(name, "").strip()) for name in ("TAVILY_API_KEY", "SEARXNG_URL")
    )
    if arguments.web and not (has_tavily or has_searxng or chosen["searxng"]):
        raise UsageError("--web needs a search engine. Set TAVILY_API_KEY or SEARXNG_URL.")
    if arguments.web or not (is_named or is_inherited):
        chosen["tavily"] = has_tavily
        chosen["searxng"] = chosen["searxng"] or (SearXNG().endpoint if has_searxng else None)
    elif is_named and (has_tavily or has_searxng) and not (arguments.searxng or arguments.quiet):
        say("Only the sources that you named are used. Add --web to search the web too.")
    return Sources(**chosen)


async def suite(arguments: Namespace, listener: Listener) -> Result:
    """Runs `kajitori eval --suite research`."""
    from kajitori.apps.research.suite import research_suite

    return await research_suite()
