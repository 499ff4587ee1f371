"""Each reply counts once, at its final size, however its file was written or damaged."""

import json
import os
import sys
import tracemalloc

import pytest

from kajitori import UsageError
from kajitori.apps.logs import analyse, claude, sources
from tests.apps.logs.making import lines, reply, result, said, use, write


def faults(found):
    return [(each["fault"], each["first_line"], each["lines"]) for each in found.to_data()["skipped"]]


def test_the_real_logs_give_the_expected_figures(data):
    expected = json.loads((data / "claude-logs/expected.json").read_bytes())
    right, facts = expected["final_usage_per_message_id"], expected["facts"]
    found = analyse(data / "claude-logs", timezone="UTC").to_data()

    def counts(row):
        return {name: row[name] for name in right["totals"]}

    assert (found["totals"], found["calls"]) == (right["totals"], right["messages"])
    for ours, theirs in [("by_model", "by_model"), ("by_project", "by_project"), ("by_day", "by_day_utc")]:
        assert {row["id"]: counts(row) for row in found[ours]} == right[theirs]
    assert counts(found["sub_agent_totals"]) == right["sidechain_totals"]
    assert {tool["id"]: tool["calls"] for tool in found["tools"]} == facts["tool_calls"]
    assert [
        {"session": each["session"], "trigger": each["trigger"], "preTokens": each["tokens_before"]}
        for each in found["compactions"]
    ] == facts["compactions"]
    assert round(found["cost_usd"], 4) == expected["ccusage"]["cost_usd"]
    assert (found["files"], found["skipped"]) == (facts["files"], [])


@pytest.mark.parametrize("outputs", [(9, 9, 159), (159, 9, 9)])
@pytest.mark.parametrize("request_id", [{}, {"requestId": "r"}, {"requestId": None}])
def test_rows_that_share_an_id_count_once_at_their_largest(tmp_path, outputs, request_id):
    total = analyse(write(tmp_path / "s.jsonl", *(reply("m", n, **request_id) for n in outputs))).total
    assert (total.calls, total.input_tokens, total.output_tokens) == (1, 5, 159)


def test_a_resumed_sessions_copies_stay_with_the_original(tmp_path):
    original = write(tmp_path / "z.jsonl", said("Go"), reply("m", 9))
    copy = [said("Go"), reply("m", 159, content=[use("t")]), result("t"), reply("n", 1, minute=1)]
    write(tmp_path / "a.jsonl", *({**row, "sessionId": "s2"} for row in copy))
    os.utime(original, (1e9, 1e9))
    found = analyse(tmp_path)
    assert {name: s.output_tokens for name, s in found.by("session").items()} == {"s1": 159, "s2": 1}
    assert found.to_data()["tools"][0]["calls"] == 1


def test_an_id_that_a_gateway_uses_again_is_another_call(tmp_path):
    write(tmp_path / "a.jsonl", reply("msg_1"))
    write(tmp_path / "b.jsonl", reply("msg_1", minute=9, usage={"input_tokens": 70}, sessionId="s2"))
    assert analyse(tmp_path).total.input_tokens == 75


def test_an_id_that_returns_in_one_file_is_another_call_only_with_another_request_and_prompt(tmp_path):
    rows = [
        reply("msg_1", 9, requestId="r1"),
        reply("msg_1", 10, requestId="r1-again", minute=1),
        reply("msg_1", 20, requestId="r2", minute=9, usage={"input_tokens": 70}),
    ]
    write(tmp_path / "a.jsonl", *rows)
    write(tmp_path / "copy.jsonl", *rows)
    total = analyse(tmp_path).total
    assert (total.calls, total.input_tokens, total.output_tokens) == (2, 75, 30)


def test_sub_agents_count_in_every_layout_and_their_copies_do_not(tmp_path):
    project, side = tmp_path / "projects/p", {"isSidechain": True}
    session = write(
        project / "s1.jsonl",
        reply("main", 1),
        said("a", uuid="a", **side),
        said("b", uuid="b", **side),
        reply("a1", 10, uuid="a1", parentUuid="a", **side),
        reply("b1", 20, uuid="b1", parentUuid="b", **side),
        reply("a2", 30, uuid="a2", parentUuid="a1", **side),
        {"type": "progress", "sessionId": "s1", "data": {"message": reply("d1", 2000)}},
        reply("error", 0, model="<synthetic>"),
    )
    write(project / "agent-c.jsonl", reply("c1", 100, agentId="c", **side))
    write(project / "s1/subagents/agent-d.jsonl", reply("d1", 2000, agentId="d", **side))
    (project / "s1/subagents/agent-d.meta.json").write_bytes(b'{"agentType": "Explore"}')
    write(tmp_path / "history.jsonl", {"display": "a prompt"})
    for path in (tmp_path, project.parent, project, session):
        found = analyse(path, session).to_data()
        agents = {each["id"]: each["output_tokens"] for each in found["sub_agents"]}
        assert agents == {"a": 40, "b": 20, "c": 100, "d": 2000}
        assert [(row["id"], row["calls"]) for row in found["by_project"]] == [("p", 6)]
        assert (found["sub_agents"][0]["type"], found["skipped"]) == ("Explore", [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    breaks = "・・" if encoding == "cp932" else "\u2028\x85"
    text = lines(reply("m", content=[use("t", "検索")]), result("t", f"見積{breaks}書"), reply("n"))
    (tmp_path / "s.jsonl").write_bytes(text.replace("\n", ending).rstrip().encode(encoding))
    found = analyse(tmp_path).to_data()
    assert found["tools"] == [{"id": "検索", "calls": 1, "errors": 0, "result_characters": 5}]
    assert (found["totals"]["output_tokens"], found["skipped"]) == (20, [])


def test_half_an_emoji_is_no_damage(tmp_path):
    cut = json.dumps(reply("m", content=[{"type": "text", "text": "\ud83d"}]))
    found = analyse(write(tmp_path / "s.jsonl", cut))
    assert (found.total.output_tokens, faults(found)) == (10, [])


def test_a_cut_last_line_is_left_out_and_said(tmp_path):
    (tmp_path / "s.jsonl").write_bytes(lines(reply("m"), reply("n"))[:-30].encode())
    found = analyse(tmp_path)
    assert (found.total.calls, faults(found)) == (1, [("cut", 2, 1)])


@pytest.mark.parametrize(
    "bad",
    [
        "not json",
        "[1]",
        "\0\0\0",
        '{"type":"user","toolUseResult":' + "[" * 100_000 + "]" * 100_000 + "}",
        reply("x", "many"),
        reply("x", -5),
        reply("x", 10**400),
        reply("x", timestamp="yesterday"),
        reply("x", timestamp="9999-12-31T23:59:59Z"),
        reply("x", message="hello"),
        reply("x", model=["a"]),
    ],
    ids=lambda bad: "",
)
def test_a_damaged_line_costs_only_itself(tmp_path, bad):
    found = analyse(write(tmp_path / "s.jsonl", reply("m"), bad, reply("n")))
    assert (found.total.output_tokens, faults(found)) == (20, [("damaged", 2, 1)])


def test_usage_counts_beside_content_of_an_unknown_shape(tmp_path):
    found = analyse(write(tmp_path / "s.jsonl", reply("m", content=[7], usage={"input_tokens": None})))
    assert (found.total.output_tokens, faults(found)) == (10, [("damaged", 1, 1)])


@pytest.mark.slow
def test_a_line_of_100_mb_is_stepped_over_in_pieces(tmp_path):
    path = write(tmp_path / "s.jsonl", reply("m"), said("x" * 100_000_000), reply("n"), "oops")
    tracemalloc.start()
    claude.read(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = analyse(path)
    path.unlink()
    assert (found.total.calls, faults(found)) == (2, [("too_long", 2, 1), ("damaged", 4, 1)])
    assert peak < 70_000_000


@pytest.mark.parametrize("content", [b'{"role": "user"}\n', b"\x1f\x8b\x08\n\xff", b"a,b\n1,2\n"])
def test_a_file_that_is_no_log_is_refused_alone_and_named_among_others(tmp_path, content):
    (tmp_path / "other.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=r"other\.jsonl is neither"):
        analyse(tmp_path)
    write(tmp_path / "s.jsonl", reply("m"))
    assert faults(analyse(tmp_path)) == [("not_a_log", 0, 0)]


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_a_loop_of_links_and_a_pipe_do_not_hang_it(tmp_path):
    write(tmp_path / "p/s.jsonl", reply("m"))
    (tmp_path / "p/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "p/pipe.jsonl")
    assert analyse(tmp_path).to_data()["files"] == 1


@pytest.mark.parametrize("workers_start", [True, False])
def test_worker_processes_give_the_same_figures_and_may_fail(tmp_path, monkeypatch, workers_start):
    for n in range(9):
        write(
            tmp_path / f"p{n}/s.jsonl", reply(f"m{n}", n, content=[use("t")]), result("t"), "x", reply("all")
        )
    alone = analyse(tmp_path).to_data()
    monkeypatch.setattr(sources, "_WORTH_SHARING", 0)
    monkeypatch.setattr(sources, "_BATCH", 900)
    monkeypatch.setattr(sources, "_cores", lambda: 2)
    if workers_start:
        monkeypatch.setattr(claude, "read", None)  # so this process cannot do the work
    else:
        monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    assert analyse(tmp_path).to_data() == alone
