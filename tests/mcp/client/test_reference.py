"""The protocol's own filesystem and "everything" servers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kajitori import Decision
from kajitori.testing import call
from tests import tiers
from tests.helpers import results
from tests.mcp.client.kit import agent_with, notices, offered

INSTALL = (
    "npm install --prefix DIR @modelcontextprotocol/server-filesystem@2026.8.31 "
    "@modelcontextprotocol/server-everything@2026.8.31"
)


@tiers.server
def program(name):
    if not (found := shutil.which(name, path=os.environ.get("KAJITORI_TEST_MCP_BIN"))):
        pytest.skip(f"needs {name} on PATH, or KAJITORI_TEST_MCP_BIN=DIR/node_modules/.bin after: {INSTALL}")
    return found


@pytest.fixture
def mcp(connect, tmp_path):
    files = {"command": program("mcp-server-filesystem"), "args": [tmp_path], "trust_level": "approved"}
    return connect({"files": files, "all": {"command": program("mcp-server-everything"), "args": ["stdio"]}})


async def test_the_scan_raises_no_alarm_and_the_definitions_are_the_same_after_a_restart(mcp):
    definitions = await mcp.definitions()
    assert len(definitions["files"]) == 14 and {"echo", "(instructions)"} <= set(definitions["all"])
    assert await mcp.scan() == []
    await mcp.close()
    assert await mcp.definitions() == definitions


async def test_the_filesystem_server_reads_freely_and_asks_before_it_writes(mcp, tmp_path):
    (tmp_path / "見積.txt").write_text("150万円", encoding="utf-8")
    agent, model = agent_with(
        mcp,
        [call("files__read_text_file", path=str(tmp_path / name)) for name in ("見積.txt", "none.txt")],
        call("files__write_file", path=str(tmp_path / "out.txt"), content="済"),
        "ok",
    )
    run = await agent.run("go")
    read, missing = results(model.requests[1])
    assert read.text == "150万円" and missing.is_error and not (tmp_path / "out.txt").exists()
    assert (await agent.resume(run.id, Decision("approve"))).output == "ok"
    assert (tmp_path / "out.txt").read_text(encoding="utf-8") == "済" and await notices(run) == ""
    assert (await agent.replay(run.id)).same


async def test_the_everything_server_gives_text_images_data_resources_and_prompts(mcp):
    calls = [
        call("all__get-sum", a=2, b=3),
        call("all__get-tiny-image"),
        call("all__get-structured-content", location="Chicago"),
        call("all__read_resource", uri="demo://resource/dynamic/text/1"),
    ]
    agent, model = agent_with(mcp, calls, "ok", allow="all__*")
    await agent.run("go")
    total, image, weather, resource = results(model.requests[1])
    assert "is 5" in total.text and image.images and weather.text.count("temperature") == 1
    assert "Resource 1" in resource.text and "all__list_resources" in offered(model.requests[0])
    assert "Kyoto" in (await mcp.get_prompt("all", "args-prompt", {"city": "Kyoto"})).value[0].text


def test_the_example_reads_a_file(serve, tmp_path):
    folder = os.path.dirname(program("mcp-server-filesystem"))
    (tmp_path / "notes.txt").write_text("The code is 7391.", encoding="utf-8")
    server = serve(call("files__read_text_file", path=str(tmp_path / "notes.txt")), "7391")
    env = {
        **os.environ,
        "KAJITORI_MODEL": "openai/scripted",
        "PATH": folder + os.pathsep + os.environ["PATH"],
    }
    example = Path(__file__).parents[3] / "examples" / "mcp_client.py"
    done = subprocess.run([sys.executable, example, tmp_path, "The code?"], env=env, capture_output=True)
    assert done.stdout.strip() == b"7391", done.stderr
    assert b"The code is 7391." in server.bodies[1] and b"write_file" not in server.bodies[0]
