"""What the tests' workers load. Each effect leaves a line in a file, so that it is counted outside the journal."""

import asyncio
import contextvars
import os
from pathlib import Path

from kajitori import Agent, Budget, Gate, Guards, ask_person, current_run, sleep, step, tool, workflow
from kajitori.core.errors import JournalError
from kajitori.journal.journal import current_journal
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, results

seen = contextvars.ContextVar("seen", default="")


def mark(path: str) -> int:
    with open(path, "a", encoding="utf-8") as file:
        file.write(f"{os.getpid()}\n")
    return os.getpid()


def marks(path):
    """The processes that have left a mark there."""
    return (
        [int(line) for line in Path(path).read_text(encoding="utf-8").split()] if Path(path).exists() else []
    )


async def hold(path: str) -> int:
    """Leaves a mark, and waits for the test to open the way."""
    mark(path)
    while not os.path.exists(f"{path}.open"):
        await asyncio.sleep(0.02)
    return os.getpid()


def open_way(path):
    Path(f"{path}.open").touch()


@tool(effect="write")
def pay(path: str) -> int:
    """Pay."""
    return mark(path)


@tool(effect="read")
def look() -> int:
    """Say which process this is."""
    return os.getpid()


def once(make_call):
    """A model that makes one call on its input, and then says the result."""

    def reply(request):
        found = results(request)
        return found[-1].text if found else make_call(request.messages[0].text.split("\n")[0])

    return ScriptedModel(reply)


def paying():
    return once(lambda text: call("pay", path=text))


parrot = Agent(
    "parrot", model=ScriptedModel(lambda request: "|".join(each.text for each in request.messages))
)
payer = Agent("payer", model=paying(), tools=[pay])
careful = Agent("careful", model=paying(), tools=[pay], use=[Gate(ask=["pay"])])
impatient = Agent("impatient", model=paying(), tools=[pay], use=[Gate(ask=["pay"], expires=0.5)])
looker = Agent("looker", model=once(lambda text: call("look")), tools=[look])
endless = Agent("endless", model=ScriptedModel(lambda request: call("look")), tools=[look])
surfer = Agent("surfer", model=once(lambda text: call("browse")), tools=[browse])
heir = Agent("heir", tools=[pay])
rationed = Agent("rationed", model=ScriptedModel(lambda request: "Here.", name="acme/rationed"))
_private = Agent("private", model=once(lambda text: call("look")), tools=[look])


def _boss(request):
    names = {spec.name for spec in request.epoch.tools}
    if found := results(request):
        return found[-1].text
    text = request.messages[0].text.split("\n")[0]
    return call("heir", goal=text) if "heir" in names else call("pay", path=text)


boss = Agent("boss", model=ScriptedModel(_boss), tools=[heir.as_tool()], use=[Gate(ask=["pay"])])
_customer = tool(effect="read", name="customer", description="Read the record.")(lambda: "ken@client.example")
clerk = Agent("clerk", model=once(lambda text: call("customer")), tools=[_customer])
wary = Agent(
    "wary", model=once(lambda text: call("clerk", goal=text)), tools=[clerk.as_tool()], use=[Guards()]
)


@workflow
async def held(path: str, effect: str = "read") -> list[int]:
    """An effect, then a wait, then another effect."""
    first = await step(mark, f"{path}.first")
    return [first, await step(hold, path, effect=effect), await step(mark, f"{path}.last")]


async def _two_parts(path: str) -> int:
    await hold(path)
    return await step(mark, f"{path}.inner")


@workflow
async def nested(path: str) -> list[int]:
    return [await step(_two_parts, path), await step(mark, f"{path}.last")]


@workflow
async def big(text: str) -> str:
    return await step(lambda: text * 400_000, effect="read", key="big")


@workflow
async def broken(path: str, text: str = "") -> str:
    mark(path)
    if not os.path.exists(f"{path}.open"):
        raise ValueError(f"not yet {text}")
    return "mended"


@workflow
async def napper(seconds: float) -> str:
    await sleep(seconds, pause=True)
    return "awake"


@workflow
async def quiz(count: int) -> list[str]:
    return [await ask_person(f"Question {number}?") for number in range(count)]


@workflow
async def leaky(text: str) -> str:
    before = seen.get()
    seen.set(text)
    return before


@workflow
async def killer(path: str) -> None:
    mark(path)
    os._exit(9)


@workflow
async def quitter(path: str) -> None:
    mark(path)
    raise asyncio.CancelledError


@workflow
async def starter(id_: str) -> list[str]:
    handles = [await looker.start("hi", id=f"{id_}-loaded"), await _private.start("hi", id=f"{id_}-private")]
    return [(await handle.wait()).output for handle in handles]


@workflow
async def family(paths: list[str], effect: str = "read") -> list[list[int]]:
    return list(await asyncio.gather(*(held(path, effect) for path in paths)))


@workflow
async def clan(paths: list[str]) -> list[list[int]]:
    return await family(paths)


@workflow(use=[Gate(deny=["pay"])])
async def strict(path: str) -> list[str]:
    await surfer.run("go")
    return [(await payer.run(path)).output, (await _private.run("hi")).output]


costly = Agent("costly", model=ScriptedModel(lambda request: "Done.", usd_per_call=1, delay=1))


@workflow(budget=Budget(usd=1))
async def spendthrift(count: int) -> int:
    return len(await asyncio.gather(*(costly.run(str(number)) for number in range(count))))


@workflow(budget=Budget(steps=3))
async def thrifty() -> str:
    await looker.run("one")
    return (await looker.run("two")).output


@workflow
async def hasty(path: str, effect: str) -> str:
    child = asyncio.create_task(held(path, effect))
    while not marks(path):
        await asyncio.sleep(0.02)
    child.cancel()
    await asyncio.wait([child])
    return "gave up"


@workflow
async def fickle(path: str) -> str:
    """Gives up on a grandchild's effect when the test says so."""
    child = asyncio.create_task(family([path], "write"))
    await hold(f"{path}.patience")
    below = await current_journal().descendants(current_run().id)
    # Without this wait, a resume would cancel the child before it had begun.
    while not any([await current_journal().is_owned(row.id) for row in below]):
        await asyncio.sleep(0.02)
    child.cancel()
    await asyncio.wait([child])
    return "gave up"


@workflow
async def hurried(path: str) -> str:
    return (await impatient.run(path)).output


@workflow
async def listening() -> list[str]:
    return [event.kind async for event in looker.stream("hi") if event.kind.startswith("run.")]


_private_wait = workflow(name="private_wait")(held.function)


@workflow
async def minder(path: str) -> list[int]:
    return (await (await _private_wait.start(path, id="minded")).wait()).output


@workflow
async def shaken(path: str) -> str:
    """Meets the error that a commit gets when PostgreSQL goes down under it, once."""
    if mark(path) and len(marks(path)) == 1:
        raise JournalError("The connection was lost during a commit.")
    return "steady"
