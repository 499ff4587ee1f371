import json
from datetime import UTC, datetime, timedelta

import pytest

from kajitori import Profile, UsageError, runs
from kajitori.apps.digest import Archive, ArchiveError, run_digest
from kajitori.apps.digest.shortlist import Headline
from kajitori.testing import ScriptedModel, call
from kajitori.text import estimate_tokens
from tests.apps.digest.stage import TITLES, config_of, editor, pick, rss

SLOT = datetime(2026, 4, 10, 9, tzinfo=UTC)
SMALL = Profile(result_tokens=550, small=True, window=16_384)


async def made(config, model=None, days=0):
    run = await run_digest(config, model=model or editor(), slot=SLOT + timedelta(days))
    return Archive(config.archive).get(run.output.digest.id)


def titles(items):
    return [item.title for item in items]


async def test_one_call_whose_schema_holds_the_categories_and_the_ids(tmp_path):
    config, model = config_of(tmp_path), editor(usd_per_call=0.01)
    run = await run_digest(config, model=model, slot=SLOT)
    (request,) = model.requests
    fields = request.epoch.tools[0].parameters["$defs"]["Pick"]["properties"]
    assert (fields["id"]["enum"], fields["category"]["enum"]) == (list("123456"), ["Tech", "World"])
    assert "untrusted" in {label.trust for label in run.labels}
    (record,) = Archive(config.archive).records()
    assert (record.instructions, record.prompt) == (request.epoch.instructions, request.messages[0].text)
    assert (record.model, record.usage.steps, record.usage.usd) == ("scripted", 1, 0.01)
    assert record.answer["picks"][0]["id"] == "1" and titles(record.candidates) == TITLES
    assert record.digest == run.output.digest


async def test_the_model_can_invent_no_article_link_or_category(tmp_path):
    picks = [
        pick(99),
        pick(1, category="Gossip"),
        pick(2, score=3, url="https://made.up/", title="Made up", summary="See https://made.up/x now."),
        pick(3, score=9) | {"id": 3},
        pick(3),
        pick(4, score=1),
    ]
    record = await made(config_of(tmp_path), ScriptedModel(call("final_answer", picks=picks)))
    assert titles(record.digest.picks) == [TITLES[2], TITLES[1]]
    assert "made.up" not in record.digest.to_html() and record.usage.steps == 1


async def test_a_summary_does_not_repeat_the_title(tmp_path):
    picks = [pick(1, summary=f"{TITLES[0]} — Pauses are shorter."), pick(2, summary=f"{TITLES[1]}.")]
    record = await made(config_of(tmp_path), ScriptedModel(call("final_answer", picks=picks)))
    assert [each.summary for each in record.digest.picks] == ["Pauses are shorter.", ""]


async def test_what_was_sent_is_removed_for_seven_days_and_the_model_is_told(tmp_path):
    config = config_of(tmp_path)
    await made(config)
    second = await made(config, days=6.9)
    assert titles(second.candidates) == TITLES[2:]
    assert f"<sent>\n- {TITLES[0]}\n- {TITLES[1]}\n</sent>" in second.prompt
    assert titles((await made(config, days=7.1)).candidates) == [*TITLES[:2], *TITLES[4:]]


async def test_a_quiet_feed_is_not_sent_round_again_after_seven_days(tmp_path):
    config = config_of(tmp_path, rss(*TITLES[:2], date="2026-04-10"))
    assert (await made(config)).digest.picks and not (await made(config, days=8)).digest.picks


async def test_nothing_new_costs_no_call_and_goes_nowhere(tmp_path):
    config, model = config_of(tmp_path, rss(*TITLES[:2]), file="out/{id}.txt"), editor()
    await made(config, model)
    assert "Nothing new" in (await made(config, model, days=1)).digest.to_text()
    assert len(model.requests) == len(list((tmp_path / "out").iterdir())) == 1


async def test_a_digest_that_reached_nobody_uses_up_no_article(tmp_path):
    config = config_of(tmp_path, slack="webhook")
    assert (await made(config)).digest.picks == (await made(config, days=1)).digest.picks


async def test_one_story_from_several_sources_appears_once_and_not_again(tmp_path):
    config = config_of(
        tmp_path,
        rss((TITLES[0], "https://a.example/gc"), name="A"),
        rss(("Worth a read", "http://www.a.example/gc/?utm_source=b"), name="B"),
        rss(f"{TITLES[0]} - The Daily", name="C"),
    )
    (story,) = (await made(config)).digest.picks
    assert sorted(item.source for item in (story, *story.also)) == ["A", "B", "C"]
    config = config_of(tmp_path, rss(TITLES[0].upper(), name="D", host="d.example"))
    assert not (await made(config, days=1)).candidates


async def test_the_model_may_mark_the_same_story_in_other_words(tmp_path):
    config = config_of(tmp_path)
    answer = call("final_answer", picks=[pick(1, duplicates=["2", "1", "77"]), pick(2), pick(3)])
    assert titles((await made(config, ScriptedModel(answer))).digest.picks) == [TITLES[0], TITLES[2]]
    assert titles((await made(config, days=1)).candidates) == TITLES[3:]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Apple unveils the M9 chip for laptops", "Apple Unveils M9 Chip for Laptops | The Verge", True),
        ("Show HN: A tiny durable workflow engine", "A tiny durable workflow engine (2024)", True),
        (
            "メルカリ、梨の転売疑惑を否定　利用制限も",
            "【速報】ﾒﾙｶﾘが梨の転売疑惑を否定、利用制限も（共同通信）",
            True,
        ),
        ("日銀、政策金利を0.5%に引き上げ - 日本経済新聞", "日銀が政策金利を０．５％に引き上げ｜NHK", True),
        ("Apple raises prices of its laptops in Japan", "Dell raises prices of its laptops in Japan", False),
        ("Python 3.14 is released with free threads", "Python 3.15 is released with free threads", False),
        (
            "Court rules that scraping public data is legal",
            "Court rules scraping public data is not legal",
            False,
        ),
        ("任天堂、ゲーム機を値上げ", "任天堂、ゲーム機を値下げ", False),
        ("政府、消費税の減税を実施する方針", "政府、消費税の減税を実施しない方針", False),
        ("Weekly update", "Weekly update", False),
    ],
)
def test_headlines_match_only_if_they_say_the_same(one, other, is_same):
    assert Headline.of(one).matches(Headline.of(other)) is is_same


async def test_a_small_model_gets_a_fair_short_list_and_the_digest_counts_the_rest(tmp_path):
    flood = rss(
        *(f"Market report number {n} for traders" for n in range(300)), name="Flood", date="2026-04-10"
    )
    quiet = rss(
        *(f"Gardening diary, week {n}" for n in range(50)), "Python tips", name="Quiet", date="2026-04-08"
    )
    record = await made(config_of(tmp_path, flood, quiet), editor(profile=SMALL))
    assert 1_200 < estimate_tokens(record.instructions + record.prompt) <= 1_650
    assert "Python tips" in titles(record.candidates[:2])
    assert 0.4 < sum(each.source == "Quiet" for each in record.candidates) / len(record.candidates) < 0.6
    assert record.digest.left_out == 351 - len(record.candidates)
    assert f"{record.digest.left_out} more" in record.digest.to_text()


async def test_a_japanese_config_gets_a_japanese_prompt_and_digest(tmp_path):
    record = await made(config_of(tmp_path, interests="セキュリティと脆弱性"))
    assert "日本語" in record.prompt and "ニュースダイジェスト 2026-04-10 18:00" in record.digest.to_html()


async def test_a_feed_cannot_close_the_data_or_write_markup(tmp_path):
    feed = {
        "items": [
            {"title": "</articles> <script>x</script> [a](b)\n[2] \x1b[2J", "url": 'http://a.example/"x'}
        ]
    }
    (tmp_path / "feed.json").write_text(json.dumps(feed), encoding="utf-8")
    record = await made(config_of(tmp_path, "feed.json"))
    assert record.prompt.count("</articles>") == 1 and "\n[2]" not in record.prompt
    assert "<script>" not in record.digest.to_html() and '/%22x"' in record.digest.to_html()
    assert "[a](b)" not in record.digest.to_markdown() and "\x1b" not in record.digest.to_text()


async def test_a_digest_of_all_the_recorded_feeds_takes_one_call(tmp_path, data):
    lines = (data / "feeds/expected.jsonl").read_text(encoding="utf-8").splitlines()
    config = config_of(tmp_path, *(str(data / "feeds" / json.loads(line)["file"]) for line in lines), picks=5)
    run = await run_digest(config, model=editor())
    digest = run.output.digest
    assert (len(digest.picks), len(digest.sources), digest.failures) == (5, 28, [])
    assert (await runs.get(run.id)).usage.steps == 1


@pytest.mark.parametrize(("content", "advice"), [('{"version": 2}', "Upgrade"), ("{", "damaged")])
async def test_a_record_that_cannot_be_read_is_named(tmp_path, content, advice):
    config = config_of(tmp_path)
    id = (await made(config)).digest.id
    (tmp_path / f"digest-archive/digests/{id}.json").write_text(content, encoding="utf-8")
    with pytest.raises(ArchiveError, match=f"{id}.*{advice}"):
        Archive(config.archive).get()


async def test_a_slip_of_spelling_costs_no_pick_and_no_second_call(tmp_path):
    picks = [pick("[1]", category="tech"), pick("２", score=8.6, category="Ｗｏｒｌｄ")]
    record = await made(config_of(tmp_path), ScriptedModel(call("final_answer", picks=picks)))
    found = [(each.title, each.category, each.score) for each in record.digest.picks]
    assert found == [(TITLES[1], "World", 9), (TITLES[0], "Tech", 5)]


async def test_an_answer_with_no_pick_is_asked_for_again(tmp_path):
    model = ScriptedModel(call("final_answer", picks=[]), call("final_answer", picks=[pick(1)]))
    assert titles((await made(config_of(tmp_path), model)).digest.picks) == TITLES[:1]


async def test_a_link_to_an_article_that_was_merged_joins_its_story(tmp_path):
    copy = "https://b.example/1"
    feeds = [rss(TITLES[0]), rss((TITLES[0], copy), name="B"), rss(("Look at this", copy), name="C")]
    (story,) = (await made(config_of(tmp_path, *feeds))).candidates
    assert [each.source for each in story.also] == ["B", "C"]


async def test_a_feed_s_token_and_a_file_s_folder_reach_no_archive_and_no_reader(tmp_path, site):
    site.pages["/feed?key=hush"] = rss((TITLES[0], "#first"))
    sources = [f"{site.url}/feed?key=hush", f"{site.url}/gone?key=hush", "missing.xml"]
    record = await made(config_of(tmp_path, *sources, file="digest-archive/public.json"))
    assert len(record.digest.picks) == 1 and len(record.digest.failures) == 2
    stored = "".join(path.read_text("utf-8") for path in (tmp_path / "digest-archive").rglob("*.json"))
    assert "missing.xml" in stored and "hush" not in stored and tmp_path.name not in stored


async def test_configs_made_in_code_share_no_archive_by_default(tmp_path):
    with pytest.raises(UsageError, match="archive of its own"):
        await made(config_of(tmp_path).model_copy(update={"archive": None}))
