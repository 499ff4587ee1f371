"""This module tells which addresses are on the public internet, and which others a user has allowed. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from kajitori.core.errors import UsageError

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
