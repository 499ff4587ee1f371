import sqlite3

import pytest

from kajitori.core.errors import UsageError
from kajitori.search.chunks import Chunk
from kajitori.search.index import MAX_QUERY_CHARS, WordIndex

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


@pytest.fixture
def db():
    connection = sqlite3.connect(":memory:")
    yield connection
    connection.close()


@pytest.fixture
def index(db):
    index = WordIndex(db)
    index.create()
    for source, text in TEXTS.items():
        index.replace(source, [Chunk(text)])
    db.commit()
    return index


def sources(index, query):
    return [hit.source for hit in index.search(query, 10).hits]


@pytest.mark.parametrize(
    ("query", "source"),
    [("見積", "quote"), ("猫", "cat"), ("サーバ", "kana"), ("api", "kana"), ("ありがとう", "kana")],
)
def test_fault_17_japanese_is_found_inside_a_run_of_letters(index, query, source):
    assert sources(index, query) == [source]


@pytest.mark.parametrize(
    "query", ['"a" OR (', "NEAR(a b)", "text:*", "-x ^y", "'; --", "\x00", "\ud800", "", "？"]
)
def test_fault_17_nothing_in_a_query_is_syntax(index, query):
    assert "cve" in sources(index, f"{query} today {query}")
    assert "cve" not in sources(index, query)


def test_fault_17_an_identifier_with_hyphens_is_found_first(index):
    assert sources(index, "CVE-2024-1234") == ["cve", "other"]


@pytest.mark.parametrize("query", ["refunded", "POLICY", "cafe", "15000"])
def test_other_forms_of_a_word_are_found(index, query):
    assert sources(index, query) == ["policy"]


def test_the_parts_of_a_name_in_code_are_found(index):
    assert sources(index, "retries") == sources(index, "maxretrycount") == ["code"]


def test_stop_words_count_only_when_they_are_all_there_is(index):
    assert sources(index, "what is to be the refund") == ["policy"]
    assert sources(index, "to be or not to be") == ["hamlet"]


def test_a_chunk_is_found_by_its_title_headings_and_name_and_comes_back_whole(index):
    chunk = Chunk("18000", "Travel", ("宿泊", "Tokyo"), "line 3", "T")
    index.replace("new", [chunk], name="hr/expense_rules")
    for query in ("travel", "宿泊", "expenses"):
        assert [hit.chunk for hit in index.search(query, 5).hits] == [chunk]


def test_replacing_a_source_drops_its_words_and_never_reuses_an_id(index):
    [old] = index.search("to be", 1).hits
    index.replace("hamlet", [Chunk("Alas")])
    assert sources(index, "to be") == []
    assert index.search("alas", 1).hits[0].id > old.id


def test_the_caller_owns_the_transaction(db, index):
    index.remove("cat")
    db.rollback()
    assert sources(index, "猫") == ["cat"]


def test_a_query_over_the_limit_is_refused(index):
    with pytest.raises(UsageError, match="2,000 characters"):
        index.search("x" * (MAX_QUERY_CHARS + 1), 1)
