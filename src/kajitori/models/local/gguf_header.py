"""This module counts a model's parameters from the header of its GGUF file.

The `gguf` package can too, but it loads numpy and takes seconds over a vocabulary, and every run needs the count.
"""

from __future__ import annotations

import functools
import math
import mmap
import struct
from pathlib import Path

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


def count_parameters(path: Path) -> int | None:
    """Returns None for a file that cannot be read as GGUF. Loading the model reports what is wrong with it."""
    try:
        return _count(path, path.stat().st_mtime_ns) or None
    except (OSError, ValueError, KeyError, OverflowError, RecursionError, struct.error):
        return None


@functools.lru_cache(maxsize=16)
def _count(path: Path, modified: int) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def number(code: str) -> int:
            return int(struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0])

        def skip(kind: int, count: int = 1) -> None:
            if kind not in (_STRING, _ARRAY):
                data.seek(struct.calcsize(_NUMBERS[kind]) * count, 1)
                return
            for _ in range(count):
                if kind == _STRING:
                    data.seek(number("Q"), 1)
                else:
                    skip(number("I"), number("Q"))

        if data.read(4) != b"GGUF" or number("I") < 2:
            return 0
        tensors, fields, files, total = number("Q"), number("Q"), 1, 0
        for _ in range(fields):
            name, kind = data.read(min(number("Q"), 0xFFFF)), number("I")
            if name == b"split.count":  # this file holds only its share of the tensors
                files = number(_NUMBERS[kind])
            else:
                skip(kind)
        for _ in range(tensors):
            skip(_STRING)
            total += math.prod(number("Q") for _ in range(min(number("I"), 4)))
            data.seek(12, 1)  # its type and offset
        return total * files
