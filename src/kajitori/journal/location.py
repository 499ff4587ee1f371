"""This module turns what a user names as a journal's location into a database, or says what is wrong with it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kajitori.core import paths
from kajitori.core.errors import UsageError
from kajitori.journal.database import Database
from kajitori.journal.sqlite import JOURNAL, database_in, opened

_FORMS = f"a folder, the {JOURNAL} in one, or a URL such as postgresql://user:password@host/database"
# Another database's URL, a mistyped one, or libpq's `host=... password=...`. One letter and a colon is a drive.
_NOT_A_PATH = re.compile(r"^\s*[\w+.-]{2,}:|://|(^|\s)(host|dbname|user|password)\s*=|^:memory:$|\0")


def is_url(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def resolve(given: object) -> tuple[str, Path]:
    """Returns the URL or the real folder, and the folder for the files that go with the journal.

    No error quotes what could be a URL, since that may hold a password.
    """
    if given is None:
        if (url := paths.default_url()) and not is_url(url):
            raise UsageError(
                "KAJITORI_DB takes a URL such as postgresql://user:password@host/database. "
                "For SQLite, unset it: KAJITORI_HOME says where that is kept."
            )
        return url or os.path.realpath(paths.default_home()), paths.default_home()
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise UsageError(f"A journal's location is {_FORMS}; got {type(text).__name__}.")
    if not text.strip():
        raise UsageError(f"A journal's location is {_FORMS}; got an empty string. Pass None for the default.")
    if is_url(text.strip()):
        return text.strip(), paths.default_home()
    if _NOT_A_PATH.search(text):
        raise UsageError(f"A journal's location is {_FORMS}. There is no other kind of URL or of database.")
    folder = Path(os.path.realpath(_folder_of(Path(os.path.expanduser(text)).absolute())))
    return str(folder), folder


def database_of(location: str) -> Database:
    if not is_url(location):
        return database_in(Path(location))
    try:
        from kajitori.journal.postgres.database import database_at
    except ImportError as error:
        source = "KAJITORI_DB" if location == paths.default_url() else "A journal in PostgreSQL"
        raise UsageError(
            f"{source} needs the postgres extra ({error}): pip install 'kajitori[postgres]'."
        ) from None
    return database_at(location)


def _folder_of(path: Path) -> Path:
    if os.path.isdir(path):
        return path
    if path.name == JOURNAL:
        if os.path.exists(path) and os.path.getsize(path):
            with opened(path, may_be_new=True):  # which refuses any other file
                pass
        return path.parent
    if os.path.exists(path) or path.suffix.lower() in (".db", ".sqlite", ".sqlite3"):
        raise UsageError(f"{path} is not a journal. A journal has several files, so name a folder for them.")
    return path
