"""`kajitori logs`, as a user runs it."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from selectolax.lexbor import LexborHTMLParser

from kajitori.terminal.console import width
from tests.apps.logs.making import cached, reply, result, said, use, write
from tests.helpers import cli

ROOT = Path(__file__).resolve().parents[2]
HOSTILE = "<script>alert(1)</script>\x1b[2J\n"


@pytest.fixture(autouse=True)
def user_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("user")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return folder


@pytest.fixture
def odd_logs(tmp_path):
    rows = [
        said("my secret plan"),
        reply("a", content=[use("t", HOSTILE * 9)]),
        result("t", "my secret plan"),
    ]
    write(tmp_path / ("=請求書の処理" * 9) / "s.jsonl", *rows, "damaged")
    write(
        tmp_path / "-src/s.jsonl", reply("b", 10**9, model=HOSTILE, usage=cached(10**11), sessionId="12e45")
    )
    return tmp_path


def test_the_usual_folders_are_read_unless_others_are_named(user_folder, tmp_path):
    assert "CLAUDE_CONFIG_DIR" in cli("logs", expect=2).err
    for output, folder in enumerate([user_folder / ".claude", user_folder / ".config/claude"], 1):
        write(folder / "projects/p/s.jsonl", reply(f"m{output}", output))
    for name in "ab":
        write(tmp_path / name / "projects/p/s.jsonl", reply(name, 100))
    assert json.loads(cli("logs", "--json").out)["totals"]["output_tokens"] == 3
    chosen = {"CLAUDE_CONFIG_DIR": f"{tmp_path / 'a'}, {tmp_path / 'b'}"}
    assert json.loads(cli("logs", "--json", env=chosen).out)["totals"]["output_tokens"] == 200


@pytest.mark.parametrize(
    ("zone", "flags", "day"),
    [("Asia/Tokyo", [], "02"), ("JST-9", [], "02"), ("Asia/Tokyo", ["--timezone", "UTC"], "01")],
)
def test_usage_lands_on_the_machines_day(tmp_path, zone, flags, day):
    write(tmp_path / "s.jsonl", reply("m", timestamp="2026-01-01T16:00Z"))
    done = cli("logs", tmp_path, "--json", *flags, env={"TZ": zone})
    assert [row["id"] for row in json.loads(done.out)["by_day"]] == [f"2026-01-{day}"]


@pytest.mark.parametrize(("language", "unknown"), [("en", "unknown"), ("ja", "不明")])
def test_tables_fit_and_stay_text(odd_logs, language, unknown):
    done = cli("logs", odd_logs, "--lang", language)
    assert max(map(width, done.out.split("\n"))) <= 100
    assert unknown in done.out and "\x1b" not in done.out and "secret" not in done.out
    assert "s.jsonl:4" in done.err


def test_csv_opens_in_a_spreadsheet_as_text(odd_logs):
    out = cli("logs", odd_logs, "--csv").stdout
    assert out.startswith(b"\xef\xbb\xbf") and out.count(b"\r\n") == 3
    rows = list(csv.DictReader(io.StringIO(out.decode("utf-8-sig"))))
    assert [(row["project"][:4], row["session"]) for row in rows] == [("'-sr", "'12e45"), ("'=請求", "s1")]
    assert [row["cost_usd"] for row in rows] == ["", "0.000165"]
    assert cli("logs", odd_logs, "--csv", "--by", "day").out.count("\n") == 2


def test_the_page_is_one_file_with_charts_that_ends_in_advice(odd_logs):
    cli("logs", odd_logs, "--html", odd_logs / "a.html", "-o", odd_logs / "b.html", "--lang", "ja")
    text = (odd_logs / "a.html").read_text(encoding="utf-8")
    assert text == (odd_logs / "b.html").read_text(encoding="utf-8")
    page = LexborHTMLParser(text)
    assert not page.css("script, [src], [href]") and "secret" not in text
    assert len(page.css("svg")) == 6 and page.css("svg rect") and page.css("svg polyline")
    assert page.css("h2")[-1].text() == "改善のヒント" and "価格が不明" in page.css("li")[0].text()


def test_a_range_with_no_calls_says_so(odd_logs):
    assert (
        "No model calls" in cli("logs", odd_logs, "--since", "2030-01-01", "--html", odd_logs / "a.html").out
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nowhere"], "Cannot read nowhere"),
        (["--csv", "--json"], "Leave one out"),
        (["--html", "s.jsonl"], "log's name"),
    ],
)
def test_bad_usage_is_explained(tmp_path, flags, message):
    assert message in cli("logs", *flags, cwd=tmp_path, expect=2).err


def test_the_example_prints_the_dearest_project(tmp_path):
    write(tmp_path / "cheap/s.jsonl", reply("a", 1))
    write(tmp_path / "dear/s.jsonl", reply("b", 100_000))
    done = subprocess.run(
        [sys.executable, ROOT / "examples/logs.py", tmp_path], capture_output=True, check=True
    )
    assert done.stdout.split()[:2] == [b"dear", b"$1.50"]


def test_a_zone_and_a_project_may_start_with_a_dash(tmp_path):
    write(tmp_path / "-home-me-app/s1.jsonl", reply("a", 7))
    write(tmp_path / "-home-me-other/s2.jsonl", reply("b", sessionId="s2"))
    done = cli("logs", tmp_path, "--timezone", "-11:00", "--project", "-home-me-app", "--json")
    assert [(row["id"], row["output_tokens"]) for row in json.loads(done.out)["by_day"]] == [
        ("2025-12-31", 7)
    ]
