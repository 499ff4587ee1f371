"""The `mcpServers` file, as people write it."""

import pytest

from kajitori import UsageError
from kajitori.mcp import Mcp
from kajitori.mcp.redaction import KeyRedactor
from tests.mcp.client.kit import KEY

WRITTEN = """{
  // 社内のサーバー
  "inputs": [],
  "servers": {
    "顧客": {"type": "Streamable-HTTP", "url": "https://crm.example/mcp//x", "trustLevel": "承認済み", /* ok */ },
    "files": {"command": "npx", "args": ["a,]", 80,], "autoApprove": [], "allowedTools": ["read_*"], "env": null},
    "old": {"disabled": true},
  },
}"""


def server_of(entry):
    return Mcp({"mcpServers": {"shop": entry}})._connection("shop").server


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "mcp.json"
    path.write_bytes(WRITTEN.replace("\n", "\r\n").encode(encoding))
    mcp = Mcp(path)
    crm, files = (mcp._connection(name).server for name in mcp.servers)
    assert (crm.name, crm.entry.url, crm.is_vetted) == ("顧客", "https://crm.example/mcp//x", True)
    assert (files.entry.args, files.allows("write_file"), files.is_vetted) == (["a,]", "80"], False, False)
    assert Mcp(path, servers="files").servers == ["files"]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ('{"mcpServers": {\n"a": {"command": "C:\\Users"}}}', "line 2.*backslash"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {}}}', "'a' appears twice"),
        ('{"mcpServers": {"a": {"command": "x", "forbiden_use": []}}}', "Did you mean 'forbidden_use'"),
        ('{"mcpServers": {"a": {"command": "x", "effects": {"t": "raed"}}}}', "effects.t: .*'read'"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y z"}}}', "the server a: args"),
        ('{"mcpServers": {"a": {"command": "x", "timeout": 30000}}}', "in seconds"),
        ('{"mcpServers": {"a": {"command": "x", "url": "y"}}}', "either"),
        ('{"mcpServers": {"a b": {"command": "x"}, "A_b": {"command": "x"}}}', "too alike"),
        ('{"mcpServers": {"a": 3}}', "should be an object"),
        ('{"mcpServers": []}', "should hold"),
        ("[" * 100_000, "nested too deeply"),
        ("", "not JSON"),
    ],
    ids=lambda value: value[:60],
)
def test_a_mistake_is_named(tmp_path, written, said):
    (path := tmp_path / "mcp.json").write_text(written, encoding="utf-8")
    with pytest.raises(UsageError, match=said):
        Mcp(path)


async def test_a_missing_variable_is_named_when_the_server_is_reached(puppet):
    with pytest.raises(UsageError, match=r"shop needs \$\{env:NO_SUCH_TOKEN\}, which is not set"):
        await Mcp(puppet.config(env={"T": "${env:NO_SUCH_TOKEN}"})).list_tools("shop")


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "args": ["--api-key", KEY]},
        {"command": "x", "args": [f"--token={KEY}"]},
        {"command": "x", "args": ["--header", f"Authorization: Bearer {KEY}"]},
        {"command": "x", "env": {"DB": f"postgres://me:{KEY}@db/shop"}},
        {"command": "x", "env": {"GITHUB_PAT": KEY, "KEY_PATH": "/srv/documents"}},
        {"url": f"https://crm.example/mcp?apiKey={KEY}"},
        {"url": "https://crm.example/mcp", "headers": {"Authorization": f"Bearer {KEY}"}},
    ],
)
def test_a_key_is_known_wherever_it_is_given(entry):
    server = server_of(entry)
    assert KeyRedactor(server).hide({"said": [f"{KEY} in /srv/documents"]}) == {
        "said": ["[key] in /srv/documents"]
    }
    assert KEY not in f"{server.entry!r} {server.destination}"
