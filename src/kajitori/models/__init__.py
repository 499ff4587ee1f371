"""Models: finding one by its string, asking it with retries and fallback, and showing what it was sent."""

from kajitori.models.providers import resolve
from kajitori.models.recipes import render
from kajitori.models.retries import ask

__all__ = ["ask", "render", "resolve"]
