"""This module asks the operating system whose socket is at the other end of a TCP connection within this machine."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

Peer = Literal["owner", "other", "unknown"]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI36sI8s")
_REPLY = struct.Struct("=xB62xII")
_ANY_STATE, _ANY_COOKIE, _LOOPBACK_DEVICE = 0xFFFFFFFF, b"\xff" * 8, 1
# The states of a client that can still read its answer, by the kernel's numbers and by psutil's names.
_CONNECTED = {1: "ESTABLISHED", 4: "FIN_WAIT1", 5: "FIN_WAIT2"}


class Endpoint(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def of(cls, pair: Sequence[Any] | None) -> Endpoint | None:
        """Returns None unless it is an IP address and a port. IPv4 that is mapped into IPv6 counts as IPv4."""
        if not pair or not isinstance(pair[1], int):
            return None
        try:
            address = ipaddress.ip_address(pair[0])
        except ValueError:
            return None
        return cls(getattr(address, "ipv4_mapped", None) or address, pair[1])


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int


async def peer_of(client: Endpoint, server: Endpoint) -> Peer:
    """Returns whether the account that runs this process holds the client's end of that connection."""
    if not _has_sock_diag():
        return await asyncio.to_thread(_among_processes, client, server)
    found = _sock_diag(client, server)
    # A socket that no process holds any more has no inode, and may show root as its owner.
    if found is None or not found.inode or found.state not in _CONNECTED:
        return "unknown"
    if sys.platform == "linux" and found.uid == os.geteuid():
        return "unknown" if found.uid == _unmapped_uid() else "owner"
    return "other"


def has_socket_on(port: int) -> bool:
    """Returns whether this process listens on the port, or has a connection that came in by it."""
    import psutil

    return any(each.laddr and each.laddr.port == port for each in psutil.Process().net_connections("tcp"))


def _sock_diag(local: Endpoint, remote: Endpoint) -> _Socket | None:
    """Makes one look-up in the kernel's hash table. With no such connection, it gives what listens at `local`."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET if local.address.version == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", local.port, remote.port, local.address.packed, remote.address.packed)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, ends, _LOOPBACK_DEVICE, _ANY_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))  # so that no other process can answer
        kernel.send(header + request)
        reply = kernel.recv(8192, socket.MSG_DONTWAIT)  # the kernel answers before `send` returns
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    return _Socket(*_REPLY.unpack_from(reply, _HEADER.size))


@functools.cache
def _has_sock_diag() -> bool:
    """Tries `sock_diag` on a socket of our own, since a kernel that lacks it answers as if it had found nothing."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as probe:
        here = Endpoint(ipaddress.IPv4Address("127.0.0.1"), probe.getsockname()[1])
        found = _sock_diag(here, here._replace(port=0))
        return found is not None and found.inode == os.fstat(probe.fileno()).st_ino
    return False


@functools.cache
def _unmapped_uid() -> int | None:
    """Returns the one id under which every account from outside a user namespace appears."""
    with contextlib.suppress(OSError):
        if Path("/proc/self/uid_map").read_bytes().split() != [b"0", b"0", b"4294967295"]:
            return int(Path("/proc/sys/kernel/overflowuid").read_bytes())
    return None


def _among_processes(client: Endpoint, server: Endpoint) -> Peer:
    import psutil

    for pid, each in _connections():
        if not (each.raddr and each.laddr.port == client.port and each.status in _CONNECTED.values()):
            continue
        if pid and (Endpoint.of(each.laddr), Endpoint.of(each.raddr)) == (client, server):
            with contextlib.suppress(psutil.Error):
                return "owner" if _is_ours(pid) else "other"
    return "unknown"


def _connections() -> Iterator[tuple[int | None, Any]]:
    import psutil

    try:
        yield from ((each.pid, each) for each in psutil.net_connections("tcp"))
    except psutil.AccessDenied:  # macOS shows an ordinary account its own processes only, one at a time
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                if _is_ours(pid):
                    yield from ((pid, each) for each in psutil.Process(pid).net_connections("tcp"))


def _is_ours(pid: int) -> bool:
    import psutil

    if sys.platform == "win32":
        return psutil.Process(pid).username() == psutil.Process().username()
    return psutil.Process(pid).uids().effective == os.geteuid()
