"""What the tests of the ways into a guarded run share."""

from pathlib import Path

from kajitori import runs, tool
from kajitori.journal.journal import current_journal
from tests.helpers import results

ADDRESS, PHONE, KEY = (
    "mika.h@client.example",
    "090-3141-5926",
    "ghp_" + "Zq8Lm2Xv7Rt4Wn9Bk3Hs6Jd1Fy5Gc0Pa2Ue7",
)
VALUES = (ADDRESS, PHONE, KEY)
ALL = " ".join(VALUES)


@tool(effect="read")
def ticket() -> str:
    """Read the ticket."""
    return f"From {ADDRESS}, 電話 {PHONE}, with {KEY}"


def calls(*made):
    """A script that makes these calls in turn, and then says what the last returned."""

    def script(request):
        found = results(request)
        return made[len(found)] if len(found) < len(made) else found[-1].text

    return script


async def leaked(home: Path, *models) -> list[str]:
    """The values that are in the clear in the database or its log of writes, an export, or a request to a model."""
    texts = [repr(request.messages) for model in models for request in model.requests]
    texts += [path.read_bytes().decode(errors="replace") for path in home.glob("journal.db-wal")]
    texts += [repr(await current_journal().database.submit(_payloads))]
    texts += [(await runs.export(row.id)).decode() for row in await current_journal().newest(-1)]
    return [value for value in VALUES if any(value in text for text in texts)]


def _payloads(connection):
    rows = connection.execute("SELECT payload FROM inbox UNION ALL SELECT payload FROM events").fetchall()
    return [bytes(payload) for (payload,) in rows if payload]
