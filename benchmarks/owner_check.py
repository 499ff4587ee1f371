"""What it costs to learn whose connection a request came by, as the machine's sockets grow tenfold."""

import asyncio
import contextlib
import resource
import socket
import statistics
import time
from collections.abc import Awaitable, Callable

from kajitori.network import peers
from kajitori.network.peers import Endpoint


async def median_ms(ask: Callable[[], Awaitable[str]], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        assert await ask() == "owner"
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1_000


async def measure(sockets: int) -> None:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for _ in range(sockets // 2):
            client = stack.enter_context(socket.create_connection(listener.getsockname()))
            stack.enter_context(listener.accept()[0])
        ends = Endpoint.of(client.getsockname()), Endpoint.of(client.getpeername())
        here = await median_ms(lambda: peers.peer_of(*ends), 1_000)
        scanned = await median_ms(lambda: asyncio.to_thread(peers._among_processes, *ends), 9)
    print(f"{sockets:>6,} sockets: {here:.3f} ms as on this system, {scanned:.0f} ms by psutil")


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for count in (100, 1_000, 10_000):
        asyncio.run(measure(count))
