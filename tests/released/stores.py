"""Where the release's stores are, and how a copy of one becomes a test's journal."""

import gzip
import json
import os
import tarfile
from pathlib import Path

COMMIT = "6ee22d2"
FOLDER = Path(__file__).with_name(COMMIT)
SECRET = "the keys of the stored database are sealed with this"
HERE = "/proc/self/cwd"
"""A path to the working folder that is the same on every Linux machine, for what stores a full path."""


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")


def restore(kind, home):
    """No code of kajitori's takes part. Returns what the release said of each run, by its id."""
    if kind == "sqlite":
        unpack(FOLDER / "sqlite.tar.gz", home)
    else:
        import psycopg

        with psycopg.connect(os.environ["KAJITORI_DB"], autocommit=True) as connection:
            connection.execute(gzip.decompress((FOLDER / "postgres.sql.gz").read_bytes()))
    return json.loads(gzip.decompress((FOLDER / f"{kind}.json.gz").read_bytes()))
