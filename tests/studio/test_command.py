"""`kajitori studio` as a process of its own."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from playwright.async_api import expect

from kajitori.cli.commands.studio import DEFAULT_PORT
from tests.apps.digest.stage import TITLES, config_of, hosted_editor
from tests.apps.research.team import QUESTION, SENCHA, answer, teas, text_of
from tests.helpers import cli, until
from tests.studio.parts import button, command, link, say

pytestmark = pytest.mark.asyncio(loop_scope="module")
EXAMPLE = Path(__file__).parents[2] / "examples" / "studio.py"
AWAY = ["ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "ERR_INCOMPLETE_CHUNKED_ENCODING", "ERR_SOCKET_NOT_CONNECTED"]
AGENT = """
import asyncio
import wording
from kajitori import Agent
from kajitori.testing import ScriptedModel

class Slow(ScriptedModel):
    async def complete(self, request, listener):
        if wording.WORD == "old":
            listener.text("The old code")
            await asyncio.sleep(600)
        return await super().complete(request, listener)

agent = Agent("greeter", model=Slow(lambda request: f"The {wording.WORD} code answers."))
"""


@pytest.mark.timeout(300)  # it starts six servers
async def test_an_edit_reloads_resumes_the_run_and_an_error_is_shown_until_it_is_mended(visit, tmp_path):
    file, module = tmp_path / "agent.py", tmp_path / "wording.py"
    file.write_text(AGENT, encoding="utf-8")
    module.write_text('WORD = "old"', encoding="utf-8")
    with command(file) as studio:
        page = await visit(studio.url)
        page.excused += AWAY
        await say(page, "Hello")
        await expect(page.locator(".reply")).to_have_text("The old code")

        module.write_text("WORD = 1 / 0", encoding="utf-8")
        problem = page.get_by_role("alert").filter(has_text="agent.py cannot be loaded")
        await expect(problem).to_contain_text("ZeroDivisionError")
        await expect(problem).to_contain_text('wording.py", line 1')
        assert "studio_server" not in await problem.inner_text()

        module.write_text('WORD = "new"', encoding="utf-8")
        await expect(page.locator(".markdown")).to_have_text(["The new code answers."])
        await expect(page.get_by_role("alert")).to_have_count(0)

        file.write_text("import os; os._exit(7)", encoding="utf-8")
        await expect(problem).to_contain_text("ended with code 7")
        file.write_text(AGENT.replace("greeter", "renamed"), encoding="utf-8")
        await expect(page.get_by_label("Agent")).to_contain_text("renamed")


@pytest.mark.parametrize(("flags", "env"), [(["--link"], {}), ([], {"WSL_DISTRO_NAME": "Ubuntu"})])
async def test_the_link_lets_in_a_browser_that_comes_through_a_relay(browser, tmp_path, flags, env):
    (tmp_path / "agent.py").write_text(AGENT, encoding="utf-8")
    (tmp_path / "wording.py").write_text('WORD = "new"', encoding="utf-8")
    with command(tmp_path / "agent.py", *flags, env=env) as studio:
        async with await browser.new_context(
            locale="en-US", extra_http_headers={"Via": "1.1 relay"}
        ) as context:
            page, refused = await context.new_page(), []
            assert "--link" in await (await page.goto(studio.url)).text()
            page.on(
                "response", lambda answer: answer.ok or "favicon" in answer.url or refused.append(answer.url)
            )
            await page.goto(studio.link)
            await say(page, "Hello")
            await expect(page.locator(".markdown")).to_have_text(["The new code answers."])
    assert not refused


async def test_the_example_works_and_the_page_outlasts_a_killed_server(visit):
    with command(EXAMPLE) as studio:
        page = await visit(studio.url)
        page.excused += AWAY
        await say(page, "Where is order 1042?")
        await expect(page.locator(".markdown table")).to_contain_text("Held in Osaka")
        await expect(page.locator(".call .status")).to_have_text(["Done"] * 3)
        await say(page, "mail her")
        await expect(button(page, "Approve")).to_be_visible()
        children = psutil.Process(studio.pid).children()
        studio.kill()
        await expect(page.get_by_role("alert")).to_contain_text("does not answer")
        await until(lambda: not any(map(_is_alive, children)))
    with command(EXAMPLE, port=studio.url.rpartition(":")[2]) as again:
        await expect(page.get_by_role("alert")).to_have_count(0)
        await button(page, "Approve").click()
        await expect(page.locator(".markdown").last).to_have_text("The mail is on its way.")
    assert again.returncode == 0


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


async def test_with_no_file_the_ready_agents_get_forms_and_show_their_reports(visit, serve, tmp_path):
    serve(lambda body: hosted_editor(body) if TITLES[0] in text_of(body) else answer(text_of(body)))
    (documents := tmp_path / "teas").mkdir()
    config_of(tmp_path)
    (mailbox := tmp_path / "mail").mkdir()
    (mailbox / "1.eml").write_bytes(b"From: ann@example.com\nTo: me@example.com\nSubject: Hi\n\nHello")
    env = {
        "KAJITORI_MAILBOX": str(mailbox),
        "KAJITORI_MAIL_FROM": "me@example.com",
        "KAJITORI_TOKENS": "unread",
    }
    with command(
        "--model", "openai/m", "--allow-model", "ollama/o", "--dir", mailbox, cwd=tmp_path, env=env
    ) as studio:
        page = await visit(studio.url)
        page.excused.append("400")
        await expect(page.get_by_label("Agent").locator("option")).to_have_text(
            ["assistant", "mail", "research", "audit", "digest"]
        )
        await expect(page.get_by_label("Model").locator("option")).to_contain_text(
            ["openai/m", "ollama/o", "anthropic/"]
        )
        await expect(link(page, "read_file")).to_be_visible()
        await page.get_by_label("Agent").select_option("mail")
        await expect(page.get_by_label("User")).to_contain_text("me@example.com")

        await link(page, "research").click()
        await page.get_by_label("question").fill(QUESTION)
        await expect(page.get_by_role("textbox", name="folder")).to_have_accessible_description(
            "Local documents."
        )
        await button(page, "Run").click()
        await expect(page.get_by_role("alert")).to_contain_text("needs somewhere to look")
        await page.get_by_role("textbox", name="folder").fill(str(teas(documents)))
        await button(page, "Run").click()
        await expect(page.locator(".markdown")).to_contain_text(SENCHA)

        await page.goto("/#/chat?agent=digest")
        await expect(page.get_by_label("config")).to_be_visible()
        await button(page, "Run").click()
        await expect(page.locator(".markdown").get_by_role("link", name=TITLES[0])).to_be_visible()

        await page.goto("/#/chat?agent=audit")
        await page.get_by_label("targets").fill(studio.url)
        await page.get_by_label("summarise").uncheck()
        await button(page, "Run").click()
        await expect(page.locator(".markdown").get_by_role("heading", name="127.0.0.1").first).to_be_visible()


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for a browser is a shell script")
async def test_a_busy_default_port_is_passed_over_and_the_browser_is_opened(tmp_path):
    opened, browser = tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{opened}"\n', encoding="utf-8")
    browser.chmod(0o755)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # then it is busy already
            stack.enter_context(socket.create_server(("127.0.0.1", DEFAULT_PORT)))
        line, env = [sys.executable, "-m", "kajitori", "studio"], {**os.environ, "BROWSER": str(browser)}
        studio = stack.enter_context(subprocess.Popen(line, env=env, stdout=subprocess.PIPE, text=True))
        stack.callback(studio.terminate)
        url = (await asyncio.to_thread(studio.stdout.readline)).split()[-1]
        assert url.startswith("http://127.0.0.1:") and int(url.rpartition(":")[2]) > DEFAULT_PORT
        await until(lambda: opened.exists() and opened.read_text(encoding="utf-8").strip() == url)


async def test_what_no_edit_could_mend_is_refused_at_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            ([tmp_path / "gone.py"], "There is no Python file"),
            (["--dir", tmp_path / "gone"], "There is no folder"),
            (["--allow-model", "gpt"], "Unknown model"),
            (["--port", taken.getsockname()[1]], "Choose another with --port"),
        ):
            assert words in cli("studio", "--no-browser", *arguments, expect=2).err
