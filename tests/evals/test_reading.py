"""Cases as people save them, and mistakes by their line."""

import json

import pytest

from kajitori import Agent, UsageError, evals
from kajitori.evals.case_files import read_cases
from tests.evals.kit import parrot

PAIRS = [("首都は？", "東京"), ("a, b; c", "1.10")]
OBJECTS = [{"input": asked, "expected": answer} for asked, answer in PAIRS]
TABLE = 'Input,EXPECTED \r\n首都は？,東京\r\n,\r\n\r\n"a, b; c",1.10\r\n'


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("c.yaml", "- {input: 首都は？, expected: 東京}\n- input: a, b; c\n  Expected: 1.10\n", "utf-8"),
        ("c.YML", f"cases: {json.dumps(OBJECTS, ensure_ascii=False)}\r\n", "cp932"),
        ("c.json", json.dumps(OBJECTS, indent="\t"), "utf-8-sig"),
        ("c.jsonl", "\n\n".join(map(json.dumps, OBJECTS)), "utf-8"),
        ("c.csv", TABLE, "cp932"),
        ("c.csv", TABLE, "utf-8-sig"),
        ("c.csv", '\n入力;期待値;備考;\n首都は？;東京;x;\n"a, b; c";1.10\n', "cp932"),
        ("c.csv", 'sep=;\nｉｎｐｕｔ;expected\n首都は？;東京\n"a, b; c";1.10', "utf-8"),
        ("c.txt", "question\tanswer\r\n首都は？\t東京\r\na, b; c\t1.10\r\n", "utf-16"),
    ],
)
def test_every_way_of_saving_gives_the_same_cases(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [(case.input, case.expected) for case in read_cases(tmp_path / name).cases] == PAIRS


GOOD = "- {input: a, expected: a}\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", GOOD + "- input: b\n  contians: b\n", r"c.yaml:3: .*Did you mean contains\?"),
        ("c.yaml", GOOD + "- input: b\n", "c.yaml:2: This case checks nothing"),
        ("c.yaml", GOOD + "- input: b\n  contains: []\n", "c.yaml:2: This case checks nothing"),
        ("c.yaml", GOOD + "- input: b\n  contains: ' '\n", "c.yaml:3: contains: It is empty"),
        ("c.yaml", GOOD + "- input: ' '\n  contains: b\n", "c.yaml:2: The input is empty"),
        ("c.yaml", GOOD + "- expected: b\n", "c.yaml:2: A case needs exactly one"),
        ("c.yaml", GOOD + "- just words\n", "c.yaml:2: A case is a set of fields"),
        ("c.yaml", GOOD + GOOD, r"c.yaml:2: This case has the id of .*c.yaml:1"),
        ("c.yaml", GOOD + "- input: b\n  max_usd: cheap\n", "c.yaml:3: max_usd"),
        (
            "c.yaml",
            GOOD + "- input: b\n  schema: {type: thing}\n",
            "c.yaml:3: schema: This is no JSON Schema",
        ),
        ("c.yaml", GOOD + "- input: b\n  schema: {total: integer}\n", "c.yaml:3: schema: Any answer"),
        ("c.yaml", GOOD + "- input: b\n  function: no.py:f\n", "c.yaml:3: function: There is no file"),
        ("c.yaml", GOOD + "- {input: b, dir: gone, contains: b}\n", "c.yaml:2: There is no folder"),
        ("c.yaml", GOOD + "- input: [b\n", "c.yaml:2: This is not valid YAML"),
        ("c.yaml", "defaults:\n  rubrik: x\ncases:\n" + GOOD, "c.yaml:2: There is no field"),
        ("c.yaml", "", "has no case"),
        ("c.jsonl", '{"input": "a", "expected": "a"}\n\n{"input": "b",\n', "c.jsonl:3: "),
        ("c.csv", 'input,expected\n"a\nb",c\nd,\n', "c.csv:4: This case checks nothing"),
        ("c.csv", "input,expected\na,b,c\n", "c.csv:2: A cell is under no column"),
        ("c.csv", 'input,expected\na,a\n"b,c\n', "c.csv:3: This row cannot be read"),
        ("c.csv", "a,b\n", "c.csv:1: The first row names the columns"),
        ("c.xlsx", "PK", "Save c.xlsx as"),
    ],
)
async def test_a_mistake_names_its_line_before_any_call(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    model = parrot()
    with pytest.raises(UsageError, match=message):
        await evals.evaluate(tmp_path / name, Agent(model=model))
    assert not model.requests and not await evals.history()


def test_a_schema_keeps_its_numbers_and_defaults_reach_each_case(tmp_path):
    text = (
        "defaults:\n  schema: {minimum: 3}\n  contains: no\ncases:\n- input: a\n- {input: b, contains: 007}\n"
    )
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    first, second = read_cases(tmp_path / "c.yaml").cases
    assert (first.json_schema, first.contains, second.contains) == ({"minimum": 3}, ["no"], ["007"])
