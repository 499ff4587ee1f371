import json

from kajitori import Agent, Budget
from kajitori.testing import call
from tests.context.kit import notes, record, worker
from tests.helpers import cli

MODEL = ("--model", "openai/m")


def test_explain_shows_each_call_what_was_left_out_and_a_chart():
    run = Agent(model=worker(90, window=8_000), tools=[record], budget=Budget(steps=None)).run_sync("調べて")
    shown = cli("runs", "explain", run.id).out
    assert "pruned" in shown and "summarised" in shown and "calls 1 to 91" in shown
    calls = json.loads(cli("runs", "explain", run.id, "--json").out)
    assert [each["id"] for each in calls] == list(range(1, 92))
    assert (
        sum(c["usage"]["input_tokens"] + c["summary_usage"]["input_tokens"] for c in calls)
        == run.usage.input_tokens
    )
    assert calls[-1]["left_out"]["summarised"] > 10_000
    detail = cli("runs", "explain", run.id, "--call", "91").out
    assert "the user's input; pinned" in detail and "調べて" in detail and "tool:record (trusted)" in detail
    assert "It has 91" in cli("runs", "explain", run.id, "--call", "92", expect=2).err


def test_a_run_is_handed_off_ended_and_taken_up_again(serve, tmp_path):
    server = serve(call("nothing"), notes(), "finished")
    cli("run", "Never push to main.", "--id", "r", "--max-steps", "1", *MODEL, expect=4)
    document = cli("runs", "handoff", "r", "--end").out
    (tmp_path / "handoff.md").write_bytes(document.replace("\n", "\r\n").encode("utf-16"))
    assert cli("run", "--handoff", tmp_path / "handoff.md", *MODEL).out.strip() == "finished"
    assert (
        server.requests[2]["messages"][-1]["content"] == document.strip()
        and "Never push to main." in document
    )
    assert [run["status"] for run in json.loads(cli("runs", "list", "--json").out)] == [
        "completed",
        "cancelled",
    ]


def test_chat_compacts_on_request(serve):
    server = serve("a forgettable reply", notes(), "two")
    done = cli("chat", *MODEL, stdin=b"/compact\none\n/compact\nnext\n")
    assert "nothing to compact" in done.err and "Survey the records" in done.out
    assert b"Survey the records" in server.bodies[2] and b"forgettable" not in server.bodies[2]
