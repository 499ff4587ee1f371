"""This package commits, pushes and opens pull requests, safely with a model that has written files in the
repository."""

from kajitori.tools.git.capability import Git
from kajitori.tools.git.repository import is_repository

__all__ = ["Git", "is_repository"]
