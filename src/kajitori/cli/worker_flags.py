"""The flags of `kajitori worker`."""

from kajitori.cli.flags import Commands, Parser


def add_worker(root: "Commands[Parser]") -> None: ...
