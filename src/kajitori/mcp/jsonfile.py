"""This module reads JSON files as editors leave them: with a byte-order mark, comments and trailing commas."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.text import decode

MAX_BYTES = 20_000_000
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENTS = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMAS = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")


def read_json(path: Path) -> Any:
    try:
        with open(path, "rb", opener=own_files.opener) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 10**6} MB")
        text = decode(content).replace("\r\n", "\n").replace("\r", "\n")
        return json.loads(_LAST_COMMAS.sub(_blank, _COMMENTS.sub(_blank, text)), object_pairs_hook=_once_each)
    except OSError as error:
        why = str(error.strerror)
    except UnicodeError:
        why = "it is not UTF-8, UTF-16 or cp932 text"
    except json.JSONDecodeError as error:
        why = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        why += r". Write each backslash of a path twice: C:\\Users" if "escape" in error.msg else ""
    except RecursionError:
        why = "it is nested too deeply"
    except ValueError as error:
        why = str(error)
    raise UsageError(f"Cannot read {path}: {why}.")


def _blank(match: re.Match[str]) -> str:
    """Returns blanks of the same shape, so that an error names the right line and column."""
    return match[0] if match[0].startswith('"') else re.sub(".", " ", match[0])


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and not key.startswith(("//", "_")):  # which people use for comments
            raise ValueError(f"the key {key!r:.80} appears twice in one object. Remove one")
        found[key] = value
    return found
