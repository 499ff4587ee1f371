import time

import pytest

from kajitori.channels.slack.ledger import KEPT_DAYS, Ledger, Turn

pytestmark = pytest.mark.both_stores


async def test_only_turns_that_have_long_been_over_are_pruned_with_their_posts(monkeypatch):
    ledger, other = Ledger("T1-B1"), Ledger("T1-B2")
    now = time.time()
    with monkeypatch.context() as past:
        past.setattr("kajitori.channels.slack.ledger.time.time", lambda: now - (KEPT_DAYS + 1) * 86_400)
        for run in ("over", "waiting", "just over"):
            turn = Turn(run, "U1", "slack:U1", "t", "ja", "C1", None, "1.0")
            assert await ledger.add(turn) and not await ledger.add(turn)
            await ledger.begin(f"{run} card", run, turn.place, "p1")
        await ledger.set_open("over", False)
    await ledger.set_open("just over", False)
    await ledger.prune()
    assert {turn.run for turn in await ledger.turns_of("slack:U1", "t")} == {"waiting", "just over"}
    assert [bool(await ledger.cards(run)) for run in ("over", "waiting", "just over")] == [False, True, True]
    assert not await other.open_turns()
    ledger.close()
    other.close()
