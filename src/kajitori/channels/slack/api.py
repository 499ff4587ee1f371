"""This module calls Slack's Web API, waits out a rate limit, and fails with our own error."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from kajitori.core.error_kinds import fate_of
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.network import http

Json = dict[str, Any]
log = logging.getLogger("kajitori.slack")
# Below errors, the library's own log quotes whole messages.
library_log = logging.getLogger("kajitori.slack.library")
library_log.setLevel(logging.ERROR)

_TRIES = 5
_LONGEST_WAIT = 120.0
_PAGE, _MAX_PAGES = 200, 25
_PASSING = ("ratelimited", "internal_error", "fatal_error", "service_unavailable", "request_timeout")
_ABOUT_TOKEN = ("invalid_auth", "token_revoked", "token_expired", "account_inactive")


class SlackError(KajitoriError):
    """An error that `is_passing` can be tried later. Unless it `is_refusal`, the call may have taken effect."""

    def __init__(self, method: str, code: str, *, is_passing: bool, is_refusal: bool) -> None:
        super().__init__(f"Slack's {method} failed: {code}.")
        self.code, self.is_passing, self.is_refusal = code, is_passing, is_refusal
        self.is_about_token = code in _ABOUT_TOKEN


class Api:
    def __init__(self, token: str) -> None:
        try:
            import slack_bolt  # noqa: F401
            from slack_sdk.web.async_client import AsyncWebClient
        except ImportError:
            raise UsageError("Slack needs an extra: pip install 'kajitori[slack]'") from None
        url = os.environ.get("SLACK_API_URL", "").strip() or AsyncWebClient.BASE_URL
        if not url.startswith(("http://", "https://")):
            raise UsageError("SLACK_API_URL must start with https:// or http://.")
        options = http.request_options(url)
        self._session = http.new_session()
        # No retry handlers: the library's would post a message again when only its answer was lost.
        self.client = AsyncWebClient(
            token,
            base_url=url.rstrip("/") + "/",
            session=self._session,
            ssl=options.get("ssl"),
            logger=library_log,
            retry_handlers=[],
        )
        self.client.proxy = options.get("proxy")  # its own choice would ignore NO_PROXY

    async def close(self) -> None:
        await self._session.close()

    async def call(self, method: str, *, tries: int = _TRIES, **arguments: Any) -> Json:
        import aiohttp
        from slack_sdk.errors import SlackApiError

        send = getattr(self.client, method.replace(".", "_"))
        while True:
            tries -= 1
            try:
                async with asyncio.timeout(self.client.timeout):
                    return dict((await send(**arguments)).data)
            except (aiohttp.ClientError, OSError) as error:
                why, is_refusal = f"no answer ({type(error).__name__})", fate_of(error) == "failed"
                raise SlackError(method, why, is_passing=True, is_refusal=is_refusal) from None
            except SlackApiError as error:
                response, is_refusal = error.response, fate_of(error) == "failed"
            status = getattr(response, "status_code", None) or response.status
            if status == 429 and tries:
                await asyncio.sleep(_wait(response.headers))
                continue
            data = getattr(response, "data", None)
            code = isinstance(data, dict) and data.get("error")
            is_passing = not code or code in _PASSING or status == 429 or status >= 500
            raise SlackError(method, code or f"HTTP {status}", is_passing=is_passing, is_refusal=is_refusal)

    async def messages(self, channel: str, thread_ts: str | None, **span: Any) -> AsyncIterator[Json]:
        """Yields a thread's messages, oldest first, or with no thread those at the top level, newest first."""
        method = "conversations.replies" if thread_ts else "conversations.history"
        arguments = {"channel": channel, "limit": _PAGE, **span, **({"ts": thread_ts} if thread_ts else {})}
        seen, cursor = set(), None
        for _ in range(_MAX_PAGES):
            page = await self.call(method, cursor=cursor, **arguments)
            for message in page.get("messages", ()):
                if message["ts"] not in seen:  # a thread's first message heads every page
                    seen.add(message["ts"])
                    yield message
            if not (cursor := page.get("response_metadata", {}).get("next_cursor")):
                return


def _wait(headers: Any) -> float:
    given = next((value for name, value in headers.items() if name.lower() == "retry-after"), "")
    return min(float(given), _LONGEST_WAIT) if str(given).isdecimal() else 1.0
