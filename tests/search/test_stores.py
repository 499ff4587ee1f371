"""Where PostgreSQL could differ from SQLite, and must not."""

import asyncio
import contextlib
import random
import secrets
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import psycopg
import pytest

from kajitori.core.errors import JournalError
from kajitori.core.labels import Label
from kajitori.journal.journal import current_journal
from kajitori.memory.archive import Archive, Said
from kajitori.search import chunk_cache
from kajitori.search.library import Chunk, Filter, Library, Source, Space
from kajitori.search.migration import copy_index
from tests.memory.kit import stored_bytes
from tests.search.embedders import Synonyms
from tests.search.test_library import ANN, BOB, LABEL, SHARED, fill, names

WORDS = ["car", "cat", "refund", "lunch", "April 10", "お見積もり", "東京都", "会議", "猫", "1x", "when?"]
QUERIES = ["automobile refund", "見積の会議はいつ", "lunch on April 10", "東京 feline", "1x"]


async def converse(archive):
    seeded, start = random.Random(0), datetime(2026, 4, 8, tzinfo=UTC)
    for user in ("ann", "bob"):
        texts = [" ".join(seeded.choices(WORDS, k=seeded.randint(1, 12))) for _ in range(60)]
        said = [
            Said(str(n), f"t{n % 3}", "user", text, start + timedelta(hours=n), Label("user"))
            for n, text in enumerate(texts)
        ]
        await archive.add(user, said)
    await archive.library.embed_pending()
    await archive.forget("bob", thread="t2")  # which has the last ids


async def answers(archive):
    spaces = [archive.space("ann"), archive.space("bob")]
    hits = [
        hit
        for query in QUERIES
        for mode in ("hybrid", "words")
        for hit in (await archive.library.search(spaces, query, mode=mode)).hits
    ]
    recalled = [hit for query in QUERIES for hit in (await archive.search("ann", query, exclude=["7"])).hits]
    assert len(hits) == 100 and len(recalled) > 30
    return (
        [(hit.id, hit.space, hit.origin, hit.chunk) for hit in hits],
        [(hit.before, hit.said, hit.after) for hit in recalled],
        [hit.score for hit in (*hits, *recalled)],
    )


def assert_alike(ours, theirs):
    assert ours[:2] == theirs[:2]
    assert ours[2] == pytest.approx(theirs[2], abs=1e-5)


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


@pytest.mark.sqlite_only
@pytest.mark.slow
async def test_both_stores_give_the_same_hits_and_scores(request):
    await converse(archive := Archive(Synonyms()))
    expected = await answers(archive)
    url = request.getfixturevalue("postgres")
    await converse(archive)
    assert_alike(await answers(archive), expected)
    assert query(url, "SELECT DISTINCT pg_typeof(vector)::text FROM kajitori.search_vectors") == [("vector",)]
    held = await chunk_cache.load(current_journal().database, archive.space("ann"), "synonyms")
    assert (len(held), held.pending, held.blocks) == (60, 0, ())


@pytest.mark.sqlite_only
@pytest.mark.slow
async def test_a_copy_has_the_same_hits_embeds_nothing_again_and_reuses_no_id(request, home):
    await converse(archive := Archive(embedder := Synonyms()))
    await archive.library.put(SHARED, odd := Source("a\0b", LABEL), [Chunk("?"), Chunk("x\0y\uffff")])
    await archive.library.embed_pending()
    await fill(archive.library, BOB, "removed")
    [removed] = (await archive.library.search(BOB, "removed")).hits
    await archive.library.remove(BOB)
    expected, embedded = await answers(archive), len(embedder.seen)
    request.getfixturevalue("postgres")

    def copy(target):
        with contextlib.closing(sqlite3.connect(home / "journal.db")) as source:
            copy_index(source, target)

    await current_journal().database.submit(copy, "write")
    assert_alike(await answers(archive), expected)
    assert await archive.library.read(SHARED) == [(odd, [Chunk("?"), Chunk("x\0y\uffff")])]
    assert len(embedder.seen) == embedded
    await fill(archive.library, BOB, "my car")
    [added] = (await archive.library.search(BOB, "automobile")).hits
    assert added.id > removed.id


@pytest.mark.both_stores
async def test_nul_and_lone_surrogates_are_stored_and_told_apart():
    library, space = Library(Synonyms()), Space("a\0b", "c\ud800")
    odd = ["a\0b", "a\0c", "a\\u0000b", "a\\0b", "a\uffff0b", "a", '{"a",NULL}']
    for name in odd:
        source = Source(name, LABEL, name, {"note": name, name: 1}, sequence=name, speaker=name)
        await library.put(space, source, [Chunk(f"car {name}\ud800", name, (name,))])
    for name in odd:
        for where in (
            Filter([name]),
            Filter(sequence=name),
            Filter(exclude=set(odd) - {name}),
            Filter(metadata={"note": name}),
            Filter(metadata={name: 1}),
        ):
            [hit] = (await library.search(space, "car", where=where)).hits
            assert (hit.source, hit.origin.metadata["note"]) == (name, name)
            assert hit.chunk == Chunk(f"car {name}\ufffd", name, (name,))
    assert await library.spaces() == [Space("a\0b", "c\ufffd")]
    assert await library.forget("a\0b") == len(odd)


@pytest.mark.both_stores
async def test_metadata_is_compared_by_value():
    values = {"true": True, "one": 1.0, "text": "1", "none": None, "list": [1], "half": 0.5, "zero": 0}
    library = Library("none")
    await library.add(ANN, [(Source(name, LABEL, metadata={"k": v}), []) for name, v in values.items()])
    await library.put(ANN, Source("lacking", LABEL), [])
    for wanted, expected in [
        (1, ["true", "one"]),
        (True, ["true", "one"]),
        ("1", ["text"]),
        ([None, 0.5, False], ["none", "half", "zero"]),
        ([], []),
    ]:
        found = await library.sources(ANN, Filter(metadata={"k": wanted}))
        assert [each.source.name for each in found] == expected


@pytest.mark.both_stores
async def test_names_and_words_of_any_length_are_stored_and_told_apart():
    seeded = random.Random(0)  # so that nothing can be compressed to fit
    long = "".join(chr(seeded.randrange(0x20000, 0x2A000)) for _ in range(3_000))
    word = "".join(chr(seeded.randrange(0x10428, 0x1044F)) for _ in range(3_000))
    library, space = Library(Synonyms(long)), Space(long, long)
    for end in "aba":
        source = Source(long + end, LABEL, time=datetime.now(UTC), sequence=long + end)
        await library.put(space, source, [Chunk(word), Chunk(end)])
    assert await names(library, space, word[:99], mode="words", one_per_source=True) == [
        long + "b",
        long + "a",
    ]
    for where in (Filter([long + "a"]), Filter(sequence=long + "a", since=datetime(2020, 1, 1))):
        assert [each.source.name for each in await library.sources(space, where)] == [long + "a"]
    assert await library.embed_pending() == 0


async def test_a_forgotten_user_is_in_no_table_and_no_statistics(postgres, home):
    library, space = Library(Synonyms()), Space("zqxjvkuser", "zqxjvknotes")
    for n in range(3):
        source = Source(
            f"zqxjvk{n}", Label("file:zqxjvk"), "zqxjvk", {"k": "zqxjvk"}, None, "zqxjvk", "zqxjvk"
        )
        await library.put(space, source, [Chunk("zqxjvktext 鱈鰯", "zqxjvk", ("zqxjvk",), "zqxjvk")])
    await fill(library, BOB, "kept")
    await library.embed_pending()
    query(postgres, "ANALYZE")
    assert b"zqxjvktext" in stored_bytes(home)
    await library.forget("zqxjvkuser")
    assert not any(trace in stored_bytes(home) for trace in (b"zqxjvk", "鱈".encode()))
    assert query(postgres, "SELECT count(*) FROM kajitori.search_vectors") == [(1,)]


async def test_what_several_machines_add_at_once_is_all_seen_and_stored_once(postgres, tmp_path):
    script = (
        "import asyncio, os, sys; from kajitori.core.labels import Label; from kajitori.search.library import *\n"
        "os.environ['KAJITORI_HOME'] = sys.argv[1]\n"
        "async def main(library=Library('none')):\n"
        "    for n in range(40):\n"
        "        for name in (f'both {n}', f'{os.getpid()} {n}'):\n"
        "            await library.add(Space('ann', 'notes'), [(Source(name, Label('file')), [Chunk('car')])])\n"
        "asyncio.run(main())"
    )
    library = Library(Synonyms())
    others = [subprocess.Popen([sys.executable, "-c", script, tmp_path / name]) for name in "ab"]
    while any(other.poll() is None for other in others):
        await library.search(ANN, "car")
        await asyncio.sleep(0.01)
    assert [other.returncode for other in others] == [0, 0]
    assert await library.embed_pending() == 0
    found = await library.search(ANN, "automobile", limit=1_000)
    assert (len({hit.source for hit in found.hits}), len(found.hits), found.note) == (120, 120, "")


async def test_a_server_that_lost_its_last_writes_is_read_afresh(postgres):
    await fill(library := Library("none"), ANN, "old car", "lost car")
    assert len(await names(library, ANN, "car")) == 2
    for table, key in (("words", "chunk"), ("chunks", "id"), ("sources", "id")):
        query(postgres, f"DELETE FROM kajitori.search_{table} WHERE {key} = 2")
    query(postgres, "ALTER TABLE kajitori.search_chunks ALTER id RESTART WITH 2")
    await fill(library, BOB, "bob's car")
    assert len(await chunk_cache.load(current_journal().database, ANN, None)) == 1


async def test_without_pgvector_words_are_searched_until_an_administrator_creates_it(postgres, monkeypatch):
    role, address = f"plain_{secrets.token_hex(6)}", urlsplit(postgres)
    query(
        postgres,
        f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT CREATE ON DATABASE {address.path[1:]} TO {role}",
    )
    server = address.netloc.rpartition("@")[2]
    monkeypatch.setenv("KAJITORI_DB", address._replace(netloc=f"{role}:x@{server}").geturl())
    try:
        await fill(library := Library(Synonyms()), ANN, "my car", "my lunch")
        found = await library.search(ANN, "car")
        assert ([hit.source for hit in found.hits], found.mode) == (["my car"], "words")
        assert "permission denied" in found.note and "CREATE EXTENSION vector" in found.note
        with pytest.raises(JournalError, match="Install pgvector"):
            await library.embed_pending()
        assert await library.remove(ANN, "my lunch") == 1
        query(postgres, f'CREATE SCHEMA "Extra"; GRANT USAGE ON SCHEMA "Extra" TO {role}')
        query(postgres, 'CREATE EXTENSION vector SCHEMA "Extra"')
        assert await names(Library(Synonyms()), ANN, "automobile") == ["my car"]
    finally:
        query(postgres, f"DROP OWNED BY {role} CASCADE; DROP ROLE {role}")


async def test_a_model_too_wide_for_pgvector_is_named_and_words_are_searched(postgres):
    await fill(Library("none"), ANN, "my car")
    found = await Library(Synonyms(dimensions=16_001)).search(ANN, "car")
    assert (len(found.hits), found.mode) == (1, "words") and "16,000 dimensions" in found.note
    assert await names(Library(Synonyms(dimensions=16_000)), ANN, "automobile") == ["my car"]
