"""This package finds a model by its string, asks it with retries and fallback, and tells what that sent and cost."""

from kajitori.models.prices import Rates, rates
from kajitori.models.registry import render, resolve
from kajitori.models.retries import ask
from kajitori.models.text_tool_calls import leaked_calls

__all__ = ["Rates", "ask", "leaked_calls", "rates", "render", "resolve"]
