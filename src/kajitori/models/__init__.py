"""Models: finding one by its string, asking it with retries and fallback, what it was sent and what it costs."""

from kajitori.models.prices import Rates, rates
from kajitori.models.registry import render, resolve
from kajitori.models.retries import ask
from kajitori.models.text_tool_calls import leaked_calls

__all__ = ["Rates", "ask", "leaked_calls", "rates", "render", "resolve"]
