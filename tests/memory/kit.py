"""What the memory tests share."""

import os
import subprocess
import sys

from kajitori import Agent
from kajitori.testing import ScriptedModel


def seen(request):
    return "\n".join(message.text for message in request.messages)


async def turn(use, text, *script, tools=(), **options):
    """One run on a scripted model. Returns the run and its last request."""
    model = ScriptedModel(*script or ["Noted."])
    run = await Agent(model=model, tools=tools, use=use).run(text, **options)
    return run, model.requests[-1]


def extends(later, earlier):
    return later.epoch == earlier.epoch and later.messages[: len(earlier.messages)] == earlier.messages


def stored_bytes(home):
    """Read in another process: closing a file here would drop this one's locks on it."""
    code = "import sys, pathlib\nfor f in pathlib.Path(sys.argv[1]).rglob('*'):\n"
    code += "    sys.stdout.buffer.write(f.read_bytes() if f.is_file() else b'')"
    return subprocess.check_output([sys.executable, "-c", code, home]) + b"".join(_values_in_postgres())


def _values_in_postgres():
    """Those of every table, and the samples that the planner has taken of them."""
    if not (url := os.environ.get("KAJITORI_DB")):
        return
    import psycopg

    with psycopg.connect(url, autocommit=True) as db:
        tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'kajitori'").fetchall()
        samples = "SELECT most_common_vals::text, histogram_bounds::text FROM pg_stats WHERE schemaname = 'kajitori'"
        for query in (samples, *(f"SELECT * FROM kajitori.{table}" for (table,) in tables)):
            for row in db.execute(query):
                yield from (value if isinstance(value, bytes) else str(value).encode() for value in row)
