"""This module says which files the local models have and where they are kept, and prepares them on first use."""

from __future__ import annotations

import asyncio
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from kajitori.core import paths
from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.threads import in_thread
from kajitori.models.local.download import File, Unreachable, download, held


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """This is a model as its publisher released it. `size` is that of the file made from it, rounded up."""

    repository: str
    revision: str
    files: tuple[File, ...]
    size: int
    window: int | None = field(default=None, kw_only=True)
    """What it was trained for, if that is less than the runtime's."""
    parameters: float | None = field(default=None, kw_only=True)

    role: ClassVar[str] = "local model"
    instead: ClassVar[str] = "use --model local/<file.gguf>"

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    @property
    def path(self) -> Path:
        return paths.cache() / "models" / f"{self.name}-{self.revision[:8]}-Q4_0.gguf"

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def convert(self, folder: Path, target: Path) -> Iterator[tuple[int, int]]:
        from kajitori.models.local.convert import convert

        return convert(folder, target)

    def hints(self) -> list[str]:
        """Returns ways to do without the download."""
        from kajitori.models.providers import found_keys

        return [
            f"{key} is set: --model {model} would use it, with no download." for key, model in found_keys()
        ]


DEFAULT = Checkpoint(
    "HuggingFaceTB/SmolLM3-3B",
    "fcdab600285a1a9288ed2b08a38e2499bb9cca79",
    (
        File("config.json", 1915, "c72b1031274ff4626e434d0019e88e95a767460135db9ee492eb80652b786af1"),
        File("tokenizer.json", 17208819, "7b6a500b662a34eb3f0374db856ba4ad7de4c81040571d78dc0d357238930005"),
        File(
            "model-00001-of-00002.safetensors",
            4966315264,
            "e5eed4113a925264c33e3cdf76cd9f547c06a207ef2270914a7274a2bf685ffd",
        ),
        File(
            "model-00002-of-00002.safetensors",
            1183919744,
            "6c3ad90646457295723e4da5ee8afac47006e20407b122df5174693dd8d68a43",
        ),
    ),
    1_880_000_000,
    parameters=3.1e9,
)
SMALL = Checkpoint(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "a10cc1512eabd3dde888204e902eca88bddb4951",
    (
        File("config.json", 846, "224f72354f10d617a359cc82ad15a3c96e866b9b2ffadb81997eeea9e88e22ee"),
        File("tokenizer.json", 2104556, "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c"),
        File(
            "model.safetensors",
            723674912,
            "e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e",
        ),
    ),
    230_000_000,
    window=8_192,
    parameters=360e6,
)
NAMED = {"smollm2-360m": SMALL}
"""What `local/<name>` fetches. Any other text there is the path of a file."""


async def prepare(listener: Listener, checkpoint: Checkpoint = DEFAULT) -> Path:
    """Returns the model's converted file, which exists only once it is whole.

    Any process may be stopped at any point.
    """
    target = checkpoint.path
    work = target.with_suffix(".download")
    if target.exists() and not work.exists():
        return target
    from filelock import FileLock, Timeout

    lock = FileLock(target.with_suffix(".lock"), thread_local=False)
    waiting = False
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if not waiting:
                    listener.notice(f"Another run is preparing {checkpoint.name}. Waiting for it.")
                waiting = True
                await asyncio.sleep(0.2)
        if not target.exists():
            await _fetch(checkpoint, work, listener)
            await _convert(checkpoint, work, listener)
        await in_thread(shutil.rmtree, work, ignore_errors=True)
    except OSError as error:
        raise ModelError(
            f"Cannot prepare {checkpoint.name} in {target.parent}: {error.strerror or error}. "
            "Set KAJITORI_CACHE to use another folder."
        ) from error
    finally:
        lock.release()
    return target


async def _fetch(checkpoint: Checkpoint, work: Path, listener: Listener) -> None:
    total = checkpoint.download_bytes
    missing = total - sum(held(file, work) for file in checkpoint.files)
    if missing and os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise ModelError(
            f"The {checkpoint.role} is not in {work.parent}, and HF_HUB_OFFLINE forbids downloading it. "
            f"Unset that for one run, or {checkpoint.instead}."
        )
    work.mkdir(exist_ok=True)
    for abandoned in work.glob("*.converting"):
        abandoned.unlink()
    needed, free = missing + checkpoint.size, shutil.disk_usage(work).free
    if free < needed:
        raise ModelError(
            f"Preparing the {checkpoint.role} needs {_size(needed)} in {work.parent}, which has "
            f"{_size(free)} free. Make room, or set KAJITORI_CACHE to a folder on another disk."
        )
    hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if missing:
        listener.notice(_announcement(checkpoint, missing))
    done = 0

    def progress(count: int) -> None:
        listener.progress(f"Downloading {checkpoint.name}", done + count, total, "bytes")

    for file in checkpoint.files:
        url = f"{hub}/{checkpoint.repository}/resolve/{checkpoint.revision}/{file.name}"
        try:
            await download(url, file, work, progress)
        except Unreachable as error:
            raise ModelError(
                f"Cannot download the {checkpoint.role} from {error}. "
                f"Set HTTPS_PROXY or HF_ENDPOINT if your network needs one, or {checkpoint.instead}."
            ) from None
        done += file.size


def _announcement(checkpoint: Checkpoint, missing: int) -> str:
    text = (
        f"First use of the {checkpoint.role}: downloading {_size(missing)} of {checkpoint.repository} to "
        f"{checkpoint.path.parent}, of which {_size(checkpoint.size)} stays. "
        "You can interrupt this; it continues where it stopped."
    )
    return "\n".join([text, *checkpoint.hints()])


async def _convert(checkpoint: Checkpoint, work: Path, listener: Listener) -> None:
    loop = asyncio.get_running_loop()
    stop = threading.Event()

    def progress(done: int, total: int) -> None:
        loop.call_soon_threadsafe(listener.progress, f"Converting {checkpoint.name}", done, total, "items")

    partial = work / "model.converting"
    writing = in_thread(_write, checkpoint, work, partial, progress, stop)
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        stop.set()
        await asyncio.wait([writing])  # the lock must outlast the writer
        raise
    os.replace(partial, checkpoint.path)


def _write(
    checkpoint: Checkpoint,
    work: Path,
    partial: Path,
    progress: Callable[[int, int], None],
    stop: threading.Event,
) -> None:
    reported = None
    for step in checkpoint.convert(work, partial):
        if stop.is_set():
            return
        if step != reported:
            progress(*step)
            reported = step


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
