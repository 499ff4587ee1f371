import asyncio
import json
import os
import sys

import pytest

from kajitori import ModelError, UsageError
from kajitori.memory.knowledge import Knowledge, NotAdded, ingestion
from kajitori.sandbox.paths import Folder, Unreadable
from tests.helpers import PNG
from tests.memory.kit import stored_bytes

KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")


async def names(knowledge):
    return [document.name for document in await knowledge.list()]


def short(sources):
    return [source.rpartition("/")[2] for source in sources]


@pytest.mark.both_stores
async def test_a_hit_cites_its_file_place_and_headings(docs):
    await Knowledge().add("docs")
    [hit] = await Knowledge().search("hotels")
    assert (hit.name, hit.place, hit.headings) == ("docs/hr/travel.md", "line 5", ("Travel", "Hotels"))
    assert (hit.source, hit.text) == ((docs / "hr/travel.md").as_posix(), "A night may cost 12,000 yen.")
    assert hit.label.trust == "untrusted"
    assert [hit.text for hit in await Knowledge().search("見積")] == ["お見積もりの件は150万円です。"]
    assert await Knowledge().search('"zebra" OR (') == []


@pytest.mark.both_stores
async def test_only_what_changed_is_indexed_again(docs, topics):
    knowledge = Knowledge(embeddings=(model := topics()))
    await knowledge.add(docs)
    model.seen.clear()
    os.utime(docs / "hr/travel.md", (0, 0))
    before = (docs / "pets.txt").stat()
    (docs / "pets.txt").write_text("The office cat is called Tofu.\n", encoding="utf-8")
    os.utime(docs / "pets.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (docs / "営業.txt").unlink()
    report = await knowledge.add("./docs/", "docs/hr")
    assert [short(each) for each in (report.added, report.updated, report.unchanged, report.removed)] == [
        [],
        ["pets.txt"],
        ["travel.md"],
        ["営業.txt"],
    ]
    assert model.seen == ["The office cat is called Tofu."]
    assert await knowledge.search("Miso") == await knowledge.search("見積") == []


async def test_a_folder_drops_only_its_own_files(docs):
    (docs.parent / "docs-old").mkdir()
    for path in ("docs-old/a.txt", "docs/draft.txt"):
        (docs.parent / path).write_text("Some words.", encoding="utf-8")
    await Knowledge().add("docs-old", "docs/draft.txt")
    await Knowledge().add("docs")
    (docs / ".gitignore").write_text("draft.txt\npets.txt\n", encoding="utf-8")
    assert short((await Knowledge().add("docs")).removed) == ["pets.txt"]
    assert {"docs-old/a.txt", "draft.txt"} < set(await names(Knowledge()))


async def test_secrets_are_left_out_and_unreadable_files_are_named(docs):
    await Knowledge().add(docs)
    files = {".env": b"A=hunter2", "id_rsa": b"hunter2", "a.png": PNG, "b.pdf": b"%PDF-", "c.md": b" \n"}
    for name, content in (files | {"pets.txt": KEY.encode()}).items():
        (docs / name).write_bytes(content)
    report = await Knowledge().add(docs)
    assert dict(zip(short(report.skipped), report.skipped.values(), strict=True)) == {
        "a.png": "is a picture",
        "b.pdf": "is a broken PDF",
        "c.md": "has no text",
        "pets.txt": "holds a private key",
    }
    assert await names(Knowledge()) == ["docs/hr/travel.md", "docs/営業.txt"]
    with pytest.raises(NotAdded, match=r"\.env is hidden or may hold secrets") as caught:
        await Knowledge("other").add(docs / ".env", docs / "hr")
    assert short(caught.value.report.added) == ["travel.md"]


async def test_a_file_that_is_locked_for_now_stays_in_the_index(docs, monkeypatch):
    def locked(self, path, limit):
        raise Unreadable(path, "cannot be read: Permission denied")

    await Knowledge().add(docs)
    monkeypatch.setattr(Folder, "read", locked)
    report = await Knowledge().add(docs)
    assert (len(report.skipped), report.removed, len(await names(Knowledge()))) == (3, [], 3)


@posix
async def test_a_link_out_of_the_folder_is_not_followed(docs):
    (docs.parent / "outside.txt").write_text("hunter2", encoding="utf-8")
    (docs / "link.txt").symlink_to("../outside.txt")
    assert list((await Knowledge().add(docs)).skipped.values()) == ["leads outside the folder"]
    assert await Knowledge().search("hunter2") == []


@pytest.mark.parametrize(
    ("location", "said"),
    [
        ("dcos", "no file or folder dcos"),
        ("", "Name a file"),
        ("a\0", "not a valid"),
        ("ftp://x/a", "http://"),
    ],
)
async def test_a_wrong_name_changes_nothing(docs, location, said):
    with pytest.raises(UsageError, match=said):
        await Knowledge().add(docs, location)
    assert await Knowledge().list() == []


async def test_records_are_found_by_their_values(docs):
    records = [{"q": "返品できますか", "a": {"days": 1.50, "tags": ["shop\nrefund", None]}}, "\ud800 alone"]
    lines = [*map(json.dumps, records), "", '{"cut": "short', "[" * 5_000 + "]" * 5_000]
    (docs / "FAQ.JSONL").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    await Knowledge().add(docs)
    [hit] = await Knowledge().search("返品")
    assert hit.place.startswith("lines 1-")
    assert hit.text.split("\n")[:3] == [
        "q: 返品できますか; a: (days: 1.5; tags: shop refund, null)",
        "\ufffd alone",
        '{"cut": "short',
    ]


@pytest.mark.both_stores
async def test_filters_choose_documents_before_the_limit(docs):
    for number in range(12):
        (docs / f"{number}.txt").write_text("Hotel hotel hotel.", encoding="utf-8")
    knowledge = Knowledge()
    await knowledge.add(docs)
    assert short((await knowledge.add(docs / "hr", metadata={"year": 2026})).updated) == ["travel.md"]
    assert not (await knowledge.add(docs)).updated
    for choice in ({"under": "docs/hr"}, {"where": {"year": [2025, 2026]}}):
        [hit] = await knowledge.search("hotel", limit=1, **choice)
        assert (hit.name, hit.metadata) == ("docs/hr/travel.md", {"year": 2026})
    assert await knowledge.search("hotel", under="docs/h") == []
    with pytest.raises(UsageError, match="plain JSON"):
        await knowledge.add(docs, metadata={"when": object()})


@pytest.mark.both_stores
async def test_users_and_collections_are_kept_apart(docs):
    await Knowledge().add("docs/hr")
    await Knowledge(user="slack:U1").add("docs/pets.txt")
    assert [hit.user for hit in await Knowledge(user="slack:U1").search("cat")] == ["slack:U1"]
    assert [hit.user for hit in await Knowledge(user="slack:U1").search("hotel")] == [None]
    for other in (Knowledge(), Knowledge(user="slack:U2"), Knowledge("messages", user="slack:U1")):
        assert await other.search("cat", relevant_only=False) == []
        with pytest.raises(UsageError, match="is not among"):
            await other.remove("docs/pets.txt")
    with pytest.raises(UsageError, match="A user is a string"):
        Knowledge(user="")


@pytest.mark.both_stores
async def test_removing_leaves_no_trace_in_the_journal(docs, home, monkeypatch):
    await Knowledge().add(docs)
    with pytest.raises(UsageError, match="docs/h is not among"):
        await Knowledge().remove("docs/pets.txt", "docs/h")
    monkeypatch.chdir(home)  # from here, only the names that hits are cited by can match
    assert short(await Knowledge().remove("docs/pets.txt", "docs/hr/")) == ["travel.md", "pets.txt"]
    assert await names(Knowledge()) == ["docs/営業.txt"]
    stored = stored_bytes(home).lower()
    assert "150万円".encode() in stored
    assert b"miso" not in stored


async def test_two_files_of_one_name_are_cited_apart(docs):
    (docs / "travel.md").write_text("Words.", encoding="utf-8")
    await Knowledge().add("docs/hr/travel.md", "docs/travel.md")
    assert await names(Knowledge()) == ["travel.md", "docs/travel.md"]


async def test_a_name_that_two_folders_share_removes_nothing(docs):
    for parent in "ab":
        (docs / parent / "notes").mkdir(parents=True)
        (docs / parent / "notes" / f"{parent}.txt").write_text("Words.", encoding="utf-8")
        await Knowledge().add(docs / parent / "notes")
    with pytest.raises(UsageError, match="Give the whole path"):
        await Knowledge().remove("notes")


async def test_meaning_finds_what_words_do_not_and_a_new_model_starts_again(docs, topics):
    await Knowledge().add(docs)
    missed = await Knowledge().search("feline")
    assert (missed, "words alone" in missed.note) == ([], True)
    for model in (topics("one"), topics("two")):
        await Knowledge(embeddings=model).add(docs)
        assert len(model.seen) == 4
        found = await Knowledge(embeddings=model).search("feline")
        assert ([hit.name for hit in found], found.note) == (["docs/pets.txt"], "")


async def test_a_failed_endpoint_loses_no_document(docs, topics):
    knowledge = Knowledge(embeddings=(model := topics()))
    model.error = ModelError("It is down.")
    report = await knowledge.add(docs)
    assert (report.pending, "words alone" in report.note, "It is down." in report.note) == (4, True, True)
    assert await Knowledge().search("Miso")
    model.error = None
    assert (await knowledge.add(docs)).pending == 0


async def test_a_cancelled_add_goes_on_where_it_stopped(docs):
    def stop(what, done, total, unit):
        if done == 2:
            task.cancel()

    task = asyncio.create_task(Knowledge().add(docs, on_progress=stop))
    with pytest.raises(asyncio.CancelledError):
        await task
    report = await Knowledge().add(docs)
    assert (len(report.unchanged), len(report.added)) == (2, 1)


async def test_a_page_is_read_in_its_charset_and_known_again_without_its_password(site, home):
    page = "<meta charset=utf-8><title>規程</title><nav>menu</nav><h2>宿泊</h2><p>上限は一万円です。"
    site.pages["/rules"] = ("text/html; charset=euc-jp", page.encode("euc-jp"))
    await Knowledge().add(f"http://me:hunter2@{site.host}/rules#top", allow_private=[site.host])
    [hit] = await Knowledge().search("上限")
    assert (hit.name, hit.headings, hit.text) == (f"{site.url}/rules", ("規程", "宿泊"), "上限は一万円です。")
    assert "Authorization" in site.requests[0].headers
    assert not any(b"hunter2" in file.read_bytes() for file in home.glob("*") if file.is_file())
    assert (await Knowledge().add(f"{site.url}/rules", allow_private=[site.host])).unchanged
    site.pages.clear()
    with pytest.raises(NotAdded, match="answered 404"):
        await Knowledge().add(f"{site.url}/rules", allow_private=[site.host])
    assert await Knowledge().remove(site.url) == [f"{site.url}/rules"]


async def test_a_token_in_a_pages_url_is_sent_and_never_stored(site, home, monkeypatch):
    site.pages["/wiki"] = ("text/plain", b"The rota. You came with zqxjvk-token-one.")
    url, allowed = f"{site.url}/wiki?page=2&access_token=zqxjvk-token-one", [site.host]
    with monkeypatch.context() as earlier:  # as a store may have it
        earlier.setattr(ingestion, "without_named_credentials", str)
        await Knowledge().add(url, allow_private=allowed)
    [source] = (await Knowledge().add(url, allow_private=allowed)).added
    assert (
        "?page=2&access_token=REDACTED" in source
        and site.requests[-1].query["access_token"] == "zqxjvk-token-one"
    )
    assert [each.source for each in await Knowledge().list()] == [source] and b"zqxjvk" not in stored_bytes(
        home
    )
    await Knowledge().add(other := url.replace("one", "two"), allow_private=allowed)
    assert await Knowledge().remove(source) == [source] and await Knowledge().remove(other)


@pytest.mark.slow
async def test_a_long_page_is_indexed_to_its_end(site):
    lines = (f"## Part {n}\n\n{'Filler text. ' * 100}\n" for n in range(1_800))
    site.pages["/a.md"] = ("text/plain", "".join([*lines, "## End\n\nzebra"]).encode())
    await Knowledge().add(f"{site.url}/a.md", allow_private=[site.host])
    assert [hit.headings for hit in await Knowledge().search("zebra")] == [("End",)]


async def test_a_private_address_is_not_fetched_unless_allowed(site):
    with pytest.raises(NotAdded, match="loopback"):
        await Knowledge().add(site.url)
    assert site.requests == []


async def test_a_pdf_is_cited_by_page(data):
    await Knowledge().add(data / "docs" / "pdf" / "asvs-4.0.1-iot-ja.pdf")
    hit = (await Knowledge().search("セキュアエレメント"))[0]
    assert (hit.name, hit.place) == ("asvs-4.0.1-iot-ja.pdf", "page 2")
