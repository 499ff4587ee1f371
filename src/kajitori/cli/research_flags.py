"""The flags of `kajitori research`."""

from kajitori.cli.flags import (
    Commands,
    Parser,
    add_command,
    add_language,
    add_public_files,
    add_report,
    add_running,
    count,
)


def add_research(commands: "Commands[Parser]") -> None:
    command = add_command(
        commands, "research", "research:run", "look into a question, and report with checked citations"
    )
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
