import pytest

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.search.library import Chunk, Library, Source, Space
from kajitori.search.records import MAX_QUERY_CHARS

TEXTS = {
    "quote": "お見積もりの件",
    "cat": "うちの猫は黒い",
    "kana": "ｻｰﾊﾞｰ ＡＰＩ ありがとう",
    "cve": "Patched CVE-2024-1234 today",
    "other": "Patched CVE-2023-9999 last year",
    "policy": "The café's refund policies cost 15,000",
    "code": "client.maxRetryCount = 3",
    "hamlet": "To be or not to be",
}


SPACE = Space(None, "notes")


async def put(index, name, chunk, title=""):
    await index.put(SPACE, Source(name, Label("file")), [chunk], title=title)


@pytest.fixture
async def index():
    library = Library("none")
    for source, text in TEXTS.items():
        await put(library, source, Chunk(text))
    return library


async def hits(index, query):
    return (await index.search(SPACE, query)).hits


async def sources(index, query):
    return [hit.source for hit in await hits(index, query)]


@pytest.mark.parametrize(
    ("query", "source"),
    [("見積", "quote"), ("猫", "cat"), ("サーバ", "kana"), ("api", "kana"), ("ありがとう", "kana")],
)
@pytest.mark.both_stores
async def test_japanese_is_found_inside_a_run_of_letters(index, query, source):
    assert await sources(index, query) == [source]


@pytest.mark.both_stores
async def test_nothing_in_a_query_is_syntax(index):
    of_sqlite = ['"a" OR (', "NEAR(a b)", "text:*", "-x ^y", "'; --", "\x00", "\ud800", "", "？"]
    for query in [*of_sqlite, "%", "t_d_y", "\\", "!x & y | z <-> w", "{NULL}", "$1 ?1 :user"]:
        assert "cve" in await sources(index, f"{query} today {query}"), query
        assert "cve" not in await sources(index, query), query


@pytest.mark.both_stores
async def test_an_identifier_with_hyphens_is_found_first(index):
    assert await sources(index, "CVE-2024-1234") == ["cve", "other"]


@pytest.mark.parametrize("query", ["refunded", "POLICY", "cafe", "15000"])
async def test_other_forms_of_a_word_are_found(index, query):
    assert await sources(index, query) == ["policy"]


async def test_the_parts_of_a_name_in_code_are_found(index):
    assert await sources(index, "retries") == await sources(index, "maxretrycount") == ["code"]


async def test_stop_words_count_only_when_they_are_all_there_is(index):
    assert await sources(index, "what is to be the refund") == ["policy"]
    assert await sources(index, "to be or not to be") == ["hamlet"]


async def test_a_chunk_is_found_by_its_title_headings_and_name_and_comes_back_whole(index):
    chunk = Chunk("18000", "Travel", ("宿泊", "Tokyo"), "line 3", "T")
    await put(index, "new", chunk, "hr/expense_rules")
    for query in ("travel", "宿泊", "expenses"):
        assert [hit.chunk for hit in await hits(index, query)] == [chunk]


@pytest.mark.both_stores
async def test_replacing_a_source_drops_its_words_and_never_reuses_an_id(index):
    [old] = await hits(index, "to be")
    await put(index, "hamlet", Chunk("Alas"))
    assert await sources(index, "to be") == []
    assert (await hits(index, "alas"))[0].id > old.id


async def test_a_query_over_the_limit_is_refused(index):
    with pytest.raises(UsageError, match="2,000 characters"):
        await hits(index, "x" * (MAX_QUERY_CHARS + 1))
