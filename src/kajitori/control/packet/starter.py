"""This module writes a new packet, with the state that git reports."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from kajitori.core.errors import KajitoriError
from kajitori.sandbox.process import run_process

MAX_DIRTY = 50
_BASES = ("origin/main", "origin/master", "main", "master")

_STARTER = """\
goal:
  outcome: {outcome}
  done_when: []  # such as [{{text: The tests pass, check: python -m pytest -q}}]
scope:
  allowed_paths: []  # such as [src/, "docs/*.md"]
  out_of_scope: []
constraints:
  approval: []  # such as [Never push to main]
{state}domain_facts: []
memory:
  always: []
  if_needed: []
  never: []
# To add an entry: kajitori packet evidence LOG >> this file
evidence:
"""


def starter(outcome: str, state: dict[str, Any]) -> str:
    """Returns YAML to fill in."""
    import yaml

    written = yaml.safe_dump({"current_state": state}, allow_unicode=True, sort_keys=False) if state else ""
    return _STARTER.format(outcome=json.dumps(outcome, ensure_ascii=False), state=written)


async def git_state(folder: Path) -> dict[str, Any]:
    """Returns `branch`, `base` and `dirty`, with paths from `folder`. Raises `KajitoriError` if git cannot tell."""

    async def git(*arguments: str, needed: bool = False) -> str:
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
        try:
            done = await run_process(command, cwd=folder)
        except OSError:
            raise KajitoriError("git is not installed") from None
        if done.exit_code and needed:
            raise KajitoriError(done.stderr.strip().partition("\n")[0].removeprefix("fatal: "))
        return "" if done.exit_code else done.stdout.rstrip("\n")

    prefix = await git("rev-parse", "--show-prefix", needed=True)
    branch = (await git("symbolic-ref", "-q", "HEAD")).removeprefix("refs/heads/")
    state: dict[str, Any] = {"branch": branch or f"detached at {await git('rev-parse', '--short', 'HEAD')}"}
    for base in filter(
        None, (await git("symbolic-ref", "-q", "--short", "refs/remotes/origin/HEAD"), *_BASES)
    ):
        if await git("rev-parse", "-q", "--verify", f"{base}^{{commit}}"):
            state["base"] = base
            break
    status = await git("status", "--porcelain", "-z", "--no-renames", "-uall", "--", ".", needed=True)
    dirty = [entry[3:].removeprefix(prefix) for entry in status.split("\0") if entry]
    more = [f"… {len(dirty) - MAX_DIRTY:,} more"] if len(dirty) > MAX_DIRTY else []
    return state | {"dirty": dirty[:MAX_DIRTY] + more}
