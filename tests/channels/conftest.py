import asyncio
import contextlib
import threading

import pytest

from kajitori.channels.slack import Slack
from tests.slack_server import FakeSlack


@pytest.fixture
def slack(monkeypatch):
    with FakeSlack() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


class Bot:
    """A channel that serves on a thread of its own, so that a test reads as what a person does."""

    def __init__(self, channel):
        self.channel, self._loop = channel, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.do(self._start())

    async def _start(self):
        await self.channel.__aenter__()
        self._serving = asyncio.create_task(self.channel.serve())

    async def _stop(self):
        self._serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._serving
        await self.channel.__aexit__()
        await self._loop.shutdown_asyncgens()

    async def _rest(self):
        while len(self.channel._open.listener.scheduler._tasks) > 1:  # the one that sweeps
            await asyncio.sleep(0.005)

    def do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def rest(self):
        """Wait until all that was acknowledged has been dealt with."""
        self.do(self._rest())

    def stop(self):
        if not self._loop.is_closed():
            self.do(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


@pytest.fixture
def start(slack):
    with contextlib.ExitStack() as bots:

        def start(agent, **options):
            bots.callback((bot := Bot(Slack(agent, **options))).stop)
            return bot

        yield start
