"""The server's long reads hold up no run."""

import asyncio
import threading

import pytest

from kajitori import Agent
from kajitori.core.threads import in_thread
from kajitori.journal import sqlite
from kajitori.journal.journal import current_journal
from kajitori.server import queries
from kajitori.server.routes.usage import get_usage
from kajitori.testing import ScriptedModel


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "read",
    [
        lambda: get_usage(None),
        lambda: queries.page(20, name="other"),
        lambda: queries.unfinished(""),
        lambda: queries.open_pauses(None),
        lambda: current_journal().decisions_waiting(),
    ],
)
async def test_a_run_ends_while_a_read_of_the_whole_journal_is_under_way(read, monkeypatch):
    agent = Agent(model=ScriptedModel(lambda request: "Done."))
    await agent.run("First.")
    began, may_end, read_only = threading.Event(), threading.Event(), sqlite.read_only

    def slow_down():
        began.set()
        may_end.wait(60)

    def slow_connection(path):
        connection = read_only(path)
        connection.set_progress_handler(slow_down, 1)
        return connection

    monkeypatch.setattr(sqlite, "read_only", slow_connection)
    reading = asyncio.ensure_future(read())
    assert await in_thread(began.wait, 20)
    assert (await agent.run("Second.")).output == "Done." and not reading.done()
    may_end.set()
    await reading
