"""Paths confined to a folder, and processes that end when they are no longer wanted."""

from kajitori.sandbox.process import ProcessResult, ProcessTimeout, run_process

__all__ = ["ProcessResult", "ProcessTimeout", "run_process"]
