"""Faults that the property test of `benchmarks.effects` has found, each shrunk to a few steps."""

import asyncio
import contextlib

import pytest

from kajitori import Agent, Decision, RunFailed, ask_person, parallel, runs, step, workflow
from kajitori.journal import reconciling
from kajitori.testing import ScriptedModel
from tests.effects.service import serving

pytestmark = pytest.mark.both_stores
YES = Decision("answer", result=True)
done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(reconciling, "MARGIN", 0.0)
    with serving() as running:
        yield running


async def mail(to: str, text: str = "Hello") -> None:
    done.append(to)


async def notify(to: str, text: str = "Hello") -> None:
    done.append(to)


def flow_of(*parts, name="flow"):
    """A part is an async function of no arguments, or a step as a tuple of its function and arguments."""

    async def flow() -> None:
        for part in parts:
            await (step(*part) if isinstance(part, tuple) else part())

    return workflow(name=name)(flow)


def together(*parts):
    return lambda: asyncio.gather(*(step(*part) if isinstance(part, tuple) else part() for part in parts))


def question():
    return ask_person("Go on?", bool)


async def answering(flow, run, choose):
    """Resumes with `choose(pause)` for every pause but the question, until no other is left."""
    run = await flow.resume(run.id)
    for _ in range(10):
        if not (pauses := [pause for pause in run.pauses if pause.kind != "input"]):
            return run
        run = await flow.resume(run.id, [Decision(choose(pause), pause.id) for pause in pauses])
    raise AssertionError(run.reason)


def by_the_ledger(pause):
    return "happened" if pause.kind == "diverged" or pause.arguments["to"] in done else "retry"


async def test_new_effects_side_by_side_go_on_once_a_removed_one_is_dismissed():
    run = await flow_of((mail, "aiko"), question).run()
    run = await answering(flow_of(together((mail, "bruno"), (mail, "chen")), question), run, by_the_ledger)
    assert run.status == "paused" and sorted(done) == ["aiko", "bruno", "chen"]
