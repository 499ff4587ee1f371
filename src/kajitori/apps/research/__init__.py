"""This package does deep research: a lead plans, researchers read in parallel, and code checks every citation."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.research.citations import Citation, check_citations
    from kajitori.apps.research.flow import research
    from kajitori.apps.research.report import Report
    from kajitori.apps.research.retrieval import Sources

__all__ = ["Citation", "Report", "Sources", "check_citations", "research"]

if not TYPE_CHECKING:  # loaded on first use, so that the command's flags cost nothing
    __getattr__ = exports(__name__)
