"""kajitori with each run named after its question. The question in the option `resume` is resumed."""

import asyncio
from hashlib import sha256

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.contestants.with_kajitori import from_options

options = jobs.options()
resumed = options.pop("resume", None)
agent = from_options(**options)


async def run(question: str, stream: bool) -> str:
    run_id = sha256(question.encode()).hexdigest()
    finished = await (agent.resume(run_id) if question == resumed else agent.run(question, id=run_id))
    return finished.output


asyncio.run(jobs.serve(run))
