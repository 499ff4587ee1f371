"""This module makes an HTTP GET that no URL, redirect or DNS answer can steer into a private network."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TYPE_CHECKING, Any, cast

from kajitori.core import threads
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.text import mend, shorten
from kajitori.network.http import new_session, read_up_to, request_options

if TYPE_CHECKING:
    from aiohttp.abc import AbstractResolver
    from yarl import URL


MAX_BYTES = 10_000_000
TIMEOUT = 30.0
MAX_REDIRECTS = 10
MAX_URL_CHARS = 8_000

_MAX_HEADER_BYTES = 65_536  # a real Content-Security-Policy can pass aiohttp's 8 kB
_REDIRECTS = (301, 302, 303, 307, 308)
_FOR_ANY_ORIGIN = ("accept", "accept-language", "user-agent")
_CONTROLS = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# Spelled out, because what `ipaddress` calls global differs between releases of Python.
_KINDS = {
    "an unspecified address": "0.0.0.0/8 ::/128",
    "a loopback address": "127.0.0.0/8 ::1/128",
    "a private address": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10",
    "a link-local address": "169.254.0.0/16 fe80::/10",
    "a carrier-grade NAT address": "100.64.0.0/10",
    "a multicast address": "224.0.0.0/4 ff00::/8",
    "a cloud host's own address": "168.63.129.16/32",  # Azure's, which looks public
    "an IPv4 address in IPv6 form": "::ffff:0:0/96 ::/96 64:ff9b:1::/48 2002::/16 2001::/32",
    "a reserved address": "192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24"
    " 203.0.113.0/24 240.0.0.0/4 2001::/23 2001:db8::/32 3fff::/20 ::/3 4000::/2 8000::/1",
}
_NETWORKS = [(ip_network(network), kind) for kind, networks in _KINDS.items() for network in networks.split()]
_NAT64 = IPv6Network("64:ff9b::/96")
_NUMBER = re.compile(r"\d+|0x[0-9a-f]*", re.IGNORECASE)
_LOCAL_ENDINGS = (".localhost", ".local", ".localdomain", ".internal", ".lan", ".home.arpa")
_ENTRY = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?")


class FetchError(ToolError):
    """A fetch gave no response. The message may quote the server."""


class FetchRefused(FetchError):
    """The URL, or one that it redirects to, may not be fetched. Nothing was sent there."""


@dataclass(frozen=True, slots=True)
class Fetched:
    """`Fetched` is the last response, whatever its status. `url` and `redirects` hold no user name or password."""

    url: str
    status: int
    headers: tuple[tuple[str, str], ...]
    """In the order received, with repeats."""
    body: bytes = field(repr=False)
    """Decompressed."""
    redirects: tuple[str, ...] = ()
    """The URLs that redirected, from the one asked for."""
    cut: bool = False
    """Whether the body went on past `max_bytes`."""
    location: str = field(default="", repr=False)
    """Where a redirect that was not followed leads, exactly as the server wrote it."""

    def header(self, name: str) -> str | None:
        """Returns the first header of that name, in any letter case."""
        return next((value for key, value in self.headers if key.lower() == name.lower()), None)


async def fetch(
    url: str,
    *,
    allow_private: Sequence[str] = (),
    max_bytes: int = MAX_BYTES,
    timeout: float = TIMEOUT,
    headers: Mapping[str, str] | None = None,
    follow_redirects: bool = True,
) -> Fetched:
    """Fetches a URL with GET and follows its redirects. Raises `FetchError`, but not for a status such as 404.

    Args:
        allow_private: Hosts, `host:port` pairs and CIDR networks that may be reached though not public.
        max_bytes: Where the body is cut, counted after decompression.
        timeout: Seconds for everything: look-ups, redirects and the body.
        headers: Once a redirect leaves the origin, only Accept, Accept-Language and User-Agent are sent.
        follow_redirects: With False, a redirect is returned like any other response, but with no body.
    """
    check_limits(max_bytes, timeout)
    allowance = Allowance(allow_private)
    sent = dict(headers or {})
    for name, value in sent.items():
        if not _HEADER_NAME.fullmatch(name) or _CONTROLS.search(value):
            raise UsageError(f"The header {name!r} has a character that HTTP does not allow. Remove it.")
    target = parse_url(url)
    try:
        async with asyncio.timeout(timeout):
            if follow_redirects:
                return await _follow(target, allowance, sent, max_bytes)
            return await _get(target, allowance, sent, max_bytes, ())
    except TimeoutError:
        raise FetchError(f"{target.host} gave no whole answer within {timeout:g} s. Try later.") from None


def check_limits(max_bytes: int, timeout: float) -> None:
    if not (max_bytes > 0 and timeout > 0):
        raise UsageError(f"max_bytes and timeout are above zero; got {max_bytes!r} and {timeout!r}.")


async def _follow(url: URL, allowance: Allowance, headers: dict[str, str], max_bytes: int) -> Fetched:
    redirects: list[str] = []
    while len(redirects) <= MAX_REDIRECTS:
        got = await _get(url, allowance, headers, max_bytes, tuple(redirects))
        if not got.location:
            return got
        redirects.append(str(url.with_user(None)))
        previous, url = url, parse_url(got.location, url)
        if (url.scheme, url.raw_host, url.port) != (previous.scheme, previous.raw_host, previous.port):
            headers = {name: value for name, value in headers.items() if name.lower() in _FOR_ANY_ORIGIN}
    raise FetchError(f"{url.host} redirects more than {MAX_REDIRECTS} times. The page may need cookies.")


def parse_url(text: str, base: URL | None = None) -> URL:
    """Parses a URL with the client's own parser, so that the host judged is the host asked."""
    from yarl import URL

    subject = "The URL" if base is None else f"The redirect from {base.host}"
    if len(text) > MAX_URL_CHARS:
        raise FetchRefused(f"{subject} is over the limit of {MAX_URL_CHARS:,} characters.")
    try:
        if _CONTROLS.search(text := text.strip()):
            raise ValueError(text)
        url = URL(text) if base is None else base.join(URL(text))
        if url.scheme not in ("http", "https"):
            raise FetchRefused(f"{subject} must start with http:// or https://.")
        # Read again, as the client will: encoding turns full-width digits and dots into plain ones.
        url = URL(str(url))
        if not (url.host and url.port) or "\\" in url.raw_authority:
            raise ValueError(text)
    except (ValueError, IndexError):
        raise FetchRefused(f"{subject} is malformed. A URL looks like https://example.com/page.") from None
    return url


async def _get(
    url: URL, allowance: Allowance, headers: dict[str, str], max_bytes: int, redirects: tuple[str, ...]
) -> Fetched:
    import aiohttp

    options = request_options(str(url))
    proxied = "proxy" in options
    addresses = await _vetted(url, allowance, proxied=proxied, redirected=bool(redirects))
    try:
        async with (
            new_session(None if proxied else cast("AbstractResolver", _Pinned(addresses))) as client,
            client.get(
                url, headers=headers, allow_redirects=False, max_field_size=_MAX_HEADER_BYTES, **options
            ) as response,
        ):
            location = response.headers.get("Location", "") if response.status in _REDIRECTS else ""
            body = b"" if location else await read_up_to(response.content, max_bytes + 1)
            pairs = tuple((str(name), mend(value)) for name, value in response.headers.items())
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise FetchError(f"Cannot fetch from {url.host}: {cause_of(error)}.") from None
    final = str(url.with_user(None))
    return Fetched(
        final, response.status, pairs, body[:max_bytes], redirects, len(body) > max_bytes, location
    )


async def _vetted(url: URL, allowance: Allowance, *, proxied: bool, redirected: bool) -> list[str]:
    """Returns the addresses of the host that may be connected to."""
    host, port = url.raw_host or "", url.port or 0

    def refused(why: str) -> FetchRefused:
        what = f"Refused a redirect to {host}" if redirected else f"Refused {host}"
        return FetchRefused(f"{what}: it is {why}. Only the user can allow it, with allow_private.")

    if is_odd_number(host):
        raise FetchRefused(f"Refused {host}: write an address as four decimal numbers, or use a name.")
    try:
        addresses = [host] if literal(host) else await threads.in_thread(_look_up, host, port)
    except (OSError, UnicodeError):
        if not proxied:
            raise FetchError(f"Cannot find the host {host}. Check its name and the network.") from None
        addresses = []  # in many offices only the proxy can look up outside names
    if allowance.covers(host, port):
        return addresses
    if proxied and not literal(host) and is_local_name(host):
        raise refused("a name inside a network")
    barred = {one: why for one in addresses if (why := why_private(one)) and not allowance.covers(one, port)}
    usable = [one for one in addresses if one not in barred]
    # A proxy picks the address itself, so there every one must be fit.
    if barred and (proxied or not usable):
        raise refused(next(iter(barred.values())))
    return usable


def _look_up(host: str, port: int) -> list[str]:
    answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


@dataclass(frozen=True, slots=True)
class _Pinned:
    """`_Pinned` is a resolver that gives the client the addresses already judged, so that DNS gets no second say."""

    addresses: list[str]

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[dict[str, Any]]:
        common = {"hostname": host, "port": port, "proto": 0, "flags": socket.AI_NUMERICHOST}
        return [
            {**common, "host": one, "family": socket.AF_INET6 if ":" in one else socket.AF_INET}
            for one in self.addresses
        ]

    async def close(self) -> None:
        """Does nothing, since it holds nothing."""


def cause_of(error: Exception) -> str:
    """Describes an error in our words where aiohttp's would quote a URL, which may hold the proxy's password."""
    import aiohttp

    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        detail = shorten(str(error.certificate_error), 200)
        return f"its certificate is not trusted ({detail}). For a private CA, set SSL_CERT_FILE"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "the proxy cannot be reached. Check HTTP_PROXY and HTTPS_PROXY"
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.http.HttpProcessingError):
        return "the body broke off or cannot be decompressed"
    if isinstance(error, aiohttp.ClientResponseError):
        return "the answer is not valid HTTP, or its headers or its compression cannot be read"
    if isinstance(error, ValueError):
        return "the URL, its credentials or the proxy setting is malformed"
    return shorten(mend(str(error)) or type(error).__name__, 200)


def literal(host: str) -> IPv4Address | IPv6Address | None:
    """Returns the address, if `host` is one in its ordinary spelling."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def why_private(address: str) -> str | None:
    """Returns what kind of address this is, or None for a public one."""
    parsed = literal(address)
    if parsed is None:
        return "not an ordinary address"
    if parsed in _NAT64:  # how an IPv6-only network reaches every IPv4 site
        parsed = IPv4Address(parsed.packed[-4:])
    return next((kind for network, kind in _NETWORKS if parsed in network), None)


def is_odd_number(host: str) -> bool:
    """Returns whether a resolver or a proxy might read the name as an address: `2130706433`, `0x7f.1`, `127.1`."""
    return literal(host) is None and bool(_NUMBER.fullmatch(host.rstrip(".").rpartition(".")[2]))


def is_local_name(host: str) -> bool:
    """Returns whether the name can only mean something inside a network."""
    name = host.rstrip(".").lower()
    return "." not in name or name.endswith(_LOCAL_ENDINGS)


class Allowance:
    """An `Allowance` lists the private places that may be reached, each a host, a `host:port` or a CIDR network."""

    def __init__(self, entries: Sequence[str] = ()) -> None:
        self._names: set[tuple[str, int | None]] = set()
        self._networks: list[tuple[IPv4Network | IPv6Network, int | None]] = []
        for entry in [entries] if isinstance(entries, str) else entries:
            try:
                self._add(str(entry).strip())
            except ValueError:
                raise UsageError(
                    "An entry of allow_private is a host, host:port or network, such as wiki.internal, "
                    f"localhost:8000 or 10.0.0.0/8; got {entry!r}."
                ) from None

    def _add(self, entry: str) -> None:
        match = _ENTRY.fullmatch(entry)
        if not match:
            self._networks.append((ip_network(entry, strict=False), None))
            return
        host, port = match[1].strip("[]"), int(match[2]) if match[2] else None
        if is_odd_number(host) or (port is not None and not 0 < port < 65_536):
            raise ValueError(entry)
        if literal(host):
            self._networks.append((ip_network(host), port))
        else:
            self._names.add((host.rstrip(".").lower().encode("idna").decode(), port))

    def covers(self, host: str, port: int) -> bool:
        """Returns whether an entry covers `host`, which is a name in its ASCII form, or an address."""
        if address := literal(host):
            return any(address in network and only in (None, port) for network, only in self._networks)
        name = host.rstrip(".").lower()
        return (name, None) in self._names or (name, port) in self._names
