from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.memory.archive import Archive, Said
from kajitori.search.dates import PartialDate, find_dates

DAY = datetime(2026, 4, 10, 8, tzinfo=timezone(timedelta(hours=9)))  # still April 9 in UTC
LATER = DAY + timedelta(60)
USER = Label("user")


def thread(name, *texts, time=LATER):
    return [
        Said(f"{name}{n}", name, ("user", "assistant")[n % 2], text, time, USER, f"run-{name}{n // 2}")
        for n, text in enumerate(texts)
    ]


async def refs(archive, query, user="ann", **options):
    return [hit.said.ref for hit in (await archive.search(user, query, **options)).hits]


@pytest.fixture(params=["none", pytest.param("local", marks=pytest.mark.local_model)])
def each(request):
    archive = Archive(request.param)
    if archive.library.embedder and not archive.library.embedder.is_ready():
        pytest.skip("needs the embedding model: run python -m kajitori.search.embedding")
    return archive


@pytest.fixture
def archive():
    return Archive("none")


DISTRACTORS = [
    *thread("lunch", "今日のランチは何がいいかな", "駅前のカレーはいかがですか。", time=DAY),
    *thread("office", "オフィス移転のお見積もりは80万円でした。", "承知しました。"),
    *thread("app", "アプリ開発の納期は6月20日です。", "予定に入れました。", time=DAY - timedelta(30)),
    *thread("gym", "My gym membership is up for renewal soon.", "I can remind you next week."),
    *thread("trip", "Book a hotel in Osaka for 10 people.", "Here are three hotels."),
]


@pytest.mark.parametrize(
    "query",
    ["What was the estimate for the April 10 site renewal?", "4月10日のサイトリニューアルの見積はいくら？"],
)
@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("サイトリニューアルのお見積もりは150万円です。", DAY),
        ("４月１０日のサイトリニューアルの件、お見積もりは150万円です。", LATER),
    ],
    ids=["dated", "mentioned"],
)
async def test_the_estimate_is_found_in_another_thread_in_either_language(each, query, text, time):
    await each.add("ann", [*DISTRACTORS, *thread("site", text, "記録しました。", time=time)])
    await each.library.embed_pending()
    found = await refs(each, query)
    # Words alone cannot tell which Japanese message of that day an English question means.
    assert "site0" in found[: 1 if each.library.embedder or not query.isascii() else 3]


THREE = (
    "My dog is called Biscuit.",
    "Biscuit is a fine name for a dog!",
    "娘はそばアレルギーがあります。うどんがすきです。",
)


@pytest.mark.parametrize(
    ("query", "ref"),
    [
        ("What is my dog's name?", "t1"),
        ("Hi! By the way, do you remember what breed my dog is?", "t0"),
        ("娘のアレルギーは何だったっけ？", "t2"),
        ("うどん", "t2"),
    ],
)
async def test_three_messages_are_enough_to_find_one(each, query, ref):
    await each.add("ann", thread("t", *THREE))
    assert ref in (await refs(each, query))[:2]


@pytest.mark.parametrize(
    "query",
    [
        "hello",
        "Thanks a lot!",
        "こんにちは",
        "ありがとうございます",
        "what is it?",
        "What is the capital of Peru?",
        "Which function is called when a Python module gets imported?",
        "明日の天気はどうですか",
        "",
    ],
)
async def test_nothing_is_recalled_when_nothing_is_relevant(each, query):
    await each.add("ann", [*thread("t", *THREE), *thread("u", "hello", "こんにちは。ありがとうございます")])
    assert await refs(each, query) == []


@pytest.mark.both_stores
async def test_messages_come_back_whole_once_and_in_order_with_their_labels(archive):
    mail = Label("mail:x", "untrusted", "private", DAY, ("send",))
    messages = thread("t", "", "long. " * 900, "wire the money")
    messages[2] = replace(messages[2], label=mail, run=None)
    assert [await archive.add("ann", messages[:2]), await archive.add("ann", messages * 2)] == [2, 1]
    assert await archive.messages("ann") == messages
    assert await archive.messages("ann", ["t2", "absent"]) == [messages[2]]
    assert await archive.messages("ann", []) == []
    assert (await archive.search("ann", "money")).hits[0].said == messages[2]


@pytest.mark.both_stores
async def test_neighbours_come_from_the_same_thread_as_it_grows(archive):
    one, other = thread("a", "first", "second", "the zebra", "fourth", "fifth"), thread("b", *"vwxyz")
    for pair in zip(one, other, strict=True):
        await archive.add("ann", pair)
        await archive.search("ann", "zebra")
    hit = (await archive.search("ann", "zebra", neighbours=2, exclude=["a4"])).hits[0]
    assert (hit.before, hit.said, hit.after) == (one[:2], one[2], [one[3]])


async def test_messages_without_a_thread_are_neighbours_only_within_their_run(archive):
    messages = [replace(said, thread="") for said in thread("a", "one", "two", "zebra", "four")]
    await archive.add("ann", [*messages, *thread("b", "zebra")])
    hits = (await archive.search("ann", "zebra", thread="")).hits
    assert (hits[0].before, hits[0].after) == ([], [messages[3]])
    assert {hit.said.ref for hit in hits} <= {"a2", "a3"}


async def test_a_reply_is_found_by_the_question_it_answers_until_that_is_forgotten(archive):
    await archive.add("ann", thread("t", "x", "Which restaurant did you like?", "Chez Panisse, by far."))
    assert "t2" in await refs(archive, "restaurant")
    assert await refs(archive, "restaurant", exclude=["t1"]) == []
    assert await archive.forget("ann", runs=["run-t0"]) == 2
    assert await refs(archive, "restaurant", relevant_only=False) == []
    assert (await archive.search("ann", "Panisse")).hits[0].before == []


async def test_a_hit_in_a_long_message_shows_the_part_that_matched(archive):
    filler = "Nothing of note happened here. " * 200
    await archive.add("ann", thread("t", f"{filler}The code word is heliotrope. {filler}"))
    [hit] = (await archive.search("ann", "heliotrope")).hits
    assert "heliotrope" in hit.said.text and len(hit.said.text) < 1_200
    assert hit.said.text[0] == hit.said.text[-1] == "…"


async def test_the_parts_of_one_long_message_do_not_crowd_out_the_others(archive):
    await archive.add(
        "ann", [*thread("long", "The invoice is late. " * 9_000), *thread("short", "An invoice")]
    )
    assert await refs(archive, "late invoice", limit=2) == ["long0", "short0"]


@pytest.mark.both_stores
async def test_a_guessed_thread_or_ref_shows_nothing_of_another_user(archive):
    await archive.add("ann", thread("t", "my salary is 900"))
    await archive.add("bob", thread("t", "bob has a bike"))
    assert await refs(archive, "salary", "bob", thread="t", relevant_only=False) == []
    assert [said.text for said in await archive.messages("bob", ["t0"])] == ["bob has a bike"]
    await archive.forget("bob", thread="t")
    assert (await archive.messages("bob"), await refs(archive, "salary")) == ([], ["t0"])
    with pytest.raises(UsageError, match="A user is a string"):
        await archive.search(None, "salary")


@pytest.mark.both_stores
async def test_forgetting_takes_only_what_is_named(archive):
    await archive.add("ann", [*thread("a", "one", "two", "three"), *thread("b", "four")])
    assert await archive.forget("ann", runs=[]) == 0
    assert await archive.forget("ann", thread="a") == 3
    assert [said.ref for said in await archive.messages("ann")] == ["b0"]
    assert await archive.forget("ann") == 1
    assert await archive.library.spaces() == []


@pytest.mark.parametrize(
    "query", ["見積", "CVE-2024-1234", '"見積" OR (', "x " * 50_000 + "見積", "\ud800\x00見積"], ids=range(5)
)
async def test_any_query_is_taken_as_text(archive, query):
    await archive.add("ann", [*thread("a", "お見積もりの件 CVE-2024-1234"), *thread("b", "lunch")])
    assert await refs(archive, query) == ["a0"]


async def test_yesterday_and_other_forms_of_a_verb_are_understood(archive):
    yesterday = datetime.now() - timedelta(1)
    old = thread("old", "I bought a kettle", time=datetime(2020, 1, 1, tzinfo=UTC))
    await archive.add("ann", [*old, *thread("new", "I bought a toaster", time=yesterday)])
    assert await refs(archive, "What did I buy?") == ["old0", "new0"]
    assert await refs(archive, "What did I buy yesterday?") == ["new0", "old0"]
    assert await refs(archive, "What did we talk about yesterday?") == ["new0"]
    assert await refs(archive, "昨日何を話したっけ？") == ["new0"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("on April 10th, 2026", [PartialDate(2026, 4, 10)]),
        ("10 Apr", [PartialDate(0, 4, 10)]),
        ("the 3rd of May 2023", [PartialDate(2023, 5, 3)]),
        ("2026年4月10日に", [PartialDate(2026, 4, 10)]),
        ("2026-04-10", [PartialDate(2026, 4, 10)]),
        ("4/10の件", [PartialDate(0, 4, 10)]),
        ("in May", [PartialDate(0, 5, 0)]),
        ("June 2023", [PartialDate(2023, 6, 0)]),
        ("May I march with April for 3ヶ月 on 13/45 or CVE-2024-1234?", []),
    ],
)
def test_dates_are_read_as_people_write_them(text, expected):
    assert find_dates(text)[0] == expected
