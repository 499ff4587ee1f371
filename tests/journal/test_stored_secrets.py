"""A key of the environment is kept out of what is stored beside the events, and an export cannot ask for one."""

import json
import secrets
from datetime import UTC, datetime

import pytest

from kajitori import Agent, Files, Knowledge, Label, memory, runs, step, workflow
from kajitori.core.secrets import SECRETS
from kajitori.journal.journal import current_journal
from kajitori.journal.log import Command
from kajitori.memory import Said
from kajitori.testing import ScriptedModel
from tests.memory.kit import stored_bytes


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", made := f"zqxjvk{secrets.token_hex(16)}")
    return made


async def test_a_key_is_in_no_inbox_index_or_note(home, tmp_path, key, monkeypatch):
    monkeypatch.setenv("KAJITORI_CACHE", str(home / "cache"))
    (folder := tmp_path / "docs").mkdir()
    (folder / "setup.md").write_text(f"# Use {key}\n\nThe shop takes {key}.", encoding="utf-8")
    await Knowledge(embeddings="none").add(folder)
    assert Files(folder).select("shop", 500)
    await memory.add(
        [Said("m", "", "ann", f"It is {key}", datetime.now(UTC), Label("mail"))], embeddings="none"
    )
    await memory.edit({"shop": key})
    fork = await runs.fork((await Agent(model=ScriptedModel("Hi")).run("Hi")).id)
    await current_journal().post(fork.id, Command("c", "message", {"text": key}))
    assert b"zqxjvk" not in stored_bytes(home) and b"[secret:SHOP_API_KEY]" in stored_bytes(home)


async def test_an_import_names_none_of_our_variables(key):
    @workflow
    async def fetch() -> None:
        await step(lambda: key, effect="read")

    await fetch.run(id="mine")
    exported = await runs.export("mine")
    await runs.import_(exported)  # it is there already, and is known for the same
    assert any(
        any(json.loads(line).get("data", {}).get(SECRETS, {}).values()) for line in exported.splitlines()
    )
    await runs.import_(exported.replace(b'"mine"', b'"theirs"'))
    markers = [event.data[SECRETS] for event in await runs.events("theirs") if SECRETS in event.data]
    assert markers == [{"[secret:SHOP_API_KEY]": None}]
