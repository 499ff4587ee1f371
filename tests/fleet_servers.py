"""One PostgreSQL and one Temporal for each pytest process, started when a test first needs them.

KAJITORI_TEST_POSTGRES and KAJITORI_TEST_TEMPORAL name servers that are running already, which is quicker.
"""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import tempfile
from urllib.parse import urlsplit

import pytest

from kajitori.fleet import local_programs
from kajitori.fleet.local import Postgres, Temporal
from tests import tiers

# Looked for now, because every test has an empty cache of its own.
if _fetched := local_programs.fetched():
    os.environ.setdefault("KAJITORI_SERVICES_BIN", str(_fetched))


@tiers.server
def need(name):
    """The path of `postgres` or `temporal`. Call it before starting a server of the test's own."""
    try:
        return local_programs.find(name)
    except local_programs.ProgramMissing:
        pytest.skip(f"needs {name}, which `python -m kajitori.fleet.local` fetches")


@tiers.server
@functools.cache
def postgres_url():
    if url := os.environ.get("KAJITORI_TEST_POSTGRES"):
        return url
    need("postgres")
    url = _start(Postgres).url
    _administer(url, "ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()")
    return url


@tiers.server
@functools.cache
def temporal_address():
    if address := os.environ.get("KAJITORI_TEST_TEMPORAL"):
        return address
    need("temporal")
    return _start(Temporal).address


@contextlib.contextmanager
def fresh_database():
    """The URL of an empty database, which is dropped afterwards even if it is still in use."""
    url, name = postgres_url(), f"test_{secrets.token_hex(8)}"
    _administer(url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(url)._replace(path=f"/{name}").geturl()
    finally:
        _administer(url, f"DROP DATABASE {name} WITH (FORCE)")


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}"


def _start(kind):
    folder = tempfile.mkdtemp(prefix="kajitori-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    server = kind(folder)
    server.start()
    atexit.register(server.stop)
    return server


def _administer(url, *statements):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)
