"""A loopback HTTP service that applies effects, fails as it is told to, and keeps a ledger of its own."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
import struct
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

APPLIED = ("reset", "close", "502", "504", "slow", "garbled", "kill_after_applying")
NOT_APPLIED = ("dropped", "ignored", "503", "429", "refused", "garbled_unapplied", "kill_before_applying")
FAULTS = (*APPLIED, *NOT_APPLIED, "late")
"""`garbled` is a 200 with no receipt, on which the client slips. `late` is applied after its connection is reset."""


@dataclass
class Account:
    """One case's ledger, and the faults that the next requests for each of its effects will meet."""

    kill: Callable[[], None]
    patience: float
    planned: dict[str, list[str]] = field(default_factory=dict)
    met: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    applied: Counter[str] = field(default_factory=Counter)
    texts: list[tuple[str, str]] = field(default_factory=list)
    job: int = 0
    """A request of any other job is refused, so that nothing is on its way once a person has looked."""
    late: list[asyncio.Task[None]] = field(default_factory=list)

    def apply(self, ref: str, text: str, deadline: float) -> bool:
        if time.time() > deadline:
            return False
        self.applied[ref] += 1
        self.texts.append((ref, text))
        return True

    async def apply_late(self, ref: str, text: str, deadline: float) -> None:
        await asyncio.sleep(self.patience * 0.6)
        self.apply(ref, text, deadline)


class Service:
    def __init__(self, closed_port: int) -> None:
        self.accounts: dict[str, Account] = {}
        self.port, self._closed_port = 0, closed_port

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            action, _, query = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().partition("?")
            fields = dict(parse_qsl(query))
            account, ref = self.accounts.get(fields["case"]), fields["ref"]
            if account is None or account.job != int(fields["job"]):
                _reply(writer, 409)
            elif action == "/find":
                _reply(writer, 200, receipt=f"receipt {ref}" if account.applied[ref] else None)
            else:
                await self._send(account, ref, fields["text"], float(fields["deadline"]), writer)

    async def _send(
        self, account: Account, ref: str, text: str, deadline: float, writer: asyncio.StreamWriter
    ) -> None:
        fault = planned.pop(0) if (planned := account.planned.get(ref)) else ""
        if fault in (*APPLIED, "") and not account.apply(ref, text, deadline):
            fault = "dropped"
        account.met[ref] += filter(None, [fault])
        if fault == "late":
            account.late.append(asyncio.create_task(account.apply_late(ref, text, deadline)))
        elif fault in ("slow", "ignored"):
            await asyncio.sleep(account.patience * 1.3)
        if fault in ("", "slow"):
            _reply(writer, 200, receipt=f"receipt {ref}")
        elif fault.isdigit():
            _reply(writer, int(fault))
        elif fault.startswith("garbled"):
            _reply(writer, 200)
        elif fault.startswith("kill"):
            account.kill()
        elif fault == "refused":
            _reply(
                writer, 307, f"Location: http://127.0.0.1:{self._closed_port}/\r\n", port=self._closed_port
            )
        elif fault in ("reset", "dropped", "late"):
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


@contextlib.asynccontextmanager
async def serving() -> AsyncIterator[Service]:
    with socket.socket() as closed:  # bound and not listening, so it is ours and refuses every connection
        closed.bind(("127.0.0.1", 0))
        service = Service(closed.getsockname()[1])
        with contextlib.closing(await asyncio.start_server(service.handle, "127.0.0.1", 0)) as server:
            service.port = server.sockets[0].getsockname()[1]
            yield service


def _reply(writer: asyncio.StreamWriter, status: int, headers: str = "", **body: object) -> None:
    writer.write(f"HTTP/1.0 {status} -\r\n{headers}\r\n{json.dumps(body)}".encode())
