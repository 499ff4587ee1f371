import os
import random
import shutil
import subprocess
import sys

import pytest

from kajitori.core.errors import UsageError
from kajitori.tools.workspace import Change, Workspace, forget
from tests.tools.workspace.kit import fill


def state(folder):
    return {
        path.relative_to(folder): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), is_program(path))
        for path in folder.rglob("*")
        if not path.is_dir()
    }


def is_program(path):
    return bool(path.stat().st_mode & 0o100)


def applied(diff, folder):
    done = subprocess.run(["git", "apply"], cwd=folder, input=diff.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return state(folder)


async def test_changes_are_sorted_into_scope_scratch_and_outside_across_processes(tmp_path, home):
    fill(tmp_path, dict.fromkeys(["src/a", "src/b", "src/same", "README", "LICENSE"], b"old\n"))
    code = "import asyncio; from kajitori.tools.workspace import *; "
    code += "asyncio.run(Workspace(allowed=['src/']).remember('k'))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    new = [
        "src/a",
        "src/c",
        "README",
        "dist/x",
        "src/__pycache__/a.pyc",
        "src/.env",
        "src/node_modules/p/i.js",
    ]
    fill(tmp_path, dict.fromkeys(new, b"new\n") | dict.fromkeys(["src/same", "LICENSE"], b"old\n"))
    (tmp_path / "src/b").unlink()
    workspace = Workspace(tmp_path, allowed=["src/"], scratch=["dist/"])
    await workspace.remember("k")
    changes = await workspace.changes("k")
    assert changes.left_out == ["src/.env", "src/node_modules/p/i.js"] and ".env" not in changes.diff
    assert [change for change in changes.files if change.path not in changes.left_out] == [
        *(Change("src/a", "modified"), Change("src/b", "deleted"), Change("src/c", "added"))
    ]
    assert changes.outside == ["README"] and "-old\n+new\n" in changes.diff
    for _ in range(2):
        forget("k")
    assert not list(home.rglob("*.db"))
    with pytest.raises(UsageError, match="remember"):
        await workspace.changes("k")


async def test_git_applies_the_diff_of_every_kind_of_file(tmp_path):
    root, copy = tmp_path / "root", tmp_path / "copy"
    pairs = {
        "crlf": (b"a\r\nb\r\n", b"a\r\nc\r\n"),
        "no newline": (b"a\x0cb", b"a\x0cb\nc"),
        "資料/表.txt": ("旧\r\n".encode("cp932"), "新\r\n".encode("cp932")),
        "utf16": ("a\n".encode("utf-16"), "b\n".encode("utf-16")),
        'q"\t.bin': (b"\0", random.Random(0).randbytes(500)),
        "emptied": (b"a\n", b""),
        "long": (b"1\n2\n" * 6000, b"3\n" + b"1\n2\n" * 5000 + b"4\n"),
    }
    fill(
        root,
        {name: old for name, (old, _) in pairs.items()} | {"gone": b"\xff\0", "mode": b"x", "kind": b"x"},
    )
    shutil.copytree(root, copy)
    await Workspace(root).remember("k")
    fill(root, {name: new for name, (_, new) in pairs.items()} | {"empty": b"", "new.bin": b"\0\1"})
    (root / "mode").chmod(0o755)
    (root / "gone").unlink()
    (root / "kind").unlink()
    (root / "kind").symlink_to("crlf")
    diff = (await Workspace(root).changes("k")).diff
    assert applied(diff, copy) == state(root) and "# +新" in diff


async def test_git_applies_the_diff_of_random_edits(tmp_path):
    chance = random.Random(5)
    root, copy = tmp_path / "root", tmp_path / "copy"
    files = {f"f{n}": chance.choices([b"a\n", b"b\n", b"c\r\n", b"\n", b"d"], k=n % 60) for n in range(300)}
    fill(root, {name: b"".join(lines) for name, lines in files.items()})
    shutil.copytree(root, copy)
    await Workspace(root).remember("k")
    for lines in files.values():
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(lines) + 1)
            lines[at : at + chance.randrange(3)] = chance.choices([b"a\n", b"x\n"], k=chance.randrange(3))
    fill(root, {name: b"".join(lines) for name, lines in files.items()})
    assert applied((await Workspace(root).changes("k")).diff, copy) == state(root)


async def test_the_record_holds_no_package_secret_or_withheld_text(tmp_path, home):
    fill(tmp_path, dict.fromkeys([".venv/lib/a.py", ".env", "raw/a"], b"not-copied") | {"a": b"is-copied"})
    await Workspace(tmp_path, withheld=["raw/"]).remember("k")
    (stored,) = (path.read_bytes() for path in home.rglob("copies.db"))
    assert b"is-copied" in stored and b"not-copied" not in stored
