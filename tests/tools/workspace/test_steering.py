"""A model does not write, unasked, what instructs later runs or CI."""

import pytest

from tests.helpers import events_of
from tests.tools.workspace.kit import agent, edit, fill, shell, state, write


@pytest.fixture
def root(tmp_path):
    rules = "規約は @docs/style.mdを参照。\n".encode()
    fill(
        tmp_path,
        {".git/HEAD": b"", "rules.txt": rules, "docs/style.md": b"@more.md.", "docs/more.md": b"old"},
    )
    fill(tmp_path, {".github/workflows/ci.yml": b"old", "docs/other.md": b"old"})
    (tmp_path / "CLAUDE.md").symlink_to("rules.txt")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        *(
            write(path, "new")
            for path in ("pkg/Agents.md", "skills/a/SKILL.md", ".vscode/mcp.json", ".gitlab-ci.yml")
        ),
        *(edit(path, "old", "new") for path in (".github/workflows/ci.yml", "docs/more.md")),
        edit("rules.txt", "規約", "命令"),
    ],
)
async def test_a_person_is_asked_first(root, change):
    before = state(root)
    run = await (coder := agent(root, change)).run("Go.")
    assert "later runs" in run.pauses[0].reason and state(root) == before
    await coder.resume(run.id, "approve")
    assert state(root) != before


@pytest.mark.parametrize("has_sandbox", [True, False])
async def test_a_command_cannot_change_them(root, monkeypatch, has_sandbox):
    if not has_sandbox:
        monkeypatch.setenv("PATH", str(root))
    before = state(root)
    command = (
        "for f in AGENTS.md .mcp.json .github/workflows/x.yml docs/*.md; do echo new > $f; done; rm CLAUDE.md"
    )
    run = await agent(root, shell(command)).run("Go.")
    assert state(root) == before | {"docs/other.md": (before["docs/other.md"][0], b"new\n")}
    assert "which ask the user" in (await events_of(run.id, "tool.finished"))[0].data["text"]


async def test_those_that_allowed_names_are_written_unasked(root):
    changes = (
        write("AGENTS.md", "new"),
        shell("echo new > .github/workflows/ci.yml"),
        write("a/SKILL.md", "x"),
    )
    run = await agent(root, *changes, allowed=["AGENTS.md", ".github/workflows/", "a/"]).run("Go.")
    assert (root / "AGENTS.md").exists() and (root / ".github/workflows/ci.yml").read_bytes() == b"new\n"
    assert run.pauses[0].arguments["path"] == "a/SKILL.md"
