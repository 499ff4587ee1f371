"""The manual is true: its code runs, its links lead somewhere, and so do the examples."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kajitori
from kajitori.testing import call

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TUTORIAL = ROOT / "docs" / "tutorial.md"  # whose blocks are several files, which test_tutorial.py runs


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))


@pytest.fixture(autouse=True)
def default_model(monkeypatch):
    monkeypatch.setenv("KAJITORI_MODEL", "openai/scripted")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, serve, tmp_path):
    serve(call("order_status", order_id="1042"), "It has shipped.")
    script = tmp_path / "page.py"
    script.write_text(code_of(page), encoding="utf-8")
    python(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.quick
def test_the_crash_example_pays_once():
    printed = python("examples/crash.py")
    assert "paused" in printed and "Payments made: 1" in printed


def test_the_lost_reply_example_does_nothing_twice():
    assert python("examples/lost_reply.py").splitlines()[-1] == "receipt for A-1: 1 charge, 2 mails"


def test_the_files_example_gives_a_typed_answer(serve, tmp_path):
    shutil.copy(ROOT / "docs" / "agents.md", tmp_path)
    server = serve(
        call("search_files", query="default budget"), call("final_answer", answer="50", found=True)
    )
    answer, read = python("examples/ask_files.py", tmp_path, "How many steps?").splitlines()
    assert answer == "50" and "agents.md" in read
    assert b"steps=50" in server.bodies[1]


def test_every_public_name_can_be_imported():
    assert all(getattr(kajitori, name) for name in kajitori.__all__)


def test_the_long_run_example_finds_its_fact():
    assert "7391" in python("examples/long_run.py")


def test_the_memory_example_is_shown_the_other_thread(serve):
    server = serve("承知しました。", "150万円です。")
    python("examples/remember.py")
    assert "150万円".encode() in server.bodies[1]
