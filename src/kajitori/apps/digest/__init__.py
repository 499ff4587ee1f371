"""This package makes a news digest: code fetches and sifts, one model call picks, and each slot is delivered once."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.digest.archive import Archive
    from kajitori.apps.digest.config import Config
    from kajitori.apps.digest.items import Item, SourceError
    from kajitori.apps.digest.pipeline import run_digest, send_digest
    from kajitori.apps.digest.records import Digest, Outcome, Record
    from kajitori.apps.digest.sources import read_source
    from kajitori.apps.digest.stores import ArchiveError

__all__ = [
    "Archive",
    "ArchiveError",
    "Config",
    "Digest",
    "Item",
    "Outcome",
    "Record",
    "SourceError",
    "read_source",
    "run_digest",
    "send_digest",
]

if not TYPE_CHECKING:  # loaded on first use, since the process that parses feeds needs no agent
    __getattr__ = exports(__name__)
