"""This module stores and refreshes the OAuth tokens of `kajitori mail login`, which go only to their own servers."""

from __future__ import annotations

import asyncio
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from kajitori import home
from kajitori.apps.mail.post import servers
from kajitori.apps.mail.post.message import MailError
from kajitori.apps.mail.post.servers import said
from kajitori.text import save

MARGIN_SECONDS = 120
MAX_REPLY_BYTES = 100_000

_GMAIL_HOSTS = ("imap.gmail.com", "smtp.gmail.com", "imap.googlemail.com", "smtp.googlemail.com")


class Client(BaseModel):
    """A Client is the user's own OAuth client, as Google's console describes it."""

    client_id: str
    client_secret: str = Field(default="", repr=False)
    auth_uri: str = "https://accounts.google.com/o/oauth2/v2/auth"
    token_uri: str = "https://oauth2.googleapis.com/token"


class Login(BaseModel):
    version: Literal[1] = 1
    address: str
    client: Client
    refresh_token: str = Field(repr=False)
    access_token: str = Field(default="", repr=False)
    expires_at: float = 0.0


class Grant(BaseModel):
    """A Grant is a token endpoint's answer."""

    access_token: str = Field(default="", repr=False)
    refresh_token: str = Field(default="", repr=False)
    expires_in: float = 3600.0
    scope: str | None = None
    error: str = ""
    error_description: str = ""


def path_of(address: str) -> Path:
    name = hashlib.sha256(address.lower().encode(errors="replace")).hexdigest()[:32]
    return home() / "mail" / "logins" / f"{name}.json"


def load(address: str) -> Login | None:
    path = path_of(address)
    try:
        return Login.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        raise MailError(
            f"{path} is damaged or from a newer release. "
            f"Run `kajitori mail login {address} --client-secrets FILE` again."
        ) from None


def store(login: Login, grant: Grant) -> None:
    renewed = {
        "access_token": grant.access_token,
        "refresh_token": grant.refresh_token or login.refresh_token,
        "expires_at": time.time() + grant.expires_in,
    }
    path = path_of(login.address)
    try:
        save(path, login.model_copy(update=renewed).model_dump_json().encode())
    except OSError as error:
        raise MailError(f"Cannot write {path}: {error.strerror}.") from None


def access_token(address: str, host: str) -> str | None:
    """Returns a token that is good for two minutes or more. None if the user has not logged in."""
    if not (login := load(address)):
        return None
    # Google's token opens the whole mailbox, so a mistyped host must not get it.
    issuer = urlsplit(login.client.token_uri).hostname or ""
    if issuer.endswith((".google.com", ".googleapis.com")) and host not in _GMAIL_HOSTS:
        raise MailError(f"The login of {address} is for Gmail, and is not shown to {host}. Check the URL.")
    if login.expires_at > time.time() + MARGIN_SECONDS:
        return login.access_token
    grant = ask(login.client, grant_type="refresh_token", refresh_token=login.refresh_token)
    if grant.error == "invalid_grant":
        raise MailError(
            f"The login of {address} has expired or was revoked. Google ends one when the password changes, and "
            f"after 7 days while the OAuth app's status is Testing. Run `kajitori mail login {address}`."
        )
    if not grant.access_token:
        raise MailError(f"The login of {address} could not be renewed: {refusal(login.client, grant)}.")
    store(login, grant)
    return grant.access_token


def refusal(client: Client, grant: Grant) -> str:
    cause = said(f"{grant.error} {grant.error_description}", client.client_secret) or "no token was given"
    is_about_client = grant.error in ("invalid_client", "deleted_client", "unauthorized_client")
    return f"{cause}. Log in with a new --client-secrets file" if is_about_client else cause


def ask(client: Client, **form: str) -> Grant:
    """Makes one request to the token endpoint. It has a thread of its own, since the caller's may be running a loop."""
    form |= {"client_id": client.client_id, "client_secret": client.client_secret}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(asyncio.run, _post(client.token_uri, form)).result()
    if isinstance(answer, str):
        raise MailError(
            f"Cannot get a token from {urlsplit(client.token_uri).hostname}: {answer}. Try again."
        )
    return answer


async def _post(url: str, form: dict[str, str]) -> Grant | str:
    """Returns the answer, or why there is none."""
    import aiohttp

    from kajitori.web import request_options, session

    options: dict[str, Any] = {"allow_redirects": False, **request_options(url)}
    try:
        async with (
            asyncio.timeout(servers.TIMEOUT_SECONDS),
            (await session()).post(url, data=form, **options) as reply,
        ):
            body = b""
            while len(body) < MAX_REPLY_BYTES and (chunk := await reply.content.read(MAX_REPLY_BYTES)):
                body += chunk
    except (aiohttp.ClientError, OSError) as error:
        return said(str(error)) or "it did not answer in time"
    try:
        return Grant.model_validate_json(body)
    except ValidationError:
        return f"it answered {reply.status}, and not with a token"
