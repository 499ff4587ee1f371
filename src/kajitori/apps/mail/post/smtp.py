"""This module sends a message, and says truly whether it went: yes, no, or nobody can tell."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import smtplib

from kajitori import UsageError
from kajitori.apps.mail.post import servers
from kajitori.apps.mail.post.composing import on_the_wire
from kajitori.apps.mail.post.headers import addresses_of
from kajitori.apps.mail.post.message import MailError
from kajitori.apps.mail.post.servers import Server, said, tls_context
from kajitori.apps.mail.post.tokens import access_token
from kajitori.web import is_loopback

VERDICT_SECONDS = 600.0  # RFC 5321: a server may scan a message for ten minutes before it accepts it

_FILING_HOSTS = ("smtp.gmail.com", "smtp.googlemail.com", "smtp.office365.com", "smtp-mail.outlook.com")


class Smtp:
    """Smtp sends through a server at `smtps://user@host:465` or `smtp://user@host:587`.

    Without a user there is no login.
    """

    def __init__(self, url: str) -> None:
        self._server = Server.at(url, "smtp")

    @classmethod
    def from_env(cls) -> Smtp:
        """Returns the server that `KAJITORI_SMTP` names. Raises `UsageError` if it is not set."""
        if not (url := os.environ.get("KAJITORI_SMTP", "").strip()):
            raise UsageError(
                "There is no server to send with. Set KAJITORI_SMTP=smtps://you@example.com@smtp.example.com "
                "and KAJITORI_SMTP_PASSWORD."
            )
        return cls(url)

    @property
    def user(self) -> str | None:
        return self._server.user or None

    @property
    def keeps_a_copy(self) -> bool:
        """Tells whether the provider files what is sent in the Sent folder by itself, so saving it would make two."""
        return self._server.host in _FILING_HOSTS

    def send(self, content: bytes) -> list[str]:
        """Sends to the message's To, Cc and Bcc. Returns those that were refused while others were accepted.

        Raises:
            MailError: Nothing was sent.
            TimeoutError: The server has the whole message and did not say whether it took it.
        """
        sender, recipients, data = _envelope(content)
        secret, is_token = self._secret()
        with contextlib.ExitStack() as stack:
            try:
                client = stack.enter_context(contextlib.closing(self._connect()))
                self._secure(client)
                if self._server.user:
                    self._log_in(client, secret, is_token)
                refused = self._address(client, sender, recipients, data)
                self._expect(client.docmd("DATA"), 354, "the message")
                client.send(re.sub(rb"(?m)^\.", b"..", data))
            except OSError as error:
                raise MailError(f"{self._server.explain(error, secret)} Nothing was sent.") from None
            self._finish(client)
            return refused

    def _secret(self) -> tuple[str, bool]:
        """Returns a password or an OAuth token, and whether it is the token."""
        user = self._server.user
        password = os.environ.get("KAJITORI_SMTP_PASSWORD", "")
        if password or not user:
            return password, False
        if (password := os.environ.get("KAJITORI_IMAP_PASSWORD", "")) and _is_imap_user(user):
            return password, False
        if token := access_token(user, self._server.host):
            return token, True
        raise MailError(
            f"There is no password for {user}. Set KAJITORI_SMTP_PASSWORD, "
            f"or for Gmail run `kajitori mail login {user}`."
        )

    def _connect(self) -> smtplib.SMTP:
        # The default greeting would look this machine's name up, slowly, and put it in the message.
        place = (self._server.host, self._server.port, "[127.0.0.1]")
        if self._server.starts_with_tls:
            return smtplib.SMTP_SSL(*place, timeout=servers.TIMEOUT_SECONDS, context=tls_context())
        return smtplib.SMTP(*place, timeout=servers.TIMEOUT_SECONDS)

    def _secure(self, client: smtplib.SMTP) -> None:
        client.ehlo_or_helo_if_needed()
        if self._server.starts_with_tls:
            return
        if client.has_extn("starttls"):
            client.starttls(context=tls_context())
            client.ehlo_or_helo_if_needed()
        elif not is_loopback(self._server.host):
            raise MailError(f"{self._server} does not offer STARTTLS, so nothing was sent. Try smtps://.")

    def _log_in(self, client: smtplib.SMTP, secret: str, is_token: bool) -> None:
        """Logs in without `smtplib`'s login, which takes ASCII only and tries a wrong password once for each method."""

        def coded(text: str) -> str:
            return base64.b64encode(text.encode(errors="surrogateescape")).decode()

        user = self._server.user
        offered = client.esmtp_features.get("auth", "").upper().split()
        if is_token:
            # A refusal comes as a challenge, which wants an empty answer.
            lines = ["AUTH XOAUTH2 " + coded(f"user={user}\x01auth=Bearer {secret}\x01\x01"), ""]
        elif "PLAIN" in offered:
            lines = ["AUTH PLAIN " + coded(f"\0{user}\0{secret}")]
        elif "LOGIN" in offered:
            lines = ["AUTH LOGIN", coded(user), coded(secret)]
        else:
            raise MailError(f"{self._server} offers no login by password. Try KAJITORI_SMTP without a user.")
        for line in lines:
            code, reply = client.docmd(line)
            if code != 334:
                break
        if code != 235:
            advice = f"Run `kajitori mail login {user}`" if is_token else "Check KAJITORI_SMTP_PASSWORD"
            for line in filter(None, lines):
                reply = reply.replace(line.rpartition(" ")[2].encode(), b"***")
            raise MailError(f"{self._server} refused the login of {user}: {said(reply, secret)}. {advice}.")

    def _address(self, client: smtplib.SMTP, sender: str, recipients: list[str], data: bytes) -> list[str]:
        options = f" SIZE={len(data)}" if client.has_extn("size") else ""
        options += " BODY=8BITMIME" if client.has_extn("8bitmime") and not data.isascii() else ""
        self._expect(client.docmd(f"MAIL FROM:<{sender}>{options}"), 250, f"a message from {sender}")
        replies = {each: client.docmd(f"RCPT TO:<{each}>") for each in recipients}
        refused = [each for each, (code, _) in replies.items() if code not in (250, 251)]
        if refused == recipients:
            self._expect(replies[refused[0]], 250, ", ".join(refused))
        return refused

    def _finish(self, client: smtplib.SMTP) -> None:
        """Ends the message. From the final dot on, the server may have delivered the message."""
        assert client.sock is not None
        client.sock.settimeout(VERDICT_SECONDS)
        try:
            code, reply = client.docmd(".")
        except OSError:
            code, reply = -1, b""
        if 400 <= code < 600:
            self._expect((code, reply), 250, "the message")
        if not 200 <= code < 300:
            raise TimeoutError(
                f"{self._server} was given the whole message and did not answer. It may have been sent."
            )
        with contextlib.suppress(OSError):
            client.putcmd("QUIT")  # the answer would change nothing, so it is not waited for

    def _expect(self, reply: tuple[int, bytes], code: int, what: str) -> None:
        if reply[0] != code:
            later = " Try again later." if 400 <= reply[0] < 500 else ""
            raise MailError(
                f"{self._server} refused {what}: {reply[0]} {said(reply[1])}. Nothing was sent.{later}"
            )


def _is_imap_user(user: str) -> bool:
    """Tells whether the SMTP user is the mailbox's. Another may be at a company that must not learn its password."""
    mailbox = os.environ.get("KAJITORI_MAILBOX", "")
    named = [Server.at(mailbox, "imap").user] if re.match(r"\s*imaps?://", mailbox, re.I) else []
    return user.lower() in {each.lower() for each in [*named, *servers.imap_users]}


def _envelope(content: bytes) -> tuple[str, list[str], bytes]:
    """Returns the sender, the recipients, and the message with CRLF line endings and no Bcc."""
    head, _, body = re.sub(rb"\r\n?|\n", b"\r\n", content).partition(b"\r\n\r\n")
    fields = re.split(rb"\r\n(?![ \t])", head.rstrip())

    def named(*names: bytes) -> list[str]:
        values = [each.partition(b":")[2] for each in fields if each.lower().startswith(names)]
        found = addresses_of(b",".join(values).decode(errors="replace"))
        return list({each.address.lower(): on_the_wire(each.address) for each in found}.values())

    senders, recipients = named(b"from:"), named(b"to:", b"cc:", b"bcc:")
    if not senders or not recipients:
        raise MailError("The message needs a sender and a recipient. Nothing was sent.")
    shown = b"\r\n".join(each for each in fields if not each.lower().startswith(b"bcc:"))
    return senders[0], recipients, (shown + b"\r\n\r\n" + body).removesuffix(b"\r\n") + b"\r\n"
