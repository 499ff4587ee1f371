"""This module says which files the local models have and where they are kept, and prepares them on first use."""

from __future__ import annotations

import asyncio
import functools
import math
import mmap
import os
import shutil
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from kajitori.core import paths
from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.threads import in_thread
from kajitori.models.local.download import File, Unreachable, download, held

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """This is a model as its publisher released it. `size` is that of the file made from it, rounded up."""

    repository: str
    revision: str
    files: tuple[File, ...]
    size: int
    window: int | None = field(default=None, kw_only=True)
    """This is what it was trained for, if that is less than the runtime's."""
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
"""`local/<name>` fetches one of these. Any other text there is the path of a file."""


async def prepare(listener: Listener, checkpoint: Checkpoint = DEFAULT) -> Path:
    """Returns the model's converted file, which exists only once it is whole, wherever a process is stopped."""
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
        text = (
            f"First use of the {checkpoint.role}: downloading {_size(missing)} of {checkpoint.repository} to "
            f"{checkpoint.path.parent}, of which {_size(checkpoint.size)} stays. "
            "You can interrupt this; it continues where it stopped."
        )
        listener.notice("\n".join([text, *checkpoint.hints()]))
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


async def _convert(checkpoint: Checkpoint, work: Path, listener: Listener) -> None:
    loop = asyncio.get_running_loop()
    stop = threading.Event()
    partial = work / "model.converting"

    def write() -> None:
        reported = None
        for step in checkpoint.convert(work, partial):
            if stop.is_set():
                return
            if step != reported:
                loop.call_soon_threadsafe(listener.progress, f"Converting {checkpoint.name}", *step, "items")
                reported = step

    writing = in_thread(write)
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        stop.set()
        await asyncio.wait([writing])  # the lock must outlast the writer
        raise
    os.replace(partial, checkpoint.path)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def count_parameters(path: Path) -> int | None:
    """Counts a model's parameters from its GGUF header. None if that is unreadable, which loading it reports.

    The `gguf` package can too, but it loads numpy and takes seconds over a vocabulary, and every run needs the count.
    """
    try:
        return _count(path, path.stat().st_mtime_ns) or None
    except (OSError, ValueError, KeyError, OverflowError, RecursionError, struct.error):
        return None


@functools.lru_cache(maxsize=16)
def _count(path: Path, modified: int) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def number(code: str) -> int:
            return int(struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0])

        def skip(kind: int, count: int = 1) -> None:
            if kind not in (_STRING, _ARRAY):
                data.seek(struct.calcsize(_NUMBERS[kind]) * count, 1)
                return
            for _ in range(count):
                if kind == _STRING:
                    data.seek(number("Q"), 1)
                else:
                    skip(number("I"), number("Q"))

        if data.read(4) != b"GGUF" or number("I") < 2:
            return 0
        tensors, fields, files, total = number("Q"), number("Q"), 1, 0
        for _ in range(fields):
            name, kind = data.read(min(number("Q"), 0xFFFF)), number("I")
            if name == b"split.count":  # this file holds only its share of the tensors
                files = number(_NUMBERS[kind])
            else:
                skip(kind)
        for _ in range(tensors):
            skip(_STRING)
            total += math.prod(number("Q") for _ in range(min(number("I"), 4)))
            data.seek(12, 1)  # its type and offset
        return total * files
