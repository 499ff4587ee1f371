"""The service that the runs pay. It lives outside the workers, and keeps what `reconcile` needs of a service.

It applies a request before the request's deadline or never, and a look-up sees all that it has applied. It does
not drop duplicates, so a payment that is sent twice is counted twice.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

VARIABLE = "FLEET_PAYMENTS_PORT"
_HOST = "127.0.0.1"


class Payments:
    def __init__(self) -> None:
        self.paid: list[str] = []
        self.looked_up: dict[str, bool] = {}  # by name, whether the last look-up found it
        self.late = 0

    async def listen(self) -> asyncio.Server:
        return await asyncio.start_server(self._serve, _HOST, 0, backlog=1024)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            writer.write(f"{self._answer(*(await reader.readuntil()).decode().split())}\n".encode())

    def _answer(self, verb: str, name: str, deadline: str = "") -> str:
        """Nothing is awaited here, so no look-up comes between the check of a deadline and the payment."""
        if verb == "find":
            self.looked_up[name] = name in self.paid
            return "paid" if self.looked_up[name] else "absent"
        if time.time() >= float(deadline):
            self.late += 1
            return "late"
        self.paid.append(name)
        return "paid"


async def request(*words: object) -> str:
    reader, writer = await asyncio.open_connection(_HOST, int(os.environ[VARIABLE]))
    with contextlib.closing(writer):
        writer.write(f"{' '.join(map(str, words))}\n".encode())
        return (await reader.readuntil()).decode().strip()
