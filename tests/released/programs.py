"""The programs that the release ran to write its stores, and that today's code resumes.

The keys of stored steps hold these names and arguments, so a program that is here may not change.
"""

import asyncio
import os
import signal
import socket
import zlib
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
from pydantic import BaseModel

from kajitori import (
    Agent,
    Capability,
    ContextEngine,
    Gate,
    Guards,
    History,
    Monitor,
    Observations,
    PersonalData,
    Recall,
    ToolError,
    WorkingMemory,
    ask_person,
    now,
    parallel,
    random,
    sleep,
    step,
    step_key,
    tool,
    uuid,
    workflow,
)
from kajitori.testing import ScriptedModel, call

ledger: list[str] = []
"""Every effect of this process, in order."""
faults: dict[str, list] = {}
"""What befalls the next tries of an effect. It is empty except while the stores are written."""


def befall(what: str) -> None:
    if faults.get(what):
        faults[what].pop(0)(what)


def effect(what: str) -> str:
    befall(what)
    ledger.append(what)
    return f"Done: {what}."


def refused(what: str) -> None:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        socket.create_connection(deaf.getsockname())


def killed(what: str) -> None:
    """The effect happens, and the process dies before it can record that."""
    print(*ledger, what, sep="\n", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def answering(replies):
    """A model that gives the reply of the latest message that holds one of these cues, in any process."""

    def reply(request):
        said = [message.text for message in reversed(request.messages) if message.role != "assistant"]
        return next(replies[cue] for text in said for cue in replies if cue in text)

    return ScriptedModel(reply)


def note(what: str) -> str:
    return effect(f"note {what}")


@tool
def reserve(item: str) -> str:
    """Set an item aside."""
    return effect(f"reserve {item}")


@tool
def release(item: str) -> str:
    """Put an item back."""
    return effect(f"release {item}")


@tool(effect="send", destination="{to}")
def mail(to: str, body: str) -> str:
    """Send a mail."""
    return effect(f"mail {to} {body}")


@tool(effect="send")
def pay(amount: int, currency: str = "JPY") -> str:
    """Pay the supplier."""
    return effect(f"pay {amount} {currency}")


# Agents

MAIL = call("mail", to="sato@shop.example", body="発送しました")
clerk = Agent(
    "clerk",
    instructions="Serve the shop's customers.",
    tools=[reserve, release, mail, pay],
    model=answering(
        {
            "Ship": call("reserve", item="tea"),
            "reserve tea": MAIL,
            "Done: mail": "Shipped.",
            "Buy": call("reserve", item="rice"),
            "reserve rice": call("pay", amount=980),
            "Done: pay": "Paid.",
            "Swap": call("reserve", item="cup"),
            "reserve cup": call("release", item="bowl"),
            "release bowl": call("reserve", item="lid"),
            "reserve lid": "Swapped.",
            "Hello": "Good morning.",
        }
    ),
)
hosted = Agent("hosted", instructions="Serve the shop's customers.", tools=[reserve, mail])


@tool(effect="read")
def stock(item: str) -> str:
    """Count an item."""
    raise ToolError("The shelf is locked.")


watched = Agent(
    "watched",
    tools=[reserve, stock, release],
    use=[Monitor(errors=1, then="pause")],
    model=answering(
        {
            "Count": call("reserve", item="tea"),
            "reserve tea": call("stock", item="tea"),
            "locked": call("release", item="tea"),
            "release tea": "Counted.",
        }
    ),
)


@tool(effect="read")
def page(number: int) -> str:
    """Read a page."""
    effect(f"page {number}")
    return f"Page {number}. " + "Nothing much. " * 60


NOTES = {
    "goal": "Read the book",
    "facts": ["It is dull"],
    "decisions": [],
    "failed": [],
    "open_items": [],
    "files": [],
}
PAGES = 12
reader = Agent(
    "reader",
    tools=[page, mail],
    use=[ContextEngine(window=4_000, model=ScriptedModel(lambda request: call("write_notes", **NOTES)))],
    model=answering(
        {
            "Done: mail": "Read.",
            f"Page {PAGES}.": MAIL,
            **{f"Page {number}.": call("page", number=number + 1) for number in range(1, PAGES)},
            "Read it": call("page", number=1),
        }
    ),
)

manager = Agent(
    "manager",
    tools=[clerk.as_tool(), mail],
    model=answering(
        {
            "Have it swapped": call("clerk", goal="Swap the bowl."),
            "Have it shipped": call("clerk", goal="Ship the tea."),
            "Swapped.": MAIL,
            "Shipped.": "Managed.",
            "Done: mail": "Managed.",
        }
    ),
)


class Audit(Capability):
    """Takes a step in each hook that can."""

    async def before_run(self, ctx):
        await step(note, "before_run")

    async def before_model(self, ctx):
        await step(note, f"before_model {ctx.turn}")

    async def after_model(self, ctx, reply):
        await step(note, f"after_model {ctx.turn}")

    async def before_tool(self, ctx, call):
        await step(note, f"before_tool {call.name}")

    async def before_approval(self, ctx, pause):
        await step(note, f"before_approval {pause.name}")

    async def after_tool(self, ctx, call, result):
        await step(note, f"after_tool {call.name}")

    async def before_finish(self, ctx, output):
        await step(note, "before_finish")


audited = Agent("audited", tools=[reserve, mail], use=[Audit()], model=clerk.model)


@tool(idempotent=True, timeout=None)
async def pack(item: str) -> str:
    """Pack an item."""
    await step(note, f"wrap {item}")
    size = await ask_person("Which box?")
    return await step(note, f"box {item} {size}")


packer = Agent("packer", tools=[pack], model=answering({"Pack": call("pack", item="tea"), "box": "Packed."}))


class Invoice(BaseModel):
    customer: str
    total: Decimal
    due: date
    lines: list[tuple[str, int]]


INVOICE = Invoice(customer="佐藤", total=Decimal("1080.50"), due=date(2030, 4, 10), lines=[("tea", 2)])
biller = Agent("biller", output=Invoice, model=answering({"Bill": call("final_answer", **dict(INVOICE))}))

discreet = Agent(
    "discreet",
    tools=[mail],
    use=[Guards(PersonalData())],
    model=answering({"Done: mail": "Sent.", "Write": call("mail", to="<EMAIL_1>", body="Call <PHONE_1>")}),
)


# Memory


class Words:
    """An embedder that hashes words, and takes a feline for a cat."""

    name, dimensions, threshold = "words", 64, 0.3

    def is_ready(self):
        return True

    async def prepare(self, listener=None):
        pass

    async def embed(self, texts, *, query=False):
        if not query:
            ledger.extend(f"embed {text}" for text in texts)
        vectors = np.zeros((len(texts), self.dimensions), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.lower().replace("feline", "cat").split():
                vector[zlib.crc32(word.strip(".?").encode()) % self.dimensions] = 1
        return vectors


class Profile(BaseModel):
    city: str
    pets: list[str]


template_note = WorkingMemory("# Customer\n- Allergies:\n- Hobbies:\n")
typed_note = WorkingMemory(Profile, name="profile", scope="thread")
friend = Agent(
    "friend",
    use=[History(), template_note, Recall(embeddings=Words())],
    model=answering({"甲殻類が": call("update_memory", field="Allergies", value="甲殻類"), "": "Noted."}),
)
SEEN = {"text": "The user lives in Osaka", "priority": "high", "messages": [1]}
observations = Observations(
    observe_at=250, model=ScriptedModel(lambda request: call("final_answer", observations=[SEEN]))
)
diarist = Agent("diarist", use=[observations], model=answering({"": "Noted."}))


# Workflows


def publish(text: str, channel: str = "news") -> str:
    return effect(f"publish {text} {channel}")


@workflow(use=[Gate(ask=["publish"])])
async def announce(text: str) -> str:
    await step(note, "draft")
    return await step(publish, text, channel="shop", effect="send")


@workflow(use=[Gate(ask=["publish"])])
async def announce_by_default(text: str) -> str:
    await step(note, "draft")
    await step(publish, text, effect="send")
    return await step(note, await ask_person("How did it go?"))


@workflow
async def order() -> str:
    await step(note, "quote")
    count = await ask_person("How many?", int)
    await step(note, f"order {count}")
    return await step(note, f"deliver {await ask_person('Where to?')}")


@workflow
async def remind(seconds: float) -> str:
    await step(note, "invite")
    await sleep(timedelta(seconds=seconds), pause=True)
    return await step(note, "remind")


@workflow
async def checkout() -> str:
    await step(note, "cart")
    receipt = await step(note, "charge", effect="send")
    await step(note, "ship")
    return receipt


def upsert() -> str:
    effect("upsert")
    return step_key()


@workflow
async def sync() -> str:
    await step(note, "read")
    return await step(upsert, idempotent=True)


@workflow
async def bill_all(customers: list[str]) -> str:
    await parallel(lambda customer: step(note, f"bill {customer}", effect="send"), customers)
    return await step(note, "report")


async def upload(name: str) -> str:
    befall(f"connect {name}")
    return await step(note, f"store {name}")


@workflow
async def back_up(wait: float) -> str:
    await step(note, "archive")
    stored = await step(upload, "photos", retries=3, retry_wait=wait)
    await step(note, await ask_person("Keep the original?"))
    return stored


async def move(name: str) -> str:
    await upload(name)
    return await step(note, await ask_person("Keep the original?"))


@workflow
async def migrate() -> str:
    return await step(move, "photos", idempotent=True, retries=3, retry_wait=0.01)


@workflow
async def insist() -> str:
    receipt = await step(note, "charge", effect="send", retries=2, retry_wait=0.01)
    await step(note, "ship")
    return receipt


class Account:
    def __init__(self, name: str) -> None:
        self.name = name

    def close(self) -> str:
        return effect(f"method {self.name}")


def notifier(name: str):
    def notify() -> str:
        return effect(f"closure {name}")

    return notify


@workflow
async def close_accounts(names: list[str]) -> list[str]:
    results = []
    for name in names:
        if name == names[-1]:
            await ask_person("The last one too?", bool)
        results.append(await step(lambda: effect(f"lambda {name}")))  # noqa: B023 (it is called at once)
        results.append(await step(notifier(name)))
        results.append(await step(Account(name).close))
    return results


class OutOfStock(Exception):
    def __init__(self, item: str, left: int) -> None:
        super().__init__(f"Only {left} of {item}")
        self.left = left


def sold_out(what: str) -> None:
    raise OutOfStock("tea", 3)


@workflow
async def fall_back() -> list[str]:
    results = []
    try:
        results.append(await step(note, "first carrier", effect="send"))
    except ConnectionRefusedError:
        results.append(await step(note, "second carrier", effect="send"))
    try:
        results.append(await step(note, "take 10"))
    except OutOfStock as error:
        results.append(await step(note, f"take {error.left}"))
    await step(note, await ask_person("Anything else?"))
    return results


@dataclass(frozen=True)
class Parcel:
    grams: int
    sent: date


def draw_up(customer: str) -> Invoice:
    effect(f"draw up {customer}")
    return INVOICE


def weigh(invoice: Invoice, tags: set[str]) -> Parcel:
    effect("weigh")
    return Parcel(250, invoice.due)


@workflow
async def dispatch(day: date) -> tuple[Invoice, Parcel, date]:
    invoice = await step(draw_up, "佐藤")
    parcel = await step(weigh, invoice, {"fragile", "dry"})
    await step(note, "stamp", key=f"{now().isoformat()} {uuid()} {random()}")
    await step(note, await ask_person("Send it?"))
    return invoice, parcel, day


@workflow
async def both_errands() -> list[str]:
    done = await asyncio.gather(clerk.run("Swap the bowl."), clerk.run("Ship the tea."))
    await step(note, "errands")
    return [run.output for run in done]
