import asyncio
import itertools
import os
import re
import subprocess
import sys
import threading

import pytest

from kajitori import Agent, Journal, ModelError, Observations, Profile, memory, runs
from kajitori.core.threads import in_thread
from kajitori.journal.journal import current_journal
from kajitori.memory.observing import log
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli, results, until_sync
from tests.memory.kit import extends, seen, stored_bytes

FILLER = " And so on, at some length." * 8


def observed(*observations):
    return call("final_answer", observations=list(observations))


def observer(request):
    """Notes each `fact` in the transcript, and lets one of the same name replace an earlier one."""
    text = request.messages[0].text
    if "condense" in request.epoch.instructions:
        ids = [int(each) for each in re.findall(r"^#(\d+) \S+ \[medium", text, re.M)]
        return observed({"text": "Many facts were given", "priority": "low", "stands_for": ids})
    earlier = dict(re.findall(r"^#(\d+) .* fact (\w+) is", text, re.M))
    return observed(
        *(
            {
                "text": f"fact {name} is {value}",
                "priority": "high" if name == "city" else "medium",
                "messages": [int(number)],
                "replaces": [int(old) for old, known in earlier.items() if known == name],
            }
            for number, name, value in re.findall(r"^\[(\d+)\] .* user: fact (\w+) is (\w+)", text, re.M)
        )
    )


class Talk:
    def __init__(self, script=observer, **options):
        self.writer = ScriptedModel(script)
        self.observations = Observations(**{"observe_at": 250, "model": self.writer, **options})
        self.model = ScriptedModel(lambda request: "Noted.")
        self.agent = Agent(model=self.model, use=[self.observations])

    async def say(self, *facts, wait=True):
        for fact in facts:
            run = await self.agent.run(f"fact {fact}.{FILLER}", thread="t")
            if wait:
                await self.observations.wait()
        return run

    @property
    def context(self):
        return seen(self.model.requests[-1])


def numbered(start, end):
    return [f"n{number} is v{number}" for number in range(start, end)]


@pytest.mark.both_stores
async def test_messages_become_dated_observations_that_link_back_and_supersede():
    talk = Talk()
    first = await talk.say("city is Tokyo")
    run = await talk.say(*numbered(0, 4), "city is Osaka", *numbered(4, 10))
    assert re.search(r"#1 \d{4}-\d\d-\d\d \[high\] fact city is Tokyo", talk.context)
    assert "fact city is Osaka (replaces #1)" in talk.context and talk.context.count("And so on") < 5 * 8
    (city,) = [each for each in await memory.observations("t") if "city" in each.text]
    said = {each.ref: each.text for each in await memory.messages("t")}
    assert [said[ref][:18] for ref in city.messages] == ["fact city is Osaka"] and f"{first.id}/1" in said
    assert (await talk.agent.replay(run.id)).same and await runs.explain(run.id)
    assert "Osaka. And so on" in cli("memory", "show", "--thread", "t").out


async def test_the_log_only_grows_at_its_end():
    talk = Talk()
    await talk.say(*numbered(0, 20))
    pairs = list(itertools.pairwise(talk.model.requests))
    assert 0 < sum(not extends(later, earlier) for earlier, later in pairs) <= 7
    for earlier, later in pairs:
        log = tuple(message for message in earlier.messages if message.text.startswith("<observations>"))
        assert later.messages[: len(log)] == log
    assert len(log) > 3 and all(f"n{number} is" in talk.context for number in range(20))


@pytest.mark.both_stores
async def test_the_reflector_condenses_and_what_has_high_priority_stays():
    talk = Talk(reflect_at=150)
    await talk.say("city is Tokyo", *numbered(0, 14))
    assert "Many facts were given" in talk.context and "n0 is" not in talk.context and "Tokyo" in talk.context
    merged = next(each for each in await memory.observations("t") if "Many" in each.text)
    assert len(merged.messages) > 3


async def test_a_turn_does_not_wait_for_the_observer():
    release = threading.Event()

    async def slow(request):
        await in_thread(release.wait, 60)
        return observer(request)

    talk = Talk(slow)
    await talk.say(*numbered(0, 8), wait=False)
    assert "<observations>" not in talk.context and "n0 is" in talk.context
    release.set()
    await talk.observations.wait()
    await talk.say("last is here")
    assert "<observations>" in talk.context and all(f"n{number} is" in talk.context for number in range(8))


@pytest.mark.parametrize(
    "answer",
    [
        observed(),
        observed({"text": " ", "priority": "low", "messages": []}),
        observed(
            {"text": "You keep a log of a conversation, which will take", "priority": "low", "messages": [1]}
        ),
        ModelError("down"),
    ],
    ids=["nothing", "blank", "its own prompt", "an error"],
)
async def test_a_bad_observation_is_not_adopted(answer):
    talk = Talk(lambda request: answer)
    run = await talk.say(*numbered(0, 10))
    assert talk.context.count("And so on") == 80 and await memory.observations("t") == []
    assert any("could not be observed" in event.data.get("text", "") for event in await runs.events(run.id))


async def test_a_rule_is_kept_in_the_users_words_and_the_originals_stay_searchable():
    talk = Talk()
    await talk.say("a is b. Never push to main. The locker is 7391", *numbered(0, 8))
    assert "Never push to main." in talk.context and "7391" not in talk.context
    model = ScriptedModel(call("read_result", query="locker"), "Ok.")
    await Agent(model=model, use=[talk.observations]).run("Which locker?", thread="t")
    await talk.observations.wait()
    assert "7391" in results(model.requests[1])[0].text


async def test_a_message_larger_than_the_observers_window_is_observed():
    talk = Talk()
    talk.writer.profile = Profile(window=4_000)
    await talk.say("pet is quokka." + " Filler words." * 5_000, *numbered(0, 2))
    assert "[medium] fact pet is quokka" in talk.context and "Filler" not in talk.context


@pytest.mark.parametrize(
    ("small", "tokens", "observes"), [(False, 28_000, False), (False, 31_000, True), (True, 2_200, True)]
)
async def test_the_default_threshold_suits_the_model(small, tokens, observes):
    writer = ScriptedModel(observer)
    observations = Observations(model=writer)
    agent = Agent(
        model=ScriptedModel("Ok.", "Ok.", profile=Profile(small=small, window=128_000)), use=[observations]
    )
    for _ in range(2):
        await agent.run("fact a is b " + "letter " * (tokens // 4), thread="t")
    await observations.wait()
    assert bool(writer.requests) == observes


@pytest.mark.both_stores
async def test_deleting_a_turn_erases_what_was_observed_of_it(home):
    talk = Talk()
    first = await talk.say("pet is quokka")
    await talk.say(*numbered(0, 8))
    await runs.delete(first.id)
    assert b"quokka" not in stored_bytes(home)
    await talk.say(*numbered(8, 10))
    assert "<observations>" in talk.context and all(f"n{number} is" in talk.context for number in range(10))


PROGRAM = """
import pathlib, sys, time
from kajitori import Agent, Observations
from kajitori.testing import ScriptedModel
from tests.memory.test_observations import FILLER, observer

def slowly(request):
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(float(sys.argv[2]))
    return observer(request)

use = [Observations(observe_at=250, model=ScriptedModel(slowly))]
for number in range(4):
    Agent(model=ScriptedModel("Noted."), use=use).run_sync(f"fact n{number} is v{number}.{FILLER}", thread="t")
"""


async def test_a_kill_during_observation_loses_no_message(tmp_path, request):
    began = tmp_path / "began"
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, began, "600"],
        cwd=request.config.rootpath,
        env={**os.environ, "KAJITORI_LEASE_SECONDS": "2"},
    ) as child:
        try:
            until_sync(
                lambda: began.exists() and cli("runs", "list", "--status", "completed").out.count("\n") == 5
            )
        finally:
            child.kill()
    observing = (await log.read("default", "t")).batches[-1].run
    async with asyncio.timeout(30):
        while await current_journal().is_owned(observing):  # on PostgreSQL, until its lease runs out
            await asyncio.sleep(0.05)
    talk = Talk()
    await talk.say("n4 is v4")
    assert talk.context.count("And so on") == 40
    await talk.say("n5 is v5")
    assert "<observations>" in talk.context and all(f"n{number} is" in talk.context for number in range(6))
    assert await runs.recent(status="running") == []


async def test_a_program_that_exits_lets_the_observer_finish(tmp_path, request):
    subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "began", "1"], cwd=request.config.rootpath, check=True
    )
    assert await memory.observations("t")


async def test_what_a_small_observer_passes_over_is_kept_in_the_users_words():
    talk = Talk(lambda request: observed({"text": "It began", "priority": "low", "messages": [1]}))
    talk.writer.profile = Profile(small=True)
    await talk.say("a is b", "allergy is shrimp", *numbered(0, 4))
    assert "[low] user: fact allergy is shrimp" in talk.context


async def test_the_observer_works_in_the_journal_of_its_turn(tmp_path, home):
    talk = Talk()
    with Journal(tmp_path).as_current():
        await talk.say("city is Tokyo", *numbered(0, 8))
        assert any("Tokyo" in each.text for each in await memory.observations("t"))
    assert not os.listdir(home)
