"""A real Dovecot and a real SMTP server, on free ports of this machine."""

import base64
import contextlib
import getpass
import imaplib
import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from dataclasses import dataclass
from email import message_from_bytes, policy
from pathlib import Path

import pytest

from tests import tiers

USER = "me@example.com"
PASSWORD = "open" + "-sesame"

DOVECOT = """
protocols = imap
listen = 127.0.0.1
{ssl}
disable_plaintext_auth = no
auth_mechanisms = plain xoauth2
auth_failure_delay = 0
base_dir = {folder}/run
state_dir = {folder}/state
log_path = {folder}/log
mail_location = maildir:{folder}/mail/%u
mail_fsync = never
mail_max_userip_connections = 100
mailbox_idle_check_interval = 1 secs
first_valid_uid = 1
default_internal_user = {account}
default_internal_group = {group}
default_login_user = {account}
passdb {{
  driver = static
  args = password={password}
}}
userdb {{
  driver = static
  args = uid={account} gid={group} home={folder}/mail/%u
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {port}
  }}
  inet_listener imaps {{
    port = {tls_port}
  }}
}}
namespace inbox {{
  inbox = yes
{mailboxes}
}}
{extra}
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def certificates(folder):
    """Writes a private CA and a certificate for this machine, and returns their paths."""
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder / "ca.pem", folder / "server.pem"


class Dovecot:
    """`url` is the mailbox. Any other user logs in too, with the same password, and has a mailbox of its own."""

    def __init__(self, folder, user, password, port, tls_port):
        self.folder, self.user, self.password, self.port, self.tls_port = (
            folder,
            user,
            password,
            port,
            tls_port,
        )
        self.process = None

    @property
    def url(self):
        return f"imaps://{self.user}@127.0.0.1:{self.tls_port}" if self.tls_port else self.plain_url

    @property
    def plain_url(self):
        return f"imap://{self.user}@127.0.0.1:{self.port}"

    @property
    def env(self):
        trust = {"SSL_CERT_FILE": str(self.folder / "ca.pem")} if self.tls_port else {}
        return {"KAJITORI_MAILBOX": self.url, "KAJITORI_IMAP_PASSWORD": self.password, **trust}

    @contextlib.contextmanager
    def client(self):
        from imapclient import IMAPClient

        with IMAPClient("127.0.0.1", self.port, ssl=False, timeout=60) as client:
            client.plain_login(self.user, self.password)
            yield client

    def deliver(self, content, folder="INBOX", flags=()):
        with self.client() as client:
            if not client.folder_exists(folder):
                client.create_folder(folder)
            client.append(folder, content, flags)

    def messages(self, folder="INBOX"):
        """The bytes of each message, oldest first."""
        return self._fetch(folder, "BODY.PEEK[]", b"BODY[]")

    def flags(self, folder="INBOX"):
        """For each message, a set such as {"\\Seen"}."""
        return [
            {flag.decode() for flag in each} - {"\\Recent"} for each in self._fetch(folder, "FLAGS", b"FLAGS")
        ]

    def _fetch(self, folder, item, name):
        with self.client() as client:
            if not client.folder_exists(folder):
                return []
            client.select_folder(folder, readonly=True)
            return [data[name] for _, data in sorted(client.fetch(client.search(), [item]).items())]

    def start(self):
        account = {"user": "nobody", "group": _account()[1], "extra_groups": []} if os.getuid() == 0 else {}
        with open(self.folder / "output", "wb") as output:
            self.process = subprocess.Popen(
                [_program(), "-F", "-c", self.folder / "dovecot.conf"],
                stdout=output,
                stderr=output,
                start_new_session=True,
                **account,
            )
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(OSError, imaplib.IMAP4.error), imaplib.IMAP4("127.0.0.1", self.port, 30):
                return
            assert self.process.poll() is None, (self.folder / "output").read_text(encoding="utf-8")
            assert time.monotonic() < deadline, "Dovecot did not start"
            time.sleep(0.05)

    def stop(self):
        """Ends the server and its connections at once, as a crash would."""
        import psutil

        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
            self.process.wait()
            (self.folder / "run" / "master.pid").unlink(missing_ok=True)


def _program():
    return shutil.which("dovecot") or shutil.which("dovecot", path="/usr/sbin:/usr/local/sbin")


def _account():
    import grp
    import pwd

    entry = pwd.getpwnam("nobody" if os.getuid() == 0 else getpass.getuser())
    return entry.pw_name, grp.getgrgid(entry.pw_gid).gr_name


@tiers.server
@contextlib.contextmanager
def dovecot(*, tls=False, user=USER, password=PASSWORD, special=None, extra=""):
    """`special` names the folders that are marked for a use: by default Sent and Drafts."""
    if not _program():
        pytest.skip("needs Dovecot (Debian: dovecot-imapd)")
    account, group = _account()
    special = {"Sent": "Sent", "Drafts": "Drafts"} if special is None else special
    mailboxes = [
        f'mailbox "{name}" {{\nauto = subscribe\nspecial_use = \\{use}\n}}' for use, name in special.items()
    ]
    # Not pytest's folder, which the server's account cannot enter and whose name is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="imap", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        server = Dovecot(folder, user, password, free_port(), free_port() if tls else 0)
        pem = certificates(folder)[1] if tls else None
        settings = DOVECOT.format(
            **vars(server),
            ssl=f"ssl = yes\nssl_cert = <{pem}\nssl_key = <{pem}" if tls else "ssl = no",
            account=account,
            group=group,
            mailboxes="\n".join(mailboxes),
            extra=extra,
        )
        (folder / "dovecot.conf").write_text(settings, encoding="utf-8")
        for path in [folder, *folder.iterdir()]:
            shutil.chown(path, account, group)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@dataclass
class Received:
    sender: str
    recipients: list[str]
    content: bytes

    @property
    def message(self):
        """As the standard library reads it."""
        return message_from_bytes(self.content, policy=policy.default)


class SmtpServer:
    """Set `refuse` to addresses, `verdict` to the answer to a message, or `hang_up` to "RCPT" or "DATA"."""

    def __init__(self, user, password):
        self.user, self.password = user, password
        self.received, self.logins = [], []
        self.refuse, self.verdict, self.hang_up = set(), "250 OK", None
        self.url, self.env = "", {}

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.hang_up == "RCPT":
            server.transport.abort()
        if self.user and not session.authenticated:
            return "530 5.7.0 Authentication required"
        if address in self.refuse:
            return "550 5.1.1 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.verdict.startswith("250"):
            self.received.append(Received(envelope.mail_from, envelope.rcpt_tos, envelope.original_content))
        if self.hang_up == "DATA":
            server.transport.abort()
        return self.verdict

    async def auth_XOAUTH2(self, server, arguments):
        """As Gmail does it: a refusal is a challenge first."""
        from aiosmtpd.smtp import AuthResult

        self.logins.append("XOAUTH2")
        right = f"user={self.user}\x01auth=Bearer {self.password}\x01\x01".encode()
        if not (success := base64.b64decode(arguments[1]) == right):
            await server.challenge_auth('{"status":"401"}')
        return AuthResult(success=success, handled=False)

    def authenticate(self, server, session, envelope, mechanism, data):
        from aiosmtpd.smtp import AuthResult

        self.logins.append(mechanism)
        success = (data.login.decode(), data.password.decode()) == (self.user, self.password)
        return AuthResult(success=success, handled=False)


@tiers.server
@contextlib.contextmanager
def smtp_server(*, tls=None, user=None, password=PASSWORD, **options):
    """`tls` is None, "starttls" or "implicit". With a `user`, it wants a login."""
    from aiosmtpd.controller import Controller

    server, port = SmtpServer(user, password), free_port()
    with tempfile.TemporaryDirectory() as folder:
        if tls:
            authority, pem = certificates(Path(folder))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            options["ssl_context" if tls == "implicit" else "tls_context"] = context
            server.env["SSL_CERT_FILE"] = str(authority)
        scheme = "smtps" if tls == "implicit" else "smtp"
        server.url = server.env["KAJITORI_SMTP"] = f"{scheme}://{f'{user}@' if user else ''}127.0.0.1:{port}"
        if user:
            server.env["KAJITORI_SMTP_PASSWORD"] = password
        controller = Controller(
            server,
            hostname="127.0.0.1",
            port=port,
            server_hostname="mail.test",
            ready_timeout=60,
            authenticator=server.authenticate,
            auth_require_tls=False,
            **options,
        )
        controller.start()
        try:
            yield server
        finally:
            controller.stop()
