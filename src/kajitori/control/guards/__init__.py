"""This package holds guards: ordered processors that screen input, tool results and output."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.control.guards.capability import Guards
    from kajitori.control.guards.guard import Guard, GuardVerdict, Passage
    from kajitori.control.guards.injection import Injection
    from kajitori.control.guards.redaction import PersonalData, Secrets
    from kajitori.journal.vault import Vault

__all__ = ["Guard", "GuardVerdict", "Guards", "Injection", "Passage", "PersonalData", "Secrets", "Vault"]

# Loaded on first use: whoever wants only `find_secrets` need not compile every other rule.
if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __getattr__ = exports(__name__)
