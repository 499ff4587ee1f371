"""A case that is a packet: its lint, and the copy of its folder that each trial works in."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kajitori.control.enforcement.packet import Packet
from kajitori.control.packet.lint import lint
from kajitori.control.packet.reading import load
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.own_files import OwnFiles
from kajitori.evals.cases import Case
from kajitori.evals.results import Lint

MAX_FILES = 20_000
MAX_BYTES = 200_000_000


@dataclass(frozen=True, slots=True)
class PacketCase:
    source: Path | dict[str, Any]
    folder: Path
    lint: tuple[Lint, ...]
    fields: dict[str, Any]

    @property
    def refusal(self) -> str:
        """Such a packet may hold a secret, so it is not sent to a model here either."""
        failed = ", ".join(dict.fromkeys(finding.rule for finding in self.lint if finding.level == "fail"))
        return f"The packet fails its lint ({failed}), so it was not run." if failed else ""

    def copied_to(self, copy: Path) -> Packet:
        """A copy that is there already has the work of a trial that was interrupted."""
        if not copy.exists():
            draft = copy.with_suffix(".part")
            try:
                shutil.rmtree(draft, ignore_errors=True)
                shutil.copytree(self.folder, draft, symlinks=True, ignore=_left_out)
                draft.rename(copy)
            except OSError as error:
                raise KajitoriError(f"Cannot copy {self.folder} for a trial: {error!s:.300}") from None
        if isinstance(self.source, Path) and self.source.is_relative_to(self.folder):
            return Packet(copy / self.source.relative_to(self.folder), copy)
        return Packet(self.source, copy)


def packet_case(case: Case, folder: Path | None, beside: Path) -> PacketCase:
    """It works in the case's folder, or else in the eval's, or else where the packet is written."""
    assert case.packet is not None
    source = case.packet.resolve() if isinstance(case.packet, Path) else case.packet
    root = (case.dir or folder or (source.parent if isinstance(source, Path) else beside)).resolve()
    loaded = load(source)
    findings = tuple(Lint(each.rule, each.level, each.line) for each in lint(loaded, folder=root))
    packet = PacketCase(source, root, findings, loaded.spec.to_data())
    if not (packet.refusal or case.has_checks or any(each.check for each in loaded.spec.goal.done_when)):
        raise UsageError("Neither this case nor its packet checks anything. Add a `check:` under done_when.")
    _check_size(root)
    return packet


def _left_out(folder: str, names: list[str]) -> list[str]:
    """A `.git` file leads to the real repository, which a commit in the copy would change."""
    paths = (Path(folder, name) for name in names)
    own = OwnFiles()
    return [
        path.name
        for path in paths
        if any(path in (home, home / "evals" / "work") for home in own.homes)
        or (path.name == ".git" and not _is_folder(path))
        or own.leads_to(path)
    ]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _check_size(root: Path) -> None:
    files = size = 0
    for folder, inner, names in os.walk(root):
        skipped = _left_out(folder, [*inner, *names])
        inner[:], names = ([name for name in each if name not in skipped] for each in (inner, names))
        files, size = files + len(names), size + sum(Path(folder, name).lstat().st_size for name in names)
        if files > MAX_FILES or size > MAX_BYTES:
            raise UsageError(
                f"Each trial of a packet works in a copy of {root}, which may hold {MAX_FILES:,} files and "
                f"{MAX_BYTES // 10**6} MB at most. Give the case a smaller `dir`."
            )
