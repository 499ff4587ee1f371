"""This package shows, with no model call, where tokens went in Claude Code's session logs or kajitori's journal."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.logs.analysis import Analysis, analyse
    from kajitori.apps.logs.figures import Spending

__all__ = ["Analysis", "Spending", "analyse"]

if not TYPE_CHECKING:  # loaded on first use: a worker process needs only the reader
    __getattr__ = exports(__name__)
