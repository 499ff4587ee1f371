"""`kajitori runs undo`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from itertools import groupby

from kajitori import runs
from kajitori.cli import terminal
from kajitori.journal.journal import current_journal


async def undo(arguments: Namespace) -> int:
    run_id, is_preview = (await current_journal().find(arguments.run)).id, arguments.dry_run
    files = await runs.undo(
        run_id, paths=arguments.path, dry_run=is_preview, force=arguments.force, redo=arguments.redo
    )
    skipped = sum(file.action == "skipped" for file in files)
    if arguments.json:
        terminal.show_json({"id": run_id, "dry_run": is_preview, "files": [asdict(file) for file in files]})
    else:
        for folder, its_files in groupby(files, lambda file: file.folder):
            lines = [f"  {f.action:<9}{f.path}{f.reason and f': {f.reason}'}" for f in its_files]
            terminal.show("\n".join([folder, *lines]))
    if not files:
        terminal.say(f"There is nothing to {'redo' if arguments.redo else 'undo'}.")
    elif is_preview:
        terminal.say("This was a preview: nothing has changed.")
    elif any(not file.reason for file in files) and not arguments.redo:
        terminal.say(f"To take this back: kajitori runs undo {run_id} --redo")
    if skipped and not arguments.force:
        terminal.say(
            "Where somebody else has changed a file, --force replaces it all the same, and keeps a copy."
        )
    return int(bool(skipped))
