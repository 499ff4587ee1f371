"""This package is an agent that finds mail, drafts replies from memory, and sends them once a person approves."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.mail.agent import mail_agent
    from kajitori.apps.mail.watching import watch

__all__ = ["mail_agent", "watch"]

if not TYPE_CHECKING:  # loaded on first use: whoever only parses or sends a mail needs no agent
    __getattr__ = exports(__name__)
