"""Every event that the release stored is of its kind's type."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests import fleet_servers
from tests.event_shapes import mismatch
from tests.helpers import sql
from tests.released.stores import FOLDER, restore, unpack

QUERY = "SELECT kind, payload FROM events WHERE payload IS NOT NULL"


def check(rows):
    assert rows
    assert {mismatch(kind, json.loads(payload)) for kind, payload in rows} == {""}


@pytest.mark.both_stores
def test_the_events_of_the_journal_fit_their_types(store_kind, home):
    restore(store_kind, home)
    check(sql(QUERY))


def test_the_events_of_the_apps_fit_their_types(tmp_path):
    unpack(FOLDER / "files.tar.gz", tmp_path)
    with closing(sqlite3.connect(tmp_path / "home/journal.db")) as connection:
        check(connection.execute(QUERY).fetchall())


def test_the_events_of_an_export_fit_their_types(tmp_path):
    unpack(FOLDER / "files.tar.gz", tmp_path)
    lines = map(json.loads, (tmp_path / "project/export.jsonl").read_bytes().splitlines())
    check([(line["kind"], json.dumps(line["data"])) for line in lines if "kind" in line])


def test_the_events_of_the_fleet_fit_their_types(postgres, tmp_path):
    unpack(FOLDER / "fleet.tar.gz", tmp_path)
    program = fleet_servers.need("postgres").with_name("pg_restore")
    subprocess.run([program, "--no-owner", "--dbname", postgres, tmp_path / "backup.dump"], check=True)
    check(sql(QUERY))
