import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from kajitori.core.errors import JournalError, ModelError, UsageError
from kajitori.core.labels import Label
from kajitori.journal.journal import current_journal
from kajitori.search import chunk_cache
from kajitori.search import library as library_module
from kajitori.search.library import Chunk, Filter, Library, Source, Space
from tests.memory.kit import stored_bytes
from tests.search.embedders import Synonyms

ANN, BOB, SHARED = Space("ann", "notes"), Space("bob", "notes"), Space(None, "notes")
LABEL = Label("file:a.md", "untrusted", "private", forbidden_use=("send",))
DAY = datetime(2026, 4, 10, tzinfo=UTC)

pytestmark = pytest.mark.both_stores


async def fill(library, space, *texts):
    await library.add(space, [(Source(text, LABEL), [Chunk(text)]) for text in texts])


async def names(library, spaces, query, **options):
    return [hit.source for hit in (await library.search(spaces, query, **options)).hits]


async def test_a_hit_has_its_chunk_source_and_label():
    library = Library("none")
    source = Source("a.md", LABEL, "v1", {"team": "営業"}, DAY)
    chunk = Chunk("Refunds take a week.", "Policy", ("Refunds",), "line 3", "T")
    await library.put(ANN, source, [chunk, Chunk("Other")])
    [hit] = (await library.search(ANN, "refund")).hits
    assert (hit.space, hit.origin, hit.label, hit.chunk) == (ANN, source, LABEL, chunk)
    assert [(entry.source, entry.chunks) for entry in await library.sources(ANN)] == [(source, 2)]


async def test_one_users_text_is_not_found_by_another_and_moves_no_score():
    library = Library(Synonyms())
    await fill(library, ANN, "red car", "red apple pie", "blue car park")
    before = await library.search(ANN, "red car")
    await fill(library, BOB, *(f"red thing number {n}" for n in range(50)), "red car")
    await fill(library, Space("", "notes"), "red car")
    await library.embed_pending()
    assert await library.search(ANN, "red car") == before
    assert await names(library, SHARED, "red car") == await names(library, Space("Ann", "notes"), "car") == []


async def test_several_spaces_are_searched_as_one():
    library = Library("none")
    await fill(library, SHARED, "travel rules", "lunch")
    await fill(library, BOB, "travel of bob")
    await fill(library, ANN, "travel rules of ann for taxis")
    hits = (await library.search([ANN, Space("ann", "empty"), SHARED], "taxi travel")).hits
    assert [hit.space for hit in hits] == [ANN, SHARED]


@pytest.mark.parametrize(
    "where",
    [
        Filter(sources=["weak"]),
        Filter(exclude=[f"strong {n}" for n in range(150)]),
        Filter(metadata={"a.b": "営業"}),
        Filter(metadata={"year": [2025, 2026], "draft": False, "owner": None}),
        Filter(since=DAY),
        Filter(since=DAY - timedelta(1), until=DAY + timedelta(1)),
    ],
)
async def test_a_filter_applies_before_ranking(where):
    library = Library(Synonyms())
    strong = [Source(f"strong {n}", LABEL, "", {"year": 2020}, DAY - timedelta(9)) for n in range(150)]
    await library.add(ANN, [(source, [Chunk("budget")]) for source in strong])
    weak = Source("weak", LABEL, "", {"a.b": "営業", "year": 2026, "draft": False, "owner": None}, DAY)
    await library.put(ANN, weak, [Chunk("a long note that mentions the budget among much else")])
    await library.embed_pending()
    assert "weak" not in await names(library, ANN, "budget", limit=100)
    assert await names(library, ANN, "budget", limit=2, where=where) == ["weak"]
    assert [entry.source for entry in await library.sources(ANN, where)] == [weak]


async def test_a_replacement_that_fails_leaves_the_old_version(store_kind):
    library = Library("none")
    await library.put(ANN, Source("a", LABEL, "v1"), [Chunk("old words")])
    trap = "CREATE TRIGGER t BEFORE INSERT ON search_chunks WHEN new.text = 'x' BEGIN SELECT raise(ABORT, 'full'); END"
    if store_kind == "postgres":
        trap = "ALTER TABLE search_chunks ADD CONSTRAINT is_full CHECK (text != 'x')"
    await current_journal().database.submit(lambda db: db.execute(trap).rowcount, "write")
    with pytest.raises(JournalError, match="full"):
        await library.put(ANN, Source("a", LABEL, "v2"), [Chunk("new words"), Chunk("x")])
    [hit] = (await library.search(ANN, "words")).hits
    assert (hit.chunk.text, hit.origin.stamp) == ("old words", "v1")


async def test_vectors_find_what_words_do_not():
    library = Library(Synonyms())
    await fill(library, ANN, "my car", "my lunch", "うちの 猫")
    found = await library.search(ANN, "automobile", relevant_only=True)
    assert ([hit.source for hit in found.hits], found.mode, found.note) == (["my car"], "hybrid", "")
    assert await names(library, ANN, "automobile", mode="words") == []
    assert await names(library, ANN, "volcano", relevant_only=True) == []


async def test_without_the_model_it_searches_words_says_so_and_downloads_nothing():
    library = Library()
    await fill(library, ANN, "my car")
    found = await library.search(ANN, "car")
    assert (len(found.hits), found.mode) == (1, "words")
    assert "words alone" in found.note and "not downloaded" in found.note
    assert await library.embed_pending() == 1
    assert not library.embedder.is_ready()


async def test_an_endpoint_that_is_down_is_named_and_not_asked_again_at_once():
    library = Library(embedder := Synonyms())
    await fill(library, ANN, "my car")
    embedder.down = True
    for _ in range(2):
        found = await library.search(ANN, "car")
        assert (len(found.hits), found.mode) == (1, "words")
        assert "refused the connection" in found.note
    assert embedder.calls == 1
    with pytest.raises(ModelError):
        await library.embed_pending()


async def test_words_are_searchable_while_vectors_are_pending(monkeypatch):
    monkeypatch.setattr(library_module, "CATCH_UP_SECONDS", 0)
    library = Library(embedder := Synonyms())
    await fill(library, ANN, *(f"note {n}" for n in range(40)))
    assert await library.embed_pending(seconds=0) == 40
    found = await library.search(ANN, "7")
    assert ([hit.source for hit in found.hits], found.mode) == (["note 7"], "words")
    assert "40 of 40" in found.note
    progress = []
    assert await library.embed_pending(on_progress=lambda *counts: progress.append(counts)) == 0
    assert progress == [(16, 40), (32, 40), (40, 40)]
    await fill(library, ANN, "fresh zebra")
    found = await library.search(ANN, "zebra")
    assert (found.hits[0].source, found.mode, len(embedder.seen)) == ("fresh zebra", "hybrid", 40)
    assert "1 of 41" in found.note


@pytest.mark.parametrize("change", [{"name": "other"}, {"dimensions": 64}], ids=["name", "dimensions"])
async def test_a_change_of_model_is_indexed_again_and_never_mixed(change):
    await fill(first := Library(Synonyms()), ANN, "my car", "my lunch")
    await first.embed_pending()
    library = Library(changed := Synonyms(**change))
    assert await names(library, ANN, "automobile", relevant_only=True) == ["my car"]
    assert sorted(changed.seen) == ["my car", "my lunch"]
    await library.embed_pending()
    query = "SELECT model, {} FROM search_vectors"
    stored = await library.run(lambda ix: ix.db.execute(query.format(ix.dialect.dimensions)).fetchall())
    assert stored == [(changed.name, changed.dimensions)] * 2


async def test_a_reranker_reorders_the_best_hits():
    class Rules:
        def is_ready(self):
            return True

        async def scores(self, query, texts):
            return [float("rules" in text) for text in texts]

    texts = ("tax", "tax rules", "tax and a great deal else besides, at length, in many more words")
    await fill(Library("none"), ANN, *texts)
    assert await names(Library("none"), ANN, "tax", limit=1) == ["tax"]
    assert await names(Library("none", Rules()), ANN, "tax", limit=1) == ["tax rules"]
    assert "Not reranked" in (await Library("none", "local").search(ANN, "tax")).note


@pytest.mark.sqlite_only
@pytest.mark.parametrize("seed", range(4))
async def test_what_is_removed_or_forgotten_leaves_no_bytes(home, seed):
    seeded = random.Random(seed)
    library = Library(Synonyms())
    words = [f"w{n}" for n in range(5_000)]
    user = Space("zqxjvkuser", "notes")
    for n in range(seeded.choice([1, 40, 150])):
        await fill(library, BOB, " ".join(seeded.sample(words, 1_500)) + " kept")
        secret = [Chunk(f"zqxjvk{seeded.randrange(10**9)} 鱈鰯 " * 5, "zqxjvktitle")]
        await library.put(user, Source(f"zqxjvkname{n}", LABEL, metadata={"k": "zqxjvkmeta"}), secret)
        await library.put(BOB, Source("replaced", LABEL), [Chunk(f"qqvold{n}")])
    await library.embed_pending(user)
    await library.search(user, "鱈鰯")
    [(vector,)] = await library.run(
        lambda ix: ix.db.execute("SELECT vector FROM search_vectors LIMIT 1").fetchall()
    )
    raw = stored_bytes(home)
    assert all(trace in raw for trace in (b"zqxjvk", b"qqvold", "鱈".encode(), vector))
    await library.remove(BOB, "replaced")
    assert b"qqvold" not in stored_bytes(home)
    await library.forget("zqxjvkuser")
    raw = stored_bytes(home)
    assert not any(trace in raw for trace in (b"zqxjvk", "鱈".encode(), "鰯".encode(), vector))
    assert user not in [key[1] for key in chunk_cache._recent if key[0] == id(current_journal().database)]
    assert await names(library, BOB, "kept")


async def test_a_chunk_forgotten_while_it_is_embedded_gets_no_vector():
    class Slow(Synonyms):
        async def embed(self, texts, *, query=False):
            await library.forget("ann")
            return await super().embed(texts)

    await fill(library := Library(Slow()), ANN, "secret")
    await library.embed_pending()
    assert await library.run(lambda index: index.db.execute("SELECT * FROM search_vectors").fetchall()) == []


async def test_what_another_process_changes_is_seen():
    await fill(library := Library("none"), ANN, "old car", "lunch")
    assert await names(library, ANN, "car") == ["old car"]
    script = (
        "import asyncio; from kajitori.core.labels import Label; from kajitori.search.library import *\n"
        "async def main(library=Library('none'), space=Space('ann', 'notes')):\n"
        "    await library.remove(space, 'old car')\n"
        "    await library.put(space, Source('new', Label('file')), [Chunk('new car')])\n"
        "asyncio.run(main())"
    )
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", script], check=True)
    assert await names(library, ANN, "car") == ["new"]


def test_threads_with_their_own_loops_share_a_library(home):
    library = Library(Synonyms())

    async def work(number):
        for turn in range(8):
            await fill(library, ANN, name := f"item{number}x{turn}")
            assert (await names(library, ANN, name))[0] == name

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: asyncio.run(work(number)), range(4)))
    assert asyncio.run(library.embed_pending()) == 0
    assert len(asyncio.run(library.sources(ANN))) == 32


async def test_a_space_larger_than_a_page_is_read_whole(monkeypatch):
    monkeypatch.setattr(chunk_cache, "_PAGE", 8)
    library = Library(Synonyms())
    await fill(library, ANN, "my car", *(f"note {n}" for n in range(31)))
    await library.embed_pending()
    found = await library.search(ANN, "automobile")
    assert (found.hits[0].source, found.note) == ("my car", "")


async def test_bad_input_is_refused_clearly():
    await fill(library := Library("none"), ANN, "x")
    with pytest.raises(UsageError, match="plain JSON"):
        await library.put(ANN, Source("a", LABEL, metadata={"at": DAY}), [])
    with pytest.raises(UsageError, match="limit=-1"):
        await library.search(ANN, "x", limit=-1)
    with pytest.raises(UsageError, match="Filter 'at'"):
        await library.search(ANN, "x", where=Filter(metadata={"at": {"a": 1}}))
