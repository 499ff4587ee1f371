"""This module turns what people have written in Slack into input for a run."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from kajitori.channels.slack.api import Api, Json, SlackError, log
from kajitori.channels.slack.ledger import Ledger, Turn
from kajitori.core.errors import RunNotFound
from kajitori.core.labels import Label
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, shorten
from kajitori.core.tools import Labelled
from kajitori.journal.journal import current_journal

MAX_EARLIER_POSTS = 200
_MARKUP = re.compile(r"<([^<>|]*)(?:\|([^<>]*))?>")


@dataclass(frozen=True, slots=True)
class InputReader:
    api: Api
    ledger: Ledger
    bot: str

    def text_of(self, message: Json) -> str:
        return text_of(message, self.bot)

    async def recovered(self, turn: Turn) -> Json | None:
        """Returns the message that was acknowledged just before a crash, unless it or its run has been deleted."""
        if turn.ts is None or await current_journal().lookup(turn.run):
            return None
        span: Json = {"oldest": turn.ts, "latest": turn.ts, "inclusive": True}
        found = [each async for each in self.api.messages(turn.channel, turn.thread_ts, **span)]
        return next((each for each in found if each["ts"] == turn.ts), None)

    async def context_for(self, turn: Turn, message: Json, tokens: int) -> list[Labelled]:
        """Returns what the run's thread has not heard yet. Anyone may have written it, so it is untrusted."""
        notes = []
        if turn.thread_ts and turn.thread_ts != turn.ts:
            notes.append(await self._earlier(turn, tokens))
        if forwarded := self.text_of({"text": attached(message)}):
            notes.append(prompt(__file__, "attached", text=_within(forwarded, tokens)))
        if names := [shorten(file.get("name") or "?", 100) for file in (message.get("files") or ())[:10]]:
            notes.append(prompt(__file__, "files", names=", ".join(names)))
        # A thread in a DM may hold what a private run has said.
        is_private = turn.place.is_direct and turn.thread_ts
        label = Label(f"slack:{turn.channel}", "untrusted", "private" if is_private else "internal")
        return [Labelled(note, label) for note in notes if note]

    async def _earlier(self, turn: Turn, tokens: int) -> str:
        posts: list[Json] = []
        left_out = 0
        try:
            async for post in self._unheard(turn):
                posts.append(post)
                if len(posts) > MAX_EARLIER_POSTS:
                    del posts[1]
                    left_out += 1
        except SlackError as error:
            log.warning("The earlier posts for run %s were not read. %s", turn.run, error)
            return prompt(__file__, "unread")
        if not posts:
            return ""
        lines = _fitted([_line(post, self.bot, tokens) for post in posts], left_out, tokens)
        return prompt(__file__, "earlier", posts="\n".join(lines))

    async def _unheard(self, turn: Turn) -> AsyncIterator[Json]:
        """Yields the posts since this person's last turn here, but for those that the thread's history has."""
        assert turn.ts is not None
        own = [each for each in await self.ledger.turns_of(turn.user, turn.thread) if each.run != turn.run]
        asked = {each.ts for each in own}
        since, now = (0, 0), _moment(turn.ts)
        for each in reversed(own):
            if each.ts and each.place == turn.place and _moment(each.ts) < now and await _is_talk(each):
                since = _moment(each.ts)
                break
        span = {"latest": turn.ts, "oldest": "{}.{:06d}".format(*since)}
        async for post in self.api.messages(turn.channel, turn.thread_ts, **span):
            if since < _moment(post["ts"]) < now and post["ts"] not in asked:
                author = await self.ledger.turn_that_posted(turn.channel, post["ts"])
                if not (author and author in own and (author.ts or await _is_talk(author))):
                    yield post


async def _is_talk(turn: Turn) -> bool:
    """Says whether the turn is part of its thread's history. A workflow's run is not, nor one that never started."""
    try:
        return "message" in (await current_journal().events(turn.run, upto=1))[0].data
    except RunNotFound:
        return False


def text_of(message: Json, bot: str) -> str:
    """Returns the text without Slack's markup, and without the mention that calls the bot."""
    text = _MARKUP.sub(_unmarked, re.sub(rf"<@{bot}(\|[^<>]*)?>", "", message.get("text") or ""))
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&").strip()


def _unmarked(match: re.Match[str]) -> str:
    target, label = match[1], match[2]
    if target.startswith("!"):
        return label or f"@{target[1:]}"
    if target.startswith(("@", "#")):
        return target[0] + (label or target[1:])
    if label and label == target.partition(":")[2].removeprefix("//"):  # Slack made the link, not the writer
        return label
    return f"{label} ({target})" if label and label != target else target


def attached(message: Json) -> str:
    """Returns forwarded messages, and what integrations put in attachments."""
    fields = ("pretext", "title", "text")
    return "\n".join(
        "\n".join(filter(None, map(each.get, fields))) or each.get("fallback", "")
        for each in message.get("attachments") or ()
    )


def _line(post: Json, bot: str, tokens: int) -> str:
    who = "you" if post.get("user") == bot else f"@{post.get('user') or post.get('username') or 'app'}"
    body = post.get("text") or "\n".join(_texts(post.get("blocks")))
    text = text_of({"text": f"{body}\n{attached(post)}"}, bot)
    # Indented, so that a post cannot pass a line off as someone else's.
    return f"{who}: " + "\n  ".join(_within(text, tokens // 2).splitlines())


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("text"), str):
        yield node["text"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _texts(child)


def _within(text: str, tokens: int) -> str:
    size = estimate_tokens(text)
    return text if size <= tokens else text[: len(text) * tokens // size] + "…"


def _fitted(lines: list[str], left_out: int, tokens: int) -> list[str]:
    """The first post says what a thread is about, and the latest say where it stands."""
    first, *rest = lines
    tokens -= estimate_tokens(first)
    kept: list[str] = []
    while rest and (tokens := tokens - estimate_tokens(rest[-1])) >= 0:
        kept.insert(0, rest.pop())
    gap = [prompt(__file__, "gap", count=left_out + len(rest))] if left_out or rest else []
    return [first, *gap, *kept]


def _moment(ts: str) -> tuple[int, int]:
    seconds, _, fraction = ts.partition(".")
    return int(seconds), int(fraction or 0)
