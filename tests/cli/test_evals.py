"""`kajitori eval`, as a real process."""

import csv
import io
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kajitori.cli import main
from kajitori.evals.case_files import read_cases
from kajitori.testing import call
from tests.helpers import cli

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "evals"
MODEL = "openai-chat/m"


def parrot(body):
    return body["messages"][-1]["content"]


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "cases.csv").write_text(
        "id,input,expected\n" + "".join(f"{n},w{n},w{n}\n" for n in range(6)), "utf-8"
    )
    return str(tmp_path / "cases.csv")


def test_an_eval_killed_half_way_repeats_no_finished_call(serve, cases):
    reached, killed = threading.Event(), threading.Event()

    def reply(body):
        if parrot(body) == "w3" and not killed.is_set():
            reached.set()
            killed.wait(60)
        return parrot(body)

    server = serve(reply)
    process = subprocess.Popen([sys.executable, "-m", "kajitori", "eval", cases, "--model", MODEL, "-q"])
    try:
        assert reached.wait(60)
    finally:
        process.kill()
        process.wait()
        killed.set()
    done = cli("eval", cases, "--model", MODEL, "--json")
    assert "Going on" in done.err and json.loads(done.out)["variants"][0]["passed"] == 6
    assert [parrot(body) for body in server.requests] == ["w0", "w1", "w2", "w3", "w3", "w4", "w5"]


def test_a_regression_exits_with_1_and_does_not_become_the_baseline(serve, cases, tmp_path, capsys):
    serve(lambda body: "no" if (body["model"], parrot(body)) == ("worse", "w2") else parrot(body))
    path = tmp_path / "baseline.json"
    assert main(["eval", cases, "--model", MODEL, "--save-baseline", str(path)]) == 0
    saved, flags = path.read_bytes(), ["--baseline", str(path), "--save-baseline", str(path)]
    assert main(["eval", cases, "--model", "openai-chat/worse", *flags]) == 1
    assert "Case 2 passed in the baseline" in capsys.readouterr().err and path.read_bytes() == saved
    assert [main(["eval", cases, "--rescore", "--require", share]) for share in ("0.8", "0.9")] == [0, 1]


def test_models_are_variants_and_an_eval_can_be_listed_and_shown_again(serve, cases, capsys):
    serve(lambda body: parrot(body) if body["model"] == "m" else "no")
    assert main(["eval", cases, "--model", MODEL, "--model", "openai-chat/poor"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("6/6", "0/6", "0 up, 6 down", "worse", "unknown"))
    main(["eval", "--list", "--json"])
    (past,) = json.loads(capsys.readouterr().out)
    main(["eval", "--show", past["id"]])
    assert capsys.readouterr().out == printed
    main(["eval", "--show", past["id"], "--csv"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["passed"], row["output"]) for row in rows[:2]] == [("True", "w0"), ("False", "no")]


def test_a_model_that_never_answers_is_no_success(cases, capsys):
    assert main(["eval", cases, "--model", "anthropic/m"]) == 1
    assert "ANTHROPIC_API_KEY" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--repeats", "0"], "from 1 to 100"),
        (["--require", "90"], "from 0 to 1"),
        (["--baseline", "gone.json"], "Cannot read"),
        (["--save-baseline", "gone/b.json"], "Cannot write"),
        (["--model", MODEL], "Two variants"),
        (["--rescore"], "no use for --model"),
        (["--judge", "nobody"], "Unknown model"),
    ],
)
def test_bad_usage_costs_nothing(serve, cases, capsys, flags, message):
    server = serve(parrot)
    assert main(["eval", cases, "--model", MODEL, *flags]) == 2
    assert message in capsys.readouterr().err and not server.requests


def test_the_examples_run(serve):
    def reply(body):
        if body["model"] == "judge":
            return call("final_answer", reason="It does.", choice="yes")
        last = body["messages"][-1]
        return (
            last["content"]
            if last["role"] == "tool"
            else call("order_status", order_id=last["content"][-5:-1])
        )

    serve(reply)
    flags = ["--model", "openai-chat/gpt-4o-mini", "--judge", "openai-chat/judge", "--require", "1"]
    assert "2/2" in cli("eval", EXAMPLES / "support.yaml", "--agent", EXAMPLES / "support.py", *flags).out
    assert len(read_cases(EXAMPLES / "basics.yaml").cases) == 20
