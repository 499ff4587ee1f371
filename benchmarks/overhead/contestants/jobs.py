"""A contestant's side of the benchmark: reads a job a line from standard input, and writes what it took."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

# The OpenAI client allows 5 s to connect, and a loop that is busy with 500 runs can take longer to notice.
TIMEOUT_SECONDS = 600


def options() -> dict[str, Any]:
    """The process's one argument. `steps` is the most tool calls that a run will be asked for."""
    return json.loads(sys.argv[1])


async def serve(run: Callable[[str, bool], Awaitable[str]], notes: Callable[[], object] = dict) -> None:
    """Runs all the questions of a job at once. `notes` gives whatever else there is to say of a job."""
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a harness prints belongs in the log
    for line in sys.stdin:
        job = json.loads(line)
        began, cpu = time.time(), time.process_time()  # of every thread, so a journal's writer counts
        answers = await asyncio.gather(*(run(question, job["stream"]) for question in job["questions"]))
        taken = {"began": began, "cpu": time.process_time() - cpu, "wall": time.time() - began}
        print(json.dumps({**taken, "answers": answers, "notes": notes()}), file=replies, flush=True)
