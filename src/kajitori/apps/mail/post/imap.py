"""This module reads a mailbox on an IMAP server. Folders are only ever opened read-only, so reading changes no flag."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from imapclient import IMAPClient
from imapclient.exceptions import IMAPClientAbortError, IMAPClientError, LoginError

from kajitori import UsageError
from kajitori.apps.mail.post import parsing, servers
from kajitori.apps.mail.post.mailbox import Mailbox, Readable, Writable, role_of, search_words
from kajitori.apps.mail.post.message import Mail, MailError
from kajitori.apps.mail.post.servers import Server, said, tls_context
from kajitori.apps.mail.post.tokens import access_token
from kajitori.web import is_loopback

BATCH_MESSAGES = 50
BATCH_BYTES = 10_000_000
POLL_SECONDS = 15.0
IDLE_SECONDS = 120.0  # routers forget a silent connection long before the 29 minutes that IMAP allows

T = TypeVar("T")
_KEY = re.compile(r"(inbox|sent)/([0-9]{1,20})/([1-9][0-9]{0,9})")


class _Dropped(MailError):
    """This error says that the connection failed, which may pass."""


class _Connection:
    """A connection is opened when it is needed, and again when it has been lost."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: IMAPClient | None = None
        self._lock = threading.Lock()
        self._secret = ""

    def do(self, work: Callable[[IMAPClient], T]) -> T:
        """Does `work`, which must be safe to repeat: it gets a second try if an open connection proves dead."""
        with self._lock:
            while True:
                was_open = self._client is not None
                try:
                    self._client = self._client or self._open()
                    return work(self._client)
                except (OSError, IMAPClientAbortError) as error:
                    self._drop()
                    if not was_open:
                        raise _Dropped(self._server.explain(error, self._secret)) from None
                except IMAPClientError as error:
                    self._drop()
                    raise MailError(self._server.explain(error, self._secret)) from None

    def close(self) -> None:
        with self._lock:
            self._drop()

    def _drop(self) -> None:
        client, self._client = self._client, None
        if client:
            with contextlib.suppress(OSError):
                client.shutdown()

    def _open(self) -> IMAPClient:
        server = self._server
        password = os.environ.get("KAJITORI_IMAP_PASSWORD")
        self._secret = password or access_token(server.user, server.host) or ""
        if not self._secret:
            raise MailError(
                f"There is no password for {server.user}. Set KAJITORI_IMAP_PASSWORD, "
                f"or for Gmail run `kajitori mail login {server.user}`."
            )
        context = tls_context() if server.starts_with_tls else None
        client = IMAPClient(
            server.host, server.port, ssl=bool(context), ssl_context=context, timeout=servers.TIMEOUT_SECONDS
        )
        client.normalise_times = False
        try:
            if not server.starts_with_tls:
                if client.has_capability("STARTTLS"):
                    client.starttls(tls_context())
                elif not is_loopback(server.host):
                    raise MailError(
                        f"{server} does not offer STARTTLS, so no password was sent. Try imaps://."
                    )
            self._log_in(client, is_token=not password)
        except BaseException:
            with contextlib.suppress(OSError):
                client.shutdown()
            raise
        return client

    def _log_in(self, client: IMAPClient, is_token: bool) -> None:
        user, secret = self._server.user, self._secret
        try:
            if is_token:
                client.oauth2_login(user, secret)
            elif re.fullmatch(r"[\w.@+-]+", user, re.ASCII) and re.fullmatch("[ -~]+", secret):
                client.login(user, secret)
            else:
                client.plain_login(user, secret)  # LOGIN cannot carry every character
        except LoginError as error:
            advice = f"Run `kajitori mail login {user}`" if is_token else "Check KAJITORI_IMAP_PASSWORD"
            cause = said(re.sub(r"^b(['\"])(.*)\1$", r"\2", str(error)), secret)
            raise MailError(f"{self._server} refused the login of {user}: {cause}. {advice}.") from None


class Imap(Mailbox):
    """Imap is a mailbox on a server. A key is `folder/UIDVALIDITY/UID`, so it finds nothing in a rebuilt folder."""

    def __init__(self, url: str) -> None:
        server = Server.at(url, "imap")
        if not server.user:
            raise UsageError(f"The URL names no user. Write it as imaps://you@example.com@{server.host}.")
        servers.imap_users.add(server.user)
        self.owner = server.user if "@" in server.user else None
        self._connection = _Connection(server)
        self._watcher = _Connection(server)  # its own, so that a wait holds nobody else up
        self._closed = threading.Event()
        self._names = {"inbox": "INBOX"}
        self._seen: tuple[int, int] | None = None

    def keys(self, folder: Readable = "inbox") -> list[str]:
        def listing(client: IMAPClient) -> list[str]:
            is_first_look = folder == "inbox" and not self._seen
            if (validity := self._select(client, folder, is_looking=is_first_look)) is None:
                return []
            return [f"{folder}/{validity}/{uid}" for uid in sorted(client.search("UNDELETED"))]

        return self._connection.do(listing)

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, Mail]]:
        matches = filter(None, map(_KEY.fullmatch, keys))
        for (folder, validity), group in itertools.groupby(matches, lambda key: (key[1], int(key[2]))):
            uids = [int(key[3]) for key in group if int(key[3]) < 2**32]
            while uids:
                fetching = partial(self._fetch, folder, validity, uids[:BATCH_MESSAGES])
                count, messages = self._connection.do(fetching)
                uids = uids[count:]
                for uid, content, is_whole in messages:
                    mail = parsing.parse(content) if is_whole else parsing.parse_beginning(content)
                    yield f"{folder}/{validity}/{uid}", mail

    def search(self, text: str, limit: int = 20) -> list[str]:
        def searching(client: IMAPClient) -> list[str]:
            found = []
            for folder in ("inbox", "sent"):
                if (validity := self._select(client, folder)) is None:
                    continue
                uids = sorted(set.intersection(*(set(_uids_with(client, "TEXT", word)) for word in words)))
                for uid, data in client.fetch(uids[-limit:], ["INTERNALDATE"]).items():
                    date = data.get(b"INTERNALDATE")
                    found.append((date.timestamp() if date else 0, uid, f"{folder}/{validity}/{uid}"))
            return [key for *_, key in sorted(found, reverse=True)[:limit]]

        words = search_words(text)
        return self._connection.do(searching) if words and limit > 0 else []

    def save(self, folder: Writable, content: bytes) -> None:
        def saving(client: IMAPClient) -> None:
            if self._select(client, folder) is None:
                personal = client.namespace().personal if client.has_capability("NAMESPACE") else None
                name = (personal[0][0] if personal else "") + folder.title()
                client.create_folder(name)
                client.subscribe_folder(name)
                self._names[folder] = name
            elif _uids_with(client, "HEADER Message-ID", message_id):
                return
            flags = [r"\Seen", r"\Draft"] if folder == "drafts" else [r"\Seen"]
            client.append(self._names[folder], content, flags)

        message_id = parsing.parse(content).message_id
        if message_id.endswith("@kajitori.invalid>") and message_id.encode() not in content:
            content = f"Message-ID: {message_id}\r\n".encode() + content
        self._connection.do(saving)

    def has_sent(self, message_id: str) -> bool:
        def looking(client: IMAPClient) -> bool:
            has_folder = self._select(client, "sent") is not None
            return has_folder and bool(_uids_with(client, "HEADER Message-ID", message_id))

        return self._connection.do(looking)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._closed.is_set() and (left := deadline - time.monotonic()) > 0:
            try:
                if self._watcher.do(partial(self._watch, deadline)):
                    return
            except _Dropped:
                self._closed.wait(min(left, POLL_SECONDS))

    def close(self) -> None:
        self._closed.set()
        self._connection.close()
        self._watcher.close()

    def _watch(self, deadline: float, client: IMAPClient) -> bool:
        """Tells whether mail has come. If not, this lasts until the server has news or it is time to look again."""
        before = self._seen
        self._select(client, "inbox", is_looking=True)
        if before not in (None, self._seen):
            return True
        if not client.has_capability("IDLE"):
            self._closed.wait(min(deadline - time.monotonic(), POLL_SECONDS))
            return False
        until = min(deadline, time.monotonic() + IDLE_SECONDS)
        client.idle()
        while not self._closed.is_set() and (left := until - time.monotonic()) > 0:
            began, patience = time.monotonic(), min(left, 0.5)
            # A closed connection shows only as an empty answer that comes at once.
            if client.idle_check(patience) or time.monotonic() - began < patience / 2:
                break
        client.idle_done()
        return False

    def _select(self, client: IMAPClient, folder: str, is_looking: bool = False) -> int | None:
        """Returns the folder's UIDVALIDITY, or None if there is no such folder."""
        if folder not in self._names:
            if not (name := _special(client, folder)):
                return None
            self._names[folder] = name
        state = client.select_folder(self._names[folder], readonly=True)
        validity = int(state.get(b"UIDVALIDITY", 0))
        if is_looking:
            self._seen = validity, state.get(b"UIDNEXT") or state[b"EXISTS"]
        return validity

    def _fetch(
        self, folder: str, validity: int, uids: list[int], client: IMAPClient
    ) -> tuple[int, list[tuple[int, bytes, bool]]]:
        """Fetches as many of the first messages as fit in a batch: how many that was, and those that still exist."""
        if self._select(client, folder) != validity:
            return len(uids), []
        sizes = {
            uid: data.get(b"RFC822.SIZE", 0) for uid, data in client.fetch(uids, ["RFC822.SIZE"]).items()
        }
        totals = itertools.accumulate(sizes.get(uid, 0) for uid in uids)
        batch = uids[: max(1, sum(total <= BATCH_BYTES for total in totals))]
        is_whole = sizes.get(batch[0], 0) <= parsing.MAX_BYTES  # a message that large is alone in its batch
        length = parsing.MAX_BYTES if is_whole else parsing.BEGINNING_BYTES
        fetched = client.fetch([uid for uid in batch if uid in sizes], [f"BODY.PEEK[]<0.{length}>"])
        contents = {uid: data.get(b"BODY[]<0>") or data.get(b"BODY[]") for uid, data in fetched.items()}
        return len(batch), [(uid, content, is_whole) for uid in batch if (content := contents.get(uid))]


def _special(client: IMAPClient, role: str) -> str | None:
    """Finds a special folder by the server's mark (RFC 6154), or else by its name, which depends on the language."""
    by_name = None
    for flags, delimiter, name in client.list_folders():
        marks = {flag.lower() for flag in flags}
        if marks & {rb"\noselect", rb"\nonexistent"}:
            continue
        if f"\\{role}".encode() in marks:
            return str(name)
        if role_of(str(name).removeprefix("INBOX" + (delimiter or b"").decode())) == role:
            by_name = by_name or str(name)
    return by_name


def _uids_with(client: IMAPClient, field: str, text: str) -> list[int]:
    if not text.isascii():
        return sorted(client.search(["UNDELETED", *field.split(), text], "UTF-8"))  # sent as a literal
    # The library quotes only what has a space in it, and would pass `(` or `{9}` on as syntax.
    escaped = re.sub(r'(["\\])', r"\\\1", text)
    return sorted(client.search(f'UNDELETED {field} "{escaped}"'))
