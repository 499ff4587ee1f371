"""What the model sees, as a pure function of the journal."""

from kajitori.context.engine import ContextEngine

__all__ = ["ContextEngine"]
