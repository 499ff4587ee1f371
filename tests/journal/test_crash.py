"""Kills real processes at random points, and counts effects and model calls outside the journal."""

import asyncio
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from kajitori import Decision, runs
from kajitori.journal.journal import current_journal
from kajitori.testing import call

KILLS = 100
TURNS = 8
VICTIM = Path(__file__).with_name("victim.py")


def work(job, how, chance=None):
    """True if the process was killed, which is after a random number of events and a random delay."""
    with subprocess.Popen([sys.executable, VICTIM, job, how], stdout=subprocess.PIPE) as process:
        if chance:
            events, delay = chance.randint(1, 24), chance.random() * 0.008
            if all(process.stdout.readline() for _ in range(events)):
                time.sleep(delay)
                process.kill()  # SIGKILL
        process.communicate()
    assert process.returncode in (0, -9) or (sys.platform == "win32" and chance)
    return process.returncode != 0


async def journal_of(job):
    events = await runs.events(job)
    for child in {event.data["run"] for event in events if event.kind == "child.started"}:
        if child in {row.id for row in await current_journal().descendants(job)}:
            events += await runs.events(child)
    return events


def payment(event_or_pause):
    arguments = getattr(event_or_pause, "arguments", None) or event_or_pause.data["arguments"]
    return next(iter(arguments.values()))


@pytest.mark.timeout(900)
async def test_a_hundred_kills_repeat_no_effect_and_no_finished_model_call(serve, tmp_path, monkeypatch):
    ledger, chance = tmp_path / "ledger", random.Random(20261225)
    ledger.touch()
    monkeypatch.setenv("LEDGER", str(ledger))
    asked = []

    def reply(body):
        job = body["messages"][0]["content"]
        turn = 1 + sum(message["role"] == "assistant" for message in body["messages"])
        asked.append((job, turn))
        name = f"{job}-{turn}"
        return [call("look", name=name), call("pay", name=name)] if turn <= TURNS else "done"

    def paid():
        return ledger.read_text(encoding="utf-8").split()

    serve(reply)
    kills, jobs, answers = 0, 0, Counter()
    while kills < KILLS:
        job, how, finished = f"job{(jobs := jobs + 1)}", "new", set()
        owed, reported = set(), set()
        while True:
            already = len(asked)
            killed = await asyncio.to_thread(work, job, how, chance if kills < KILLS else None)
            kills, how = kills + killed, "resume"
            assert len(paid()) == len(set(paid())), "an effect happened twice"
            assert not finished & set(asked[already:]), "a finished model call was paid for again"

            events = await journal_of(job)
            finished = {(job, int(event.step[1:])) for event in events if event.kind == "model.finished"}
            # Without the journal's word for it: a reply whose payment was made had certainly finished.
            finished |= {(job, turn) for turn in range(TURNS + 1) if f"{job}-{turn}" in paid()}
            ended = {(e.run_id, e.step) for e in events if e.kind in ("tool.finished", "step.finished")}
            began = {(e.run_id, e.step): payment(e) for e in events if e.data.get("once")}
            assert {name for name in paid() if name.startswith(f"{job}-")} <= set(began.values())
            owed |= {name for key, name in began.items() if key not in ended}

            run = await runs.get(job)
            if run.status == "completed":
                break
            assert killed or run.status == "paused"
            for pause in run.pauses:
                assert pause.kind == "unknown_outcome"
                choice = "happened" if payment(pause) in paid() else "retry"
                answers[choice] += await runs.decide(job, Decision(choice, pause.id))
                reported.add(payment(pause))

        assert reported == owed, "every unknown outcome, and nothing else, is put to a person"
        assert sum(name.startswith(f"{job}-") for name in paid()) == TURNS + 5
        assert run.output == TURNS + 1 and await runs.verify(job) is None

    print(f"{kills} kills in {jobs} runs: {len(paid())} effects, {len(asked)} model calls, {dict(answers)}")
    assert answers["happened"] and answers["retry"], "kills must land on both sides of an effect"
