"""`kajitori audit` audits sites, prints an earlier report again, and answers questions on either."""

from __future__ import annotations

import contextlib
import json
from argparse import Namespace
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kajitori.apps import audit as app
from kajitori.core.errors import UsageError
from kajitori.language import system_language
from kajitori.terminal.console import ReportOutput, piped_input, say, show
from kajitori.terminal.flags import Parser, add_language, add_report, add_running, set_handler
from kajitori.terminal.progress import Progress, outcome
from kajitori.text import mend, read_bytes

if TYPE_CHECKING:
    from kajitori.apps.audit import AuditReport, Policy, Target
    from kajitori.runtime.run import Run


MAX_LIST_BYTES = 1_000_000


def configure(command: Parser) -> None:
    set_handler(command, run)
    command.epilog = "exit codes: 0 done, 1 an unchecked site or --fail-on, 2 bad usage, 4 stopped at a limit"
    command.add_argument("urls", nargs="*", metavar="URL", help="the sites; a bare host means HTTPS")
    command.add_argument("--file", metavar="FILE", help="URLs, one a line; - for stdin")
    command.add_argument(
        "--headers", metavar="FILE", help="judge headers from curl or a browser, with no request; - for stdin"
    )
    command.add_argument("--policy", metavar="FILE", help="your organisation's requirements and waivers")
    command.add_argument("--no-model", action="store_true", help="leave out the summary and the priorities")
    command.add_argument(
        "--fail-on",
        choices=("critical", "high", "medium", "low", "info"),
        type=str.lower,
        help="exit with 1 on a finding of this severity or worse",
    )
    command.add_argument("--run", metavar="ID", help="take the report of an earlier audit, with no new one")
    command.add_argument(
        "--ask", metavar="QUESTION", help="a question on this audit, on that of --run, or else on the latest"
    )
    command.add_argument(
        "--collection", default="default", metavar="NAME", help="the knowledge collection that answers cite"
    )
    command.add_argument(
        "--forget",
        action="store_true",
        help="clear what the next audit of these URLs, or of any, compares with",
    )
    add_language(command)
    add_report(command, "markdown", "html", "json", "sarif")
    add_running(command)


def run(arguments: Namespace) -> Awaitable[int] | int:
    """Starts the command. It is not async, so that Ctrl-C works while it waits for stdin."""
    from kajitori.apps.audit.asking import check_question

    if arguments.forget:
        return _forget(arguments)
    output = ReportOutput(arguments)
    if arguments.no_model and (arguments.ask or arguments.model):
        raise UsageError("--ask and --model need a model. Leave them out, or --no-model.")
    if arguments.ask is not None:
        check_question(arguments.ask)
        if output.format in ("html", "sarif") and output.path is None:
            raise UsageError(f"The answer goes to stdout, so name a file for the {output.format} with -o.")
    targets = _targets(arguments)
    if targets and arguments.run:
        raise UsageError("--run takes an earlier audit. Leave out the URLs, or --run.")
    if not (targets or arguments.run or arguments.ask):
        raise UsageError(
            "Name a site that you are responsible for, as in: kajitori audit https://example.com"
        )
    if arguments.policy and not targets:
        raise UsageError("--policy applies to a new audit. Name the URLs.")
    return _run(arguments, output, targets, app.Policy.read(arguments.policy) if arguments.policy else None)


async def _run(
    arguments: Namespace, output: ReportOutput, targets: list[Target], policy: Policy | None
) -> int:
    code = 0
    if targets:
        language = arguments.lang or system_language()
        start = partial(app.audit.run, targets, language, policy, not arguments.no_model)
        done, code = await _work(arguments, start)
        if (report := await app.report_of(done)) is None:
            if output.format == "json":
                output.write(_json({**_about(done), "sites": []}))
            return code
    else:
        done, report = await (_named(arguments.run) if arguments.run else _latest())
    data = {**_about(done), **report.model_dump(mode="json")}
    answer = None
    if arguments.ask and not code:
        ask = partial(app.ask_audit.run, report, arguments.ask, arguments.lang, arguments.collection)
        asked, code = await _work(arguments, ask)
        answer = asked.output if asked.status == "completed" else None
        data["answer"] = {**_about(asked), **(answer.model_dump(mode="json") if answer else {})}
    if targets or not arguments.ask or output.path or output.format == "json":
        output.write(_document(report, data, output.format))
    if answer and (output.path or output.format != "json"):
        show(f"\n{answer.to_markdown()}" if targets and not output.path else answer.to_markdown(), end="")
    if arguments.ask and not (targets or arguments.fail_on):
        return code
    return _verdict(report, arguments.fail_on) or code


async def _work(arguments: Namespace, start: Callable[..., Awaitable[Run[Any]]]) -> tuple[Run[Any], int]:
    """Runs a workflow with the command's options, and returns the run and its exit code."""
    from kajitori.terminal.running import options_of

    progress = Progress(quiet=arguments.quiet, as_json=True)
    done = await outcome(progress, start(**options_of(arguments, progress)))
    return done, progress.account(done)


def _targets(arguments: Namespace) -> list[Target]:
    from kajitori.apps.audit.pasted import MAX_PASTED_BYTES
    from kajitori.apps.audit.urls import MAX_URLS, listed, parse

    typed = list(arguments.urls)
    if arguments.headers is not None:
        if len(typed) != 1 or arguments.file:
            raise UsageError("--headers goes with exactly one URL: the one that the headers came from.")
        url, text = str(parse(typed[0])), _read(arguments.headers, MAX_PASTED_BYTES)
        try:
            return [app.Target.of(url, text)]
        except UsageError as error:
            source = "stdin" if arguments.headers == "-" else arguments.headers
            raise UsageError(f"{source}: {error}") from None
    if arguments.file is not None:
        if not (entries := listed(_read(arguments.file, MAX_LIST_BYTES), arguments.file)):
            raise UsageError(f"{arguments.file} holds no URL. Write one a line.")
        typed += entries
    targets = {(target.url, target.sealed): target for target in map(app.Target.of, typed)}
    if len(targets) > MAX_URLS:
        raise UsageError(f"An audit takes {MAX_URLS} URLs at most; got {len(targets):,}. Split the list.")
    return list(targets.values())


def _read(name: str, limit: int) -> str:
    from kajitori.apps.audit.scanning import page_text  # a page in another encoding may follow the headers

    return page_text(piped_input(limit, needed=True) if name == "-" else read_bytes(name, limit))


async def _named(name: str) -> tuple[Run[Any], AuditReport]:
    from kajitori import runs
    from kajitori.journal.journal import current_journal

    found = await runs.get((await current_journal().find(name)).id)
    with contextlib.suppress(ValueError):  # its output is something else
        if report := await app.report_of(found):
            return found, report
    if found.name == app.audit.name and found.status != "completed":
        raise UsageError(
            f"Audit {found.id} is {found.status}. Finish it with: kajitori runs resume {found.id}"
        )
    raise UsageError(f"Run {found.id} is not an audit. Find one with: kajitori runs list")


async def _latest() -> tuple[Run[Any], AuditReport]:
    from kajitori.journal.journal import current_journal

    for row in await current_journal().newest(-1):
        if row.name == app.audit.name:
            with contextlib.suppress(UsageError):  # it ended before it had findings
                return await _named(row.id)
    raise UsageError("There is no audit yet to ask about. Name a URL.")


def _forget(arguments: Namespace) -> int:
    from kajitori.apps.audit import history

    if arguments.ask or arguments.run or arguments.headers or arguments.policy or arguments.output:
        raise UsageError("--forget makes no audit. Give it URLs, or nothing for every site.")
    try:
        count = history.forget([target.url for target in _targets(arguments)])
    except OSError as error:
        raise UsageError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    say(f"Records removed: {count}. The reports stay in the journal until: kajitori runs delete ID")
    if arguments.json:
        show(_json({"removed": count}))
    return 0


def _about(done: Run[Any]) -> dict[str, Any]:
    data = done.to_data()
    return {key: data[key] for key in ("id", "name", "status", "usage", "reason")}


def _document(report: AuditReport, data: dict[str, Any], kind: str) -> str:
    if kind in ("json", "sarif"):
        return _json(data if kind == "json" else report.to_sarif())
    return report.to_html() if kind == "html" else report.to_markdown()


def _json(data: dict[str, Any]) -> str:
    return mend(json.dumps(data, ensure_ascii=False, indent=2))


def _verdict(report: AuditReport, fail_on: str | None) -> int:
    if report.model_error:
        say(f"The report has no summary. {report.model_error}")
    for site in report.sites:
        if site.problem:
            say(f"{site.url}: {site.problem}")
    if fail_on and report.fails(fail_on) and not report.fails():
        say(f"There are findings of severity {fail_on} or worse.")
    return int(report.fails(fail_on))
