"""The flags of `kajitori serve`."""

from kajitori.cli.flags import Commands, Parser, add_command, count


def add_serve(root: "Commands[Parser]") -> None:
    add_serving(add_command(root, "serve", "serve:serve", "offer agents and workflows over HTTP"))


def add_serving(command: Parser) -> None:
    """The flags that `serve.app_for` reads."""
    command.add_argument(
        "files", nargs="*", metavar="FILE.py[:NAME]", help="what to serve (default: the built-in agents)"
    )
    command.add_argument("--port", type=count, default=8000, metavar="N", help="0 for any (default: 8000)")
    command.add_argument("--host", default="127.0.0.1", help="any but loopback needs tokens")
    command.add_argument("--tokens", metavar="FILE", help="lines of TOKEN USER (default: KAJITORI_TOKENS)")
    command.add_argument("--model", action="append", help="in place of the agents' own; repeat for fallbacks")
    for flag, metavar, summary in (
        ("--allow-model", "MODEL", "another model that clients may choose"),
        ("--allow-host", "NAME", "a name that the Host header may have"),
        ("--allow-origin", "URL", "a site whose pages may call the API"),
    ):
        command.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{summary}; may be repeated"
        )
    budget = command.add_argument_group("the most that a client may give a run (default: the agent's budget)")
    for limit in ("steps", "tool-calls", "tokens"):
        summary = f"the most {limit.replace('-', ' ')} for a run"
        budget.add_argument(f"--max-{limit}", type=count, metavar="N", help=summary)
    budget.add_argument("--max-usd", type=float, metavar="DOLLARS", help="the most dollars for a run")
    budget.add_argument("--max-seconds", type=float, metavar="S", help="the most seconds for a run")
