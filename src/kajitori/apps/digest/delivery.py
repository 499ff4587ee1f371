"""Delivers a digest once to each destination.

Every attempt is claimed in the archive before it is made, and settled there afterwards. So this holds between
processes that share no journal, and an attempt that a crash cut short stays visible as unknown.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from kajitori import KajitoriError, UsageError
from kajitori.apps.digest import slack
from kajitori.apps.digest.archive import Ledger
from kajitori.apps.digest.config import Config
from kajitori.apps.digest.destinations import send_mail, write_file
from kajitori.apps.digest.records import Delivery, Digest

TERMINAL = "terminal"
_PATIENCE_SECONDS = 5.0  # from its claim, for another process's attempt to be settled
_CLOCK_SLACK = timedelta(minutes=1)  # by which our clock may be ahead of Slack's
_UNSETTLED = "The process that was sending it died, or is still at work."
_Sender = Callable[[Digest, int], Awaitable[None]]


async def deliver(
    config: Config, digest: Digest, again: bool = False, to: str | None = None
) -> list[Delivery]:
    """What stands at each destination afterwards. An empty digest goes nowhere."""
    senders = _senders(config)
    chosen = [name for name in senders if to is None or to.lower() in (name.lower(), name.partition(":")[0])]
    if not chosen:
        raise UsageError(f"There is no destination {to!r:.80}. The config has: {', '.join(senders)}.")
    if not digest.picks:
        return []
    ledger = await asyncio.to_thread(Ledger, str(config.archive))
    earlier = await _deliveries_so_far(ledger, digest)
    made = [await _attempt(ledger, digest, name, senders[name], earlier.get(name), again) for name in chosen]
    return [await _reconciled(ledger, config, digest, each) for each in made]


def _senders(config: Config) -> dict[str, _Sender]:
    async def to_file(digest: Digest, attempt: int) -> None:
        await asyncio.to_thread(write_file, str(config.file), digest)

    async def to_mailbox(recipient: str, digest: Digest, attempt: int) -> None:
        await asyncio.to_thread(send_mail, config, recipient, digest, attempt)

    async def to_slack(channel: str, digest: Digest, attempt: int) -> None:
        await slack.post(channel, digest)

    async def to_terminal(digest: Digest, attempt: int) -> None:
        """The caller shows it."""

    senders: dict[str, _Sender] = {"file": to_file} if config.file else {}
    for recipient in config.recipients:
        senders[f"mail:{recipient.lower()}"] = partial(to_mailbox, recipient)
    for channel in config.slack:
        senders[f"slack:{channel.lower()}"] = partial(to_slack, channel)
    return senders or {TERMINAL: to_terminal}


async def _attempt(
    ledger: Ledger, digest: Digest, name: str, send: _Sender, last: Delivery | None, again: bool
) -> Delivery:
    is_harmless_twice = name in ("file", TERMINAL)
    if last and not again and last.status == "sent":
        return last
    if last and not again and last.status == "unknown" and not is_harmless_twice:
        return await _awaited(ledger, digest, last)
    claim = Delivery(
        destination=name,
        status="unknown",
        attempt=last.attempt + 1 if last else 1,
        time=datetime.now(UTC),
        detail=_UNSETTLED,
    )
    if not await asyncio.to_thread(ledger.claim, digest.id, claim):
        return await _awaited(ledger, digest, claim)
    status, detail = "sent", ""
    try:
        await send(digest, claim.attempt)
    except TimeoutError as error:
        status, detail = "unknown", str(error)
    except KajitoriError as error:
        status, detail = "failed", str(error)
    result = claim.model_copy(update={"status": status, "detail": detail, "is_new": True})
    await asyncio.to_thread(ledger.settle, digest.id, result)
    return result


async def _reconciled(ledger: Ledger, config: Config, digest: Digest, delivery: Delivery) -> Delivery:
    """An unknown post that Slack's history shows is sent. Results are never rewritten, so this adds one."""
    channel = {f"slack:{each.lower()}": each for each in config.slack}.get(delivery.destination)
    # A later attempt gets no allowance for the clocks, or it could find the post of an earlier one.
    since = delivery.time - _CLOCK_SLACK if delivery.attempt == 1 else delivery.time
    if delivery.status != "unknown" or not channel or not await slack.was_posted(channel, digest, since):
        return delivery
    claim = delivery.model_copy(update={"attempt": delivery.attempt + 1})
    found = claim.model_copy(update={"status": "sent", "detail": ""})
    if await asyncio.to_thread(ledger.claim, digest.id, claim):
        await asyncio.to_thread(ledger.settle, digest.id, found)
    return found


async def _awaited(ledger: Ledger, digest: Digest, attempt: Delivery) -> Delivery:
    """Someone else's attempt, which is given a moment in case it is still under way."""
    for _ in range(int(_PATIENCE_SECONDS * 4)):
        attempt = (await _deliveries_so_far(ledger, digest))[attempt.destination]
        age = (datetime.now(UTC) - attempt.time).total_seconds()
        if attempt.detail != _UNSETTLED or age > _PATIENCE_SECONDS:
            break
        await asyncio.sleep(0.25)
    return attempt


async def _deliveries_so_far(ledger: Ledger, digest: Digest) -> dict[str, Delivery]:
    return {each.destination: each for each in await asyncio.to_thread(ledger.deliveries, digest.id)}
