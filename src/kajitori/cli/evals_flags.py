"""The flags of `kajitori eval`."""

from kajitori.cli.flags import Commands, Parser, add_command, count


def add_eval(commands: "Commands[Parser]") -> None:
    command = add_command(
        commands, "eval", "evals:eval_", "score agents and models on cases, and compare them"
    )
    command.epilog = (
        "Tools run for real, and no approval is given. "
        "exit codes: 0 done, 1 a regression, a shortfall or a check that could not be made, 2 bad usage"
    )
    command.add_argument("cases", nargs="?", metavar="CASES", help="a YAML, JSON, JSONL or CSV file")
    command.add_argument("--csv", action="store_true", help="print a row for each trial")
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    trials = command.add_argument_group("trials")
    trials.add_argument("--model", action="append", help="a model to try; repeat it to compare several")
    trials.add_argument("--agent", action="append", metavar="FILE.py:NAME", help="the same, for agents")
    trials.add_argument("--dir", metavar="FOLDER", help="files that the agent may list, search and read")
    trials.add_argument("--repeats", type=count, metavar="N", help="runs of each case (default: 1)")
    trials.add_argument("--jobs", type=count, metavar="N", help="trials at once (default: 1)")
    trials.add_argument("--fresh", action="store_true", help="start anew, though this eval was interrupted")
    trials.add_argument("--temperature", type=float, metavar="T", help="from 0 to 2")
    trials.add_argument(
        "--max-output-tokens", type=count, metavar="N", help="of one reply, with its reasoning"
    )
    trials.add_argument("--max-steps", type=count, metavar="N", help="model calls in one trial (default: 50)")
    trials.add_argument("--max-usd", type=float, metavar="DOLLARS", help="for one trial")
    trials.add_argument("--max-seconds", type=float, metavar="S", help="for one trial")

    verdict = command.add_argument_group("scores")
    verdict.add_argument("--judge", metavar="MODEL", help="grades `rubric` and `faithful`")
    verdict.add_argument("--baseline", metavar="FILE", help="exit with 1 on a regression from this")
    verdict.add_argument("--save-baseline", metavar="FILE", help="write one, unless the exit code is 1")
    verdict.add_argument(
        "--require", type=float, metavar="SHARE", help="exit with 1 if less passes, as in 0.9"
    )

    instead = command.add_argument_group("instead of running cases").add_mutually_exclusive_group()
    instead.add_argument(
        "--rescore",
        nargs="?",
        const="",
        metavar="EVAL",
        help="score an eval's runs again (default: the latest)",
    )
    instead.add_argument("--add", metavar="RUN", help="append a past run to CASES")
    instead.add_argument(
        "--suite", choices=("digest", "research", "mail"), help="check a ready agent's past work"
    )
    instead.add_argument("--list", action="store_true", help="list past evals")
    instead.add_argument("--show", metavar="EVAL", help="print one again")

    more = command.add_argument_group("for those")
    more.add_argument("--expected", metavar="TEXT", help="--add: the right answer, if the run's is not")
    more.add_argument(
        "--archive", metavar="PATH", help="--suite digest: its archive or YAML file (default: digest.yaml)"
    )
    more.add_argument("--labels", metavar="FILE", help="--suite digest: the right category of each URL")
