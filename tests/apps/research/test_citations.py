"""Citations are checked in code, whatever a model invents."""

import pytest

from kajitori.apps.research import Sources, check_citations, research
from tests.apps.research.team import MATCHA, QUESTION, SENCHA, asked, team, teas

INVENTED = "https://tea-institute.example/study"
GOOD = {"passage": 1, "quote": SENCHA, "claim": "Sencha takes 70 degrees."}


@pytest.fixture
def look(tmp_path):
    """The first researcher is shown sencha and then matcha, and gives these claims. The others find nothing."""

    async def run(*claims, summary="", **jobs):
        queries = {"Which water?": ["sencha", "matcha"], "Why?": ["zzz"], "When?": ["yyy"]}
        model = team(
            plan={"sub_questions": [{"question": text, "queries": each} for text, each in queries.items()]},
            read={"claims": list(claims), "summary": summary, "confidence": "high"},
            **jobs,
        )
        done = await research.run(QUESTION, Sources(teas(tmp_path)), model=model)
        assert all(citation.is_valid for citation in await check_citations(done.id))
        return done.output, model

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "bad",
    [
        {"quote": "Sencha cures the common cold in a day.", "claim": "Sencha cures colds."},
        {"quote": SENCHA.replace("70", "95"), "claim": "Sencha cures colds at 95 degrees."},
        {"quote": SENCHA, "claim": "Sencha cures colds at 95 degrees."},
        {"quote": "Sencha is", "claim": "Sencha cures colds."},
        {"quote": "", "claim": "Sencha cures colds."},
        {"quote": SENCHA, "claim": f"Sencha cures colds, says {INVENTED}."},
        {
            "passage": 9,
            "quote": "Gyokuro grows in the shade for about 20 days",
            "claim": "Shade cures colds.",
        },
    ],
)
async def test_a_claim_that_fails_is_marked_and_goes_no_further(look, bad):
    report, model = await look(GOOD, {"passage": 1, **bad}, summary="Tea cures colds.")
    assert [(claim.status, claim.source) for claim in report.claims] == [
        ("verified", 1),
        ("unverified", None),
    ]
    (line,) = [line for line in report.to_markdown().split("\n") if "cures" in line]
    assert line.endswith("**(unverified)**") and INVENTED not in report.model_dump_json()
    assert "cures" not in asked(model, "write")[0] and report.findings[0].confidence == "medium"


@pytest.mark.parametrize(
    "slip",
    [
        {"passage": 1, "quote": MATCHA},
        {"passage": 99, "quote": MATCHA},
        {"passage": 2, "quote": MATCHA.replace("bamboo ", "")},
        {"passage": 2, "quote": "chasen"},
    ],
)
async def test_a_slip_is_repaired_with_no_model_call(look, slip):
    report, model = await look({"claim": "Matcha is whisked with a chasen.", **slip})
    (claim,) = report.claims
    assert (claim.status, claim.location, claim.quote.rstrip(".")) == ("repaired", "matcha.md", MATCHA[:-1])
    assert not asked(model, "correct")


async def test_a_quote_that_lacks_the_claims_number_gives_way_to_the_sentence_that_has_it(look):
    report, _ = await look({**GOOD, "quote": "and never in boiling water"})
    assert [(claim.status, claim.quote) for claim in report.claims] == [("repaired", SENCHA)]


async def test_a_researcher_gets_one_chance_to_correct_a_claim(look):
    report, model = await look({**GOOD, "quote": "Use warm water for sencha."}, correct={"claims": [GOOD]})
    assert [(claim.status, claim.quote) for claim in report.claims] == [("repaired", SENCHA)]
    assert len(asked(model, "correct")) == 1


async def test_the_writer_cannot_invent_a_source_a_mark_or_a_number(look):
    lines = [
        {"text": "Use 70 degrees [7][2, 3].", "claims": [1]},
        {"text": f"See {INVENTED}.", "claims": [1]},
        {"text": "Experts agree【4】.", "claims": [4]},
        {"text": "Use 99 degrees.", "claims": [1]},
    ]
    draft = {"summary": lines, "conclusions": lines, "open_questions": [f"Is {INVENTED} right? [7]"]}
    report, _ = await look(GOOD, summary=f"As {INVENTED} shows [7].", write=draft)
    assert [(line.text, line.sources, line.verified) for line in report.summary] == [
        ("Use 70 degrees.", [1], True),
        ("See (link removed)", [], False),
        ("Experts agree.", [], False),
        ("Use 99 degrees.", [], False),
    ]
    assert report.conclusions == report.summary
    for text in (report.to_markdown(), report.to_html(), report.model_dump_json()):
        assert "tea-institute" not in text and "[7" not in text


async def test_with_nothing_verified_the_report_says_so_and_no_writer_is_asked(look):
    report, model = await look({**GOOD, "quote": "Sencha cures the common cold in a day."})
    assert report.summary[0].text.startswith("Nothing was found") and not report.sources
    assert not asked(model, "write") and len(report.open_questions) == 3


async def test_the_recheck_notices_a_source_that_was_not_read_and_a_quote_that_is_not_there(look):
    report, _ = await look(GOOD, {"passage": 2, "quote": MATCHA, "claim": "It is whisked."})
    assert report.findings[0].confidence == "high"
    report.claims[0].quote = SENCHA.replace("never", "always")
    report.sources[1].location = INVENTED
    problems = [citation.problem for citation in await check_citations(report.run, report)]
    assert problems[:2] == ["the quote is not in the source", "the run did not read this source"]


@pytest.mark.parametrize("summary", ["Short.", "Sencha likes cool water. " * 40, "茶" * 900])
async def test_a_summary_has_200_to_400_characters(look, summary):
    report, _ = await look(GOOD, {"passage": 2, "quote": MATCHA, "claim": "It is whisked."}, summary=summary)
    assert 200 <= len(report.findings[0].summary) <= 400
    assert report.findings[0].summary.startswith(summary[:6])


async def test_a_mark_inside_a_mark_is_removed_too(look):
    report, _ = await look({**GOOD, "claim": "Sencha takes [[1]70] warm water."})
    assert report.claims[0].text == "Sencha takes warm water."


async def test_a_subject_with_a_slash_is_not_taken_for_an_address(tmp_path):
    subjects = ["Node.js/Deno", "HTTP/1.1/QUIC", "sencha tea.example/x 192.0.2.1/x"]
    model = team(plan={"sub_questions": [{"question": each} for each in subjects]})
    report = (await research.run(QUESTION, Sources(teas(tmp_path)), model=model)).output
    assert [finding.question for finding in report.findings] == [*subjects[:2], "sencha"]


async def test_a_confidence_in_capitals_is_understood(tmp_path):
    model = team(read={"claims": [GOOD], "confidence": "Medium"})
    report = (await research.run(QUESTION, Sources(teas(tmp_path)), model=model)).output
    assert report.findings[0].confidence == "medium"
