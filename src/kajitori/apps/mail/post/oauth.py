"""This module logs in to Gmail by OAuth for an installed app (RFC 8252), with the user's own client."""

from __future__ import annotations

import base64
import hashlib
import json
import queue
import secrets
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlencode, urlsplit

from kajitori import UsageError
from kajitori.apps.mail.post import tokens
from kajitori.apps.mail.post.composing import on_the_wire
from kajitori.apps.mail.post.message import MailError
from kajitori.apps.mail.post.servers import said
from kajitori.apps.mail.post.tokens import Client, Login
from kajitori.text import read_text
from kajitori.web import is_loopback

SCOPE = "https://mail.google.com/"  # IMAP and SMTP accept no narrower one
CONSENT_SECONDS = 600.0
MAX_SECRETS_BYTES = 1_000_000

_WHERE = "In the Google Cloud console, create an OAuth client of type Desktop app and download its JSON."


def log_in(address: str, client_secrets: str | None, visit: Callable[[str], None]) -> str:
    """Has the user `visit` the consent page, stores the tokens, and returns the address as it was stored."""
    try:
        address = on_the_wire(address)
    except MailError as error:
        raise UsageError(str(error)) from None
    client = _client(address, client_secrets)
    verifier, state = secrets.token_urlsafe(64), secrets.token_urlsafe(32)
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=").decode()
    with _Listener(state) as listener:
        redirect = f"http://127.0.0.1:{listener.server_address[1]}/"
        query = {
            "client_id": client.client_id,
            "redirect_uri": redirect,
            "response_type": "code",
            "scope": SCOPE,
            "state": state,
            "code_challenge": challenge,
            "code_challenge_method": "S256",
            "login_hint": address,
            "access_type": "offline",
            "prompt": "consent",  # or a second login may get no refresh token
        }
        page = client.auth_uri + ("&" if "?" in client.auth_uri else "?") + urlencode(query)
        code = listener.code(lambda: visit(page))
    grant = tokens.ask(
        client, grant_type="authorization_code", code=code, code_verifier=verifier, redirect_uri=redirect
    )
    if not grant.access_token:
        raise MailError(f"The login failed: {tokens.refusal(client, grant)}.")
    if grant.scope is not None and SCOPE not in grant.scope.split():
        raise MailError("Access to mail was not granted. Log in again, and tick the box for Gmail.")
    if not grant.refresh_token:
        raise MailError(f"No refresh token was given, so the login would last an hour. {_WHERE}")
    tokens.store(Login(address=address, client=client, refresh_token=grant.refresh_token), grant)
    return address


def _client(address: str, path: str | None) -> Client:
    if path is None:
        if earlier := tokens.load(address):
            return earlier.client
        raise UsageError(f"The first login needs --client-secrets FILE. {_WHERE}")
    text = read_text(path, MAX_SECRETS_BYTES)
    try:
        client = Client.model_validate(json.loads(text)["installed"])
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). {_WHERE}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} does not describe a desktop OAuth client. {_WHERE}") from None
    if not (_is_private(client.auth_uri) and _is_private(client.token_uri)):
        raise UsageError(f"{path}: auth_uri and token_uri must begin with https://.")
    return client


def _is_private(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    host = parts.hostname or ""
    return bool(host) and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(host)))


class _Listener(socketserver.ThreadingTCPServer):
    """This server is where the browser comes back to. It has threads, since a browser opens idle connections."""

    daemon_threads = True

    def __init__(self, state: str) -> None:
        super().__init__(("127.0.0.1", 0), _Redirect)
        self.state = state
        self.answers: queue.Queue[dict[str, str]] = queue.Queue()

    def code(self, visit: Callable[[], None]) -> str:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        try:
            visit()
            answer = self.answers.get(timeout=CONSENT_SECONDS)
        except queue.Empty:
            raise MailError(f"Nobody answered in {CONSENT_SECONDS / 60:g} minutes. Log in again.") from None
        finally:
            self.shutdown()
        if "code" not in answer:
            raise MailError(
                f"Access was not allowed ({said(answer.get('error', 'no code came back'))}). "
                "While the OAuth app's status is Testing, the address must be one of its test users."
            )
        return answer["code"]

    def handle_error(self, request: object, client_address: object) -> None:
        """Stays silent, since a browser that hangs up early is no reason to print a traceback."""


class _Redirect(BaseHTTPRequestHandler):
    server: _Listener
    timeout = 10

    def do_GET(self) -> None:
        answer = dict(parse_qsl(self.path.partition("?")[2]))
        is_ours = secrets.compare_digest(answer.get("state", "").encode(), self.server.state.encode())
        words = "Return to the terminal. / ターミナルに戻ってください。" if is_ours else "Not this login."
        try:
            self.send_response(200 if is_ours else 400)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(words.encode())
        finally:
            if is_ours:
                self.server.answers.put(answer)

    def log_message(self, format: str, *arguments: object) -> None:
        """Logs nothing, since the request's line holds the code."""
