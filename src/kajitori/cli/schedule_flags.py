"""The flags of `kajitori schedule`."""

from kajitori.cli.flags import Commands, Parser, add_command, add_starting, count


def add_schedule(commands: "Commands[Parser]") -> None:
    schedule = add_command(
        commands, "schedule", "schedule:schedule", "run an agent or a workflow on a cron line"
    )
    cron = schedule.add_argument(
        "cron", metavar="CRON", help='when, in quotes, as in "30 6 * * 1-5" or @daily'
    )
    task = schedule.add_argument("input", help="the task, or a workflow's first argument, if it has one")
    cron.required = task.required = False  # with nargs="?", argparse refuses an input that comes after a flag
    schedule.add_argument(
        "--timezone", "--tz", metavar="ZONE", help="such as Asia/Tokyo (default: this machine's)"
    )
    schedule.add_argument("--name", help="keeps the schedule's place when its line or input changes")
    mode = schedule.add_mutually_exclusive_group()
    mode.add_argument("--next", type=count, metavar="N", help="print the next N slots, and run nothing")
    mode.add_argument(
        "--once", action="store_true", help="run or finish the latest slot unless it is done, and exit"
    )
    mode.add_argument("--list", action="store_true", help="list the fleet's schedules")
    mode.add_argument("--remove", metavar="NAME", help="end one of the fleet's schedules")
    add_starting(schedule)
