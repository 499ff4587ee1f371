"""Measurements through the real code. Run one with `uv run python -m benchmarks.NAME`."""
