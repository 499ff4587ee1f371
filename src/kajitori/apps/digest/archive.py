"""This module keeps the archive of digests, which also decides who may send one. Only its cache is ever changed."""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Iterator
from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel

from kajitori import UsageError
from kajitori.apps.digest.addresses import expanded_place
from kajitori.apps.digest.items import short_hash
from kajitori.apps.digest.records import VERSION, Delivery, Record, digest_id
from kajitori.apps.digest.stores import ArchiveError, open_store

M = TypeVar("M", bound=BaseModel)
_ID = re.compile(r"\d{8}T\d{6}Z")
_ATTEMPT = re.compile(r"(\w+)\.\d+\.(claim|result)\.json")


class Archive:
    """An Archive keeps digests and their deliveries.

    A folder, or `s3://bucket/prefix`. Its methods block, and raise `ArchiveError`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self._store = open_store(expanded_place(self.location, "archive"))

    def ids(self) -> list[str]:
        """Returns the digests' ids, oldest first."""
        names = (name.removesuffix(".json") for name in self._store.names("digests"))
        return list(filter(_ID.fullmatch, names))

    def get(self, id: str | None = None) -> Record:
        """Finds a record by any unique start of its id, or the latest. Raises `UsageError` if there is none."""
        ids = self.ids()
        found = [each for each in ids if each.startswith(id.upper())] if id else ids[-1:]
        if not ids:
            raise UsageError(f"There is no digest in {self.location} yet. Run: kajitori digest collect")
        if len(found) != 1:
            problem = "Several digests start" if found else "No digest starts"
            raise UsageError(f"{problem} with {id!r:.40}. To see them: kajitori digest list")
        return self._read(f"digests/{found[0]}.json", Record)

    def records(self, since: datetime | None = None) -> Iterator[Record]:
        """Yields the records, oldest first."""
        for id in self.ids():
            if since is None or id >= digest_id(since):
                yield self._read(f"digests/{id}.json", Record)

    def deliveries(self, id: str) -> list[Delivery]:
        """Returns the latest try at each destination. One that was claimed and has no result is `unknown`."""
        found = map(_ATTEMPT.fullmatch, self._store.names(f"deliveries/{id}"))
        latest = {name[1]: name[0] for name in found if name}  # a result sorts after its claim
        tries = [self._read(f"deliveries/{id}/{name}", Delivery) for name in latest.values()]
        return sorted(tries, key=lambda each: each.destination)

    def _read(self, key: str, kind: type[M]) -> M:
        try:
            data = json.loads(self._store.read(key) or b"")
            if data["version"] > VERSION:
                raise ArchiveError(f"{self.location}/{key} is from a later version. Upgrade kajitori.")
            return kind.model_validate(data)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ArchiveError(f"{self.location}/{key} is damaged. Restore it, or move it away.") from None


class WritableArchive(Archive):
    """A WritableArchive is the archive as the pipeline writes it."""

    def add(self, record: Record) -> bool:
        """Stores a record, or returns False if its slot has a digest already, which then stands."""
        content = record.model_dump_json(indent=1).encode()
        return self._store.create(f"digests/{record.digest.id}.json", content)

    def claim(self, id: str, attempt: Delivery) -> bool:
        """Returns True for one caller only, who may then make this attempt."""
        return self._note(id, attempt, "claim")

    def settle(self, id: str, attempt: Delivery) -> None:
        self._note(id, attempt, "result")

    def cached(self, name: str, kind: type[M]) -> M | None:
        content = self._store.read(_cache_key(name))
        try:
            return kind.model_validate_json(content) if content else None
        except ValueError:  # the source is simply fetched in full
            return None

    def cache(self, name: str, value: BaseModel | None) -> None:
        self._store.write(_cache_key(name), value.model_dump_json().encode() if value else b"")

    def _note(self, id: str, attempt: Delivery, kind: str) -> bool:
        # The token makes each writer's content its own, by which the store knows a write that it repeated.
        data = {"version": VERSION, "token": secrets.token_hex(8)}
        data |= attempt.model_dump(mode="json", exclude={"is_new"})
        key = f"deliveries/{id}/{short_hash(attempt.destination.lower())}.{attempt.attempt:06}.{kind}.json"
        return self._store.create(key, json.dumps(data, ensure_ascii=False).encode())


def _cache_key(name: str) -> str:
    return f"cache/{short_hash(name)}.v{VERSION}.json"
