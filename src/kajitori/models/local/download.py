"""This module downloads one pinned file: it resumes, and names the file only if its checksum is right."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urljoin, urlsplit

from kajitori.core.errors import ModelError
from kajitori.core.threads import in_thread
from kajitori.network.http import request_options, session

BLOCK_BYTES = 4 << 20
IDLE_SECONDS = 120.0
PAUSE_SECONDS = 1.0
_TRIES = 3
_REDIRECTS = 8


@dataclass(frozen=True, slots=True)
class File:
    name: str
    size: int
    sha256: str


class Unreachable(ModelError):
    """The host would not serve the file. The message is `host: cause`, for the caller to explain."""


def held(file: File, folder: Path) -> int:
    """Returns how many of the file's bytes are on disk already."""
    if (folder / file.name).exists():
        return file.size
    part = folder / f"{file.name}.part"
    return min(part.stat().st_size, file.size) if part.exists() else 0


async def download(url: str, file: File, folder: Path, progress: Callable[[int], None]) -> None:
    whole, part = folder / file.name, folder / f"{file.name}.part"
    while not whole.exists():
        resumed = held(file, folder) > 0
        with part.open("a+b") as output:
            await _complete(url, file.size, output, progress)
            digest = await in_thread(_seal, output)
        if digest == file.sha256:
            os.replace(part, whole)
            break
        part.unlink()
        if not resumed:  # otherwise the damage may be in what an earlier run left
            raise ModelError(
                f"{file.name} from {_host(url)} does not match its pinned checksum and was discarded. "
                "Try again; if it recurs, a proxy or HF_ENDPOINT serves another file."
            )
    progress(file.size)


def _seal(output: BufferedRandom) -> str:
    output.flush()
    os.fsync(output.fileno())
    output.seek(0)
    return hashlib.file_digest(output, "sha256").hexdigest()


async def _complete(url: str, size: int, output: BinaryIO, progress: Callable[[int], None]) -> None:
    """Downloads the rest, and gives up only after several tries in a row that got no further."""
    import aiohttp

    failures = 0
    furthest = output.seek(0, os.SEEK_END)
    while output.tell() < size:
        try:
            await _receive(url, size, output, progress)
            cause = "the file ended early"
        except aiohttp.ClientResponseError as error:
            cause = f"HTTP {error.status}"
            if error.status < 500 and error.status != 429:
                failures = _TRIES
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it stopped answering"
        if output.tell() > furthest:
            failures, furthest = 0, output.tell()
        elif (failures := failures + 1) < _TRIES:
            await asyncio.sleep(PAUSE_SECONDS * failures)
        else:
            raise Unreachable(f"{_host(url)}: {cause}")


async def _receive(url: str, size: int, output: BinaryIO, progress: Callable[[int], None]) -> None:
    import aiohttp
    from yarl import URL

    headers = {"Accept-Encoding": "identity"}
    if output.tell():
        headers["Range"] = f"bytes={output.tell()}-"
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=IDLE_SECONDS)
    client = await session()
    # Redirects are followed here because each host has its own proxy rule, and a signed URL must not be
    # encoded again.
    for _ in range(_REDIRECTS):
        async with client.get(
            URL(url, encoded=True),
            headers=headers,
            allow_redirects=False,
            timeout=timeout,
            **request_options(url),
        ) as response:
            response.raise_for_status()
            if response.status >= 300 and "Location" in response.headers:
                url = urljoin(url, response.headers["Location"])
                continue
            if response.status != 206:  # the server ignored the range
                output.truncate(0)
                output.seek(0)
            block = bytearray()
            try:
                async for chunk in response.content.iter_any():
                    block += chunk
                    if output.tell() + len(block) > size:
                        return
                    if len(block) >= BLOCK_BYTES:
                        full, block = block, bytearray()
                        await in_thread(output.write, full)
                        progress(output.tell())
            finally:
                output.write(block)
            return
    raise aiohttp.ClientError("too many redirects")


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2] or url
