"""`kajitori lint` checks packets before they are run."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.terminal.console import inert, say, show, show_json
from kajitori.terminal.flags import Parser, set_handler

if TYPE_CHECKING:
    from kajitori.control.packet import lint as linting
    from kajitori.control.packet.constraints import Enforcement
    from kajitori.control.packet.reading import Loaded


def configure(command: Parser) -> None:
    set_handler(command, lint)
    command.add_argument("files", nargs="+", metavar="FILE", help="packets, in YAML or JSON")
    command.add_argument("--config", metavar="FILE", help="a file with a context_lint block")


def lint(arguments: Namespace) -> int:
    from kajitori.control.packet import lint as linting
    from kajitori.control.packet.constraints import enforcement
    from kajitori.control.packet.reading import BadPacket, load
    from kajitori.control.packet.wording import said

    findings: list[linting.Finding] = []
    files: list[Loaded] = []
    for name in dict.fromkeys(arguments.files):
        try:
            files.append(load(name))
        except BadPacket as error:
            findings.append(linting.unreadable(error))
    configs = [each for each in files if each.is_config]
    if arguments.config:
        configs.append(chosen := load(arguments.config))
        if not any(names for _, names in chosen.spec.context_lint):
            raise UsageError(f"{chosen.name} has no context_lint block with fail_if or warn_if.")
        if chosen.is_config and chosen.path not in [each.path for each in files]:
            files.append(chosen)
    config = {
        field: [name for each in configs for name in getattr(each.spec.context_lint, field)]
        for field in ("fail_if", "warn_if")
    }
    held: list[tuple[Loaded, Enforcement]] = []
    for loaded in files:
        folder = _folder_of(Path(loaded.name)).resolve()
        found = linting.lint(loaded, config, folder)
        findings += found
        # A sentence might repeat the secret without the context by which it was recognised.
        if not any(finding.rule in ("secret", "raw-transcript") for finding in found):
            held += [(loaded, each) for each in enforcement(loaded.spec, folder)]
    failures = sum(finding.level == "fail" for finding in findings)
    if arguments.json:
        listed = [{"file": loaded.name, **asdict(each)} for loaded, each in held]
        show_json({"findings": list(map(asdict, findings)), "enforcement": listed})
    else:
        for loaded, each in held:
            kind = said(loaded.spec.language, "enforced" if each.enforced else "advised")
            show(inert(f"{loaded.name}: {kind}: {shorten(each.text, 200)} ({each.how})"))
        for finding in findings:
            show(inert(str(finding)))
        say(f"Failures: {failures}. Warnings: {len(findings) - failures}.")
    return 1 if failures else 0


def _folder_of(packet: Path) -> Path:
    """Returns where memory files are looked for: here, unless the packet is somewhere else altogether."""
    folder = packet.expanduser().absolute().parent
    return Path.cwd() if folder.resolve().is_relative_to(Path.cwd()) or not folder.is_dir() else folder
