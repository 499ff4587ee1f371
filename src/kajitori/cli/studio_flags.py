"""The flags of `kajitori studio`."""

from kajitori.cli.flags import Commands, Parser, add_command, count

DEFAULT_PORT = 4777


def add_studio(commands: "Commands[Parser]") -> None:
    command = add_command(commands, "studio", "studio:studio", "work with agents and their runs in a browser")
    command.add_argument(
        "file", nargs="?", metavar="FILE.py[:NAME]", help="your agents (default: the built-in ones)"
    )
    command.add_argument(
        "--port", type=count, metavar="N", help=f"0 for any (default: the first free one from {DEFAULT_PORT})"
    )
    command.add_argument("--no-browser", action="store_true", help="only print the address")
    command.add_argument(
        "--link", action="store_true", help="print a secret link, for a browser that is not seen to be yours"
    )
    command.add_argument("--model", action="append", help="in place of the agents' own; repeat for fallbacks")
    command.add_argument(
        "--allow-model",
        action="append",
        default=[],
        metavar="MODEL",
        help="another model for the model switch; may be repeated",
    )
    command.add_argument("--dir", metavar="FOLDER", help="files that the agents may list, search and read")
