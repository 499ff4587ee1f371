"""The flags of `kajitori audit`."""

from kajitori.cli.flags import Commands, Parser, add_command, add_language, add_report, add_running


def add_audit(commands: "Commands[Parser]") -> None:
    command = add_command(commands, "audit", "audit:run", "check the security headers of your own sites")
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
