"""Rules that hold in code, whatever the model does."""

from kajitori.control.gate import Action, Gate, Verdict

__all__ = ["Action", "Gate", "Verdict"]
