"""The flags of `kajitori memory`."""

from kajitori.cli.flags import Commands, Parser, add_command, count


def add_memory(root: "Commands[Parser]") -> None:
    memory = root.add_parser("memory", help="see, search, change and erase what is remembered of a user")
    commands = memory.add_subparsers(metavar="COMMAND", required=True)

    def of_a_user(name: str, summary: str) -> Parser:
        command = add_command(commands, name, f"memory:{name}", summary)
        command.add_argument("--user", default="default", help="whose (default: default)")
        return command

    show = of_a_user("show", "show working memory and observations")
    show.add_argument("--thread", help="only this thread's, with the messages behind each observation")
    show.add_argument("--history", action="store_true", help="list each version of a note")

    threads = of_a_user("threads", "list threads, the latest first")
    threads.add_argument("--rename", nargs=2, metavar=("THREAD", "TITLE"), help="give a thread a title")

    search = of_a_user("search", "find past messages, as recall does")
    search.add_argument("query", help="a question, or key words")
    search.add_argument("--thread", help="only in this thread")
    search.add_argument("--limit", type=count, default=10, metavar="N", help="how many (default: 10)")
    search.add_argument("--embeddings", metavar="MODEL", help="local, none or a hosted model")

    edit = of_a_user("edit", "change working memory: in your editor, or by flags")
    edit.add_argument("--name", default="memory", help="which note (default: memory)")
    edit.add_argument("--thread", help="a thread's note, and not the user's")
    edit.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="such as User/Hobbies=Go"
    )
    edit.add_argument(
        "--remove", action="append", default=[], metavar="PATH", help="a field, an entry or an item"
    )
    edit.add_argument(
        "--trust", action="store_true", help="vouch for all of the note, as if you had written it"
    )

    export = of_a_user("export", "write all that is remembered of a user as JSON")
    export.add_argument("-o", "--output", metavar="FILE", help="where (default: stdout)")

    add_command(commands, "prepare", "memory:prepare", "download the embedding model")

    forget = add_command(
        commands, "forget", "memory:forget", "erase a user's runs, memory and documents for good"
    )
    forget.add_argument("--user", required=True, help="whom")
    forget.add_argument("--yes", action="store_true", help="do not ask")
