"""Imported once by the process that workers are forked from, so that a new worker starts in milliseconds."""

import contextlib
import gc
import importlib

for name in (
    "benchmarks.effects.worker",
    "kajitori.runtime.rehearsal",
    "kajitori.journal.postgres.database",
    "concurrent.futures.thread",
    "encodings.idna",
):
    with contextlib.suppress(ImportError):  # PostgreSQL is an extra
        importlib.import_module(name)
gc.freeze()  # or each worker's first collection would copy every page
