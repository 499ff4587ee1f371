"""This module tells what an exception from a user's client says about its request, through all that wraps it.

No client is imported. An error is read by its shape: status attributes, errno, the class names along its
MRO and where it was raised. So a client that is not named here is understood as well.
"""

from __future__ import annotations

import errno
import linecache
import re
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import Future
from enum import Enum, auto
from http import HTTPStatus
from traceback import walk_tb
from types import FrameType
from typing import Any, Literal, TypeVar

from kajitori.core.errors import RunFailed, ToolError


class ErrorKind(Enum):
    """An `ErrorKind` says how far a request got."""

    INVALID = auto()  # nothing was sent, and nothing would be next time: a bad URL or certificate
    UNCONNECTED = auto()  # no connection was made
    REJECTED = auto()  # the service answered that it did nothing
    BROKEN = auto()  # the transport failed or timed out, in a phase that only a cause can tell
    LOST = auto()  # the transport failed after the connection was made
    UNREADABLE = auto()  # a reply arrived and could not be read
    INCONCLUSIVE = auto()  # an answer, or a killed process, that leaves the outcome open


_INVALID = re.compile(
    r"Invalid(URL|URI|Schema)|MissingSchema|UnsupportedProtocol|LocationValueError|NonHttpUrlClientError"
    r"|SSLCertVerificationError|ClientConnectorCertificateError|ServerFingerprintMismatch"
)
_UNCONNECTED = re.compile(
    r"\w*Connect(Error|Timeout|TimeoutError)|Pool(Timeout|TimeoutError)|EmptyPoolError|MaxConnectionsError"
    r"|(New|Endpoint|Proxy)ConnectionError|NameResolutionError|ClientConnectorError|gaierror|herror"
    r"|Connection(Refused|RefusedError)|(ServerSelection|WaitQueue)TimeoutError"
    r"|aiohttp\.ConnectionTimeoutError|sqlalchemy\.TimeoutError"
)
_REJECTED = re.compile(r"SMTP(RecipientsRefused|NotSupportedError)|IMAP4\.error|ftplib\.error_(perm|temp)")
_LOST = re.compile(
    r"\w*(Read|Write|Socket)Timeout(Error)?|RemoteProtocolError|IncompleteRead(Error)?|ChunkedEncodingError"
    r"|ClientPayloadError|ResponseStreamingError|ServiceResponseError|BadStatusLine|ContentTooShortError"
    r"|http(x|core)\d*\.(Read|Write|Close)Error"
)
_BROKEN = re.compile(
    r"\w*(Timeout|TimedOut|DeadlineExceeded)(Error|Exception)?"
    r"|\w*(Connection|Network|Transport|Protocol|Socket|Communication)(Error|Exception|Failure)"
    r"|\w*Connection(Closed|Reset|Lost|Aborted|DoesNotExist)\w*|\w*Disconnect(ed|ion)?(Error)?"
    r"|Stream(Closed|Terminated|Lost|Reset)Error|BrokenResourceError|EndOfStream|ServiceRequestError"
    r"|SSLError|IMAP4\.abort"
)
_UNREADABLE = re.compile(
    r"(requests|urllib3|http(x|core)\d*|azure)\.\w*Decod(e|ing)Error|ResponseParserError|DeserializationError"
    r"|\w*ResponseValidationError|http\.(LineTooLong|UnknownProtocol)"
)
_INCONCLUSIVE = re.compile(r"TimeoutExpired|TooManyRedirects|RedirectClientError|HttpProcessingError")
_DATABASE = re.compile(r"(?!sqlite3)\w+\.(Operational|Interface|Database)Error")

_LOST_ERRNOS = {errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ENETRESET, errno.ENOTCONN}
_UNREACHABLE_ERRNOS = {errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN}
_TRANSFER = re.compile(r"(?<![a-z])(recv|send|read|write|drain)")
_HANDSHAKE = re.compile(r"CERTIFICATE|HANDSHAKE|UNKNOWN_CA|WRONG_VERSION|PROTOCOL_VERSION|NO_SHARED_CIPHER")
_DECODING = re.compile(r"Response\w*\.(json|text)$")
_BAD_URL = re.compile(r"(<urlopen error )?(unknown url type|no host given)")
_NO_CONNECTION = re.compile(
    r"^connection (failed|to server at)|^(could not|can't|failed to) (connect|resolve|translate host)"
    r"|^\(200[235], |^timeout connecting to",
    re.IGNORECASE,
)
_CUT_CONNECTION = re.compile(
    r"closed the connection|connection (is |was |has been |already )?(lost|closed|reset)|lost connection"
    r"|gone away|consuming input failed|terminating connection|SSL SYSCALL|could not (send|receive) data"
    r"|communication link failure",
    re.IGNORECASE,
)

# A function of such a name in one of these packages has sent nothing of the request yet.
_CONNECTING_PACKAGES = {
    *("socket", "ssl", "asyncio", "http", "smtplib", "imaplib", "urllib3"),
    *("psycopg", "psycopg2", "asyncpg", "pymysql", "redis"),
}
_CONNECTING_FUNCTIONS = {
    *("connect", "_connect", "create_connection", "sock_connect", "do_handshake", "start_tls"),
    *("starttls", "ehlo", "login"),
}

_GRPC_REJECTED = {
    *("invalid_argument", "not_found", "already_exists", "permission_denied", "unauthenticated"),
    *("failed_precondition", "out_of_range", "unimplemented", "aborted", "resource_exhausted"),
}
_GRPC_UNCONNECTED = re.compile(r"failed to connect to all addresses|DNS resolution failed|errors resolving")
# Slack documents that part of the operation may have succeeded before these.
_SLACK_INCONCLUSIVE = {"internal_error", "fatal_error", "request_timeout", "unknown_error"}


def kind_of(error: BaseException) -> ErrorKind | None:
    """Returns None for an error that says nothing about a request."""
    names = _names(error)
    if _matches(_INCONCLUSIVE, names):
        return ErrorKind.INCONCLUSIVE
    if _matches(_UNREADABLE, names) or _is_from_decoding_a_reply(error):
        return ErrorKind.UNREADABLE
    if _matches(_LOST, names):
        return ErrorKind.LOST
    shape = _of_grpc(error, names) or _of_smtp(error) or _of_http(error, names) or _of_transport(error, names)
    if shape is ErrorKind.BROKEN and _is_from_connecting(error):
        return ErrorKind.UNCONNECTED
    return shape


def _names_a_timeout(error: BaseException) -> bool:
    names = _names(error)
    # For its history, urllib3 derives a refused connection from its connect timeout.
    return "NewConnectionError" not in names and any(
        word in name for name in names for word in ("Timeout", "TimedOut", "DeadlineExceeded")
    )


def attribute(value: object, name: str) -> Any:
    """Reads an attribute that may be missing, or a property that may raise."""
    try:
        return getattr(value, name, None)
    except Exception:
        return None


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _of_transport(error: BaseException, names: set[str]) -> ErrorKind | None:
    number = error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None
    if _matches(_INVALID, names):
        return ErrorKind.INVALID
    if _matches(_UNCONNECTED, names) or number in (errno.ECONNREFUSED, errno.EADDRNOTAVAIL):
        return ErrorKind.UNCONNECTED
    if number in _UNREACHABLE_ERRNOS:
        return ErrorKind.LOST if _is_from_transfer(error) else ErrorKind.UNCONNECTED
    if "SSLWantReadError" in names or "SSLWantWriteError" in names:
        return None
    if "ssl.SSLError" in names and _HANDSHAKE.search(message_of(error)):
        return ErrorKind.INVALID
    if _matches(_BROKEN, names) or number in _LOST_ERRNOS:
        is_connect = "redis.TimeoutError" in names and _NO_CONNECTION.search(message_of(error))
        return ErrorKind.UNCONNECTED if is_connect else ErrorKind.BROKEN
    if _matches(_REJECTED, names):
        return ErrorKind.REJECTED
    if "CalledProcessError" in names:
        code = attribute(error, "returncode")
        return ErrorKind.INCONCLUSIVE if isinstance(code, int) and code < 0 else None
    if isinstance(error, OSError | ValueError) and _BAD_URL.match(message_of(error)):
        return ErrorKind.INVALID
    if type(error) is OSError and _is_from_connecting(error):  # asyncio's "Multiple exceptions"
        return ErrorKind.UNCONNECTED
    return _of_database(error, names)


def _of_database(error: BaseException, names: set[str]) -> ErrorKind | None:
    state = _first(str, attribute(error, "sqlstate"), attribute(error, "pgcode"))
    if state:
        if state in ("08001", "08004", "57P03"):
            return ErrorKind.UNCONNECTED
        return ErrorKind.BROKEN if state.startswith(("08", "57P0", "40003")) else None
    if not _matches(_DATABASE, names):
        return None
    message = message_of(error)
    if _NO_CONNECTION.search(message) or _is_from_connecting(error):
        return ErrorKind.UNCONNECTED
    is_cut = attribute(error, "connection_invalidated") is True or _CUT_CONNECTION.search(message)
    return ErrorKind.BROKEN if is_cut else None


def _of_http(error: BaseException, names: set[str]) -> ErrorKind | None:
    response = attribute(error, "response")
    status = _status(error, response, names)
    if status is None:
        return None
    body = attribute(response, "data")
    if status == 200 and isinstance(body, dict) and body.get("ok") is False:
        code = body.get("error")
        is_refusal = isinstance(code, str) and code.isidentifier() and code not in _SLACK_INCONCLUSIVE
        return ErrorKind.REJECTED if is_refusal else ErrorKind.INCONCLUSIVE
    history = _first(list | tuple, attribute(response, "history"), attribute(error, "history"))
    # After these redirects the error is about a second request, and the first may have done its work.
    if any(_own_status(each) in (301, 302, 303) for each in history or ()) or _was_redirected(error):
        return ErrorKind.INCONCLUSIVE
    return ErrorKind.REJECTED if 400 <= status < 500 or status == 503 else ErrorKind.INCONCLUSIVE


def _was_redirected(error: BaseException) -> bool:
    """Returns whether urllib, which keeps no history, raised the error within its handler for a redirect."""
    return any(frame.f_code.co_name == "http_error_302" for frame in _frames(error))


def _status(error: BaseException, response: object, names: set[str]) -> int | None:
    status = _own_status(error) or _own_status(response) or _own_status(attribute(error, "resp"))
    if status:
        return status
    if isinstance(response, Mapping) and isinstance(metadata := response.get("ResponseMetadata"), Mapping):
        return _as_status(metadata.get("HTTPStatusCode"))
    if "urllib3.ResponseError" in names and (found := re.search(r"too many (\d{3}) ", message_of(error))):
        return int(found[1])
    code = _code(error, names)
    is_http = isinstance(code, HTTPStatus) or any("http" in name.lower() or "API" in name for name in names)
    return _as_status(code if is_http else attribute(error, "errcode"))


def _code(error: BaseException, names: set[str]) -> Any:
    """Returns the error's `code`, except in aiohttp, which warns whoever reads that old name for `status`."""
    return None if "aiohttp.ClientResponseError" in names else attribute(error, "code")


def _first(kind: Any, *values: object) -> Any:
    return next((value for value in values if isinstance(value, kind)), None)


def _own_status(value: object) -> int | None:
    for name in ("status_code", "status", "http_status", "http_status_code"):
        if status := _as_status(attribute(value, name)):
            return status
    return None


def _as_status(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 100 <= value < 600 else None


def _of_smtp(error: BaseException) -> ErrorKind | None:
    code = attribute(error, "smtp_code")
    if not isinstance(code, int):
        return None
    if _is_from_connecting(error):
        return ErrorKind.REJECTED
    # smtplib raises the same error at a bad answer to QUIT, and makes up a 500 for an overlong reply.
    is_afterwards = any(frame.f_code.co_name in ("__exit__", "getreply") for frame in _frames(error)[-1:])
    return ErrorKind.REJECTED if 400 <= code < 600 and not is_afterwards else ErrorKind.INCONCLUSIVE


def _of_grpc(error: BaseException, names: set[str]) -> ErrorKind | None:
    code = _code(error, names)
    if "RpcError" in names and callable(code):
        try:
            code = code()
        except Exception:
            return ErrorKind.INCONCLUSIVE
    code = _first(Enum, code, attribute(error, "status"))
    if code is None or "UNAUTHENTICATED" not in type(code).__members__:
        return None
    name, message = code.name.lower(), message_of(error)
    if name == "unavailable":
        return ErrorKind.UNCONNECTED if _GRPC_UNCONNECTED.search(message) else ErrorKind.LOST
    if name in _GRPC_REJECTED and "eceived message larger than max" not in message:
        return ErrorKind.REJECTED
    return ErrorKind.LOST if name == "deadline_exceeded" else ErrorKind.INCONCLUSIVE


def _is_from_connecting(error: BaseException) -> bool:
    return any(
        frame.f_code.co_name in _CONNECTING_FUNCTIONS and _package_of(frame) in _CONNECTING_PACKAGES
        for frame in _frames(error)
    )


def _is_from_transfer(error: BaseException) -> bool:
    """Returns whether the error arose while sending or receiving. A route can also vanish under an open connection,
    with the errno that connecting would give."""
    places = list(walk_tb(error.__traceback__))
    if not places or _is_from_connecting(error):
        return False
    frame, number = places[-1]
    line = linecache.getline(frame.f_code.co_filename, number)
    if _package_of(frame) in _CONNECTING_PACKAGES:
        line += f" {frame.f_code.co_name}"
    return bool(_TRANSFER.search(line))


def _is_from_decoding_a_reply(error: BaseException) -> bool:
    """Returns whether it is the standard library's own error, which most clients let out of `response.json()`."""
    return isinstance(error, ValueError) and any(
        _DECODING.search(frame.f_code.co_qualname) for frame in _frames(error)
    )


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _names(error: BaseException) -> set[str]:
    """Returns each class along the MRO by its name, its qualified name, and its package with its name."""
    return {
        name
        for kind in type(error).__mro__
        for name in (kind.__name__, kind.__qualname__, f"{kind.__module__.partition('.')[0]}.{kind.__name__}")
    }


def _matches(pattern: re.Pattern[str], names: set[str]) -> bool:
    return any(pattern.fullmatch(name) for name in names)


Fate = Literal["failed", "unknown", "doubtful"]
E = TypeVar("E", bound=BaseException)

# The attribute of an error whose fate cannot be read from it, such as a rebuilt one that has no traceback.
RECORDED_FATE = "__kajitori_fate__"

_MAX_DEPTH = 100
_MAX_LINKS = 2_000
_SHORTEST_QUOTE = 12
_PROOFS = (ErrorKind.INVALID, ErrorKind.UNCONNECTED, ErrorKind.REJECTED)
_NETWORK = (ErrorKind.UNCONNECTED, ErrorKind.BROKEN, ErrorKind.LOST)


def fate_of(error: BaseException, ignoring: Container[int] = ()) -> Fate:
    """Says what became of the effect that raised `error`.

    It is `failed` if the effect provably did not happen, `unknown` if a request may have left, and `doubtful`
    if the error does not say. Exceptions whose `id` is in `ignoring` count as absent, with all behind them.
    """
    if id(error) in ignoring:
        return "doubtful"
    walk = _Walk(ignoring)
    fate = walk.fate(error)
    return "doubtful" if fate == "failed" and walk.is_cut else fate


def doubtful(error: E) -> E:
    """Marks an error as proving nothing, such as a `ToolError` that only passes on another program's words."""
    vars(error)[RECORDED_FATE] = "doubtful"
    return error


def is_network_error(error: BaseException) -> bool:
    """Returns whether the transport failed, so that the same read may succeed a moment later."""
    shapes = {kind_of(link) for link in _links(error)}
    return ErrorKind.INVALID not in shapes and not shapes.isdisjoint(_NETWORK)


def is_timeout(error: BaseException) -> bool:
    return any(_names_a_timeout(link) for link in _links(error))


class _Walk:
    """`_Walk` is one pass over an error and all that lies behind it, which judges each link once."""

    def __init__(self, ignoring: Container[int]) -> None:
        self._ignoring = ignoring
        self._fates: dict[int, Fate] = {}
        self._path: set[int] = set()
        self.is_cut = False

    def fate(self, error: BaseException, proof: ErrorKind | None = None) -> Fate:
        """Judges one error. `proof` is what a wrapper of this error has already established about it."""
        if id(error) not in self._fates:
            if len(self._path) >= _MAX_DEPTH or len(self._fates) >= _MAX_LINKS:
                self.is_cut = True
                return "doubtful"
            self._path.add(id(error))
            self._fates[id(error)] = self._judge(error, proof)
            self._path.remove(id(error))
        return self._fates[id(error)]

    def _judge(self, error: BaseException, proof: ErrorKind | None) -> Fate:
        if recorded := vars(error).get(RECORDED_FATE):
            return "failed" if recorded == "failed" else "unknown" if recorded == "unknown" else "doubtful"
        if isinstance(error, ToolError):  # which stays a failure, and cannot vouch for a reply that was lost
            cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
            is_lost = cause is not None and self._counts(cause) and self.fate(cause) == "unknown"
            return "doubtful" if is_lost else "failed"
        if isinstance(error, RunFailed):  # its cause speaks for one step of the run only
            return "doubtful"
        shape = kind_of(error)
        if proof and (shape is None or _explains(proof, shape)):
            shape = proof
        proof = shape if shape in _PROOFS else None
        wrapped = _wrapped(error)
        context = error.__context__
        if context is not None and not wrapped and _translates(error, context, shape):
            wrapped = [context]
        # The system's own errors wrap nothing: what they were raised from is another request.
        passed = None if _is_from_the_system(error) else proof
        inner = [self.fate(each, passed) for each in wrapped if self._counts(each)]
        # What was merely being handled at the time can cast doubt, and proves nothing.
        earlier = self.fate(context) if context is not None and self._counts(context) else None
        if earlier == "unknown" or "unknown" in inner:
            return "unknown"
        if proof or (shape in (None, ErrorKind.BROKEN) and set(inner) == {"failed"}):
            return "failed"
        return "unknown" if shape else "doubtful"

    def _counts(self, error: BaseException) -> bool:
        return id(error) not in self._ignoring and id(error) not in self._path


def _explains(proof: ErrorKind, shape: ErrorKind) -> bool:
    """Returns whether the proof accounts for an inner error. A connect timeout accounts for the timeout inside it,
    and a 404 for a body that was not JSON."""
    return shape is (ErrorKind.UNREADABLE if proof is ErrorKind.REJECTED else ErrorKind.BROKEN)


def _translates(error: BaseException, context: BaseException, shape: ErrorKind | None) -> bool:
    """Returns whether `error` stands for `context`, although it was raised without `from`.

    Otherwise it comes from whatever the handler did next, such as a request to a fallback.
    """
    kind = type(error)
    if shape is not None and _is_from_the_system(error):
        return False
    quote = message_of(context)
    if len(quote) >= _SHORTEST_QUOTE and kind is not type(context) and quote in message_of(error):
        return True
    if shape is None or context.__traceback__ is None or error.__traceback__ is None:
        return False
    handler = context.__traceback__.tb_frame
    *_, (raiser, _) = walk_tb(error.__traceback__)
    is_from_helper = raiser.f_back is handler and _package_of(handler) == kind.__module__.partition(".")[0]
    return raiser is handler or is_from_helper


def _is_from_the_system(error: BaseException) -> bool:
    return isinstance(error, OSError) and type(error).__module__ in ("builtins", "socket", "ssl")


def _wrapped(error: BaseException) -> list[BaseException]:
    """Returns the errors that `error` was made from: its cause, and any that it holds."""
    held: list[Any] = [error.__cause__, *error.args, *vars(error).values()]
    held += [attribute(error, name) for name in ("reason", "original_error", "exceptions")]
    found: dict[int, BaseException] = {}
    for value in held:
        if issubclass(type(value), Future) and value.done() and not value.cancelled():
            value = value.exception()  # tenacity's last attempt
        if type(value) is dict:
            value = list(value.values())
        for each in value if type(value) in (list, tuple) else [value]:
            if isinstance(each, BaseException):
                found[id(each)] = each
    return list(found.values())


def _links(error: BaseException) -> Iterator[BaseException]:
    """Yields the error and all behind it. A `ToolError` is its author's last word, so the walk stops there."""
    pending, seen = [error], set[int]()
    while pending and len(seen) < _MAX_LINKS:
        link = pending.pop()
        if id(link) not in seen and not isinstance(link, ToolError):
            seen.add(id(link))
            yield link
            pending += _wrapped(link)
            if link.__context__ is not None:
                pending.append(link.__context__)
