import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kajitori import runs
from kajitori.runtime.sync import wait_for
from tests.apps.research.team import QUESTION, SENCHA, answer, job_of, teas, text_of
from tests.helpers import cli
from tests.web.sites import KEY, Site, engine, html

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def server(serve, monkeypatch):
    monkeypatch.setenv("KAJITORI_MODEL", "openai/scripted")
    return serve(lambda body: answer(text_of(body)))


def test_a_report_is_written_shown_again_and_followed_up(server, tmp_path, tmp_path_factory, monkeypatch):
    with Site() as searcher:
        monkeypatch.setenv("SEARXNG_URL", searcher.url)
        done = cli("research", QUESTION, "--dir", teas(tmp_path), "--json", "--lang", "ja")
    assert not searcher.requests and "--web" in done.err
    run = json.loads(done.out)
    assert (run["name"], run["status"], run["usage"]["steps"]) == ("research", "completed", 6)
    assert "searched the folder (1 found): sencha" in done.err and "cost" in done.err

    page = tmp_path_factory.mktemp("out") / "report.html"
    cli("research", "--show", run["id"][:6], "-o", page)
    assert SENCHA in (text := page.read_text(encoding="utf-8")) and "<h2>結論</h2>" in text
    assert len(server.requests) == 6

    later = cli("research", "And why?", "--follow-up", run["id"]).out
    assert "`sencha.md`" in later and f"{QUESTION} (`{run['id']}`)" in later


def test_a_killed_run_resumes_with_no_finished_call_or_fetch_repeated(serve, monkeypatch):
    reviewing, killed = threading.Event(), threading.Event()

    def script(body):
        if job_of(text := text_of(body)) == "review":
            reviewing.set()
            killed.wait(60)
        return answer(text)

    server = serve(script)
    with Site({"/sencha": html(SENCHA)}) as site:
        site.routes["/search"] = engine(lambda query: [f"{site.url}/sencha"])
        monkeypatch.setenv("SEARXNG_URL", f"http://me:hunter2@{site.host}")
        arguments = ["research", QUESTION, "--model", "openai/m", "--allow-private", site.host]
        with subprocess.Popen(
            [sys.executable, "-m", "kajitori", *arguments], stderr=subprocess.DEVNULL
        ) as process:
            assert reviewing.wait(90)
            process.kill()
        killed.set()
        requests = len(site.requests)
        (run,) = wait_for(runs.recent())
        resumed = cli("runs", "resume", run.id)
        assert len(site.requests) == requests
    assert [job_of(text_of(body)) for body in server.requests] == [
        "plan",
        "read",
        "review",
        "review",
        "write",
    ]
    assert f"> {SENCHA}" in resumed.out and resumed.out == cli("research", "--show", run.id).out
    assert cli("runs", "resume", run.id).out == resumed.out
    assert site.requests[0].headers["Authorization"].startswith("Basic ")
    assert b"hunter2" not in wait_for(runs.export(run.id))


def test_a_refused_key_gives_a_report_that_says_so_and_exit_code_1(server):
    with Site({"/search": engine(lambda query: [])}) as site:
        env = {"TAVILY_API_KEY": KEY + "-old", "TAVILY_BASE_URL": site.url}
        done = cli("research", QUESTION, "-q", env=env, expect=1)
    assert "Nothing was found" in done.out and "Check TAVILY_API_KEY" in done.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["Tea?"], ["--dir", "--url", "--searxng", "TAVILY_API_KEY"]),
        (["Tea?", "--dir", "no-such-folder"], ["no-such-folder"]),
        (["Tea?", "--dir", ".", "--depth", "9"], ["0 to 5"]),
    ],
)
def test_bad_usage_is_refused_before_a_run_starts(server, arguments, said):
    done = cli("research", *arguments, expect=2)
    assert all(words in done.err for words in said) and not wait_for(runs.recent())


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_example_runs(server, tmp_path):
    assert SENCHA in python("examples/research.py", QUESTION, teas(tmp_path))


def test_the_benchmark_tells_right_answers_from_wrong(server, tmp_path):
    (tmp_path / "docs").mkdir()
    teas(tmp_path / "docs")
    cases = [
        {"question": QUESTION, "answer_any": [each], "file": "sencha.md"} for each in ("70 degrees", "milk")
    ]
    (tmp_path / "docs-questions.jsonl").write_text("\n".join(map(json.dumps, cases)), encoding="utf-8")
    figures = json.loads(python("-m", "benchmarks.research", "--data", tmp_path, "--json"))
    assert (figures["questions"], figures["citations_valid"], figures["answer_in_report"]) == (2, 1.0, 0.5)
