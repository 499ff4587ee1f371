import json
import sys

import pytest

from kajitori.testing import call
from tests.helpers import cli

SERVER = """
from mcp.server import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

server.run("stdio")
"""


@pytest.mark.sqlite_only
def test_a_run_uses_the_servers_of_a_file_and_an_imported_one_may_not(serve, tmp_path):
    serve(call("sums__add", a=20, b=22), lambda request: "Done.")
    config = {"mcpServers": {"sums": {"command": sys.executable, "args": ["-c", SERVER]}}}
    (tmp_path / "mcp.json").write_text(json.dumps(config), encoding="utf-8")
    cli("run", "Add.", "--mcp", "mcp.json", "--model", "openai/m", "--id", "r", cwd=tmp_path, expect=3)
    elsewhere = {"KAJITORI_HOME": str(tmp_path / "other")}
    cli("runs", "import", "-", stdin=cli("runs", "export", "r").stdout, env=elsewhere)
    assert "MCP servers" in cli("runs", "resume", "r", "approve", env=elsewhere, expect=2).err
    assert "  42" in cli("approvals", "approve", "r").err
