"""This module delivers a digest once to each destination.

Every attempt is claimed in the archive before it is made, and settled there afterwards. So this holds between
processes that share no journal, and an attempt that a crash cut short stays visible as unknown.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from kajitori import KajitoriError, UsageError
from kajitori.apps.digest.addresses import expanded_place, has_variable
from kajitori.apps.digest.archive import WritableArchive
from kajitori.apps.digest.config import MAX_RECIPIENTS, Config, is_address
from kajitori.apps.digest.destinations import post_to_slack, send_mail, was_posted, write_file
from kajitori.apps.digest.records import Delivery, Digest
from kajitori.text import expand

TERMINAL = "terminal"
_PATIENCE_SECONDS = 5.0  # from its claim, for another process's attempt to be settled
_CLOCK_SLACK = timedelta(minutes=1)  # by which our clock may be ahead of Slack's
_UNSETTLED = "The process that was sending it died, or is still at work."


@dataclass(frozen=True, slots=True)
class Destination:
    """A Destination is one place that a digest goes to.

    The archive knows it by `name`, which follows a variable's value. The journal gets `label`, as written.
    """

    name: str
    label: str
    send: Callable[[Digest, int], Awaitable[None]]
    written: dict[str, str]
    """How the config writes the values that an error may quote."""
    channel: str = ""

    def is_called(self, name: str) -> bool:
        return name.lower() in (self.name.lower(), self.label.lower(), self.name.partition(":")[0])

    def labelled(self, delivery: Delivery) -> Delivery:
        detail = delivery.detail
        for value, written in self.written.items():
            detail = detail.replace(value, written)
        return delivery.model_copy(update={"destination": self.label, "detail": detail})


async def deliver(
    config: Config, digest: Digest, again: bool = False, to: str | None = None
) -> list[Delivery]:
    """Returns what stands at each destination afterwards. An empty digest goes nowhere."""
    every = destinations(config)
    chosen = [each for each in every if to is None or each.is_called(to)]
    if not chosen:
        known = ", ".join(each.label for each in every)
        raise UsageError(f"There is no destination {to!r:.80}. The config has: {known}.")
    if not digest.picks:
        return []
    ledger = await asyncio.to_thread(WritableArchive, str(config.archive))
    earlier = await _deliveries_so_far(ledger, digest)
    made = [await _attempt(ledger, digest, each, earlier.get(each.name), again) for each in chosen]
    return [
        each.labelled(await _reconciled(ledger, each.channel, digest, delivery))
        for each, delivery in zip(chosen, made, strict=True)
    ]


def destinations(config: Config) -> list[Destination]:
    """Returns the destinations, with the variables as they are now. Raises `UsageError`."""
    found: list[Destination] = []
    if config.file:
        path = expanded_place(config.file, "file")
        found.append(Destination("file", "file", partial(_to_file, path), {path: config.file}))
    for written in config.recipients:
        sender = expand(str(config.sender), "The digest's `sender`").strip()
        for label, recipient in _values(written, "recipients"):
            for variable, address in ((label, recipient), (config.sender, sender)):
                if not is_address(address):
                    raise UsageError(f"{variable} does not give a mail address such as name@example.com.")
            send = partial(_to_mailbox, config, sender, recipient)
            forms = {recipient: label, sender: str(config.sender)}
            found.append(Destination(f"mail:{recipient.lower()}", f"mail:{_cased(label)}", send, forms))
    for written in config.slack:
        for label, channel in _values(written, "slack"):
            if channel.startswith("xox"):
                raise UsageError(f"{label} gives a token, not a channel. Put it in SLACK_BOT_TOKEN.")
            name = label if "://" in channel else channel.lower()  # a webhook's URL is its secret
            send = partial(_to_slack, channel)
            found.append(Destination(f"slack:{name}", f"slack:{_cased(label)}", send, {}, channel))
    unique = {each.name: each for each in found}
    return list(unique.values()) or [Destination(TERMINAL, TERMINAL, _to_terminal, {})]


def _values(written: str, field: str) -> list[tuple[str, str]]:
    """Returns each value with its label. A variable may hold several, with commas between them."""
    if not has_variable(written):
        return [(written, written)]
    values = re.findall(r"[^\s,、，]+", expand(written, f"The digest's `{field}`"))
    if not 0 < len(values) <= MAX_RECIPIENTS:
        raise UsageError(f"{written} in the digest's `{field}` must give 1 to {MAX_RECIPIENTS} values.")
    return [(f"{written}[{n}]" if values[1:] else written, value) for n, value in enumerate(values, 1)]


def _cased(label: str) -> str:
    return label if has_variable(label) else label.lower()


async def _to_file(path: str, digest: Digest, attempt: int) -> None:
    await asyncio.to_thread(write_file, path, digest)


async def _to_mailbox(config: Config, sender: str, recipient: str, digest: Digest, attempt: int) -> None:
    await asyncio.to_thread(send_mail, config, sender, recipient, digest, attempt)


async def _to_slack(channel: str, digest: Digest, attempt: int) -> None:
    await post_to_slack(channel, digest)


async def _to_terminal(digest: Digest, attempt: int) -> None:
    """Sends nothing, since the caller shows the digest."""


async def _attempt(
    ledger: WritableArchive, digest: Digest, to: Destination, last: Delivery | None, again: bool
) -> Delivery:
    is_harmless_twice = to.name in ("file", TERMINAL)
    if last and not again and last.status == "sent":
        return last
    if last and not again and last.status == "unknown" and not is_harmless_twice:
        return await _awaited(ledger, digest, last)
    claim = Delivery(
        destination=to.name,
        status="unknown",
        attempt=last.attempt + 1 if last else 1,
        time=datetime.now(UTC),
        detail=_UNSETTLED,
    )
    if not await asyncio.to_thread(ledger.claim, digest.id, claim):
        return await _awaited(ledger, digest, claim)
    status, detail = "sent", ""
    try:
        await to.send(digest, claim.attempt)
    except TimeoutError as error:
        status, detail = "unknown", str(error)
    except KajitoriError as error:
        status, detail = "failed", str(error)
    result = claim.model_copy(update={"status": status, "detail": detail, "is_new": True})
    await asyncio.to_thread(ledger.settle, digest.id, result)
    return result


async def _reconciled(ledger: WritableArchive, channel: str, digest: Digest, delivery: Delivery) -> Delivery:
    """Marks an unknown post as sent if Slack's history shows it. Results are never rewritten, so this adds one."""
    # A later attempt gets no allowance for the clocks, or it could find the post of an earlier one.
    since = delivery.time - _CLOCK_SLACK if delivery.attempt == 1 else delivery.time
    if delivery.status != "unknown" or not channel or not await was_posted(channel, digest, since):
        return delivery
    claim = delivery.model_copy(update={"attempt": delivery.attempt + 1})
    found = claim.model_copy(update={"status": "sent", "detail": ""})
    if await asyncio.to_thread(ledger.claim, digest.id, claim):
        await asyncio.to_thread(ledger.settle, digest.id, found)
    return found


async def _awaited(ledger: WritableArchive, digest: Digest, attempt: Delivery) -> Delivery:
    """Waits a moment for someone else's attempt, in case it is still under way."""
    for _ in range(int(_PATIENCE_SECONDS * 4)):
        attempt = (await _deliveries_so_far(ledger, digest))[attempt.destination]
        age = (datetime.now(UTC) - attempt.time).total_seconds()
        if attempt.detail != _UNSETTLED or age > _PATIENCE_SECONDS:
            break
        await asyncio.sleep(0.25)
    return attempt


async def _deliveries_so_far(ledger: WritableArchive, digest: Digest) -> dict[str, Delivery]:
    return {each.destination: each for each in await asyncio.to_thread(ledger.deliveries, digest.id)}
