"""This module keeps the model's state after a system prompt on disk, so that the next process need not read it again.

The runtime compares a restored state's tokens with the prompt, so a stale file costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from importlib import metadata
from pathlib import Path

from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.text import dump
from kajitori.models.local.runtime import Runtime

KEPT_BYTES = 300_000_000
_WORTH_KEEPING = 200  # bytes of prompt


async def recall(server: Runtime, prefix: list[int | str], listener: Listener) -> int:
    """Leaves the model having read `prefix`, if it can. Returns how many tokens it had to read for that."""
    if len(dump(prefix)) < _WORTH_KEEPING:
        return 0
    read = 0
    with contextlib.suppress(OSError, ModelError):  # the request itself will report what matters
        server.prefixes.mkdir(mode=0o700, parents=True, exist_ok=True)
        model = server.model.stat()
        identity = [str(server.model), model.st_size, model.st_mtime_ns, metadata.version("xllamacpp")]
        file = server.prefixes / f"{hashlib.sha256(dump([identity, prefix])).hexdigest()[:32]}.state"
        if not await _restore(server, file):
            read = await _read(server, prefix, listener)
            await _save(server, file, read)
    return read


async def _restore(server: Runtime, file: Path) -> bool:
    try:
        os.utime(file)
        await server.post("/slots/0?action=restore", {"filename": file.name})
    except (FileNotFoundError, ModelError):
        return False
    return True


async def _read(server: Runtime, prefix: list[int | str], listener: Listener) -> int:
    total = 0
    body = dump({"prompt": prefix, "n_predict": 1, "stream": True, "return_progress": True})
    async with contextlib.aclosing(server.stream(body)) as events:
        async for event in events:
            if progress := event.get("prompt_progress"):
                total = progress["total"]
                listener.progress("Reading instructions", progress["processed"], total, "tokens")
    return total


async def _save(server: Runtime, file: Path, tokens: int) -> None:
    partial = file.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        saved = await server.post("/slots/0?action=save", {"filename": partial.name})
        if saved["n_saved"] == tokens:  # otherwise a concurrent call came between, and this is its state
            os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
    total = 0
    for kept in sorted(file.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
        total += kept.stat().st_size
        if total > KEPT_BYTES:
            kept.unlink()
