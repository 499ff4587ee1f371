"""This package runs the embedded model: llama.cpp on this machine, with no key and, after first use, no network."""

from kajitori.models.local.model import LocalModel, Status, is_ready, status

__all__ = ["LocalModel", "Status", "is_ready", "status"]
