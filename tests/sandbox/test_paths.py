import os
import sys

import pytest

from kajitori.core.errors import UsageError
from kajitori.sandbox.paths import Folder, Missing, Unreadable, is_windows_alias

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links, pipes and names")


@pytest.fixture
def root(tmp_path):
    for name, text in {"in/a.txt": "a", "in/sub/b.txt": "b", "in-law/c.txt": "c", "out.txt": "out"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / "in"


def refusal(root, path):
    with pytest.raises(Unreadable) as caught:
        Folder(root).read(str(path), 1000)
    return caught.value.cause


@pytest.mark.parametrize("path", ["sub/b.txt", "./sub//b.txt", "sub\\b.txt", "sub/../sub/b.txt"])
def test_any_spelling_of_a_path_inside_is_read(root, path):
    assert Folder(root).read(path, 10) == b"b"
    assert Folder(root).locate(path).path == "sub/b.txt"


def test_an_absolute_path_is_read_only_inside_the_folder(root):
    assert Folder(root).read(str(root.resolve() / "a.txt"), 10) == b"a"
    assert "outside" in refusal(root, root.parent / "out.txt")
    assert "outside" in refusal(root, root.parent / "in-law" / "c.txt")


@pytest.mark.parametrize(
    "path", ["../out.txt", "sub/../../out.txt", "..\\out.txt", "../absent.txt", "..", "C:\\a.txt", "C:a.txt"]
)
def test_a_path_that_climbs_out_or_names_a_drive_is_refused(root, path):
    assert refusal(root, path) == "is outside the folder"


@pytest.mark.parametrize("path", ["a.txt\x00.md", "a\ud800", "a\nb", "a/" * 5000])
def test_a_malformed_path_is_refused_in_words_that_can_be_stored(root, path):
    with pytest.raises(Unreadable, match="not a valid path") as caught:
        Folder(root).read(path, 10)
    assert len(str(caught.value).encode()) < 300


@posix
def test_links_that_lead_out_are_refused_and_listed_as_such(root):
    (root / "file").symlink_to("../out.txt")
    (root / "folder").symlink_to("../in-law")
    (root / "dangling").symlink_to("../absent")
    for path in ("file", "folder/c.txt", "folder/../out.txt", "dangling"):
        assert refusal(root, path) == "leads outside the folder"
    with pytest.raises(Unreadable, match="outside"):
        Folder(root).entries("folder")
    assert [entry.path for entry in Folder(root).entries() if entry.problem] == ["dangling", "file", "folder"]


@posix
def test_links_that_stay_inside_work_and_so_does_a_link_to_the_root(root):
    (root / "file").symlink_to("sub/b.txt")
    (root / "folder").symlink_to(root / "sub")
    (root.parent / "door").symlink_to(root)
    folder = Folder(root.parent / "door")
    assert folder.read("file", 10) == folder.read("folder/b.txt", 10) == b"b"


@posix
def test_a_loop_of_links_is_named_and_hides_no_link_after_it(root):
    (root / "loop").symlink_to("loop")
    (root / "exit").symlink_to("../out.txt")
    assert refusal(root, "loop") == "is a loop of links"
    assert refusal(root, "loop/../exit") in ("is a loop of links", "leads outside the folder")


@posix
def test_a_link_swapped_in_after_the_check_is_not_followed(root, monkeypatch):
    folder = Folder(root)
    checked = folder.locate("sub/b.txt")
    (root / "sub").rename(root.parent / "moved")
    (root / "sub").symlink_to("../moved")
    monkeypatch.setattr(folder, "locate", lambda path: checked)
    with pytest.raises(Unreadable):
        folder.read("sub/b.txt", 10)


@posix
def test_a_pipe_is_refused_without_waiting_for_a_writer(root):
    os.mkfifo(root / "pipe")
    assert "pipe" in refusal(root, "pipe")


@pytest.mark.parametrize("name", [".env", "prod.env", ".git/config", "id_rsa", "tls.KEY", "secrets.yaml.bak"])
def test_hidden_files_and_secrets_are_neither_listed_nor_read_unless_asked_for(root, name):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(b"x")
    assert "hidden" in refusal(root, name)
    assert [entry.path for entry in Folder(root).entries()] == ["a.txt", "sub"]
    assert Folder(root, hidden=True).read(name, 10) == b"x"


@posix
def test_a_link_does_not_expose_a_hidden_file(root):
    (root / ".env").write_bytes(b"x")
    (root / "notes.txt").symlink_to(".env")
    assert "hidden" in refusal(root, "notes.txt")


def test_a_private_key_is_known_by_its_content_but_a_mention_of_one_is_read(root):
    opening = b"-----BEGIN " + b"PRIVATE KEY-----"
    (root / "deploy").write_bytes(opening + b"\n" + b"A" * 64)
    (root / "Secrets_Management.md").write_bytes(b"A key begins " + opening)
    assert refusal(root, "deploy") == "holds a private key"
    assert Folder(root).read("Secrets_Management.md", 100).startswith(b"A key")


def test_a_file_over_the_limit_is_refused(root):
    (root / "big").write_bytes(b"x" * 1001)
    assert "over the limit" in refusal(root, "big")


def test_a_missing_file_is_reported_without_the_place_of_the_folder(root):
    with pytest.raises(Missing, match=r"^a\.txt/x does not exist\.$"):
        Folder(root).read("a.txt/x", 10)


def test_the_root_must_be_a_folder(root):
    for path, message in ((root / "absent", "no folder"), (root / "a.txt", "not a folder"), ("", "empty")):
        with pytest.raises(UsageError, match=message):
            Folder(path)


def test_names_that_windows_takes_for_something_else_are_known():
    assert all(map(is_windows_alias, ["CON", "nul.txt", "COM1", "a.txt:stream", "a.pem.", "a.pem "]))
    assert not any(map(is_windows_alias, ["console.md", "..", "a.txt"]))
