"""This package shows where an agent's tokens went.

It reads Claude Code's session logs and kajitori's journal, and calls no model.
"""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.logs.analysis import Analysis, analyse
    from kajitori.apps.logs.spending import Spending

__all__ = ["Analysis", "Spending", "analyse"]

if not TYPE_CHECKING:  # loaded on first use: a worker process needs only the reader
    __getattr__ = exports(__name__)
