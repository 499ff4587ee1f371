"""The flags of `kajitori services`."""

from kajitori.cli.flags import Commands, Parser


def add_services(root: "Commands[Parser]") -> None: ...
