"""Starts the real command and a real browser, for the tests, the benchmark and the screenshots."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

from playwright.async_api import async_playwright

from tests import tiers

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@tiers.server
@contextlib.asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.contextmanager
def command(*arguments, port=0, cwd=None, env=None):
    """The process of `kajitori studio`, with its address as `url`."""
    line = [sys.executable, "-m", "kajitori", "studio", "--no-browser", "--json", *map(str, arguments)]
    line += [] if port is None else ["--port", str(port)]
    with subprocess.Popen(
        line, cwd=cwd, env={**os.environ, **(env or {})}, stdout=subprocess.PIPE
    ) as process:
        try:
            said = json.loads(process.stdout.readline())
            process.url, process.link = said["url"], said.get("link")
            yield process
        finally:
            process.terminate()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


async def say(page, text):
    """Once the turn before has ended."""
    await button(page, "Send").wait_for()
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")
