"""A fleet executes runs on workers, to which Temporal delivers them."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.fleet.dispatcher import Fleet
else:
    __getattr__ = exports(__name__)

__all__ = ["Fleet"]
