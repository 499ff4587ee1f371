import contextlib
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kajitori.core.errors import ToolError
from kajitori.sandbox.paths import Folder
from kajitori.search import discovery, index_files
from kajitori.search import folder as folder_module
from kajitori.search.folder import FolderIndex

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links, names and permissions")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
        os.utime(root / name, (1e9, 1e9))


def search(root, query="apple", **options):
    return FolderIndex(Folder(root, **options)).search(query, 500)


def found(root, query="apple", **options):
    return sorted(hit.source for hit in search(root, query, **options).found.hits)


def test_only_changed_files_are_indexed_again(tmp_path):
    write(tmp_path, {"same.md": "apple one", "edited.md": "apple two", "deleted.md": "apple three"})
    before = {hit.source: hit.id for hit in search(tmp_path).found.hits}
    (tmp_path / "deleted.md").unlink()
    write(tmp_path, {"edited.md": "apple and pear", "added.md": "apple four"})
    after = {hit.source: hit.id for hit in search(tmp_path).found.hits}
    assert sorted(after) == ["added.md", "edited.md", "same.md"]
    assert after["same.md"] == before["same.md"]
    assert (found(tmp_path, "pear"), found(tmp_path, "two three")) == (["edited.md"], [])


def test_an_edit_within_one_tick_of_a_coarse_clock_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(index_files, "stamp", lambda status: "the same")
    monkeypatch.setattr(folder_module, "_SETTLING_NS", 3600 * 10**9)
    for word in ("apple", "melon"):
        (tmp_path / "a.md").write_text(word, encoding="utf-8")
        assert found(tmp_path, word) == ["a.md"]


def test_dependencies_and_ignored_and_hidden_files_are_not_indexed(tmp_path):
    left_out = [
        "node_modules/a.js",
        "env/a.py",
        "build/a.txt",
        "a.log",
        "sub/draft.md",
        ".notes/a.md",
        "a.env",
    ]
    kept = ["a.md", "draft.md", "sub/keep.log", "vendor/contract.md"]
    write(tmp_path, dict.fromkeys(left_out + kept, "apple"))
    write(tmp_path, {"env/pyvenv.cfg": "", ".gitignore": "build/\r\n*.log\r\n!\n[z-a]\nbad\\\n"})
    write(tmp_path, {"sub/.gitignore": "/draft.md\n!keep.log"})
    assert found(tmp_path, hidden=True) == sorted([*kept, ".notes/a.md", "a.env"])
    assert found(tmp_path) == kept


def test_a_file_that_cannot_be_read_is_reported_every_time_and_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(discovery, "MAX_DEPTH", 2)
    write(tmp_path, {"a.md": "apple", "bad.pdf": "%PDF-", "big.md": "apple " * 20, "1/2/3/a.md": "apple"})
    for _ in range(2):
        result = search(tmp_path)
        assert [hit.source for hit in result.found.hits] == ["a.md"]
        assert sorted(result.skipped) == ["1/2/3/", "bad.pdf", "big.md"]
        assert result.searched == 1


@posix
def test_links_and_pipes_neither_leak_nor_hang(tmp_path):
    write(tmp_path, {"in/a.md": "apple", "out/b.md": "apple"})
    root = tmp_path / "in"
    (root / "out").symlink_to("../out")
    (root / "self").symlink_to(".")
    (root / "two\nlines.md").write_text("apple", encoding="utf-8")
    os.mkfifo(root / "pipe")
    assert found(root) == ["a.md"]
    assert sorted(search(root).skipped) == ["out", "pipe", "two\ufffdlines.md"]


def test_too_many_files_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_FILES", 3)
    write(tmp_path, {f"{number}.md": "apple" for number in range(4)})
    with pytest.raises(ToolError, match="too many to search"):
        search(tmp_path)


def test_indexing_that_runs_out_of_time_says_so_and_goes_on_at_the_next_search(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "INDEXING_SECONDS", -1)
    monkeypatch.setattr(folder_module, "_BATCH_BYTES", 1)
    write(tmp_path, {f"{number}.md": "apple" for number in range(3)})
    results = [search(tmp_path) for _ in range(3)]
    assert [(len(result.found.hits), result.waiting) for result in results] == [(1, 2), (2, 1), (3, 0)]


@pytest.mark.parametrize(
    "damage", ["overwritten", "cut", "PRAGMA user_version = 999", "DROP TABLE search_words"]
)
def test_an_index_that_is_damaged_or_of_another_version_is_rebuilt(tmp_path, cache, damage):
    write(tmp_path, {"a.md": "apple"})
    search(tmp_path)
    [file] = cache.rglob("*.sqlite")
    if damage in ("overwritten", "cut"):
        file.write_bytes(b"junk" * 5000 if damage == "overwritten" else file.read_bytes()[:5000])
    else:
        with contextlib.closing(sqlite3.connect(file)) as db:
            db.execute(damage)
    assert found(tmp_path) == ["a.md"]
    with contextlib.closing(sqlite3.connect(file)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (index_files.FORMAT,)
        assert db.execute("SELECT count(*) FROM search_terms").fetchone() == (1,)


def test_search_works_when_the_cache_cannot_be_written(tmp_path, cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("KAJITORI_CACHE", str(cache / "file"))
    write(tmp_path, {"a.md": "apple"})
    assert found(tmp_path) == ["a.md"]


def test_a_cache_inside_the_folder_is_not_indexed(tmp_path, monkeypatch):
    monkeypatch.setenv("KAJITORI_CACHE", str(tmp_path / "cache"))
    write(tmp_path, {"a.md": "apple"})
    assert (found(tmp_path), search(tmp_path).skipped) == (["a.md"], {})


@posix
def test_only_its_owner_can_read_the_index(tmp_path, cache):
    search(tmp_path)
    [file] = cache.rglob("*.sqlite")
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_threads_and_processes_may_build_one_index_at_once(tmp_path, cache):
    write(tmp_path, {f"{number}.md": f"apple {number}" for number in range(200)})
    code = (
        "import sys; from kajitori.sandbox.paths import Folder; from kajitori.search.folder import FolderIndex;"
        "print(len(FolderIndex(Folder(sys.argv[1])).search('apple', 500).found.hits))"
    )
    jobs = [lambda: int(subprocess.check_output([sys.executable, "-c", code, tmp_path]))] * 3
    jobs += [lambda: len(found(tmp_path))] * 4
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(lambda job: job(), jobs)) == [200] * len(jobs)
    with contextlib.closing(sqlite3.connect(next(cache.rglob("*.sqlite")))) as db:
        assert db.execute("SELECT count(*) FROM search_terms").fetchone() == (200,)
