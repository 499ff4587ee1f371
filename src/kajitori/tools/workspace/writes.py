"""This module holds a file that a tool is about to replace, as it was read, and makes the write that a run can undo."""

from __future__ import annotations

import functools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from kajitori.core.errors import ToolError
from kajitori.core.prompts import prompt
from kajitori.sandbox import restoring, retention, snapshot, tree
from kajitori.sandbox.copies import Copies, Step
from kajitori.sandbox.paths import holds_private_key
from kajitori.sandbox.snapshot import State
from kajitori.tools import file_versions

MAX_FILE_BYTES = 10_000_000


@dataclass(frozen=True, slots=True)
class Target:
    root: Path
    path: str
    status: os.stat_result | None = None
    content: bytes | None = None

    @classmethod
    def read(cls, root: Path, path: str) -> Target:
        if (status := tree.status_of(root, path)) is None:
            return cls(root, path)
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(prompt(__file__, "folder", path=path))
        if holds_private_key(content := tree.read(root, path, MAX_FILE_BYTES)):
            raise ToolError(prompt(__file__, "secret", path=path))
        return cls(root, path, status, content)

    @property
    def changed_at(self) -> float:
        return tree.changed_at(self.status) if self.status else 0.0

    def as_access(self, content: bytes | None) -> file_versions.FileAccess:
        version = None if content is None else file_versions.version_of(content)
        return file_versions.FileAccess(file=file_versions.name_of(self.root / self.path), version=version)

    def replace(self, content: bytes, run_id: str | None) -> None:
        """Replaces the file. Raises `OSError`, also if somebody has saved the file since it was read."""
        root, path = self.root, self.path
        old = self.status and snapshot.unread(self.status)
        check = functools.partial(restoring.require, root, path, old)
        if run_id is None:
            return tree.replace(root, path, content, check=check)
        owner = retention.enrol(run_id, root)
        missing = [] if old else [up for up in tree.ancestors(path) if not os.path.lexists(root / up)]
        with Copies(root) as kept:
            # What is new is logged with no permissions, which an undo does not compare for it.
            with kept.transaction():
                for folder in missing:
                    kept.log(owner, Step(folder, None, State(stat.S_IFDIR, "", None)), planned=True)
                old = old and old._replace(digest=kept.keep_content(self.content or b""))
                new = State(old.mode if old else stat.S_IFREG, "", kept.keep_content(content))
                kept.log(owner, Step(path, old, new), planned=True)
            try:
                tree.replace(root, path, content, check=check)
            except OSError:
                restoring.confirm(kept, dict.fromkeys([*missing, path], ""))
                raise
            return restoring.confirm(kept, {})
