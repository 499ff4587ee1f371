import pytest
import yaml
from pydantic import create_model

from kajitori import Agent, UsageError, evals
from kajitori.context.guidance.skills import find_skills
from kajitori.control.packet.reading import content_at
from kajitori.core.yaml_reader import Problem, parse
from kajitori.evals.case_files import parse_cases
from kajitori.testing import ScriptedModel
from kajitori.text import read_config


@pytest.fixture(params=["libyaml", "python"], autouse=True)
def parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)


def read(text, doubts=None):
    return parse(f"\ufeffrun_id: 実行😀\nconstraints:\n  {text}\n", content_at, doubts)[0]["constraints"]


@pytest.mark.parametrize(
    "sentence",
    [
        "Wait for ticket #77 before you deploy",
        "Wait for ticket # 77",
        "Never post in #announcements",
        "Explain the # operator",
        "#12 must stay open",
        "#ops is off limits",
        "Do not add # type: ignore",
        "Until Hotfix #31 lands, never deploy",
        "Keep lines that start with #",
        "Never write `x # y` in a file",
        "PR #4がマージされるまでプッシュしない",
        "絶対に #general へ投稿しない",
        "見出し記号 # を消さない",
    ],
)
def test_a_cut_sentence_is_refused_with_the_form_that_keeps_it(sentence):
    with pytest.raises(Problem) as caught:
        read(f"- {sentence}", [])
    assert caught.value.line == 3 and f'Write "{sentence}"' in caught.value.fix
    assert read(f'- "{sentence}"') == [sentence]


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("- Never deploy before\n    #9 is closed", 4, '"Never deploy before #9 is closed"'),
        ("- Never deploy\n    before PR #9 is closed", 4, '"Never deploy before PR #9 is closed"'),
        ("- Until PR #9 is closed,\n    never deploy", 3, "Until PR #9"),
        ("- #9 must\n    stay open", 3, '"#9 must stay open"'),
        ("content: [2,000円, 二千円]", 3, '"2,000円"'),
        ("content: [€3,450]", 3, '"€3,450"'),
        ("- check: grep 'a #b' f", 3, "unquoted #"),
        ("approval: [Wait for PR #9, Ask first]", 3, "unquoted #"),
        ("approval: [#ops]", 3, "unquoted #"),
        ("approval: [\n    Wait for PR #9,\n    Ask first]", 4, '"Wait for PR #9"'),
        ("approval: [Ask first, #ops is closed,\n    Be brief]", 3, '"#ops is closed"'),
        ("approval: [Never push to main, develop or qa]", 3, '"Never push to main, develop or qa"'),
        ("approval: [Refund at most 10,000 yen]", 3, '"Refund at most 10,000 yen"'),
        ("- {text: Tests pass, lint too}", 3, "A comma ends the text"),
        ("- &mut references stay as they are", 3, '"&mut references stay as they are"'),
        ("content: a\n  content: b", 4, "given twice"),
    ],
)
def test_other_ways_to_lose_text_are_refused(text, line, advice):
    with pytest.raises(Problem) as caught:
        read(text, [])
    assert caught.value.line == line and advice in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "- Keep the old column order. # the importer needs it",
        "- vendor/ # frozen",
        "- check: make test . # 40 s",
        "content: [10, 200]",
        "- Keep it short  # 4 lines at most",
        "- Keep it short   #why",
        "content: #TBD",
        '- "Keep it short" #4',
        "- Port it to C# and see issue#4",
        "- https://example.com/a#b #docs",
        "- 30 #days",
        "- {tool: shell, then: ask} #why",
        "- tool: shell #why\n    then: deny #12",
        "content: # none yet",
        "content: #rules\n  - One",
        "- One rule\n  #2 is gone\n  - Another",
        "- One rule\n    # Why it is here\n    #- An old rule",
        "- |\n    Until PR #4 is merged",
        "content: [Be brief, Use plain words]  # style",
        "content: [Be brief, # style\n    Use plain words]",
        "a: &same be brief\n  b: *same",
    ],
)
def test_comments_stay_comments(text):
    expected = yaml.load(f"constraints:\n  {text}\n", yaml.BaseLoader)["constraints"]
    assert read(text) == (expected if not text.endswith(("none yet", "#TBD")) else {"content": None})


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("- Never read out the card # or its date", "Never read out the card"),
        ("- Stay on Node 20 # 22 breaks the build", "Stay on Node 20"),
        ("- No new tables # 2026-11-30, Ito", "No new tables"),
        ("- Do not touch # generated", "Do not touch"),
        ("- Wait for PR  #9", "Wait for PR"),
        ("- 金額は整数にする #QAの要望", "金額は整数にする"),
        ("content: #urgent", ""),
        ("content: [12,500]", "12"),
        ("content: [billing, the login page, and so on]", "the login page"),
        ("content: [qa, developにpushしない]", "qa"),
    ],
)
def test_doubtful_text_is_read_as_yaml_reads_it_and_told_of(text, kept):
    read(text, doubts := [])
    assert [(doubt.line, doubt.kept) for doubt in doubts] == [(3, f'"{kept}"')]
    with pytest.raises(Problem):
        read(text)


async def test_an_eval_and_a_config_tell_of_doubtful_text(tmp_path):
    (path := tmp_path / "c.yaml").write_text("- contains: a\n  input: Can # start a name?", encoding="utf-8")
    with pytest.warns(UserWarning, match='c.yaml:2: .* read as "Can"'):
        await evals.evaluate(path, Agent(model=ScriptedModel("a")))
    path.write_text("topic: Music in F # minor", encoding="utf-8")
    with pytest.warns(UserWarning, match='c.yaml:1: .* read as "Music in F"'):
        assert read_config(path, create_model("Config", topic=(str, ...))).topic == "Music in F"


def test_a_skill_with_a_doubtful_description_is_loaded_and_told_of(tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: a\ndescription: Fills forms # v2\n---\n", encoding="utf-8")
    skills, (problem,) = find_skills([tmp_path])
    assert list(skills) == ["a"] and "SKILL.md:3: " in problem


@pytest.mark.parametrize(
    "line", ["password: Hunter #2", "a: Use sk-a81Bc92Dd03Ee14Ff25Gg #2", "a: To mei@x.jp #2"]
)
def test_the_advice_repeats_no_secret(line):
    with pytest.raises(Problem, match='Write "… #…"'):
        read(line)


@pytest.mark.parametrize("field", ["answer: Room #12", "not_contains:\n  - #5", "rubric: Cites issue #3"])
def test_a_cut_check_of_an_eval_is_refused(field):
    with pytest.raises(UsageError, match=r"cases.yaml:\d: An unquoted #"):
        parse_cases(f"- input: Which?\n  {field}\n", "cases.yaml")


def test_a_schema_has_its_numbers_and_keeps_no_and_off_as_text():
    schema = "{enum: [no, off, '1', 2.5, true, 2026-01-02], maxLength: 3}"
    (case,) = parse_cases(f"- input: Which?\n  note: see #3\n  schema: {schema}\n", "cases.yaml").cases
    assert case.model_dump(by_alias=True)["schema"] == {
        "enum": ["no", "off", "1", 2.5, True, "2026-01-02"],
        "maxLength": 3,
    }
