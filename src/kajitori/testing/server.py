"""This module runs a real HTTP server on the loopback address that plays a script in each provider's wire format."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import socket
import ssl
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.model import Reply
from kajitori.core.text import dump, estimate_tokens
from kajitori.core.usage import Usage
from kajitori.models import tokens
from kajitori.models.providers import PROVIDERS
from kajitori.testing import faults, frames, validation
from kajitori.testing.script import Script, is_error, settled, to_message

_FORMATS = {
    "/chat/completions": ("chat", frames.chat, validation.chat),
    "/responses": ("responses", frames.responses, validation.responses),
    "/messages": ("anthropic", frames.anthropic, validation.anthropic),
}
_STATUS_OF = {"transient": 503, "auth": 401, "too_long": 413}


class ModelServer:
    """A `ModelServer` plays over HTTP the items that `ScriptedModel` takes, and those of `kajitori.testing.faults`.

    A function item gets the parsed body, on the server's thread. If it raises, so does the `with` block.
    A request of more than `window` tokens is refused, or with `truncates` cut in silence, as by Ollama.
    """

    def __init__(
        self,
        *script: Any,
        tls: ssl.SSLContext | None = None,
        window: int | None = None,
        truncates: bool = False,
    ) -> None:
        if truncates and window is None:
            raise UsageError(
                "truncates needs a size to cut to: ModelServer(..., window=4096, truncates=True)."
            )
        self._window = window
        self._truncates = truncates
        self._loaded: set[str] = set()
        self.requests: list[dict[str, Any]] = []
        self.bodies: list[bytes] = []
        self.headers: list[dict[str, str]] = []
        self._script = Script(script)
        self._tls = tls
        self._lock = threading.Lock()
        self._raised: list[BaseException] = []
        self._listener: _Listener | None = None

    def __enter__(self) -> Self:
        self._listener = _Listener(self._tls, self._describe, self._answer)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._listener:
            self._listener.stop()
        if self._raised:
            raise self._raised[0]

    @property
    def url(self) -> str:
        """Returns the server's address. It has one only once started."""
        if self._listener is None:
            raise UsageError(
                "A ModelServer has an address only once started: `with ModelServer(...) as server`."
            )
        return f"http{'s' if self._tls else ''}://127.0.0.1:{self._listener.server_address[1]}"

    @property
    def env(self) -> dict[str, str]:
        """Returns variables that send every hosted model here, with a dummy key in place of any real one."""
        env = {}
        for provider in PROVIDERS.values():
            env[provider.url_variable] = self.url + ("/v1" if provider.id in ("openai", "openrouter") else "")
            env[provider.key_variables[0]] = "scripted-key"
        return env

    def _describe(self, path: str) -> faults.Raw:
        if self._truncates and self._window and path == "/api/ps":
            with self._lock:
                return _ollama_ps(self._loaded, self._window)
        if self._truncates and path == "/api/show":
            return _ollama_show()
        return faults.status(404, f"No model API is at {path}.")

    def _answer(
        self, path: str, headers: dict[str, str], raw: bytes
    ) -> faults.Raw | tuple[frames.Frames, faults.Order]:
        known = [forms for end, forms in _FORMATS.items() if path.partition("?")[0].endswith(end)]
        if not known:
            return self._describe(path)
        wire, write, check = known[0]
        try:
            body = json.loads(raw)
            with self._lock:
                self.requests.append(body)
                self.bodies.append(raw)
                self.headers.append(headers)
                turn = len(self.requests)
            problem, model = next(check(body), None), body["model"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"The request is malformed: {error!r}."
        if problem:
            return faults.status(400, problem, code="invalid_request_error")
        size = estimate_tokens(raw.decode())
        if self._window is not None and size > self._window:
            if not self._truncates:
                return _too_long(wire, size, self._window)
            size = self._window
        with self._lock:
            self._loaded.add(str(model))
        try:
            item = self._script.next(body)
            if inspect.isawaitable(item):
                item = asyncio.run(settled(item))
            if isinstance(item, faults.Raw) or is_error(item):
                return item if isinstance(item, faults.Raw) else _as_status(item)
            order = faults.order(item)
            reply = order.item
            if not isinstance(reply, Reply):
                message = to_message(reply, turn)
                reply = Reply(message, Usage(size, tokens.in_message(message)), model)
        except ModelError as error:
            return _as_status(error)
        except BaseException as error:  # pytest's own failures are not Exceptions
            self._raised.append(error)
            return faults.status(400, f"The script raised {error!r}.")
        if order.stream is None:
            order = replace(order, stream=bool(body.get("stream")))
        return write(replace(reply, model=model, stop="length" if order.is_cut else reply.stop), order), order


def _as_status(error: Any) -> faults.Raw:
    if not isinstance(error, ModelError):
        return faults.status(500, repr(error))
    status = error.status or _STATUS_OF.get(error.fault, 400)
    return faults.status(status, str(error), retry_after=error.retry_after)


class _Listener(ThreadingTCPServer):
    """This server has a thread for each connection, so that a script item may block without holding up the others."""

    daemon_threads = True
    block_on_close = False
    request_queue_size = 1024

    def __init__(
        self, tls: ssl.SSLContext | None, describe: Callable[[str], faults.Raw], answer: Callable[..., Any]
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._tls, self.describe, self.answer = tls, describe, answer
        self.connections: set[socket.socket] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._accept, name="kajitori-model-server", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while not self._stopping:
            self.handle_request()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if tls := self._tls:
            connection = tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self.connections.add(connection)
        return connection, address

    def shutdown_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().shutdown_request(request)

    def stop(self) -> None:
        if self._stopping:
            return
        self._stopping = True
        with socket.create_connection(("127.0.0.1", self.server_address[1])):  # wakes the accepting thread
            self._thread.join()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: _Listener

    def log_message(self, format: str, *args: Any) -> None:
        """Keeps the tests' stderr clean."""

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # a client that hangs up, or is killed, is what tests are made of
            super().handle()

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            super().finish()

    def do_GET(self) -> None:
        self._raw(self.server.describe(self.path))

    def do_POST(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(raw := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.answer(self.path, headers, raw)
        if isinstance(answer, faults.Raw):
            self._raw(answer)
        elif answer[1].stream:
            self._stream(*answer)
        else:
            self._plain(*answer)

    def _raw(self, answer: faults.Raw) -> None:
        self._head(answer.status, {**answer.headers, "Content-Length": str(len(answer.body))})
        self.wfile.write(answer.body)

    def _head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _plain(self, written: frames.Frames, order: faults.Order) -> None:
        if order.ending == "silence":
            self._wait_for_hang_up()
            return
        body = dump(written.error if order.ending == "error" else written.whole)
        sent = body[: len(body) // 2] if order.ending in ("disconnect", "no_final_frame") else body
        promised = body if order.ending == "disconnect" else sent
        self._head(200, {"Content-Type": "application/json", "Content-Length": str(len(promised))})
        self.wfile.write(sent)
        self.close_connection |= order.ending == "disconnect"

    def _stream(self, written: frames.Frames, order: faults.Order) -> None:
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        ending = (
            written.closing if order.ending == "whole" else [written.error] if order.ending == "error" else []
        )
        for number, event in enumerate([*written.opening, *ending]):
            if isinstance(event, str):
                frame = f"data: {event}\n\n".encode()
            elif "type" in event:
                numbered = (
                    event | {"sequence_number": number} if event["type"].startswith("response.") else event
                )
                frame = b"event: %b\ndata: %b\n\n" % (event["type"].encode(), dump(numbered))
            else:
                frame = b"data: %b\n\n" % dump(event)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(frame), frame))
        if order.ending == "silence":
            self._wait_for_hang_up()
        elif order.ending == "disconnect":
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _wait_for_hang_up(self) -> None:
        self.wfile.flush()
        self.rfile.read(1)
        self.close_connection = True


def _too_long(wire: str, size: int, window: int) -> faults.Raw:
    """Returns a refusal in the format's own words. Responses names no limit, so a client must cope without one."""
    if wire == "anthropic":
        said = f"prompt is too long: {size} tokens > {window} maximum"
        return faults.status(400, said, code="invalid_request_error")
    said = (
        "Your input exceeds the context window of this model. Please adjust your input and try again."
        if wire == "responses"
        else f"This model's maximum context length is {window} tokens. However, your messages resulted in "
        f"{size} tokens. Please reduce the length of the messages."
    )
    return faults.status(400, said, code="context_length_exceeded")


def _ollama_ps(models: Iterable[str], window: int) -> faults.Raw:
    names = [name if ":" in name else f"{name}:latest" for name in sorted(models)]
    return faults.raw(dump({"models": [{"name": x, "model": x, "context_length": window} for x in names]}))


def _ollama_show() -> faults.Raw:
    """Returns Ollama's `/api/show` for a model as it is pulled: its trained length, and no word of what is served."""
    return faults.raw(
        dump({"model_info": {"general.architecture": "llama", "llama.context_length": 131_072}})
    )
