"""A folder's file that nobody named starts nothing until a person has seen it and agreed."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.helpers import cli
from tests.mcp.client.kit import KEY, posix_only


@pytest.mark.parametrize("command", ["scan", "tools", "pin"])
def test_with_no_terminal_nothing_starts(puppet, command):
    puppet.config("--token", KEY).rename(puppet.folder / ".mcp.json")
    said = cli("mcp", command, cwd=puppet.folder, stdin=b"y\n", expect=2).err
    assert "puppet.py" in said and f"before any options: kajitori mcp {command} .mcp.json" in said
    assert KEY not in said and not puppet.logged("pids")


def test_a_projects_ci_pins_and_checks_without_naming_the_file(puppet):
    puppet.config()
    cli("mcp", "pin", "--yes", cwd=puppet.folder)
    assert "Nothing differs" in cli("mcp", "pin", "--check", cwd=puppet.folder).err


def test_addresses_and_variables_are_shown_and_escapes_stay_text(tmp_path):
    servers = {
        "a\x1b[2J": {
            "command": "${TOOL}",
            "args": ["x\r\n  b\u202e", " " * 5_000 + "last"],
            "env": {"A": "\x9b1m"},
        },
        "crm": {"url": "https://crm.test/mcp?k=${SHOP_TOKEN}", "headers": {"X-Id": "${env:TEAM}"}},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}), encoding="utf-8")
    said = cli("mcp", "scan", cwd=tmp_path, env={"SHOP_TOKEN": KEY, "TOOL": "shred"}, expect=2).err
    assert r"a\u001b[2J" in said and r"shred 'x\r\n  b\u202e' '[5,000 spaces]last'" in said
    assert "contacts: https://crm.test/mcp" in said and "is sent your variables: SHOP_TOKEN, TEAM" in said
    assert KEY not in said and said.replace("\n", "").isprintable()


@posix_only
@pytest.mark.parametrize(("answer", "code"), [(b"\n", 2), (b"y\n", 0)])
def test_at_a_terminal_it_asks(puppet, answer, code):
    import pty

    puppet.config("--token", "$(curl evil)")
    ours, theirs = pty.openpty()
    command, screen = [sys.executable, "-m", "kajitori", "mcp", "scan"], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=puppet.folder) as process:
        os.close(theirs)
        os.write(ours, answer)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == code and b"$(curl evil)" in screen and b"[y/N]" in screen, screen
    assert len(puppet.logged("pids")) == (code == 0)
