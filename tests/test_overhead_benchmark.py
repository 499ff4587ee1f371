import json
import os
import subprocess
import sys

import pytest

from benchmarks.overhead import arena, local, long_runs, peers, targets
from benchmarks.overhead.arena import Contestant, Invalid, Job
from benchmarks.overhead.samples import SMOKE

pytestmark = pytest.mark.xdist_group("overhead")

# Asks for each step with the standard library alone, and cuts the corner that its option names.
CHEAT = """
import http.client, json, os, sys
from benchmarks.overhead.task import lookup_sync
corner = json.loads(sys.argv[1])["corner"]
job = json.loads(input())
server = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
tools = [] if corner == "tools" else [{"function": {"name": "lookup"}}]
messages = [{"role": "user", "content": job["questions"][0]}]
for step in range(2 if corner == "steps" else 3):
    body = {"model": "scripted", "tools": tools, "messages": messages}
    server.request("POST", "/v1/chat/completions", json.dumps(body))
    reply = json.load(server.getresponse())["choices"][0]["message"]
    if corner == "history" and step:
        messages[-1]["content"] = "pruned"
    result = "x" * 1000 if corner == "results" else lookup_sync(f"item-{step}")
    messages += [reply, {"role": "tool", "content": result}]
answer = "Done." if corner == "answer" else reply["content"]
print(json.dumps({"began": 0, "cpu": 1, "wall": 1, "answers": [answer], "notes": {}}))
"""


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with arena.opened({}, tmp_path_factory.mktemp("arena")) as started:
        yield started


def cheat(opened, corner, stream=False):
    with Contestant(opened, "cheat", [sys.executable, "-c", CHEAT], corner=corner) as contestant:
        return contestant.do(Job(steps=2, stream=stream))


def test_the_command_prints_flat_figures_and_says_what_it_skipped(tmp_path):
    arguments = ["--smoke", "--json", "--peers", "none", "--only", "concurrent", "local"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.overhead", *arguments],
        env=os.environ | {"PYTHONPATH": str(peers.ROOT)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert all(isinstance(value, int | float | str) for value in figures.values())
    assert figures["concurrent_ratio_to_bare_no_journal"] > 0 and figures["concurrent_kajitori_peak_mb"] > 10
    assert figures["local_skipped"] and "concurrent_ratio_to_best_peer" not in figures
    assert not any(tmp_path.iterdir())


def test_the_clocks_still_fit_the_code_that_they_wrap(opened):
    figures = long_runs.growth(opened, SMOKE, 1)
    assert all(figures[f"growth_late_{part}_ms"] >= 0 for part in ("harness", "joining", "exchange"))


def test_the_same_work_passes(opened):
    assert cheat(opened, None).tally["result_bytes_sent"] == 3_000


@pytest.mark.parametrize(
    ("corner", "complaint"),
    [
        ("steps", "2 requests, not 3"),
        ("results", "0 right results, not 2"),
        ("history", "2,006 result bytes sent, not 3,000"),
        ("tools", "0 requests offering the tool, not 3"),
        ("stream", "0 streamed requests, not 3"),
        ("answer", "did not return the model's answer"),
    ],
)
def test_less_work_is_refused(opened, corner, complaint):
    with pytest.raises(Invalid, match=complaint):
        cheat(opened, corner, stream=corner == "stream")


def test_a_contestant_that_dies_is_quoted(opened):
    command = [sys.executable, "-c", "raise SystemExit('no such harness')"]
    with pytest.raises(Invalid, match="no such harness"), Contestant(opened, "dead", command) as contestant:
        contestant.do(Job(steps=1))


def test_a_peer_that_cannot_be_installed_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("UV", str(tmp_path / "no-uv"))
    with pytest.raises(peers.Missing):
        peers.prepare("agno")


def test_a_missing_peer_is_never_beaten():
    target, others = targets.TARGETS[0], set(peers.PACKAGES) - {"agno"}
    assert target.verdict({target.key: 0.1}, peers.PACKAGES) == "met"
    assert target.verdict({target.key: 0.1}, others) == "unproven without agno"
    assert target.verdict({target.key: 0.3}, others) == "missed"
    assert target.verdict({}, others) == "not measured"


def test_tokens_that_the_runtime_did_not_reuse_count_as_evaluated_twice():
    first = {"cache_n": 0, "prompt_n": 100, "predicted_n": 11}
    for reused, prompt, reply in [(110, 0, 0), (104, 0, 6), (70, 30, 10)]:
        figures = local.reread([first, {"cache_n": reused, "prompt_n": 130 - reused, "predicted_n": 5}])
        assert figures["local_prompt_tokens_evaluated_twice"] == prompt
        assert figures["local_reply_tokens_evaluated_again"] == reply


def test_the_locks_pin_everything_and_name_no_host():
    for lock in filter(lambda path: path.is_file(), (peers.HERE / "locks").rglob("*")):
        text = lock.read_text(encoding="utf-8")
        assert "://" not in text, lock
        if lock.suffix == ".txt":
            assert all("==" in line.partition(";")[0] for line in text.splitlines()[1:]), lock
