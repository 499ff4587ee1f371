import asyncio
import codecs
import os
import random

import pytest

from kajitori import Agent, Files
from kajitori.core.errors import ToolError
from kajitori.sandbox import tree
from kajitori.testing import ScriptedModel, call
from kajitori.tools.workspace import Limits, Workspace
from tests.helpers import results

# 髙 and ≒ under the codes that Python would not choose.
ODD = b"\xfb\xfc\x87\x90"


@pytest.fixture
def write(tmp_path):
    return Workspace(tmp_path).acting_tools[0]


@pytest.fixture
def edit(tmp_path):
    return Workspace(tmp_path).acting_tools[1]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "cp932"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
async def test_edits_and_writes_keep_the_encoding_and_the_line_endings(
    tmp_path, write, edit, bom, encoding, newline
):
    def saved(text):
        return bom + text.replace("\n", newline).encode(encoding)

    file = tmp_path / "f.txt"
    file.write_bytes(saved("表示\na\nb\n終"))
    assert await edit("f.txt", "a\nb", "a\n追加\nc") == "Edited f.txt at line 2."
    assert file.read_bytes() == saved("表示\na\n追加\nc\n終")
    for _ in range(2):
        await write("f.txt", "新\r\n規\n")
        assert file.read_bytes() == saved("新\n規\n")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (ODD + b"\r\na" + ODD + b"b\r\n", "a髙≒b", "x髙≒y", ODD + b"\r\nx" + ODD + b"y\r\n"),
        (b"\x95\x5c \\ \x81\x60", "\\ 〜", "/ 〜", b"\x95\x5c / \x81\x60"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "A\nb\nc\nD", b"A\r\nb\nc\r\nD\n"),
        (b"a\r\nb\nc\r\n", "b", "b\nb2", b"a\r\nb\nb2\nc\r\n"),
        (b"caf\xe9\nold\n", "old", "new", b"caf\xe9\nnew\n"),
        (b"x a  \r\nb\t\r\nc \r\n", "a\nb\nc", "a\nB\nc", b"x a  \r\nB\r\nc \r\n"),
        (b"", "", "first", b"first"),
    ],
)
async def test_an_edit_leaves_every_other_byte_as_it_was(tmp_path, edit, before, old, new, after):
    (tmp_path / "f").write_bytes(before)
    await edit("f", old, new)
    assert (tmp_path / "f").read_bytes() == after


async def test_random_edits_change_the_text_as_asked_and_no_byte_around_it(tmp_path, edit):
    chance = random.Random(34)
    pieces = {b"a": "a", b"\r\n": "\n", b"\n": "\n", ODD: "髙≒", b"\x95\x5c": "表"}
    for _ in range(150):
        head, middle, tail = (chance.choices(list(pieces), k=chance.randrange(6)) for _ in range(3))
        old = f"<{''.join(map(pieces.get, middle))}>"
        new = "".join(chance.choices(["a", "\n", "髙", "<"], k=chance.randrange(6)))
        before, after = b"".join([ODD, *head]), b"".join(tail)
        (tmp_path / "f").write_bytes(b"".join([before, b"<", *middle, b">", after]))
        await edit("f", old, new)
        content = (tmp_path / "f").read_bytes()
        assert content.startswith(before) and content.endswith(after)
        assert content[len(before) : len(content) - len(after)].decode("cp932").replace("\r\n", "\n") == new


@pytest.mark.parametrize(
    ("path", "old", "new", "advice"),
    [
        ("calc.py", "return a-b", "x", "nearest lines:\n    return a - b$"),
        ("calc.py", "def add(a, b):\nreturn a - b", "x", r"def add\(a, b\):\n    return a - b$"),
        ("calc.py", "return", "x", "at lines 2, 5"),
        ("calc.py", "1: def add(a, b):\n2:     return a - b", "x", "line numbers"),
        ("calc.py", "     2\t    return a - b", "x", "line numbers"),
        ("calc.py", "[calc.py, lines 1-5]\ndef add", "x", "heading"),
        ("calc.py", "b):\\n    return a", "x", "real line breaks"),
        ("calc.py", "return a / b", "return a - b", "done already"),
        ("calc.py", "zzzz", "x", "Read the file"),
        ("calc.py", "", "x", "old is empty"),
        ("calc.py", "add", "add", "the same"),
        ("calc.py", "add", "🙂", "Shift_JIS, which cannot hold 🙂"),
        ("src/calc.py", "add", "x", "Did you mean calc.py"),
        ("other.py", "", "x", "use write_file"),
        ("blob", "a", "b", "not a text file"),
        (".env", "A", "b", "secrets"),
        ("calc.py/x", "a", "b", "Not a directory"),
    ],
)
async def test_a_failed_edit_says_how_to_fix_it_and_changes_nothing(tmp_path, edit, path, old, new, advice):
    content = "def add(a, b):\n    return a - b\n\ndef 零():\n    return 0\n".encode("cp932")
    for name, saved in (("calc.py", content), ("blob", b"a\0"), (".env", b"A=1")):
        (tmp_path / name).write_bytes(saved)
    with pytest.raises(ToolError, match=advice):
        await edit(path, old, new)
    assert (tmp_path / "calc.py").read_bytes() == content


async def test_a_write_keeps_the_mode_and_spares_a_hard_links_twin(tmp_path, write):
    (tmp_path / "run.sh").write_bytes(b"old")
    (tmp_path / "run.sh").chmod(0o751)
    os.link(tmp_path / "run.sh", tmp_path / "twin")
    await write("run.sh", "new")
    await write("new/深い/a.txt", "x")
    assert (tmp_path / "run.sh").stat().st_mode & 0o777 == 0o751 and (
        tmp_path / "twin"
    ).read_bytes() == b"old"
    assert sorted(os.listdir(tmp_path)) == ["new", "run.sh", "twin"]


async def test_the_tools_keep_to_the_scope_without_the_gate(tmp_path):
    for folder in ("src/raw", "docs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "src/raw/a").write_bytes(b"private")
    (tmp_path / "src/out").symlink_to("../docs")
    os.mkfifo(tmp_path / "src/pipe")
    write, edit, _ = Workspace(tmp_path, allowed=["src/"], withheld=["src/raw"]).acting_tools
    for path in ("a", "../a", "src/out/a", "src/.git/config", "src/raw/a", "src/pipe", "src", "src/new/", ""):
        for attempt in (write(path, "x"), edit(path, "privat e", "x")):
            with pytest.raises(ToolError) as caught:
                await attempt
            assert "private" not in str(caught.value)
    with pytest.raises(ToolError, match="10 MB"):
        await write("src/big", "x" * 10_000_001)
    with pytest.raises(OSError, match=r"directory|links"):  # as if swapped in after the check
        tree.replace(tmp_path, "src/out/a", b"x")
    assert not os.listdir(tmp_path / "docs")


async def test_edits_made_at_once_all_land(tmp_path, edit):
    (tmp_path / "f").write_bytes(b"a b c d e")
    await asyncio.gather(*(edit("f", letter, letter.upper()) for letter in "abcde"))
    assert (tmp_path / "f").read_bytes() == b"A B C D E"


async def test_the_gate_is_told_the_real_path_and_any_doubt(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("real")
    monkeypatch.setenv("PATH", str(tmp_path))
    write, edit, shell = Workspace(tmp_path, confined=False).acting_tools
    assert (await write.reach({"path": "link"})).files == (tmp_path / "real",)
    assert (await edit.reach({"path": "../x"})).files == (tmp_path.parent / "x",)
    reach = await shell.reach({"command": "ls"})
    assert reach.folder == tmp_path and "KAJITORI_CONFINED" in reach.doubt


@pytest.mark.slow
async def test_an_agent_hears_what_was_undone_and_goes_on_after_a_timeout(tmp_path):
    model = ScriptedModel(
        call("write_file", path="a.py", content="print(1)\n"),
        call("shell", command="cat a.py; touch stray; sleep 600"),
        "Done.",
    )
    workspace = Workspace(tmp_path, allowed=["*.py"], confined=True, limits=Limits(seconds=1))
    run = await Agent(model=model, use=[workspace]).run("Go.")
    assert run.status == "completed"
    told = results(model.requests[-1])[-1].text
    assert "time limit of 1 s" in told and "(*.py): stray" in told and "print(1)" in told
    assert workspace.acting_tools[2].label.trust == "untrusted"


async def test_an_index_built_earlier_does_not_give_away_a_withheld_file(tmp_path):
    (tmp_path / "call.txt").write_bytes(b"The refund code is 7391.")

    async def seen(**options):
        model = ScriptedModel(call("search_files", query="refund code"), call("list_files"), "Done.")
        await Agent(model=model, use=[Files(tmp_path, **options)]).run("Go.")
        return "".join(result.text for result in results(model.requests[-1]))

    assert "7391" in await seen()
    shown = await seen(withheld=["*.txt"])
    assert "7391" not in shown and "call.txt" not in shown
