"""Where kajitori keeps things. The environment is read on every call, so a test can move them."""

from __future__ import annotations

import os
from pathlib import Path


def home() -> Path:
    """The folder of the journal: `KAJITORI_HOME`, or the user's data folder."""
    if chosen := os.environ.get("KAJITORI_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("kajitori", appauthor=False)


def cache() -> Path:
    """The folder of what can be made again, such as models: `KAJITORI_CACHE`, or the user's cache folder."""
    if chosen := os.environ.get("KAJITORI_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("kajitori", appauthor=False)
