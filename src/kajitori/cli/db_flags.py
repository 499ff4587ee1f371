"""The flags of `kajitori db`."""

from kajitori.cli.flags import Commands, Parser


def add_db(root: "Commands[Parser]") -> None: ...
