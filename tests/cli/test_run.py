import json
import os
import re
import signal
import subprocess
import sys

import pytest

from kajitori.models import local
from kajitori.testing import call, faults
from tests.helpers import PNG, cli, until_sync

MODEL = ("--model", "openai/m")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    folder = tmp_path / "notes"
    folder.mkdir()
    (folder / "office.md").write_text(
        "# Office\n\nThe door code of the bicycle shed is 4817.\n", encoding="utf-8"
    )
    (folder / "lunch.md").write_text("# Lunch\n\nThe canteen serves curry on Fridays.\n", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.mark.quick
def test_the_answer_goes_to_stdout_with_its_source_and_progress_to_stderr(serve, notes, tmp_path):
    serve(call("search_files", query="bicycle shed"), "The door code of the bicycle shed is 4817.")
    done = cli(
        "run", "What is the shed's code?", "--dir", notes, *MODEL, env={"KAJITORI_CACHE": str(tmp_path)}
    )
    assert done.out.startswith("The door code") and "office.md" in done.out and "search_files" not in done.out
    assert 'search_files(query="bicycle shed")' in done.err and "completed: 2 steps, 1 tool call" in done.err


@pytest.mark.local_model
@pytest.mark.timeout(600)
@pytest.mark.skipif(not local.is_ready(), reason="the local model is fetched by the first `kajitori run`")
def test_the_real_model_answers_from_files_and_names_the_source(notes):
    done = cli("run", "What is the code for the bicycle shed?", "--dir", notes)
    assert "4817" in done.out and "office.md" in done.out and "search_files" in done.err


@pytest.mark.local_model
@pytest.mark.timeout(600)
@pytest.mark.skipif(not local.is_ready(), reason="the local model is fetched by the first `kajitori run`")
def test_the_real_model_chooses_a_tool_and_answers_from_its_result(tmp_path):
    cli("init", cwd=tmp_path)
    done = cli("run", "Where is order 1042?", "--agent", "agent.py:agent", "--json", cwd=tmp_path)
    run = json.loads(done.out)
    assert 'order_status(order_id="1042")' in done.err and "Thursday" in run["output"]
    assert run["usage"]["cache_read_tokens"] > 0


@pytest.mark.quick
def test_json_has_the_promised_fields(serve):
    serve("答え")
    run = json.loads(cli("run", "hi", "--json", *MODEL).out)
    assert {"id", "name", "status", "output", "usage"} <= run.keys()
    assert (run["status"], run["output"], run["usage"]["usd"]) == ("completed", "答え", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
def test_piped_text_is_added_to_the_task(serve, encoding):
    server = serve("ok")
    cli("run", "Summarise.", *MODEL, stdin="見積\r\n150万円\r\n".encode(encoding))
    assert re.fullmatch("Summarise.\n\n+見積\n150万円", server.requests[0]["messages"][-1]["content"])


def test_pictures_come_by_flag_or_pipe(serve, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    server = serve("ok")
    cli("run", "Compare.", "--image", tmp_path / "a.png", *MODEL, stdin=PNG)
    assert server.bodies[0].count(b"data:image/png") == 2


def test_a_cp932_console_shows_what_it_can_and_json_stays_utf8(serve):
    serve(lambda body: "完了🎉")
    assert (
        cli("run", "hi", *MODEL, env={"PYTHONIOENCODING": "cp932"}).stdout.strip().decode("cp932") == "完了?"
    )
    assert (
        json.loads(cli("run", "hi", "--json", *MODEL, env={"PYTHONIOENCODING": "cp932"}).out)["output"]
        == "完了🎉"
    )


def test_a_model_cannot_send_commands_to_the_terminal(serve):
    serve(call("\x1b[2Jtool"), faults.status(400, "\x1b]0;title\x07"))
    assert "\x1b" not in cli("run", "hi", *MODEL, expect=1).err


def test_dotenv_is_read_as_windows_saves_it_and_never_overrides(serve, tmp_path):
    server = serve("ok")
    lines = "KAJITORI_MODEL=openai/from-dotenv\r\nOPENAI_API_KEY=unused\r\n"
    (tmp_path / ".env").write_bytes(lines.encode("utf-16"))
    cli("run", "hi", cwd=tmp_path)
    assert server.requests[0]["model"] == "from-dotenv" and "unused" not in server.headers[0]["authorization"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", *MODEL], "Say what to do"),
        (["run", "hi", "--dir", "missing", *MODEL], "missing"),
        (["run", "hi", "--model", "gpt-5"], "openai/"),
        (["run", "hi", "--agent", "missing.py:x"], "no file"),
        (["run", "hi", "--max-usd", "1", *MODEL], "price of openai/m is unknown"),
        (["run", "hi", "--max-steps", "-1"], "whole number"),
        (["run", "hi", "--max-seconds", "nan", *MODEL], "seconds"),
        (["run", "hi", "--extra-body", "[", *MODEL], "JSON"),
        (["run", "hi", "--image", "missing.png", *MODEL], "missing.png"),
        (["runs", "show", "nothing"], "no run"),
        (["runs", "import", "missing.jsonl"], "Cannot read"),
    ],
)
def test_bad_usage_is_a_message_and_exit_code_2(serve, arguments, message):
    server = serve()
    assert message in cli(*arguments, expect=2).err and not server.requests


def test_chat_is_one_thread_until_it_is_told_to_start_another(serve):
    server = serve("one", "two", "three")
    done = cli("chat", *MODEL, stdin="はじめ\n\nつぎ\n/new\nfresh\n/exit\nunread\n".encode())
    assert done.out.split() == ["one", "two", "three"]
    assert [sum(m["role"] == "user" for m in body["messages"]) for body in server.requests] == [1, 2, 1]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_leaves_a_run_that_resumes(serve):
    server = serve(faults.silence("never"), "done")
    command = [sys.executable, "-m", "kajitori", "run", "hi", "--id", "r1", *MODEL]
    listening = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, preexec_fn=listening
    ) as process:
        until_sync(lambda: server.requests)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1].decode()
    assert process.returncode == 130 and "kajitori runs resume r1" in errors and "Traceback" not in errors
    assert cli("runs", "resume", "r1").out.strip() == "done"


def test_init_makes_a_project_whose_tests_pass_and_overwrites_nothing(tmp_path):
    cli("init", tmp_path / "支援")
    shared = {**os.environ, "KAJITORI_DB": "no journal that a test may use"}
    command = [sys.executable, "-m", "pytest", "-q"]
    tests = subprocess.run(command, cwd=tmp_path / "支援", env=shared, capture_output=True)
    assert b"2 passed" in tests.stdout
    assert "kajitori @ " in (tmp_path / "支援" / "pyproject.toml").read_text(encoding="utf-8")
    assert "nothing was written" in cli("init", tmp_path / "支援", expect=2).err


@pytest.mark.sqlite_only
def test_doctor_names_what_is_missing_and_never_shows_a_key(tmp_path):
    done = cli("doctor", "--model", "anthropic/m", "--json", env={"OPENAI_API_KEY": "sk-secret"}, expect=1)
    checks = {check["id"]: check for check in json.loads(done.out)}
    assert "ANTHROPIC_API_KEY is not set" in checks["model"]["detail"] and checks["journal"]["status"] == "ok"
    assert "OPENAI_API_KEY" in checks and "sk-secret" not in done.out
    (tmp_path / "file").touch()
    assert "Cannot keep" in cli("doctor", env={"KAJITORI_HOME": str(tmp_path / "file")}, expect=1).out


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import kajitori.cli, kajitori.cli.parser", {"asyncio", "pydantic", "sqlite3"}),
        ("from kajitori.cli.parser import build; build()", {"asyncio", "pydantic", "sqlite3", "aiohttp"}),
        (
            "from kajitori.cli.parser import parse; parse(['run'])",
            {"dataclasses", "kajitori.cli.commands.runs"},
        ),
        ("import kajitori.cli.starting", {"kajitori.control.packet", "kajitori.runs", "kajitori.memory"}),
        ("from kajitori import *; Agent()", {"aiohttp", "numpy", "xllamacpp", "genai_prices", "pypdfium2"}),
    ],
)
def test_imports_are_lazy(code, absent):
    listing = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True
    )
    loaded = set(listing.stdout.decode().split())
    assert "kajitori" in loaded and not loaded & absent
