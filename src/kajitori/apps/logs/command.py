"""`kajitori logs` shows where an agent's tokens and money went."""

from __future__ import annotations

import time
from argparse import Namespace

from kajitori.core.errors import UsageError
from kajitori.language import Words, system_language
from kajitori.terminal.console import ReportOutput, say, show
from kajitori.terminal.flags import Parser, add_language, add_report, set_handler
from kajitori.terminal.progress import Progress

_PATIENCE = 2.0  # seconds before a bar is shown


def configure(parser: Parser) -> None:
    set_handler(parser, logs)
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a folder or file of Claude Code logs, or a kajitori home, journal or export "
        "(default: CLAUDE_CONFIG_DIR, or ~/.config/claude and ~/.claude)",
    )
    parser.add_argument("--journal", action="store_true", help="read kajitori's own runs")
    parser.add_argument("--since", metavar="DAY", help="the first day, such as 2026-01-31")
    parser.add_argument("--until", metavar="DAY", help="the last day")
    parser.add_argument("--timezone", metavar="ZONE", help="such as Asia/Tokyo (default: this machine's)")
    parser.add_argument("--project", metavar="TEXT", help="only projects with this in their name or path")
    parser.add_argument(
        "--by",
        choices=("day", "project", "model", "session"),
        type=str.lower,
        help="in the terminal or CSV, only this breakdown, with every row",
    )
    parser.add_argument("--csv", action="store_true", help="print the result as CSV")
    parser.add_argument("--html", metavar="FILE", help="also write a report with charts")
    add_report(parser, "text", "json", "csv", "html")
    add_language(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    parse = parser.parse_known_args
    parser.parse_known_args = lambda words, namespace: parse(_joined(words), namespace)  # type: ignore[method-assign, assignment]


def _joined(words: list[str]) -> list[str]:
    """Joins a value such as `-05:00` or `-home-me-app` to its flag with `=`, or argparse would take it for a flag."""
    joined: list[str] = []
    for word in words:
        is_dashed = word.startswith("-") and not word.startswith("--") and len(word) > 2
        if is_dashed and joined[-1:] in (["--timezone"], ["--project"]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def logs(arguments: Namespace) -> int:
    import msgspec

    from kajitori.apps.logs import analysis
    from kajitori.apps.logs.command_text import as_text
    from kajitori.apps.logs.tables import Tables

    report, page = _reports(arguments)
    language = arguments.lang or system_language()
    bar, due = Progress(quiet=False, as_json=True), time.monotonic() + _PATIENCE
    is_shown = False

    def draw(done: int, total: int) -> None:
        nonlocal is_shown
        if is_shown := is_shown or (done < total and time.monotonic() > due):
            bar.progress("of logs", done, total, "bytes")

    try:
        found = analysis.analyse(
            *arguments.paths,
            journal=arguments.journal,
            timezone=arguments.timezone,
            since=arguments.since,
            until=arguments.until,
            project=arguments.project,
            on_progress=None if arguments.quiet else draw,
        )
    finally:
        bar.clear()
    words = Words(__file__, language)
    if report.format == "json":
        report.write(msgspec.json.format(msgspec.json.encode(found.to_data(language))).decode())
    elif report.format == "csv":
        report.write(found.to_csv(arguments.by))
    elif report.format == "html":
        report.write(found.to_html(language))
    elif report.path:
        report.write(as_text(found, words, arguments.by))
    else:
        show(as_text(found, words, arguments.by))
    if page:
        page.write(found.to_html(language))
    for note in Tables(found.figures, words, None).skipped():
        say(note)
    return 0


def _reports(arguments: Namespace) -> tuple[ReportOutput, ReportOutput | None]:
    """Returns the main report's output, and that of the page which --html asks for besides."""
    if arguments.csv:
        if arguments.json or arguments.format not in (None, "csv"):
            raise UsageError("--csv goes with neither --json nor another --format. Leave one out.")
        arguments.format = "csv"
    for name in (arguments.output, arguments.html):
        if name and name.lower().endswith((".jsonl", ".db")):
            raise UsageError(f"The report would be written to {name}, which is a log's name. Choose another.")
    if arguments.html == "-":
        raise UsageError("--html takes the name of a file. For stdout, use --format html.")
    page = Namespace(output=arguments.html, json=False, format="html", formats=("html",))
    return ReportOutput(arguments), ReportOutput(page) if arguments.html else None
