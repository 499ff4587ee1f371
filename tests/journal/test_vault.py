import os
import sqlite3
import subprocess
import sys

import pytest

from kajitori.control.guards import Guards, PersonalData
from kajitori.journal import schema
from kajitori.journal.vault import Entry, Vault
from tests.helpers import sql

pytestmark = pytest.mark.both_stores

KEEP = """
import asyncio, sys
from kajitori.journal.vault import Entry, Vault
print(*asyncio.run(Vault().keep("u", [Entry("email", value, value) for value in sys.argv[1:]])))
"""


async def keep(user, *values):
    return await Vault().keep(user, [Entry("email", value, value) for value in values])


async def test_each_user_has_placeholders_of_their_own():
    assert await keep("u", "a", "b", "a") == ["<EMAIL_1>", "<EMAIL_2>", "<EMAIL_1>"]
    assert await keep("v", "b") == ["<EMAIL_1>"]
    assert await Vault().reveal("v", "<EMAIL_1> <EMAIL_2> <X_1>") == "b <EMAIL_2> <X_1>"


async def test_two_spellings_of_a_value_share_a_placeholder():
    (verdict,) = await Guards(PersonalData()).check(
        "090-1234-5678、０９０１２３４５６７８ A@b.example a@B.example"
    )
    assert verdict.text == "<PHONE_1>、<PHONE_1> <EMAIL_1> <EMAIL_1>"


async def test_processes_agree_and_a_restart_loses_nothing():
    orders = ["abc", "cba", "bca"]
    started = [
        subprocess.Popen([sys.executable, "-c", KEEP, *order], stdout=subprocess.PIPE) for order in orders
    ]
    for order, process in zip(orders, started, strict=True):
        names = process.communicate()[0].decode()
        assert (await Vault().reveal("u", names)).split() == list(order)
        assert await keep("u", *order) == names.split()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.sqlite_only
async def test_only_the_owner_can_read_the_key(home):
    await keep("u", "a")
    assert (home / "vault.key").stat().st_mode & 0o777 == 0o600


async def test_forgetting_leaves_no_trace_and_no_number_is_given_again(home):
    await keep("u", "a")
    [(sealed,)] = sql("SELECT sealed FROM vault")
    await keep("v", "a")
    assert await Vault().forget("u") == 1
    assert (sealed,) not in sql("SELECT sealed FROM vault")
    assert not any(sealed in path.read_bytes() for path in home.glob("journal.db*"))
    assert await keep("u", "b") == ["<EMAIL_2>"]
    assert [await Vault().reveal(user, "<EMAIL_1>") for user in "uv"] == ["<EMAIL_1>", "a"]


@pytest.mark.sqlite_only
async def test_a_lost_key_never_gives_an_old_placeholder_a_new_meaning(home):
    await keep("u", "a")
    (home / "vault.key").unlink()
    assert await keep("u", "b") == ["<EMAIL_2>"]
    assert await Vault().reveal("u", "<EMAIL_1> <EMAIL_2>") == "<EMAIL_1> b"


@pytest.mark.sqlite_only
async def test_a_damaged_key_blocks_and_is_named(home):
    (home / "vault.key").write_bytes(b"short")
    (verdict,) = await Guards(PersonalData()).check("a@b.example")
    assert verdict.then == "block" and "Cannot open the vault" in verdict.notice


@pytest.mark.sqlite_only
async def test_a_journal_of_the_first_format_gains_a_vault(home):
    connection = sqlite3.connect(home / "journal.db")
    connection.executescript(
        f"{schema.MIGRATIONS[0]} PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = 1"
    )
    connection.close()
    assert await keep("u", "a") == ["<EMAIL_1>"]
