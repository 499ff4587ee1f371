"""This module parses the bytes of a message into a `Mail`. Anyone can send them, so nothing in them is an error."""

from __future__ import annotations

import codecs
import hashlib
import re
from dataclasses import dataclass, field
from email.message import Message
from email.parser import BytesFeedParser

from kajitori.apps.mail.post import headers
from kajitori.apps.mail.post.charsets import decode
from kajitori.apps.mail.post.markup import read_html
from kajitori.apps.mail.post.message import Address, Automatic, Mail
from kajitori.apps.mail.post.quoting import fresh

MAX_BYTES = 40_000_000
MAX_LINES = 1_200_000  # CR and LF each count
BEGINNING_BYTES = 1_000_000  # what is read of a message over either limit
MAX_PARTS = 500
MAX_DEPTH = 20
MAX_HEADERS = 5_000
MAX_HEADER_CHARACTERS = 64_000
MAX_PARAMETERS = 100
MAX_PARAMETER_CHARACTERS = 4_000
MAX_TEXT_BYTES = 1_000_000

_NEXT_IN_MBOX = re.compile(rb"\n\r?\nFrom \S{1,300} {1,3}\w{3} \w{3} [ \d]\d \d\d:\d\d")
_FORWARD = re.compile(r"(fwd?|転送)\s?[:：]", re.I)
_REPORTS = ("delivery-status", "-headers", "-notification", "-report")
_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
_DAEMON = re.compile(r"mailer[-_]?daemon|post_?master", re.I)
_NO_REPLY = re.compile(r"(^|[-_.+])(no|do[-_.]?not)[-_.]?reply($|[-_.+])", re.I)
_FAILURE = re.compile(
    r"undeliver(able|ed)|returned mail|failure notice|delivery (status notification|failure)"
    r"|mail (delivery (failed|failure)|system error)|配信不能|メールエラー通知|メッセージを配信できません",
    re.I,
)
_AWAY = re.compile(
    r"(auto(matic)?[- ]?(reply|response)|out of (the )?office( auto ?reply)?|自動(応答|返信)|不在通知)\s?([:：]|$)"
    r"|[\[【](auto[- ]?reply|自動(応答|返信)(メール)?)[\]】]",
    re.I,
)


def parse(content: bytes) -> Mail:
    """Reads a message as its sender's mail program shows it. Past a limit, the result is marked `cut`."""
    if len(content) > MAX_BYTES or content.count(b"\n") + content.count(b"\r") > MAX_LINES:
        return parse_beginning(content)
    return _parse(content, is_cut=False)


def parse_beginning(content: bytes) -> Mail:
    return _parse(content[:BEGINNING_BYTES], is_cut=True)


def parse_head(content: bytes) -> Mail:
    """Parses the headers alone."""
    return parse(re.split(rb"\n\r?\n", _as_sent(content[:BEGINNING_BYTES])[0], maxsplit=1)[0])


def _parse(content: bytes, is_cut: bool) -> Mail:
    content, charset = _as_sent(content)
    root, is_whole = _tree(content)
    body = _Body(charset)
    body.read(root)
    text = re.sub(r"\A\s*\n", "", headers.printable("\n\n".join(body.texts))).rstrip()

    def every(name: str) -> str:
        return ", ".join(root.get_all(name, []))[:MAX_HEADER_CHARACTERS]

    sender = next(iter(headers.addresses_of(every("from") or every("sender"))), None)
    subject = headers.text_of(root.get("subject", ""))
    return Mail(
        message_id=next(iter(headers.ids_of(root.get("message-id", ""))), None) or _id_from(content),
        in_reply_to=next(iter(headers.ids_of(every("in-reply-to"))), None),
        references=tuple(dict.fromkeys(headers.ids_of(every("references")))),
        date=headers.date_of(root.get("date", "")),
        sender=sender,
        reply_to=headers.addresses_of(every("reply-to")),
        to=headers.addresses_of(every("to")),
        cc=headers.addresses_of(every("cc")),
        subject=subject,
        body=text,
        fresh=fresh(text, is_forward=bool(_FORWARD.match(subject))),
        hidden=headers.one_line(" ".join(body.hidden)),
        attachments=tuple(body.attachments),
        automatic=_automatic(root, sender, subject),
        cut=is_cut or body.is_cut or not is_whole,
    )


def _as_sent(content: bytes) -> tuple[bytes, str | None]:
    """Undoes what an editor or an mbox file adds. Also gives the charset, if an editor has changed it."""
    charset = None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content, charset = content.decode("utf-16", "replace").encode(), "utf-8"
    content = content.removeprefix(codecs.BOM_UTF8).lstrip()
    if envelope := re.match(rb">?From (?! *+:)[^\r\n]*+\s*", content):
        first = _NEXT_IN_MBOX.split(content[envelope.end() :], maxsplit=1)[0]
        content = first.replace(b"\n>From ", b"\nFrom ")
    return content, charset


def _id_from(content: bytes) -> str:
    """Makes an id that is the same for any line endings, and however much of a large message is read."""
    digest = hashlib.sha256(content[:BEGINNING_BYTES].replace(b"\r", b"")[:200_000].rstrip()).hexdigest()
    return f"<{digest[:32]}@kajitori.invalid>"


class _TooComplex(Exception):
    pass


@dataclass
class _HeaderBudget:
    """This budget is what is left for the headers of all the parts together."""

    headers: int = MAX_HEADERS
    characters: int = MAX_TEXT_BYTES


class _Part(Message):
    """This class holds the standard parser to the limits, and keeps each header as one line of text."""

    def __init__(self, room: _HeaderBudget) -> None:
        super().__init__()
        self.depth = 0
        self.room = room

    def set_raw(self, name: str, value: str) -> None:
        value = re.sub(r"[\r\n]+", "", value[:MAX_HEADER_CHARACTERS])
        if name.lower().startswith("content-"):  # the library splits parameters in quadratic time
            value = ";".join(value[:MAX_PARAMETER_CHARACTERS].split(";")[:MAX_PARAMETERS])
        self.room.headers -= 1
        self.room.characters -= len(value)
        if self.room.headers < 0 or self.room.characters < 0:
            raise _TooComplex
        super().set_raw(name, decode(value.encode("ascii", "surrogateescape")).strip())

    def attach(self, payload: Message | str) -> None:
        assert isinstance(payload, _Part)
        payload.depth = self.depth + 1
        if payload.depth > MAX_DEPTH:
            raise _TooComplex
        super().attach(payload)

    def get_boundary(self, failobj: object = None) -> str | None:  # type: ignore[override]
        try:
            return super().get_boundary()
        except (TypeError, ValueError):  # broken RFC 2231 notation
            return None


def _tree(content: bytes) -> tuple[Message, bool]:
    """Returns the parts as far as the limits allow, and whether that is all of them."""
    parts: list[_Part] = []
    room = _HeaderBudget()

    def new_part(policy: object = None) -> _Part:
        if len(parts) >= MAX_PARTS:
            raise _TooComplex
        parts.append(_Part(room))
        return parts[-1]

    parser = BytesFeedParser(new_part)
    parts.clear()  # the parser has tried the factory out
    try:
        parser.feed(_with_sound_head(content))
        return parser.close(), True
    except _TooComplex:
        return parts[0], False


def _with_sound_head(content: bytes) -> bytes:
    """Repairs the headers. The standard parser starts the body at the first odd line, but mail programs read on."""
    end = re.search(rb"\n\r?\n|\r\r|\Z", content)
    assert end is not None
    if not re.match(rb"[!-9;-~]++[ \t]*+:", content) or end.start() > BEGINNING_BYTES:
        return content
    head = re.sub(rb"(?m)^([!-9;-~]++)[ \t]++:", rb"\1:", content[: end.start()])
    if end[0]:
        head = re.sub(rb"\n(?![ \t]|[!-9;-~]++:)", b"\n ", head)
    return head + content[end.start() :]


@dataclass
class _Body:
    """This class gathers the text and the attachments' names from a tree of parts."""

    charset: str | None
    texts: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)
    room: int = MAX_TEXT_BYTES
    is_cut: bool = False

    def read(self, part: Message) -> None:
        kind = part.get_content_type()
        name = headers.parameter(part, "filename", "content-disposition") or headers.parameter(part, "name")
        is_attached = part.get_content_disposition() == "attachment"
        payload = part.get_payload() if part.is_multipart() else []
        children = [each for each in payload if isinstance(each, Message)]
        is_text = kind.startswith(("text/plain", "text/html", "multipart/"))
        if kind in ("message/rfc822", "message/global"):
            subject = headers.text_of(children[0].get("subject", "")) if children else ""
            self.attachments.append(name or f"{subject[:100] or 'message'}.eml")
        elif kind == "multipart/alternative" and children:
            self._read_one_of(children)
        elif kind.startswith("multipart/") and children:
            for child in children:
                self.read(child)
        elif kind in _SIGNATURES or kind.endswith(_REPORTS):
            return
        elif is_text and not is_attached and not (name and self.texts):
            self._read_text(part)
        else:
            self.attachments.append(name or f"unnamed ({headers.one_line(kind)[:100]})")

    def _read_one_of(self, alternatives: list[Message]) -> None:
        """Reads the plain text, unless it is empty or the HTML hides something, which its plain twin would not."""
        before = self.texts
        versions: list[list[str]] = []
        for part in sorted(alternatives, key=lambda each: each.get_content_type() != "text/plain"):
            self.texts, known = [], len(self.hidden)
            self.read(part)
            if any(self.hidden[known:]):
                versions.insert(0, self.texts)
            elif self.texts:
                versions.append(self.texts)
        self.texts = before + (versions[0] if versions else [])

    def _read_text(self, part: Message) -> None:
        content = _content(part)
        if len(content) > self.room:
            content, self.is_cut = content[: self.room], True
        self.room -= len(content)
        charset = self.charset or headers.parameter(part, "charset")
        if part.get_content_type() == "text/html":
            declared = re.search(rb"charset=[\"']?([\w-]{1,40})", content[:2_000], re.I)
            label = charset or (declared[1].decode() if declared else None)
            text, hidden, is_cut = read_html(decode(content, label))
            self.hidden.append(hidden)
            self.is_cut |= is_cut
        else:
            text = headers.printable(decode(content, charset))
            if headers.parameter(part, "format").lower() == "flowed":
                text = _unflowed(text, drops_space=headers.parameter(part, "delsp").lower() == "yes")
        if text.strip():
            self.texts.append(text.rstrip())


def _content(part: Message) -> bytes:
    is_base64 = part.get("content-transfer-encoding", "").lower().strip('"; ') == "base64"
    if is_base64:
        del part["content-transfer-encoding"]  # given a stray letter, the library would return it undecoded
    content = part.get_payload(decode=True)
    content = content if isinstance(content, bytes) else b""
    return headers.from_base64(content[: 2 * MAX_TEXT_BYTES]) if is_base64 else content


def _unflowed(text: str, drops_space: bool) -> str:
    """Joins flowed lines: by RFC 3676, one that ends in a space goes on in the next of the same depth of quotation."""
    pieces: list[str] = []
    flowing_at = None
    for line in text.split("\n"):
        depth = len(line) - len(line.lstrip(">"))
        line = line[depth:].removeprefix(" ")
        if flowing_at != depth or line == "-- ":
            pieces.append("\n" + (">" * depth + " " if depth else ""))
        flowing_at = depth if line.endswith(" ") and line != "-- " else None
        pieces.append(line[:-1] if drops_space and flowing_at is not None else line)
    return "".join(pieces)[1:]


def _automatic(root: Message, sender: Address | None, subject: str) -> Automatic | None:
    """Classifies automatic mail by the outer message alone, since a person may forward a bounce, or ask about one."""

    def header(name: str) -> str:
        return str(root.get(name, "")).partition(";")[0].strip().lower()

    local = sender.address.partition("@")[0] if sender else ""
    is_report = root.get_content_type() == "multipart/report"
    report = headers.parameter(root, "report-type").lower() if is_report else ""
    has_no_return = header("return-path") == "<>"
    is_submitted = header("auto-submitted") not in ("", "no")
    is_no_reply = bool(_NO_REPLY.search(local))
    if report.endswith("delivery-status") or "x-failed-recipients" in root or _DAEMON.fullmatch(local):
        return "bounce"
    if _FAILURE.match(subject) and (has_no_return or is_submitted or is_no_reply or not sender):
        return "bounce"
    if (
        is_report
        or header("auto-submitted").startswith("auto-replied")
        or header("precedence") == "auto_reply"
        or any(name in root for name in ("x-autoreply", "x-autorespond"))
        or _AWAY.match(subject)
    ):
        return "auto-reply"
    is_list = "list-id" in root or "list-unsubscribe" in root
    is_bulk = is_list or header("precedence") in ("bulk", "junk", "list") or is_submitted or has_no_return
    # A contact form writes from no-reply, and names the person in Reply-To.
    return "bulk" if is_bulk or (is_no_reply and "reply-to" not in root) else None
