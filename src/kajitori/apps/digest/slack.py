"""This module posts a digest to Slack, by an incoming webhook or as a bot. Its text cannot ping anyone or unfurl."""

from __future__ import annotations

import asyncio
import html
import json
import os
import re
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from kajitori.apps.digest.addresses import is_url
from kajitori.apps.digest.destinations import NotSent
from kajitori.apps.digest.records import Digest
from kajitori.apps.rendering import link_target
from kajitori.language import Words
from kajitori.web import request_options, session

SECONDS = 30.0
_TRIES = 3
_FAILURES_NAMED = 10
# By Slack's documentation, part of the call may have succeeded before these.
_UNSURE = ("internal_error", "fatal_error", "request_timeout", "service_unavailable")
_CHANNEL_ID = re.compile("[CDG][A-Z0-9]+")
_LOOK_ALIKES = str.maketrans({"*": "∗", "`": "ˋ", "~": "∼"})


def slack_text(digest: Digest) -> str:
    lines = [f"*{_escaped(digest.title)}*"]
    for category, picks in digest.by_category().items():
        lines += ["", f"*{_escaped(category)}*"]
        for pick in picks:
            link = f"<{html.escape(link_target(pick.url), quote=False)}|{_escaped(pick.title)}>"
            lines += [f"• {link} ({_escaped(digest.byline(pick))})", _escaped(pick.summary)]
    lines += ["", _escaped(digest.footnote)]
    if names := [source.name for source in digest.failures]:
        shown = ", ".join(names[:_FAILURES_NAMED]) + (", …" if names[_FAILURES_NAMED:] else "")
        lines.append(f"{Words(__file__, digest.language)('failed_sources')}: {_escaped(shown)}")
    return "\n".join(lines)


async def post(channel: str, digest: Digest) -> None:
    """Posts to a channel, `webhook` or a webhook's URL.

    Raises `NotSent`, or `TimeoutError` if it may have been posted.
    """
    message = {"text": slack_text(digest), "unfurl_links": False, "unfurl_media": False, "link_names": False}
    if channel == "webhook" or is_url(channel):
        await _post(channel if is_url(channel) else _setting("SLACK_WEBHOOK_URL"), message, {})
        return
    body = await _call("chat.postMessage", {**message, "channel": channel})
    try:
        answer = json.loads(body)
        error = None if answer["ok"] else _error_code(str(answer.get("error")))
    except (ValueError, LookupError, TypeError):
        raise TimeoutError("Slack's answer cannot be read.") from None
    if error:
        raise (TimeoutError if error in _UNSURE else NotSent)(f"Slack answered {error}.")


async def was_posted(channel: str, digest: Digest, since: datetime) -> bool:
    """Tells whether the channel's history shows the digest. False proves nothing.

    Only a bot can ask, about a channel that is named by its id, and with the scope to read its history.
    """
    if not _CHANNEL_ID.fullmatch(channel):
        return False
    span = {"channel": channel, "oldest": f"{since.timestamp():.6f}", "limit": 200}
    links = [html.escape(link_target(pick.url), quote=False) for pick in digest.picks]
    try:
        messages = json.loads(await _call(f"conversations.history?{urlencode(span)}", {}))["messages"]
        texts = [each.get("text", "") for each in messages if each.get("bot_id")]
    except (NotSent, TimeoutError, ValueError, LookupError, TypeError):
        return False
    return any(all(part in text for part in (f"*{_escaped(digest.title)}*", *links)) for text in texts)


async def _call(method: str, arguments: dict[str, Any]) -> bytes:
    api = os.environ.get("SLACK_API_URL", "").rstrip("/") or "https://slack.com/api"
    return await _post(
        f"{api}/{method}", arguments, {"Authorization": f"Bearer {_setting('SLACK_BOT_TOKEN')}"}
    )


async def _post(url: str, message: dict[str, Any], headers: dict[str, str]) -> bytes:
    """Sends one request. No error quotes the URL or the library's own words: a webhook's address is its secret."""
    import aiohttp

    headers = {**headers, "Content-Type": "application/json; charset=utf-8"}
    content = json.dumps(message, ensure_ascii=False).encode()
    for tries_left in reversed(range(_TRIES)):
        try:
            if not is_url(url):
                raise ValueError
            options = {"allow_redirects": False, **request_options(url)}
            async with (
                asyncio.timeout(SECONDS),
                (await session()).post(url, data=content, headers=headers, **options) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, ValueError):
            raise NotSent("Slack cannot be reached. Check its URL and the network.") from None
        except (aiohttp.ClientError, OSError):
            raise TimeoutError("The connection to Slack broke, or it did not answer.") from None
        if response.status != 429 or not tries_left:
            break
        wait = response.headers.get("Retry-After", "")
        await asyncio.sleep(min(int(wait), SECONDS) if re.fullmatch("[0-9]{1,6}", wait) else 1)
    if response.status >= 300:
        problem = f"Slack answered {response.status} {_error_code(body.decode(errors='replace'))}".strip()
        raise (TimeoutError if response.status >= 500 or response.status == 303 else NotSent)(f"{problem}.")
    return body


def _setting(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise NotSent(f"Set {name}.")
    return value


def _error_code(text: str) -> str:
    return text if re.fullmatch("[a-z_]{1,60}", text) else "(an error)"


def _escaped(text: str) -> str:
    """Escapes text. Slack has no escape for its emphasis marks, so they become letters that look like them."""
    text = re.sub(r"@(?=here|channel|everyone)", "@\u200b", text, flags=re.IGNORECASE)
    return html.escape(text.translate(_LOOK_ALIKES), quote=False)
