"""This module tells `kajitori doctor` about the embedded model."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from kajitori.models.local.runtime import is_installed
from kajitori.models.local.weights import DEFAULT, NAMED

_LIST_DEVICES = (
    "import xllamacpp\nfor d in xllamacpp.get_device_info(): print(f\"{d['name']} ({d['description']})\")"
)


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
    return is_installed() and DEFAULT.path.exists()


def status(name: str = "") -> Status:
    """Looks at the runtime and the weights.

    Of the default model, or a named one. It downloads nothing and loads no model.
    """
    version, devices = (metadata.version("xllamacpp"), _devices()) if is_installed() else (None, ())
    model = NAMED.get(name, DEFAULT)
    return Status(version, devices, model.repository, model.path.exists(), model.path, model.download_bytes)


def _devices() -> tuple[str, ...]:
    """Asks for the devices in another process, because the runtime crashes on a processor that it does not suit."""
    command = [sys.executable, "-P", "-X", "utf8", "-c", _LIST_DEVICES]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=60, check=True)
    except subprocess.SubprocessError:
        return ()
    return tuple(listing.stdout.decode(errors="replace").splitlines())
