"""The task, written once for each harness. Each module is a process of its own: see `jobs.py`."""
