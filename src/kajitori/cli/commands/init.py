"""`kajitori init` makes a project with an agent and a test."""

from __future__ import annotations

import json
import re
import shlex
from argparse import Namespace
from importlib import metadata
from pathlib import Path
from string import Template

from kajitori import __version__
from kajitori.core.errors import UsageError
from kajitori.terminal.console import say, show, show_json
from kajitori.terminal.flags import Parser, set_handler

_CODE = ("agent.py", "test_agent.py")
_PROJECT = ("pyproject.toml", ".gitignore")  # left as they are in a project that has them


def configure(command: Parser) -> None:
    set_handler(command, init)
    command.add_argument("folder", nargs="?", default=".", help="where (default: here)")


def init(arguments: Namespace) -> int:
    folder = Path(arguments.folder).expanduser()
    if taken := [name for name in _CODE if (folder / name).exists()]:
        raise UsageError(f"{folder / taken[0]} exists, so nothing was written. Name another folder.")
    project = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")
    values = {
        "name": project if project not in ("", "kajitori") else "my-agent",
        "requirement": json.dumps(_source()),
    }
    paths = [folder / name for name in (*_CODE, *_PROJECT) if not (folder / name).exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            template = Path(__file__).parent.with_name("template") / f"{path.name.lstrip('.')}.txt"
            path.write_text(
                Template(template.read_text(encoding="utf-8")).substitute(values), encoding="utf-8"
            )
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from None
    show_json([{"id": str(path)} for path in paths]) if arguments.json else show("\n".join(map(str, paths)))
    say(f"\nNext, in {shlex.quote(str(folder))}:")
    if folder / "pyproject.toml" not in paths:
        say(f"  uv add {shlex.quote(_source())} && uv add --dev pytest")
    say('  uv run pytest\n  uv run kajitori run "Where is order 1042?" --agent agent.py:agent')
    return 0


def _source() -> str:
    """Returns the requirement that installs this same kajitori: a bare name might find someone else's package."""
    recorded = metadata.distribution("kajitori").read_text("direct_url.json")
    if recorded is None:
        return f"kajitori>={__version__}"
    origin = json.loads(recorded)
    if vcs := origin.get("vcs_info"):
        return f"kajitori @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"kajitori @ {origin['url']}"
