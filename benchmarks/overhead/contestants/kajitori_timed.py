"""kajitori with a clock around the joining of each request's body and around its HTTP exchange.

Both still run. Only the event loop's thread is set aside, so whatever other threads do meanwhile is counted.
"""

import asyncio
import time
from functools import partial

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.contestants.with_kajitori import answer, from_options
from kajitori.models import hosted
from kajitori.models.transport import Transport

build, post = hosted.build, Transport.post
clocks: dict[str, list[float]] = {"began": [], "joining": [], "exchange": []}


def timed_build(*arguments):
    clocks["began"].append(time.process_time())
    began = time.thread_time()
    built = build(*arguments)
    clocks["joining"].append(time.thread_time() - began)
    return built


async def timed_post(*arguments):
    await asyncio.sleep(0)  # work that the harness has put off until now must not pass for the exchange
    began = time.thread_time()
    await post(*arguments)
    clocks["exchange"].append(time.thread_time() - began)


def take_clocks() -> dict[str, list[float]]:
    taken = dict(clocks)
    clocks.update({name: [] for name in clocks})
    return taken


hosted.build, Transport.post = timed_build, timed_post
asyncio.run(jobs.serve(partial(answer, from_options(**jobs.options())), take_clocks))
