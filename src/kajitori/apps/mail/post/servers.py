"""This module holds what IMAP and SMTP share: a server's URL, its certificate, and the words for a failure."""

from __future__ import annotations

import os
import ssl
import unicodedata
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from kajitori import UsageError
from kajitori.apps.mail.post.headers import one_line

TIMEOUT_SECONDS = 60.0

imap_users: set[str] = set()
"""Whose mailboxes this process has opened: the users whom KAJITORI_IMAP_PASSWORD belongs to."""

_PORTS = {"imap": 143, "imaps": 993, "smtp": 587, "smtps": 465}


@dataclass(frozen=True)
class Server:
    user: str
    host: str
    port: int
    starts_with_tls: bool

    @classmethod
    def at(cls, url: str, protocol: str) -> Server:
        """Parses a server's URL. No error repeats the URL, which may hold a password."""
        url = unicodedata.normalize("NFKC", url).strip()
        example = f"{protocol}s://you@example.com@{protocol}.example.com"
        if ":" in url.partition("://")[2].rpartition("@")[0]:
            raise UsageError(
                "A password in a URL would be recorded with the run. "
                f"Take it out, and set KAJITORI_{protocol.upper()}_PASSWORD."
            )
        wrong = UsageError(f"That is not the URL of an {protocol.upper()} server. Write it as {example}.")
        try:
            parts = urlsplit(url)
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise wrong from None
        user = unquote(parts.username or "")
        has_more = parts.path.lower() not in ("", "/", "/inbox") or parts.query or parts.fragment
        if parts.scheme not in (protocol, f"{protocol}s") or not host or has_more or not user.isprintable():
            raise wrong
        return cls(user, host, port or _PORTS[parts.scheme], parts.scheme != protocol)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def explain(self, error: Exception, secret: str = "") -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            cause = getattr(error, "verify_message", None) or error
            return f"The certificate of {self} is not trusted ({cause}). For a private CA, set SSL_CERT_FILE."
        if isinstance(error, ssl.SSLError):
            return f"TLS with {self} failed. Check that the port is the right one for the URL's scheme."
        if isinstance(error, TimeoutError) or "timed out" in str(error):
            return f"{self} did not answer in time. Check the host, and that the port suits the URL's scheme."
        cause = getattr(error, "strerror", None) or str(error)
        return f"{self} failed: {said(cause, secret)}."


def said(reply: str | bytes, secret: str = "") -> str:
    """Returns a server's words, fit to put in an error."""
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    return one_line(text.replace(secret, "***") if secret else text)[:300].rstrip(".")


def tls_context() -> ssl.SSLContext:
    """Makes a TLS context. The HTTP client's announces HTTP, for which a mail server may hang up."""
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if file := os.environ.get("SSL_CERT_FILE"):
        try:
            context.load_verify_locations(cafile=file)
        except OSError as error:
            raise UsageError(f"Cannot load certificates from SSL_CERT_FILE={file}: {error}") from None
    return context
