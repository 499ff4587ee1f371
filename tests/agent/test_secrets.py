"""The environment's secrets reach neither a model, nor the journal, nor a log, and the user's code still gets them."""

import logging
import os
import sqlite3
import subprocess
import sys

import pytest
from pydantic import BaseModel

from kajitori import (
    Agent,
    Decision,
    Knowledge,
    ModelSettings,
    RunFailed,
    ToolError,
    ask_person,
    memory,
    runs,
    step,
    tool,
    workflow,
)
from kajitori.core.error_reports import summary
from kajitori.testing import ScriptedModel, call

KEY = "rk7Qw2Lm90ZtY4bN/c1Vx+8"
CORE = "Lm90ZtY4bN"  # which no escaping changes
MARKER = "[secret:RATES_API_KEY]"


@pytest.fixture(autouse=True)
def key(monkeypatch, home):
    monkeypatch.setenv("RATES_API_KEY", KEY)
    yield
    stored = subprocess.run(["grep", "-rla", CORE, home], capture_output=True, text=True).stdout
    assert not stored


def sent(model):
    return repr([(request.epoch, list(request.messages)) for request in model.requests])


def failing(error):
    @tool(effect="read")
    def rates() -> str:
        """Today's rates."""
        raise error

    return rates


@pytest.mark.both_stores
async def test_a_key_in_a_result_an_error_the_input_or_the_instructions_is_masked(caplog):
    @tool(effect="read")
    def settings() -> dict:
        """The settings."""
        return {"key": KEY, "next": [f"https://rates.example/v1/{KEY}/latest"]}

    @tool(effect="read")
    def refuse() -> str:
        """Refuses."""
        raise ToolError(f"{KEY} has expired")

    error = RuntimeError("x" * 480 + KEY)  # across the place where it is cut
    model = ScriptedModel(call("settings"), call("rates"), call("refuse"), "Done.")
    agent = Agent(model=model, instructions=f"The key is {KEY}.", tools=[settings, failing(error), refuse])
    heard = []
    run = await agent.run(f"Is {KEY} right?", on_event=heard.append, id="one")
    assert f"{MARKER} has expired" in sent(model) and f"v1/{MARKER}/latest" in sent(model)
    for place in (sent(model), repr(heard), (await runs.export(run.id)).decode(), caplog.text):
        assert KEY[:5] not in place and CORE not in place
    assert [event.kind for event in heard].count("epoch") == 1
    assert (await agent.run(f"Is {KEY} right?", id="one")).output == "Done."
    assert (await agent.replay(run.id)).difference is None


async def test_a_key_that_a_tool_loads_for_itself_is_masked(monkeypatch):
    @tool(effect="read")
    def log_in() -> str:
        """Logs in."""
        monkeypatch.setenv("SESSION_TOKEN", "fresh-" + KEY[::-1])
        return f"Logged in with {os.environ['SESSION_TOKEN']}"

    model = ScriptedModel(call("log_in"), "Done.")
    await Agent(model=model, tools=[log_in]).run("Log in.")
    assert model.requests[1].messages[-1].text == "Logged in with [secret:SESSION_TOKEN]"


async def test_a_model_can_neither_send_a_key_by_its_marker_nor_write_the_marker_over_it():
    got = []

    @tool(effect="read")
    def look(query: str) -> str:
        """Looks."""
        return got.append(query) or "Nothing."

    @tool(effect="write")
    def save(text: str) -> str:
        """Saves the settings."""
        return got.append(text) or "Saved."

    calls = (
        call("look", query=MARKER),
        call("save", text=f"key={MARKER}"),
        call("save", text="[secret:OTHER]"),
    )
    model = ScriptedModel(*calls, "Done.")
    await Agent(model=model, tools=[look, save]).run("Go.")
    assert got == [MARKER, "[secret:OTHER]"]
    assert "in place of the real value" in model.requests[2].messages[-1].text


class Link(BaseModel):
    url: str
    page: str


def signing(used):
    def sign() -> Link:
        return Link(
            url=f"https://rates.example/?k={os.environ['RATES_API_KEY']}", page=f"a page says {MARKER}"
        )

    def use(url: str, page: str, given: str) -> None:
        used.append((url, page, given))

    @workflow
    async def inner(given: str) -> str:
        return given

    @workflow
    async def signed(given: str) -> str:
        link = await step(sign, effect="read")
        await ask_person("Go on?")
        await step(use, link.url, link.page, await inner(given))
        return link.url

    return signed


@pytest.mark.both_stores
async def test_a_workflow_gets_its_keys_back_after_a_pause_and_a_planted_marker_stays_text():
    signed = signing(used := [])
    run = await signed.run(KEY)
    run = await signed.resume(run.id, decision=Decision("answer", result="yes"))
    assert used == [(f"https://rates.example/?k={KEY}", f"a page says {MARKER}", KEY)]
    assert run.output == used[0][0] and run.to_data()["output"] == f"https://rates.example/?k={MARKER}"
    assert CORE.encode() not in await runs.export(run.id)
    assert (await signed.replay(run.id)).difference is None


async def test_a_resume_without_the_variable_names_it_and_goes_on_once_it_is_set(monkeypatch):
    signed = signing(used := [])
    run = await signed.run("plain")
    monkeypatch.delenv("RATES_API_KEY")
    with pytest.raises(RunFailed, match="sign cannot be used: it held the value of RATES_API_KEY"):
        await signed.resume(run.id, decision=Decision("answer", result="yes"))
    monkeypatch.setenv("RATES_API_KEY", "rotated-9f86d081")
    assert (await signed.resume(run.id)).status == "completed"
    assert used[0][0].endswith("k=rotated-9f86d081")


async def test_an_effect_that_was_given_a_key_is_not_new_once_that_key_is_replaced(monkeypatch):
    posted = []

    def post(url: str) -> None:
        posted.append(url)

    @workflow
    async def inner(url: str) -> None:
        await step(post, url, effect="send")

    @workflow
    async def notify() -> None:
        url = f"https://rates.example/?k={os.environ['RATES_API_KEY']}"
        await step(post, url, effect="send")
        await inner(url)
        await ask_person("Go on?")
        await step(post, "done", effect="send")

    run = await notify.run()
    monkeypatch.setenv("RATES_API_KEY", "rotated-9f86d081")
    assert (await notify.resume(run.id, decision=Decision("answer", result="yes"))).status == "completed"
    assert posted[2:] == ["done"]


@pytest.mark.parametrize("lead", [b"", b"\xff", b"\xff\xfe"])
async def test_a_key_in_a_steps_bytes_is_not_stored_in_base64(lead):
    content = lead + KEY.encode() + b"\xfb\xff"

    def download() -> bytes:
        return content

    @workflow
    async def fetch() -> bool:
        return await step(download, effect="read") == content

    run = await fetch.run()
    (result,) = (event.data["result"] for event in await runs.events(run.id) if event.kind == "step.finished")
    assert run.output and MARKER in result and len(result.replace(MARKER, "")) <= 12


async def test_the_end_of_a_key_that_pydantic_has_shortened_is_masked(caplog):
    def check() -> None:
        Link(url=f"https://rates.example/v1/latest?from=JPY&{KEY}")

    @workflow
    async def flow() -> None:
        await step(check, effect="read")

    with pytest.raises(RunFailed):
        await flow.run()
    assert f"...{MARKER}" in caplog.text and CORE not in caplog.text


async def test_a_key_in_a_title_or_a_documents_metadata_is_masked(tmp_path):
    await Agent(model=ScriptedModel("Hello.")).run("Hi.", thread="t")
    await memory.rename("t", f"About {KEY}")
    assert (await memory.threads())[0].title == f"About {MARKER}"
    (tmp_path / "rates.md").write_text("The rates.")
    await Knowledge(embeddings="none").add(tmp_path, metadata={"from": f"https://rates.example/{KEY}"})


async def test_a_key_in_extra_body_reaches_the_provider_and_nothing_else(serve):
    server = serve("One.", "Two.")
    settings = ModelSettings(extra_body={"search": {"key": KEY}})
    first = await Agent(model="openai/m", settings=settings).run("Hi.")
    await Agent(model="openai/m").run("Hi.", settings=settings)
    assert [request["search"] for request in server.requests] == [{"key": KEY}] * 2
    assert not any("$secrets" in request for request in server.requests)
    assert MARKER.encode() in await runs.request(first.id, 1)


async def test_a_tools_exception_is_logged_with_its_traceback(caplog):
    error = ZeroDivisionError("no rate")
    run = await Agent(model=ScriptedModel(call("rates"), "Sorry."), tools=[failing(error)]).run("Rates?")
    (record,) = caplog.records
    assert (record.name, record.levelno, record.exc_info[1]) == ("kajitori.errors", logging.ERROR, error)
    assert f"The tool rates raised ZeroDivisionError in run {run.id}" in caplog.text
    assert "in rates\n    raise error" in caplog.text


async def test_no_handler_is_given_an_error_that_holds_a_key(caplog):
    error = ValueError("wrapped")
    error.__cause__ = OSError(f"bad key {KEY}")
    await Agent(model=ScriptedModel(call("rates"), "Sorry."), tools=[failing(error)]).run("Rates?")
    assert caplog.records[0].exc_info is None and f"OSError: bad key {MARKER}" in caplog.text


async def test_a_tool_error_is_logged_only_for_debugging(caplog):
    agent = Agent(model=ScriptedModel(*[call("rates"), "Sorry."] * 2), tools=[failing(ToolError("Closed."))])
    await agent.run("Rates?")
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "kajitori"):
        await agent.run("Rates?")
    assert "ToolError: Closed." in caplog.text


async def test_the_errors_that_a_workflows_code_never_sees_are_logged(caplog):
    tries = iter([KeyError("first"), TimeoutError("second")])

    def pay() -> None:
        raise next(tries)

    @workflow
    async def order() -> None:
        await step(pay, effect="send", retries=1, retry_wait=0)

    assert (await order.run()).status == "paused"
    assert [record.error_type for record in caplog.records] == ["KeyError", "TimeoutError"]


def test_with_no_logging_set_up_the_traceback_is_on_stderr():
    program = """
from kajitori import Agent, tool
from kajitori.testing import ScriptedModel, call
@tool(effect="read")
def rates() -> float:
    "Rates."
    return 1 / 0
Agent(model=ScriptedModel(call("rates"), "Sorry."), tools=[rates]).run_sync("Rates?")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "line 7, in rates" in done.stderr and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("message", "told"),
    [
        (
            "(sqlite3.IntegrityError) UNIQUE constraint failed: users.mail\n[SQL: INSERT INTO users VALUES (?)]\n"
            "[parameters: ('ann@example.com',)]\n(Background on this error at: https://example.com/e)",
            "(sqlite3.IntegrityError) UNIQUE constraint failed: users.mail",
        ),
        (
            'duplicate key value violates unique constraint "mail"\nDETAIL:  Key (mail)=(ann@example.com) exists.',
            'duplicate key value violates unique constraint "mail"',
        ),
        (
            "Execution failed on sql 'select *\nfrom users where mail = 'ann@example.com'': no such table: users",
            "Execution failed on sql [SQL]: no such table: users",
        ),
        ("locked in UPDATE users SET pay = 9 WHERE mail = 'ann@example.com'", "locked in [SQL]"),
        ("locked, query: insert into users values ('ann@example.com')", "locked, [SQL]"),
        ("locked [SQL: PRAGMA x] [parameters: ('ann@example.com',)]", "locked [SQL]"),
        ("E11000 duplicate key, full error: {'mail': 'ann@example.com'}", "E11000 duplicate key"),
        (
            "401 for url: https://shop.example/?page=2&token=abc",
            "401 for url: https://shop.example/?page=2&token=***",
        ),
        ("Please select a file from the list", "Please select a file from the list"),
        ("Two are missing:\n- name\n- date", "Two are missing: - name - date"),
        ("在庫がありません。\n顧客: ann@example.com", "在庫がありません。"),
    ],
)
def test_a_model_is_told_what_went_wrong_without_the_statement_or_its_data(message, told):
    assert summary(sqlite3.OperationalError(message)) == f"OperationalError: {told}"


def test_a_validation_error_names_its_fields_and_not_their_values():
    with pytest.raises(ValueError, match="ann@") as caught:
        Link(url=["ann@example.com"])
    assert (
        summary(caught.value) == "ValidationError: url: Input should be a valid string; page: Field required"
    )


async def test_a_workflow_that_fails_as_a_tool_does_not_pass_its_statement_on(caplog):
    @workflow
    async def enrol(name: str) -> None:
        """Enrols someone."""
        raise sqlite3.IntegrityError("not unique\nDETAIL: (mail)=(ann@example.com)")

    @tool
    async def add(name: str) -> None:
        """Adds someone."""
        await enrol(name)

    model = ScriptedModel(call("add", name="Ann"), "Sorry.")
    await Agent(model=model, tools=[add]).run("Add Ann.")
    assert "not unique" in sent(model) and "ann@" not in sent(model) and "ann@example.com" in caplog.text
