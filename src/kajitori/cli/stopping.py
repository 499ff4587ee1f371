"""How the commands that serve until they are told to stop come to an end."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any


async def until_stopped(*jobs: Coroutine[Any, Any, None]) -> int:
    """SIGTERM cancels the jobs and gives exit code 0. Ctrl-C, or an error in one job, cancels them too."""
    tasks = [asyncio.create_task(job) for job in jobs]
    with contextlib.suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, tasks[0].cancel)
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in ended:
        if not task.cancelled():
            task.result()
    return 0
