"""This module hands a digest to a file, SMTP, SES or Slack, and tells a failure from an outcome that nobody knows."""

from __future__ import annotations

import asyncio
import html
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from kajitori import KajitoriError
from kajitori.apps.digest.addresses import is_url
from kajitori.apps.digest.config import Config
from kajitori.apps.digest.records import Digest
from kajitori.apps.digest.stores import aws_client
from kajitori.apps.rendering import link_target
from kajitori.language import Words
from kajitori.text import opener
from kajitori.web import request_options, session

SLACK_SECONDS = 30.0
_TRIES = 3
_FAILURES_NAMED = 10
# By Slack's documentation, part of the call may have succeeded before these.
_UNSURE = ("internal_error", "fatal_error", "request_timeout", "service_unavailable")
_CHANNEL_ID = re.compile("[CDG][A-Z0-9]+")
_LOOK_ALIKES = str.maketrans({"*": "∗", "`": "ˋ", "~": "∼"})


class NotSent(KajitoriError):
    """This error says that nothing arrived, for certain. A sender that cannot tell raises `TimeoutError`."""


def write_file(pattern: str, digest: Digest) -> None:
    path = Path(pattern.replace("{id}", digest.id))
    formats = {
        ".html": digest.to_html,
        ".htm": digest.to_html,
        ".txt": digest.to_text,
        ".json": digest.model_dump_json,
    }
    content = formats.get(path.suffix.lower(), digest.to_markdown)().encode()
    try:
        # In place, so that it keeps the permissions that a web server may need. It is written again after a crash.
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb", opener=opener) as file:
            file.write(content)
    except OSError as error:
        raise NotSent(f"Cannot write {path}: {error.strerror}.") from None


def send_mail(config: Config, sender: str, recipient: str, digest: Digest, attempt: int) -> None:
    """Mails a digest with a Message-ID for each attempt, or a mailbox would hide one that was asked for again."""
    from kajitori.apps.mail.post import Smtp, compose, message_id_for

    content = compose(
        sender=sender,
        to=[recipient],
        subject=digest.title,
        text=digest.to_text(),
        html=digest.to_html(),
        message_id=message_id_for(f"{config.archive} {digest.id} {recipient} {attempt}", sender),
    )
    if config.mail == "ses":
        _send_by_ses(sender, recipient, content)
    else:
        Smtp.from_env().send(content)


def _send_by_ses(sender: str, recipient: str, content: bytes) -> None:
    client = aws_client("sesv2", attempts=1)  # boto3's own retry could send it twice
    from botocore import exceptions

    before_sending = (
        exceptions.EndpointConnectionError,
        exceptions.ConnectTimeoutError,
        exceptions.ProxyConnectionError,
        exceptions.NoCredentialsError,
        exceptions.CredentialRetrievalError,
    )
    try:
        client.send_email(
            FromEmailAddress=sender,
            Destination={"ToAddresses": [recipient]},
            Content={"Raw": {"Data": content}},
        )
    except exceptions.ClientError as error:
        is_refusal = 400 <= error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
        raise (NotSent if is_refusal else TimeoutError)(f"SES: {str(error).rstrip('.')}.") from None
    except before_sending:
        raise NotSent("SES cannot be reached. Check AWS_REGION and the credentials.") from None
    except exceptions.BotoCoreError:
        raise TimeoutError("The connection to SES broke before it answered.") from None


def _slack_text(digest: Digest) -> str:
    """Writes a digest for Slack, as text that cannot ping anyone."""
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


async def post_to_slack(channel: str, digest: Digest) -> None:
    """Posts to a channel, `webhook` or a webhook's URL.

    Raises `NotSent`, or `TimeoutError` if it may have been posted.
    """
    message = {"text": _slack_text(digest), "unfurl_links": False, "unfurl_media": False, "link_names": False}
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
    token = _setting("SLACK_BOT_TOKEN")
    return await _post(f"{api}/{method}", arguments, {"Authorization": f"Bearer {token}"})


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
                asyncio.timeout(SLACK_SECONDS),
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
        await asyncio.sleep(min(int(wait), SLACK_SECONDS) if re.fullmatch("[0-9]{1,6}", wait) else 1)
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
