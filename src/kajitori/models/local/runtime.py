"""This module starts llama.cpp's server once per model file, and talks to it over loopback.

It runs in a child process. Inside this one it would hold the interpreter lock for the seconds that loading
takes, print to our terminal, and take the run down with it when it aborts on a bad file.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import json
import os
import secrets
import subprocess
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kajitori.core import paths
from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.text import dump, shorten
from kajitori.core.threads import in_thread
from kajitori.models.sse import events
from kajitori.network.http import session

if TYPE_CHECKING:
    import aiohttp
KEPT_PREFIX_BYTES = 300_000_000
_WORTH_KEEPING = 200  # bytes of prompt


def is_installed() -> bool:
    return find_spec("xllamacpp") is not None


class Runtime:
    """This is one loaded model. It belongs to no event loop, and serves one request at a time."""

    def __init__(self, model: Path) -> None:
        self.model = model
        self.address = ""
        self.dialect: dict[str, Any] | None = None
        self.is_fresh = True
        # The server samples freely under a grammar that it cannot compile, and says so only in its log.
        self.refused_grammars = 0
        self.prefixes = paths.cache() / "prompts"
        self._key = secrets.token_urlsafe()
        self._loading = threading.Lock()
        self._log: deque[str] = deque(maxlen=50)
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("serve.py"))],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C is for the parent, which may want to cancel one turn and keep the model.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._logger = threading.Thread(target=self._keep_log, name="kajitori-local-log", daemon=True)
        self._logger.start()

    def _keep_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.refused_grammars += b"llg error" in line
                self._log.append(line.decode(errors="replace"))

    def load(self) -> None:
        assert self.process.stdin and self.process.stdout
        with self._loading:
            if self.address:
                return
            settings = {"model": str(self.model), "key": self._key, "import_path": list(map(str, sys.path))}
            settings["prefixes"] = f"{self.prefixes}{os.sep}"
            with contextlib.suppress(OSError):  # it has died, and its log says why
                self.process.stdin.write(json.dumps(settings).encode() + b"\n")
            self.address = self.process.stdout.readline().decode().strip()
            if not self.address:
                raise ModelError(
                    f"Cannot load {self.model}: {self._cause()}. "
                    "If the file is damaged, delete it and fetch it again."
                )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            if pipe:
                with contextlib.suppress(OSError):
                    pipe.close()

    async def post(self, path: str, data: Any) -> Any:
        async with self._request(path, dump(data)) as response:
            return json.loads(await response.read())

    async def stream(self, body: bytes) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the events of one completion. Closing this hangs up, which stops the model."""
        async with self._request("/completion", body) as response:
            async for data in events(response.content.iter_any()):
                event = json.loads(data)
                if "error" in event:
                    raise _refusal(event["error"])
                yield event

    @contextlib.asynccontextmanager
    async def _request(self, path: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        import aiohttp

        # A connection kept alive would hold one of the server's few threads.
        headers = {"Authorization": f"Bearer {self._key}", "Connection": "close"}
        headers["Content-Type"] = "application/json"
        try:
            async with (await session()).post(self.address + path, data=body, headers=headers) as response:
                if response.status != 200:
                    raise _refusal((await response.json(content_type=None))["error"])
                yield response
        except aiohttp.ClientError as error:
            cause = await in_thread(self._cause)
            raise ModelError(f"The local model stopped: {cause}.", fault="transient") from error

    def _cause(self) -> str:
        try:
            code = self.process.wait(2)
        except subprocess.TimeoutExpired:
            return "the connection to it broke"
        if code in (-4, 0xC000001D):
            return "this processor lacks instructions that the runtime needs, such as AVX2"
        if code == -9:
            return "its process was killed, perhaps for lack of memory"
        self._logger.join(2)
        lines = list(self._log)
        telling = [line for line in lines if "error" in line.lower()] or lines[-1:]
        return shorten(telling[0], 300) if telling else f"its process ended with code {code}"


def _refusal(error: dict[str, Any]) -> ModelError:
    if error.get("type") == "exceed_context_size_error":
        refusal = ModelError(
            f"The prompt has {error['n_prompt_tokens']} tokens, and the local model's window holds "
            f"{error['n_ctx']}. Send less, or use a model with a larger window.",
            fault="too_long",
        )
        refusal.window = error["n_ctx"]
        return refusal
    return ModelError(f"The local model refused the request: {shorten(str(error.get('message')), 300)}")


_running: dict[Path, Runtime] = {}
_starting = threading.Lock()


async def start(model: Path) -> Runtime:
    """Returns the runtime of this file: the one that is running, or a new one if there is none or it has died."""
    known = _running.get(model)
    if known and known.address and known.process.poll() is None:
        return known
    return await in_thread(_start, model)


def _start(model: Path) -> Runtime:
    with _starting:
        runtime = _running.get(model)
        if runtime is None or runtime.process.poll() is not None:
            if runtime:
                runtime.close()
            runtime = _running[model] = Runtime(model)
    runtime.load()
    return runtime


@atexit.register
def stop_all() -> None:
    """Ends every runtime, even one that is loading and would not notice our exit until it had finished."""
    while _running:
        _running.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


async def recall(server: Runtime, prefix: list[int | str], listener: Listener) -> int:
    """Leaves the model having read `prefix`, if it can. Returns how many tokens it had to read for that.

    The state is kept on disk for the next process. The runtime checks its tokens, so a stale file costs only time.
    """
    if len(dump(prefix)) < _WORTH_KEEPING:
        return 0
    read = 0
    with contextlib.suppress(OSError, ModelError):  # the request itself will report what matters
        server.prefixes.mkdir(mode=0o700, parents=True, exist_ok=True)
        model = server.model.stat()
        identity = [str(server.model), model.st_size, model.st_mtime_ns, metadata.version("xllamacpp")]
        file = server.prefixes / f"{hashlib.sha256(dump([identity, prefix])).hexdigest()[:32]}.state"
        if not await _restore(server, file):
            read = await _read(server, prefix, listener)
            await _save(server, file, read)
    return read


async def _restore(server: Runtime, file: Path) -> bool:
    try:
        os.utime(file)
        await server.post("/slots/0?action=restore", {"filename": file.name})
    except (FileNotFoundError, ModelError):
        return False
    return True


async def _read(server: Runtime, prefix: list[int | str], listener: Listener) -> int:
    total = 0
    body = dump({"prompt": prefix, "n_predict": 1, "stream": True, "return_progress": True})
    async with contextlib.aclosing(server.stream(body)) as events:
        async for event in events:
            if progress := event.get("prompt_progress"):
                total = progress["total"]
                listener.progress("Reading instructions", progress["processed"], total, "tokens")
    return total


async def _save(server: Runtime, file: Path, tokens: int) -> None:
    partial = file.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        saved = await server.post("/slots/0?action=save", {"filename": partial.name})
        if saved["n_saved"] == tokens:  # otherwise a concurrent call came between, and this is its state
            os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
    total = 0
    for kept in sorted(file.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
        total += kept.stat().st_size
        if total > KEPT_PREFIX_BYTES:
            kept.unlink()
