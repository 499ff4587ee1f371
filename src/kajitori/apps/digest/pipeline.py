"""This module makes the digest from end to end: it gathers in code, asks the model once, archives and delivers."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from kajitori import Budget, Event, Model, ModelSettings, Run, RunNotFound, UsageError, runs, step, workflow
from kajitori.apps.digest.addresses import Address, expanded_place
from kajitori.apps.digest.archive import WritableArchive
from kajitori.apps.digest.config import Config, for_journal
from kajitori.apps.digest.delivery import deliver, destinations
from kajitori.apps.digest.editor import Question, Reader
from kajitori.apps.digest.items import Item, short_hash
from kajitori.apps.digest.records import Digest, Outcome, Pick, Record, SourceReport, Story, digest_id
from kajitori.apps.digest.shortlist import MEMORY, ranked, shortlist
from kajitori.apps.digest.sources import read_all
from kajitori.models import resolve


class Gathered(BaseModel):
    sources: list[SourceReport]
    stories: list[Story]
    left_out: int
    previous: list[str]


async def run_digest(
    config: Config,
    *,
    slot: datetime | None = None,
    send: bool = True,
    model: str | Model | Sequence[str | Model] | None = None,
    budget: Budget | None = None,
    settings: ModelSettings | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> Run[Outcome]:
    """Makes the digest of `slot` unless the archive has it, and delivers it wherever it has not gone.

    The slot is by default the latest of the config's times. Raises `RunFailed`, as when every source fails.
    """
    config, slot = _anchored(config), slot or config.schedule.last()
    if slot.utcoffset() is None:
        raise UsageError("A slot needs a time zone, as in datetime.now(UTC).")
    slot = slot.astimezone(config.zone).replace(microsecond=0)
    config = await asyncio.to_thread(_checked, config, send)
    model = model or resolve(None).name
    models = [model] if isinstance(model, str) or not isinstance(model, Sequence) else model
    reader = Reader.of([resolve(each) for each in models])
    name = short_hash(f"{config.model_dump_json()} {slot.isoformat()} {reader} {send}")
    options: dict[str, Any] = {"model": model, "budget": budget, "settings": settings, "on_event": on_event}
    return await digest.run(config, slot, reader, send, id=await _run_id(name), **options)


async def send_digest(
    config: Config, id: str | None = None, *, again: bool = False, to: str | None = None
) -> Outcome:
    """Delivers an archived digest, by default the latest, wherever it has not gone. No model is called.

    Args:
        again: Also where it has gone, or may have.
        to: Only this destination, such as `mail:ann@example.com`, or this kind, such as `slack`.
    """
    config = _anchored(config)
    record = await asyncio.to_thread(lambda: WritableArchive(str(config.archive)).get(id))
    deliveries = await deliver(config, record.digest, again, to)
    return Outcome(digest=record.digest, is_new=False, deliveries=deliveries)


@workflow
async def digest(config: Config, slot: datetime, reader: Reader, send: bool) -> Outcome:
    """The archive guards every effect here, which is why each may be entered again after a crash."""
    made, is_new = await step(look_up, str(config.archive), digest_id(slot), effect="read"), False
    if made is None:
        gathered = await step(gather, config, slot, reader, effect="read", key="sources")
        record = await _edit(config, slot, reader, gathered)
        made, is_new = await step(keep, str(config.archive), record, idempotent=True, key="record")
    deliveries = await step(deliver, config, made, effect="send", idempotent=True, key="all") if send else []
    return Outcome(digest=made, is_new=is_new, deliveries=deliveries)


def look_up(archive: str, id: str) -> Digest | None:
    ledger = WritableArchive(archive)
    return ledger.get(id).digest if id in ledger.ids() else None


async def gather(config: Config, slot: datetime, reader: Reader) -> Gathered:
    ledger = await asyncio.to_thread(WritableArchive, str(config.archive))
    picks, has_forgotten = await asyncio.to_thread(_history, ledger, slot)
    results = await read_all(config, ledger)

    def may_be_new(item: Item) -> bool:
        """Tells whether it may be new. One older than we remember may have been sent, if any digest is that old."""
        return not (has_forgotten and item.date and item.date < slot - MEMORY)

    items = ranked([list(filter(may_be_new, each.items)) for each in results], config.interests, slot)
    previous = reader.previous(picks)
    stories, left_out = await asyncio.to_thread(
        shortlist,
        items,
        [item for pick in picks for item in (pick, *pick.also)],
        room=reader.room - Question(config, reader, [], previous).tokens,
        at_least=config.picks,
        cost=reader.cost,
    )
    reports = [each.report for each in results]
    return Gathered(sources=reports, stories=stories, left_out=left_out, previous=previous)


def keep(archive: str, record: Record) -> tuple[Digest, bool]:
    """Returns the slot's digest, and whether it is this one: another process may have been quicker."""
    ledger = WritableArchive(archive)
    return (record.digest, True) if ledger.add(record) else (ledger.get(record.digest.id).digest, False)


async def _edit(config: Config, slot: datetime, reader: Reader, gathered: Gathered) -> Record:
    question = Question(config, reader, gathered.stories, gathered.previous)
    run = await question.ask() if gathered.stories else None
    made = Digest(
        id=digest_id(slot),
        slot=slot,
        language=config.writes_in,
        picks=question.picks(run.output) if run else [],
        sources=gathered.sources,
        considered=len(gathered.stories),
        left_out=gathered.left_out,
    )
    record = Record(
        digest=made, interests=config.interests, categories=config.categories, candidates=gathered.stories
    )
    if run is None:
        return record
    call = {
        "instructions": question.instructions,
        "prompt": f"{question.material}\n\n{question.task}",
        "answer": run.output.model_dump(mode="json"),
        "model": reader.name,
        "usage": run.usage,
    }
    return record.model_copy(update=call)


def _history(ledger: WritableArchive, slot: datetime) -> tuple[list[Pick], bool]:
    """Returns the recent picks, latest first, and whether there are older ones. What reached nobody does not count."""
    picks = []
    for record in reversed(list(ledger.records(since=slot - MEMORY))):
        if {each.status for each in ledger.deliveries(record.digest.id)} != {"failed"}:
            picks += record.digest.picks
    return picks, any(id < digest_id(slot - MEMORY) for id in ledger.ids())


async def _run_id(name: str) -> str:
    """Returns the id of the same work if it is under way or its process died, so that the model is not asked again."""
    for number in itertools.count(1):
        try:
            if (await runs.get(f"digest-{name}-{number}")).status in ("queued", "running"):
                break
        except RunNotFound:
            break
    return f"digest-{name}-{number}"


def _checked(config: Config, send: bool) -> Config:
    """Returns the config as the run records it. A variable that is not set is told of before any work is done."""
    expanded_place(str(config.archive), "archive")
    for source in config.sources:
        Address.configured(source.url)
    if send:
        destinations(config)
    return for_journal(config)


def _anchored(config: Config) -> Config:
    """Anchors the config, which must name its archive.

    A digest is known by its slot alone, so with a common default one config would deliver another's.
    """
    if not config.archive:
        raise UsageError('Give this Config an archive of its own, as in archive="digest-archive".')
    return config.anchored(Path.cwd(), config.archive)
