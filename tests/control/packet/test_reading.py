import json
import random
from datetime import date
from pathlib import Path

import pytest

from kajitori.control.packet.constraints import enforcement
from kajitori.control.packet.lint import lint
from kajitori.control.packet.reading import load
from kajitori.control.packet.spec import Condition, PacketSpec, RuleSpec
from kajitori.core.errors import UsageError

KEY = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"


def test_the_example_packets_load_and_lint_clean(example):
    assert example.spec.goal.done_when and example.spec.current_state.base == "origin/main"
    assert example.warnings == [] and lint(example) == []
    assert load(json.loads(json.dumps(example.spec.to_data()))).spec == example.spec


def test_scalars_stay_as_they_were_written(packet):
    spec = packet("""
        run_id: 0012
        goal: Explain the outage
        current_state: {branch: 1.10, base: on, dirty: false, files: a.py, last_error: ~}
        domain_facts:
          - no
          - Note: 12:30 is lunch
        evidence: {source: CI, observed_at: 2026-12-01}
    """).spec
    assert (spec.run_id, spec.goal.outcome) == ("0012", "Explain the outage")
    state = {"branch": "1.10", "base": "on", "dirty": [], "files": ["a.py"], "last_error": None}
    assert spec.current_state.model_dump() == state
    assert spec.domain_facts == ["no", "Note: 12:30 is lunch"]
    assert spec.evidence[0].observed_at == "2026-12-01"


def test_every_way_to_give_a_packet_means_the_same(packet):
    data = {"goal": {"outcome": "請求書を直す", "done_when": [{"text": "通る", "check": "true"}, "読める"]}}
    text = (
        "goal:\r\n  outcome: 請求書を直す\r\n  done_when:\r\n  - {text: 通る, check: true}\r\n  - 読める\r\n"
    )
    wrapped = json.dumps({"run_input_packet": data}, indent="\t")
    specs = [packet(text, encoding=each).spec for each in ("utf-8-sig", "utf-16", "cp932")]
    specs += [packet(wrapped, "p.json").spec, load(data).spec, PacketSpec(**data), load(specs[0]).spec]
    specs.append(packet("---\n" + text.replace("done_when", "Done-When") + "---\n").spec)
    assert all(spec == specs[0] for spec in specs)
    assert specs[0].goal.done_when == [Condition(text="通る", check="true"), Condition(text="読める")]


def test_python_values_become_text():
    spec = load({"goal": "g", "run_id": date(2026, 1, 2), "scope": {"allowed_paths": (Path("a"), 7)}}).spec
    assert (spec.run_id, spec.scope.allowed_paths) == ("2026-01-02", ["a", "7"])
    loop = {"goal": "g"}
    loop["memory"] = loop
    with pytest.raises(UsageError, match="nested over"):
        load(loop)


def test_evidence_takes_three_shapes():
    entry = {"source": "CI", "relevant_lines": "boom"}
    for given, pointers in (
        ({"primary_sources": ["a.md", "b.md"]}, [True, True]),
        (entry, [False]),
        ([entry, entry], [False, False]),
        ({"primary_sources": ["a.md", entry]}, [True, False]),
    ):
        assert [each.is_pointer for each in load({"goal": "g", "evidence": given}).spec.evidence] == pointers


def test_constraints_keep_lists_of_any_name():
    rule = {"tool": "shell", "args": {"command": "rm *"}, "then": "Deny"}
    spec = load(
        {"goal": "g", "constraints": {"security": "No eval", "approval": ["Ask"], "rules": rule}}
    ).spec
    assert spec.constraints.sentences == ["Ask", "No eval"]
    assert spec.constraints.rules == [RuleSpec(tool="shell", args={"command": "rm *"}, then="deny")]
    assert load(spec.to_data()).spec == spec
    assert (
        load({"goal": "g", "constraints": ["No eval", rule]}).spec.constraints.rules == spec.constraints.rules
    )


def test_anchors_and_merges_work(packet):
    spec = packet("""
        goal: g
        mcp_context:
          - &base {server_id: a, owner: ops}
          - {<<: *base, server_id: b}
    """).spec
    assert [(each.server_id, each.owner) for each in spec.mcp_context] == [("a", "ops"), ("b", "ops")]


def test_an_unknown_field_warns_with_its_line_and_the_nearest_name(packet):
    loaded = packet("""
        run_input_packet:
          goal: g
          scope:
            alowed_paths: [src/]
          done_when: [x]
        context_lint: {warn_if: [secret]}
    """)
    assert [warning.partition("packet.yaml:")[2] for warning in sorted(loaded.warnings)] == [
        "4: Unknown field alowed_paths. The nearest known name is allowed_paths.",
        "5: Unknown field done_when. The nearest known name is goal.done_when.",
    ]
    assert loaded.spec.context_lint.warn_if == ["secret"]


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
BAD = {
    "misspelt rule": (
        "goal: g\nconstraints:\n  rules:\n  - tool: shell\n    arg: {}\n    then: allow",
        ":5: .*args",
    ),
    "no verdict": (
        "goal: g\nconstraints:\n  rules:\n  - {tool: shell, then: no}",
        ":4: .*allow, ask or deny",
    ),
    "duplicate": ("goal: a\nscope: {}\ngoal: b", ":3: goal is given twice, first on line 1"),
    "duplicate in JSON": ('{\n"goal": "a",\n"goal": "b"}', ":3: goal is given twice"),
    "secret as a key": (f"{KEY}: a\n{KEY}: b", ":2: … is given twice"),
    "unclosed quote": (f'goal: g\nrun_id: "{KEY}\nscope: {{}}', ":2: This is not valid"),
    "bare glob": ("goal: g\nscope:\n  allowed_paths:\n    - *.md", ":4: .*quotes"),
    "tab": ("goal:\n\toutcome: g", ":2: .*tabs"),
    "fence": ("```yaml\ngoal: g\n```", ":1: .*Remove the ```"),
    "wide colon": ("goal: g\nscope：\nrun_id: r", ":2: .*full-width"),
    "tag": ("goal: !!python/name:os.system", ":1: .*tag"),
    "colour": ("goal: g\nrun_id: \x1b[31m", ":2: .*control character"),
    "two documents": ("goal: a\n---\ngoal: b", ":3: A second document"),
    "list": ("- goal", "mapping of fields"),
    "scope as text": ("goal: g\nscope: src/", ":2: scope is a mapping"),
    "bomb": (BOMB, "over 50,000 values"),
    "own alias": ("goal: &g [*g]", "no earlier anchor"),
    "deep": ("goal: " + "[" * 100_000, "nested over 32"),
    "deep JSON": ('{"a":' * 100_000, "nested over 32"),
    "much memory": ("goal: g\nmemory:\n  never: [" + "a, " * 501 + "]", ":3: .*over 500"),
    "large": ("#" * 2_000_001, "over 2 MB"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_packet_is_refused_with_its_place(packet, case):
    text, expected = BAD[case]
    with pytest.raises(UsageError, match=expected) as caught:
        packet(text)
    assert "packet.yaml" in str(caught.value) and KEY not in str(caught.value)


def test_withheld_fields_and_their_repeats_are_not_in_the_spec():
    spec = load(
        {
            "goal": "Answer Hana@Example.com about the japan plan",
            "domain_facts": [{"Access-Token": "tok-98765"}, "It sent tok-98765 twice"],
            "customer_context": {
                "region": "jp",
                "contact": {"work_email": "hana@example.com"},
                "raw_support_transcript": ["my parcel is lost"],
                "do_not_includ": ["E-mail", "access token", "raw support transcript", "region"],
            },
        }
    ).spec
    stored = (json.dumps(spec.to_data()) + repr(spec)).lower()
    assert not any(value in stored for value in ("hana@", "98765", "parcel", '"jp"'))
    assert spec.goal.outcome == "Answer [withheld] about the japan plan"
    assert load(spec.to_data()).spec == spec


@pytest.mark.parametrize("under", [list, lambda rules: {"rules": rules}])
def test_withholding_never_widens_a_rule(under):
    def given(pattern):
        rules = under([{"tool": "mail", "args": {"email": pattern}, "then": "allow"}])
        customer = {"email": "hana@example.com", "do_not_include": ["email", "args"]}
        return {"goal": "g", "constraints": rules, "customer_context": customer}

    assert load(given("*@ours.example")).spec.constraints.rules[0].args == {"email": "*@ours.example"}
    with pytest.raises(UsageError, match="repeats a value") as caught:
        load(given("hana@example.com"))
    assert "hana" not in str(caught.value)


@pytest.mark.slow
def test_any_shape_loads_and_round_trips_or_is_refused():
    names = "goal outcome done_when text check scope allowed_paths constraints rules other tool then evidence"
    names += " primary_sources source memory always never mcp_context customer_context do_not_include email"
    words, rng = [*names.split(), "context_lint", "fail_if", "run_input_packet"], random.Random(5)

    def value(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 0:
            return rng.choice([None, "", " ", "deny", "email", "a.md", "直す", 3])
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {rng.choice(words): value(depth - 1) for _ in range(rng.randrange(4))}

    loaded = 0
    for _ in range(1500):
        data = {rng.choice(words): value(3) for _ in range(3)}
        try:
            packet = load(data)
        except UsageError:
            continue
        loaded += 1
        assert load(packet.spec.to_data()).spec == packet.spec, data
        assert all(each.line >= 1 for each in lint(packet))
        assert all(each.how for each in enforcement(packet.spec))
    assert loaded > 500
