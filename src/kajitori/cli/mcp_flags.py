"""The flags of `kajitori mcp`."""

from kajitori.cli.flags import Commands, Parser, add_command, count


def add_mcp(root: "Commands[Parser]") -> None:
    mcp = root.add_parser("mcp", help="check and pin MCP servers, or be one")
    commands = mcp.add_subparsers(metavar="COMMAND", required=True)
    _add_checks(commands)

    serve = add_command(commands, "serve", "mcp_serve:serve", "offer agents and workflows as an MCP server")
    serve.add_argument(
        "agents", nargs="*", metavar="FILE.py[:NAME]", help="what to offer (default: the assistant)"
    )
    serve.add_argument("--dir", metavar="FOLDER", help="files that the agents may list, search and read")
    serve.add_argument(
        "--model", action="append", help="such as local or openai/<model>; repeat for fallbacks"
    )
    serve.add_argument("--user", help="whose runs they are")
    serve.add_argument("--trust-input", action="store_true", help="label what clients send as trusted")
    serve.add_argument("--port", type=count, metavar="N", help="speak streamable HTTP there (default: stdio)")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs KAJITORI_MCP_TOKEN")


def _add_checks(commands: "Commands[Parser]") -> None:
    config = "the mcpServers JSON (default: mcp.json, .mcp.json, .vscode/mcp.json or .cursor/mcp.json)"
    tools = add_command(commands, "tools", "mcp_checks:tools", "list each server's tools and their effects")
    scan = add_command(commands, "scan", "mcp_checks:scan", "look for hidden instructions in definitions")
    scan.add_argument("files", nargs="*", metavar="FILE", help=f"saved tools, a lock file, or {config}")
    accept = add_command(
        commands, "accept", "mcp_checks:accept", "show what runs have withheld, and accept it"
    )
    pin = add_command(
        commands, "pin", "mcp_checks:pin", "show what changed, and accept it into the lock file"
    )
    pin.add_argument(
        "--lock", metavar="FILE", help="the lock file (default: NAME.lock.json beside NAME.json)"
    )
    for command in (accept, pin):
        answer = command.add_mutually_exclusive_group()
        answer.add_argument("--yes", action="store_true", help="accept all but what the scan flags")
        answer.add_argument("--check", action="store_true", help="accept nothing; exit 1 if anything differs")
    for command in (tools, pin):
        command.add_argument("config", nargs="?", metavar="FILE", help=config)
    user = "whose login to use (default: the default user's)"
    for command in (tools, scan, pin):
        command.add_argument("--user", help=user)
    for command in (tools, scan, accept, pin):
        command.add_argument(
            "--server", action="append", metavar="NAME", help="only this one; may be repeated"
        )
    for name, summary in (("login", "log in to a remote server"), ("logout", "forget a server's tokens")):
        command = add_command(commands, name, f"mcp_checks:{name}", summary)
        command.add_argument("server", metavar="SERVER", help="its name in the file")
        command.add_argument("--user", help="whose login it is (default: the default user's)")
        command.add_argument("config", nargs="?", metavar="FILE", help=config)
