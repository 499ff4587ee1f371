"""This package commits, pushes and opens pull requests, safely after a model has written in the repository."""

from kajitori.tools.git.capability import Git
from kajitori.tools.git.repository import is_repository

__all__ = ["Git", "is_repository"]
