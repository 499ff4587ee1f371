"""Each kind of event has one documented type, and the suite holds the writers to it."""

import dataclasses
import inspect
import subprocess
import sys
from typing import get_args

import pytest

from kajitori import Agent, Budget, Decision, ModelSettings, Pause, Profile, events
from kajitori.agent.turns import Turns
from kajitori.context.recorder import Recorder
from kajitori.core.events import Event, EventKind
from kajitori.journal.log import Log
from kajitori.testing import ScriptedModel
from scripts.reference.events import described
from tests.event_shapes import mismatch

TYPES = [value for name in events.__all__ if inspect.isclass(value := getattr(events, name))]


def test_every_kind_has_a_public_type_of_its_own_name():
    assert list(events.DATA_TYPES) == list(get_args(EventKind))
    for kind, data in events.DATA_TYPES.items():
        assert data.__name__ == kind.title().replace(".", "") + "Data" and data in TYPES


def test_every_field_has_a_docstring():
    assert [each for each in TYPES if described(each).keys() != each.__annotations__.keys()] == []


@pytest.mark.parametrize(
    ("stored", "live"),
    [
        (events.PauseJson, Pause),
        (events.DecisionJson, Decision),
        (events.BudgetJson, Budget),
        (events.SettingsJson, ModelSettings),
        (events.ProfileJson, Profile),
    ],
)
def test_a_stored_dataclass_is_described_whole(stored, live):
    fields = {each.name for each in dataclasses.fields(live) if not each.name.startswith("_")}
    assert fields <= stored.__annotations__.keys()


@pytest.mark.parametrize(
    ("kind", "data", "complaint"),
    [
        ("notice", {"text": "Hi", "txt": "Hi"}, "txt"),
        ("notice", {}, "text"),
        ("reset", {"attempt": "1"}, "attempt"),
        ("gate.decided", {"then": "maybe", "reason": ""}, "then"),
        ("summary", {"model": "m", "usage": {"tokens": 1}}, "usage.tokens"),
    ],
)
def test_data_that_strays_from_its_type_is_found(kind, data, complaint):
    assert mismatch(kind, data).startswith(f"{kind}: {complaint}: ")


def test_a_writer_that_strays_from_its_type_fails_the_test(misshapen_events):
    log = Log("r", [Event("r", 1, "run.created", "", 0.0, {})])
    Recorder(log, "m1", set()).progress("Reading", 1, 2, "pages")
    assert misshapen_events.pop().startswith("progress: unit: ")


async def test_an_event_that_holds_a_secret_fits_its_type(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-4f9a1c7e2b8d4e6fa0b1c2d3")
    heard = [event async for event in Agent(model=ScriptedModel("Fine.")).stream(f"Use {key}")]
    assert "$secrets" in heard[0].data
    assert {mismatch(event.kind, event.data) for event in heard} == {""}


def test_a_run_does_not_load_the_types():
    code = (
        "import sys, kajitori, kajitori.testing as t\n"
        "kajitori.Agent(model=t.ScriptedModel('Hi.')).run_sync('Hi')\n"
        "assert 'kajitori.events' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


MISSPELT = """
from kajitori import Event

def show(event: Event) -> None:
    if event.kind == "text.delta":
        print(event.data["text"].upper(), event.data["txt"])
    if usage := event.data.get("usage"):
        print(usage.get("input_tokens", 0) + 1)
"""


def test_mypy_finds_a_misspelt_key_once_the_kind_is_known(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "-c", MISSPELT]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8").stdout
    (error,) = [line for line in said.splitlines() if ": error: " in line]
    assert '"TextDeltaData" has no key "txt"' in error


@pytest.mark.parametrize(("marks", "verdict"), [({"reopens": False}, None), ({"labels": []}, "nudge")])
def test_a_capability_that_gives_the_harnesss_reason_does_not_stand_in_for_its_nudge(marks, verdict):
    turns = Turns(())
    turns.loops.verdict = "nudge"
    data = {"message": {"role": "user", "parts": []}, "reason": "repeating", **marks}
    turns.apply(Event("r", 2, "message", "", 0.0, data))
    assert turns.loops.verdict == verdict
