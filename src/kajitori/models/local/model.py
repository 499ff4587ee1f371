"""This module builds the local runtime's request, turns its stream into a reply, and tells whether it can run here."""

from __future__ import annotations

import contextlib
import platform
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Message
from kajitori.core.model import SLOW, Listener, Profile, Reply, Request
from kajitori.core.text import dump
from kajitori.core.usage import Usage
from kajitori.models.local import chatml, runtime, weights
from kajitori.models.local.chatml import Transcript
from kajitori.models.local.grammar import grammar
from kajitori.models.local.serve import WINDOW
from kajitori.models.providers import FREE_CACHE, SMALL_BELOW, UNTUNED, Tuning

VERSION = 1
MAX_OUTPUT_TOKENS = 2_048
_NEEDS_A_GPU_FROM = 16e9  # parameters: nobody waits for a larger model on a processor
_NAMES = ", ".join(["local", *(f"local/{name}" for name in weights.NAMED)])
# Penalises a run of 16 tokens that recurs within the last 256, more steeply the longer it gets.
_AGAINST_LOOPS = {
    "dry_multiplier": 1.0,
    "dry_allowed_length": 16,
    "dry_penalty_last_n": 256,
    "dry_sequence_breakers": ["\0"],
}
_LIST_DEVICES = (
    "import xllamacpp\nfor d in xllamacpp.get_device_info(): print(f\"{d['name']} ({d['description']})\")"
)


class LocalModel:
    """This model is SmolLM3-3B or a named one, fetched on first use, or the ChatML model in the GGUF file at `path`."""

    def __init__(self, path: str | None = None, tuning: Tuning = UNTUNED) -> None:
        named = weights.NAMED.get((path or "").lower())
        self._checkpoint = named or weights.DEFAULT
        self._path = None if path is None or named else Path(path).expanduser().absolute()
        self._tuning = tuning
        self.name = ("local" if path is None else f"local/{self._path or path.lower()}") + tuning.suffix

    @property
    def profile(self) -> Profile:
        parameters = weights.count_parameters(self._path) if self._path else self._checkpoint.parameters
        # Only on Apple silicon is a GPU certain without loading the runtime to ask.
        has_gpu = sys.platform == "darwin" and platform.machine() == "arm64"
        is_slow = (parameters or 0) < _NEEDS_A_GPU_FROM
        return self._tuning.profile(
            result_tokens=550 if is_slow and not has_gpu else 1_500,
            small=(parameters or 0) < SMALL_BELOW,
            window=self._checkpoint.window or WINDOW,
            **FREE_CACHE,
            **(SLOW if is_slow else {}),
        )

    def is_priced(self) -> bool:
        return True

    async def complete(self, request: Request, listener: Listener) -> Reply:
        chatml.conversation(request, thinks=False)  # refuses an image before gigabytes are fetched
        epoch = request.epoch
        if epoch.settings.reasoning_effort not in (None, "none") and "local effort" not in epoch.encoded:
            epoch.encoded["local effort"] = True
            listener.notice("The local model runs with reasoning off, so reasoning_effort is left out.")
        server, recipe = await self.load(listener)
        if "local loose" not in epoch.encoded:
            with contextlib.suppress(_GrammarRefused):
                return await self._reply(server, recipe, request, listener)
            epoch.encoded["local loose"] = True
            listener.notice("A tool's schema cannot be made a grammar, so arguments are held only to JSON.")
        try:
            return await self._reply(server, recipe | {"loose": True}, request, listener)
        except _GrammarRefused:
            raise ModelError(
                f"The runtime cannot apply the grammar of this request to {self.name}."
            ) from None

    async def load(self, listener: Listener) -> tuple[runtime.Runtime, dict[str, Any]]:
        """Returns the running model, and the recipe for requests to it."""
        if not runtime.is_installed():
            raise ModelError(
                f"The local model needs xllamacpp, which is not installed ({sys.platform}, "
                f"{platform.machine()}). Where it has no wheel, `pip install xllamacpp` builds it from "
                "source. Or choose another model, such as --model ollama/<model>."
            )
        file = _checked(self._path) if self._path else await weights.prepare(listener, self._checkpoint)
        server = await runtime.start(file)
        if server.dialect is None:
            server.dialect = await _dialect(server)
        return server, {"wire": "local", "version": VERSION, **server.dialect}

    async def _reply(
        self, server: runtime.Runtime, recipe: dict[str, Any], request: Request, listener: Listener
    ) -> Reply:
        body = render(recipe, request)
        transcript = Transcript(has_tools=bool(request.epoch.tools))
        read_ahead = 0
        if server.is_fresh:
            server.is_fresh = False
            prefix = [*recipe["opening"], *chatml.system(request.epoch, recipe["thinks"])]
            read_ahead = await runtime.recall(server, prefix, listener)
        usage, finished = await generate(server, body, transcript, listener)
        usage = replace(usage, cache_read_tokens=max(usage.cache_read_tokens - read_ahead, 0))
        try:
            parts = transcript.parts(finished, must_call=request.tool_choice == "required")
        except ValueError:
            if transcript.is_looping() and not recipe.get("penalised"):
                error = ModelError("The local model kept repeating itself inside a tool call.", fault="cut")
                listener.failed(self.name, error, "trying again with a penalty on repetition")
                try:
                    reply = await self._reply(server, recipe | {"penalised": True}, request, listener)
                except ModelError as again:
                    again.usage = usage + (again.usage or Usage())
                    raise
                return replace(reply, usage=usage + reply.usage)
            cause = "kept repeating itself" if transcript.is_looping() else "reached its output limit"
            raise ModelError(
                f"The local model {cause} inside a tool call, so the call was not run. "
                "Ask for less at once, or raise max_output_tokens.",
                fault="cut",
                usage=usage,
            ) from None
        message = Message("assistant", parts)
        if not finished and transcript.is_looping():
            listener.notice("The local model kept repeating itself, so its reply was cut short.")
        return Reply(message, usage, self.name, "end" if finished else "length", recipe, len(body))


def render(recipe: dict[str, Any], request: Request) -> bytes:
    """Returns the body sent to the runtime. Its `prompt` is the opening token's number, then pieces of text."""
    if recipe.get("version") != VERSION:
        raise UsageError("Another version of kajitori made this request, and this one cannot rebuild it.")
    epoch, thinks = request.epoch, recipe["thinks"]
    settings = epoch.settings
    body = {
        "prompt": [*recipe["opening"], *chatml.system(epoch, thinks), *chatml.conversation(request, thinks)],
        "n_predict": settings.max_output_tokens or MAX_OUTPUT_TOKENS,
        "temperature": settings.temperature or 0,
        "cache_prompt": True,
    }
    if recipe.get("penalised"):
        body |= _AGAINST_LOOPS
    if epoch.tools:
        body["grammar"] = grammar(epoch.tools, request.tool_choice, recipe.get("loose", False))
    return dump({**body, **settings.sent_extra_body(), "stream": True, "return_progress": True})


class _GrammarRefused(Exception):
    """The runtime refused a grammar, before any text had reached the listener."""


async def generate(
    server: runtime.Runtime, body: bytes, transcript: Transcript, listener: Listener
) -> tuple[Usage, bool]:
    """Fills `transcript`. Returns what that took, and whether the model ended the reply itself."""
    refused = server.refused_grammars
    read = cached = written = 0
    finished = False
    async with contextlib.aclosing(server.stream(body)) as events:
        async for event in events:
            if progress := event.get("prompt_progress"):
                read, cached = progress["total"], progress["cache"]
                listener.progress("Reading", progress["processed"] - cached, read - cached, "tokens")
                continue
            if not written and server.refused_grammars > refused:
                raise _GrammarRefused
            written = event["tokens_predicted"]
            if text := transcript.add(event["content"]):
                listener.text(text)
            if event["stop"]:
                finished = event["stop_type"] != "limit"
                break
            if transcript.is_looping():
                break
        else:
            raise ModelError("The local model's reply broke off.", fault="transient")
    if text := transcript.add("", last=True):
        listener.text(text)
    return Usage(input_tokens=read, output_tokens=written, cache_read_tokens=cached), finished


def _checked(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    except OSError as error:
        raise ModelError(
            f"Cannot read the model {path}: {error.strerror}. Name a .gguf file, or one of {_NAMES}."
        ) from error
    if not is_gguf:
        raise ModelError(f"{path} is not a GGUF file. Name one, or use --model local for the default.")
    return path


async def _dialect(server: runtime.Runtime) -> dict[str, Any]:
    """Returns what the prompt must know of this model's vocabulary."""

    async def tokens(text: str, first: bool = False) -> list[int]:
        return list((await server.post("/tokenize", {"content": text, "add_special": first}))["tokens"])

    if len(await tokens(chatml.START + chatml.END)) != 2:
        raise ModelError(
            f"{server.model} is not a ChatML model, as SmolLM and Qwen are, and `local` speaks only that. "
            "Serve it with Ollama and use --model ollama/<model>."
        )
    return {"opening": await tokens(chatml.START, first=True), "thinks": len(await tokens("<think>")) == 1}


@dataclass(frozen=True, slots=True)
class Status:
    """This says whether the local model can run here.

    `runtime` is its version, or None if it is not installed. With no `devices`, it does not start.
    """

    runtime: str | None
    devices: tuple[str, ...]
    model: str
    prepared: bool
    path: Path
    download_bytes: int


def is_ready() -> bool:
    """Tells whether `local` can answer without a download."""
    return runtime.is_installed() and weights.DEFAULT.path.exists()


def status(name: str = "") -> Status:
    """Looks at the runtime and the weights of the default model or a named one. It downloads and loads nothing."""
    version, devices = (metadata.version("xllamacpp"), _devices()) if runtime.is_installed() else (None, ())
    model = weights.NAMED.get(name, weights.DEFAULT)
    return Status(version, devices, model.repository, model.path.exists(), model.path, model.download_bytes)


def _devices() -> tuple[str, ...]:
    """Asks for the devices in another process, because the runtime crashes on a processor that it does not suit."""
    command = [sys.executable, "-P", "-X", "utf8", "-c", _LIST_DEVICES]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=60, check=True)
    except subprocess.SubprocessError:
        return ()
    return tuple(listing.stdout.decode(errors="replace").splitlines())
