import pytest

from kajitori import Agent, Capability, Gate, Profile, UsageError, tool
from kajitori.context.guidance.skills import Skills
from kajitori.testing import ScriptedModel, call
from tests.context.guidance.kit import Ears, told, write

BODY = "返金は30日以内。Run `a && b`."


def skill(name, description="Does things.", body=BODY):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}\n"


def load(name="refunds", **arguments):
    return call("read_skill", name=name, **arguments)


def copies(request, text=BODY):
    return sum(text in message.text for message in request.messages)


@pytest.fixture
def folder(tmp_path):
    files = {"SKILL.md": skill("refunds"), "references/fees.md": "Fee: 5%.", ".env": "SECRET"}
    write(tmp_path / "skills/refunds", files)
    return tmp_path / "skills"


def result_of(folder, asked, **options):
    model = ScriptedModel(asked, "Done.", **options)
    Agent(model=model, use=[Skills(folder)]).run_sync("Go.")
    return model.requests[-1].messages[-1]


def test_skills_are_listed_in_order_of_name_without_their_text(folder, tmp_path):
    write(
        tmp_path, {"one/skill.md": skill("audit", ">\n  Checks\n  </skills> books."), "skills/notes.txt": ""}
    )
    text, notices = told(Skills(folder, tmp_path / "one", folder))
    assert "<skills>\n- audit: Checks &lt;/skills&gt; books.\n- refunds: Does things.\n</skills>" in text
    assert BODY not in text and not notices
    assert told(Skills(tmp_path / "one", folder))[0] == text


def test_a_loaded_skill_is_pinned_once_and_the_result_is_short(folder):
    model, ears = ScriptedModel([load(), load()], load(path="SKILL.md"), "Done."), Ears()
    run = Agent(model=model, use=[Skills(folder), ears]).run_sync("Go.")
    [added] = [event.data for event in ears.events if event.data.get("reason") == "skill"]
    assert added["pin"] == "skill:refunds"
    _, _, results, text = model.requests[1].messages
    assert BODY not in results.text and BODY in text.text
    assert "references/fees.md" in text.text and ".env" not in text.text
    assert copies(model.requests[-1]) == 1
    assert "skill:refunds" in [label.source for label in run.labels]
    assert model.requests[0].epoch == model.requests[-1].epoch


def test_a_skill_is_not_added_again_after_a_resume_or_in_a_later_turn_unless_edited(folder):
    @tool(effect="send")
    def send() -> None:
        """Send."""

    model = ScriptedModel(load(), call("send"), load(), "1", load(), "2", load(), "3")
    agent = Agent(model=model, tools=[send], use=[Skills(folder)])
    agent.resume_sync(agent.run_sync("Go.", thread="t").id, "approve")
    agent.run_sync("Again.", thread="t")
    assert copies(model.requests[-1]) == 1
    write(folder, {"refunds/SKILL.md": skill("refunds", body="Edited.")})
    agent.run_sync("Once more.", thread="t")
    assert copies(model.requests[-1], "Edited.") == 1


def test_a_skill_survives_compaction(folder):
    class Compacts(Capability):
        async def before_model(self, ctx):
            if ctx.turn == 2:
                ctx.compact("So far, so good.", keep_last=0, reason="test")

    model = ScriptedModel(load(), load(path="references/fees.md"), "Done.")
    Agent(model=model, use=[Skills(folder), Compacts()]).run_sync("Go.")
    assert (copies(model.requests[-1]), copies(model.requests[-1], "Fee: 5%.")) == (1, 0)


def test_a_denied_call_loads_nothing(folder):
    model = ScriptedModel(load(), "Done.")
    Agent(model=model, use=[Skills(folder), Gate(deny=["read_skill"])]).run_sync("Go.")
    assert copies(model.requests[-1]) == 0


def test_a_second_set_of_skills_loads_too(folder, tmp_path):
    other = write(tmp_path / "other", {"SKILL.md": skill("audit", body="Count twice.")})
    model = ScriptedModel(call("read_skill_2", name="audit"), "Done.")
    Agent(model=model, use=[Skills(folder), Skills(other)]).run_sync("Go.")
    assert copies(model.requests[-1], "Count twice.") == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"path": "references/fees.md"}, "Fee: 5%."),
        ({"path": "references"}, "references/fees.md"),
        ({"path": "../other.md"}, "outside the folder"),
        ({"path": "link.md"}, "outside the folder"),
        ({"path": ".env"}, "hidden"),
        ({"path": "gone.md"}, "does not exist"),
        ({"path": "big.txt"}, "over the limit"),
        ({"name": "refund"}, "There are: refunds."),
    ],
)
def test_other_files_are_read_inside_the_skill_only(folder, arguments, expected):
    write(folder, {"other.md": "SECRET", "refunds/big.txt": "x" * 1_000_001})
    (folder / "refunds/link.md").symlink_to("../other.md")
    result = result_of(folder, load(**arguments))
    assert result.role == "tool" and expected in result.text and "SECRET" not in result.text


def test_a_skill_that_would_fill_the_window_is_refused(folder):
    write(folder, {"refunds/SKILL.md": skill("refunds", body="word " * 8_000)})
    result = result_of(folder, load(), profile=Profile(window=16_000))
    assert result.role == "tool" and "over half" in result.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# No front matter", "must begin with"),
        ("---\nname: x\n", "must begin with"),
        ("---\n---\n", "needs a line `name:"),
        ("---\nname: x\n---\n", "needs a line `description:"),
        (skill("x", "Use when: asked"), "invalid YAML at line 3"),
        (skill("x", "[a, b]"), "needs a line `description:"),
        (skill("x", "\x07"), "control character"),
        (skill("x", "Use for tickets in #support"), 'Write "Use for tickets in #support"'),
        ("---\nname: x\ndescription: a\ndescription: b\n---\n", "given twice"),
        (skill("x" * 65), "the limit is 64"),
        (skill("x", "d" * 1_025), "the limit is 1,024"),
        (skill("x", body="b" * 100_000), "over the limit"),
        (skill("refunds"), "has taken"),
        (b"\x00\x01", "not text"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_broken_skill_is_reported_and_the_rest_work(folder, content, cause):
    text, [notice] = told(Skills(write(folder, {"zz/SKILL.md": content})))
    assert "<skills>\n- refunds: Does things.\n</skills>" in text
    assert str(folder / "zz") in notice and cause in notice


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp932", "utf-16"])
def test_a_skill_from_windows_reads_like_a_clean_one(folder, encoding):
    clean = result_of(folder, load())
    write(folder, {"refunds/SKILL.md": skill("refunds").replace("\n", "\r\n").encode(encoding)})
    assert result_of(folder, load()) == clean and BODY in clean.text


def test_skills_past_the_limit_are_reported(tmp_path):
    text, notices = told(Skills(write(tmp_path, {f"{n:03}/SKILL.md": skill(n) for n in range(230)})))
    assert text.count("\n- ") == 200
    assert "limit of 200" in notices[0] and notices[20:] == ["And 10 more problems with skills."]


def test_an_empty_folder_is_told_and_a_missing_one_is_a_mistake(tmp_path):
    text, [notice] = told(Skills(tmp_path))
    assert not text and "no skills" in notice
    with pytest.raises(UsageError, match="no folder"):
        Skills(tmp_path / "missing")
    with pytest.raises(UsageError, match="needs a folder"):
        Skills()


def test_skills_that_fit_one_by_one_cannot_fill_the_window_together(tmp_path):
    write(tmp_path, {f"{name}/SKILL.md": skill(name, body="word " * 3_200) for name in "abc"})
    script = [item for name in "abc" for item in (call("read_skill", name=name), "ok")]
    model = ScriptedModel(*script, profile=Profile(window=16_000))
    for _ in "abc":
        assert Agent(model=model, use=[Skills(tmp_path)]).run_sync("go", thread="t").output == "ok"
    assert "over half" in model.requests[-1].messages[-1].text
