"""The flags of `kajitori worker`."""

from kajitori.cli.flags import Commands, Parser, add_command, count


def add_worker(root: "Commands[Parser]") -> None:
    command = add_command(root, "worker", "worker:work", "execute the runs that are submitted to the fleet")
    command.add_argument("files", nargs="+", metavar="FILE.py[:NAME]", help="the agents and workflows to run")
    command.add_argument(
        "--concurrency", type=count, default=20, metavar="N", help="runs at work at once (default: 20)"
    )
    command.add_argument(
        "--rate",
        action="append",
        default=[],
        metavar="MODEL=N/UNIT",
        help="calls of a provider or a model by the whole fleet, as in openai=500/min; may be repeated",
    )
    command.add_argument("--spread", action="store_true", help="let other workers execute sub-agents")
    command.add_argument(
        "--drain-seconds",
        type=float,
        default=20,
        metavar="S",
        help="for runs to finish after SIGTERM, before they are handed over (default: 20)",
    )
    command.add_argument(
        "--health", type=count, metavar="PORT", help="answer /healthz and /readyz there; 0 for any"
    )
    command.add_argument("--host", default="127.0.0.1", help="the address of --health (default: 127.0.0.1)")
