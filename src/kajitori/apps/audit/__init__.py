"""This package audits, passively, the security headers of sites that you are responsible for."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.audit.asking import Answer, ask_audit
    from kajitori.apps.audit.auditing import audit, report_of
    from kajitori.apps.audit.policy import Policy
    from kajitori.apps.audit.report import AuditReport, Finding, Site
    from kajitori.apps.audit.scanning import Target
    from kajitori.apps.audit.tools import check_security_headers, fetch_page_content

__all__ = [
    "Answer",
    "AuditReport",
    "Finding",
    "Policy",
    "Site",
    "Target",
    "ask_audit",
    "audit",
    "check_security_headers",
    "fetch_page_content",
    "report_of",
]

if not TYPE_CHECKING:  # loaded on first use, so that the command's flags cost nothing
    __getattr__ = exports(__name__)
