"""This package serves agents and workflows over HTTP, as an ASGI app."""

from kajitori.server.app import create_app
from kajitori.server.limits import Limits

__all__ = ["Limits", "create_app"]
