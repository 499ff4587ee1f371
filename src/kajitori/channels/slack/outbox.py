"""This module posts each message once, also when the process or the connection died while it was being sent."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Sequence

from kajitori.channels.slack.api import Api, Json, SlackError, log
from kajitori.channels.slack.ledger import Ledger, Place, Post
from kajitori.channels.slack.messages import Message

SETTLE_SECONDS = 30.0  # for a post whose answer was lost to show in the history, before it is made again

_WAITS = (0.5, 2.0)
_CLOCK_SLACK = 600  # seconds by which our clock may be ahead of Slack's
_LITERAL: Json = {"parse": "none", "link_names": False}
# An unfurl fetches the address, which would hand over whatever a model had been led to write into it.
_NO_PREVIEWS: Json = {"unfurl_links": False, "unfurl_media": False}


class Outbox:
    def __init__(self, api: Api, ledger: Ledger) -> None:
        self._api, self._ledger = api, ledger
        self._direct: dict[str, str] = {}

    async def direct(self, member: str) -> Place:
        if member not in self._direct:
            self._direct[member] = (await self._api.call("conversations.open", users=member))["channel"]["id"]
        return Place(self._direct[member])

    async def post(self, key: str, run: str, place: Place, message: Message, pause: str | None = None) -> str:
        """Returns the `ts` of the one message that has this key."""
        for wait in _WAITS:
            try:
                return await self.try_post(key, run, place, message, pause)
            except SlackError as error:
                if not error.is_passing:
                    raise
                await asyncio.sleep(wait)
        return await self.try_post(key, run, place, message, pause)

    async def post_all(
        self, key: str, run: str, place: Place, messages: Sequence[Message], pause: str | None = None
    ) -> None:
        """Posts each message. The last has the buttons of `pause`."""
        for number, message in enumerate(messages, 1):
            await self.post(
                f"{key} {number}", run, place, message, pause if number == len(messages) else None
            )

    async def update(self, channel: str, ts: str, message: Message, *, tries: int = 5) -> None:
        """An edit cannot forbid unfurling, so give it no link."""
        content: Json = {"text": message.text, "blocks": list(message.blocks), **_LITERAL}
        await self._api.call("chat.update", tries=tries, channel=channel, ts=ts, **content)

    async def delete(self, key: str) -> None:
        if post := await self._ledger.post(key):
            try:
                if ts := await self.ts_of(post):
                    await self._api.call("chat.delete", channel=post.channel, ts=ts)
            except SlackError as error:
                if error.is_passing:
                    raise
                log.info("A progress message was not deleted. %s", error)
            await self._ledger.forget(key)

    async def post_ephemeral(self, place: Place, member: str, text: str) -> None:
        """Posts a note that only this member sees."""
        await self._api.call(
            "chat.postEphemeral", channel=place.channel, thread_ts=place.thread_ts, user=member, text=text
        )

    async def ts_of(self, post: Post) -> str | None:
        """Returns None if the post was not found, or could not be looked for."""
        try:
            return await self._find(post)
        except SlackError as error:
            if error.is_passing:
                raise
            log.warning("Cannot tell whether a message of run %s was posted. %s", post.run, error)
        return None

    async def try_post(
        self, key: str, run: str, place: Place, message: Message, pause: str | None = None
    ) -> str:
        """Posts as `post` does, with one try. If an earlier try cannot be looked for, this raises and posts nothing."""
        if post := await self._ledger.post(key):
            if ts := await self._await_arrival(post):
                return ts
            await self._ledger.forget(key)
        await self._ledger.begin(key, run, place, pause)
        first, *rest = message.blocks
        try:
            answer = await self._api.call(
                "chat.postMessage",
                channel=place.channel,
                thread_ts=place.thread_ts,
                text=message.text,
                blocks=[{**first, "block_id": _mark(key)}, *rest],
                **_LITERAL,
                **_NO_PREVIEWS,
            )
        except SlackError as error:
            if error.is_refusal:
                await self._ledger.forget(key)
            raise
        await self._ledger.confirm(key, answer["ts"])
        return str(answer["ts"])

    async def _await_arrival(self, post: Post) -> str | None:
        """A request may still be on its way when the history is read, so a no counts only after a while."""
        until, wait = min(time.time(), post.begun + _CLOCK_SLACK) + SETTLE_SECONDS, _WAITS[0]
        while True:
            left = until - time.time()
            if (ts := await self._find(post)) or left <= 0:
                return ts
            await asyncio.sleep(min(wait, left))
            wait *= 2

    async def _find(self, post: Post) -> str | None:
        """Slack has no idempotency key, so a post that was never confirmed is looked for by its mark."""
        if post.ts:
            return post.ts
        oldest = f"{post.begun - _CLOCK_SLACK:.6f}"
        async for message in self._api.messages(post.channel, post.thread_ts, oldest=oldest):
            if any(block.get("block_id") == _mark(post.key) for block in message.get("blocks", ())):
                await self._ledger.confirm(post.key, message["ts"])
                return str(message["ts"])
        return None


def _mark(key: str) -> str:
    return "kajitori-" + hashlib.sha256(key.encode()).hexdigest()[:24]
