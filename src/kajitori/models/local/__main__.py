"""`python -m kajitori.models.local [NAME]` prepares a local model ahead of its first use and prints its path."""

from __future__ import annotations

import asyncio
import sys

from kajitori.core.errors import KajitoriError
from kajitori.core.model import Listener
from kajitori.models.local.weights import DEFAULT, NAMED, prepare


class BuildLog(Listener):
    """This listener prints a line for every tenth, which suits the log of a build."""

    _last = ""

    def notice(self, text: str) -> None:
        print(text, file=sys.stderr)

    def progress(self, what: str, done: int, total: int, unit: str) -> None:
        if (line := f"{what}: {done * 10 // total * 10}%") != self._last:
            self._last = line
            self.notice(line)


if __name__ == "__main__":
    known = {"": DEFAULT, "local": DEFAULT, **NAMED}
    name = " ".join(sys.argv[1:]).lower().removeprefix("local/")
    if name not in known:
        sys.exit(f"There is no local model {name!r}. Name none, or one of: {', '.join(NAMED)}.")
    try:
        print(asyncio.run(prepare(BuildLog(), known[name])))
    except KajitoriError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
