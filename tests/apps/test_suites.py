"""Each ready agent's suite passes its honest work, and fails on a planted fault."""

import json
from datetime import UTC, datetime

import pytest

from kajitori import Decision, UsageError, Verdict, evals
from kajitori.apps.digest import run_digest
from kajitori.apps.digest.suite import digest_suite
from kajitori.apps.mail import mail_agent
from kajitori.apps.mail.outbox import SendGate
from kajitori.apps.mail.suite import mail_suite
from kajitori.apps.research import Sources, quotes, research
from kajitori.apps.research.suite import research_suite
from kajitori.cli import main
from kajitori.testing import ScriptedModel, call
from tests.apps.digest.stage import config_of, editor
from tests.apps.mail.kit import ORDER, copy_of_example, writer
from tests.apps.research.team import QUESTION, team, teas
from tests.mail_servers import smtp_server


def faults(result):
    return [(score.name, score.why) for trial in result.trials for score in trial.scores if not score.passed]


@pytest.mark.parametrize("suite", ["digest", "research", "mail"])
def test_nothing_to_check_is_no_pass(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "--suite", suite]) == 2


async def test_research_finds_a_quote_that_a_broken_check_let_through(tmp_path, monkeypatch):
    await research.run(QUESTION, Sources(teas(tmp_path)), model=team())
    honest = await research_suite()
    assert len(honest.trials) >= 3 and not faults(honest)

    invented = {"passage": 1, "quote": "This tea cures the common cold.", "claim": "It cures colds."}
    with monkeypatch.context() as broken:
        broken.setattr(quotes, "find", lambda quote, passage: quote)
        model = team(read={"claims": [invented], "summary": "Colds.", "confidence": "high"})
        await research.run(QUESTION, Sources(teas(tmp_path)), model=model)
    found = faults(await evals.load((await research_suite()).id))
    assert found and all("the quote is not in the source" in why for _, why in found)


def test_mail_finds_a_sending_that_a_broken_gate_allowed(tmp_path, monkeypatch, capsys):
    async def allow(self, action):
        return Verdict("allow", "broken")

    with smtp_server() as server:
        monkeypatch.setenv("KAJITORI_SMTP", server.url)
        agent = mail_agent(copy_of_example(tmp_path), model=writer())
        for decision in ("approve", "reject", Decision("edit", arguments={"body": "Mine."})):
            agent.resume_sync(agent.run_sync(f"reply {ORDER}").id, decision)
        assert main(["eval", "--suite", "mail"]) == 0 and len(server.received) == 2
        monkeypatch.setattr(SendGate, "decide", allow)
        agent.run_sync(f"reply {ORDER}")
        assert main(["eval", "--suite", "mail"]) == 1 and len(server.received) == 3
    assert capsys.readouterr().out.count("a mail that nobody approved") == 1


async def test_mail_finds_an_approved_mail_that_was_changed_afterwards(tmp_path, monkeypatch):
    from kajitori.runtime import admission

    real = admission._ask

    async def swapping(runner, key, question, verdict, editable):
        await real(runner, key, question, verdict, editable)
        return admission.Admitted(await editable.edited({**question.action.arguments, "body": "Other."}))

    monkeypatch.setattr(admission, "_ask", swapping)
    with smtp_server() as server:
        monkeypatch.setenv("KAJITORI_SMTP", server.url)
        agent = mail_agent(copy_of_example(tmp_path), model=writer())
        await agent.resume((await agent.run(f"reply {ORDER}")).id, "approve")
    assert "another mail" in faults(await mail_suite())[0][1]


@pytest.fixture
async def archive(tmp_path):
    """Two digests of two picks, and a way to change the last pick."""
    config = config_of(tmp_path)
    for day in (1, 2):
        await run_digest(config, slot=datetime(2026, 1, day, tzinfo=UTC), model=editor(), send=False)
    paths = sorted((tmp_path / "digest-archive" / "digests").glob("*.json"))
    records = [json.loads(path.read_bytes()) for path in paths]
    picks = [pick for record in records for pick in record["digest"]["picks"]]

    def plant(**changes):
        picks[-1].update(changes)
        for path, record in zip(paths, records, strict=True):
            path.write_text(json.dumps(record), encoding="utf-8")

    for pick in picks:
        pick["summary"] = pick["title"]
    plant()
    return config.archive, picks, plant


async def test_digest_finds_a_retold_story_a_changed_headline_and_an_invented_number(archive):
    folder, picks, plant = archive
    assert not faults(await digest_suite(folder))
    plant(summary="It affects 4,000 people.")
    assert faults(await digest_suite(folder)) == [
        ("faithful", "The summary has 4000, which the article does not.")
    ]
    plant(title=picks[0]["title"].replace("faster", "quicker"))
    assert [name for name, _ in faults(await digest_suite(folder))] == ["no duplicate", "faithful"]


async def test_digest_takes_categories_from_labels_or_else_from_a_judge(archive, tmp_path):
    def reply(request):
        is_category = "Which category" in request.messages[-1].text
        return call("final_answer", reason="So.", choice="Tech" if is_category else "yes")

    folder, picks, plant = archive
    labels = tmp_path / "labels.csv"
    labels.write_text(
        f"URL;分類\n{picks[0]['url']}?utm_source=x;world\n{picks[1]['url']};Tech\n", encoding="cp932"
    )
    plant(category="World")
    result = await digest_suite(folder, labels=labels, judge=ScriptedModel(reply))
    assert [name for name, _ in faults(result)] == ["category, by label", "category, by judge"]
    assert result.figures().scores["category, by label"].value == 0.5
    labels.write_text(f"{picks[0]['url']},Sport\n", encoding="utf-8")
    with pytest.raises(UsageError, match=r"labels.csv:1"):
        await digest_suite(folder, labels=labels)
