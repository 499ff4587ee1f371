"""A payment whose reply is lost, a mail server that is down, and a deploy, with nothing done twice.

    uv run python examples/lost_reply.py

It uses a journal of its own, so it needs no key and leaves nothing behind.
"""

import asyncio
import os
import tempfile
from typing import Any

from kajitori import RunFailed, runs, step, step_key, workflow

charges: dict[str, int] = {}  # the payment service's own records
mails: list[str] = []
settings: dict[str, Any] = {"mail is up": False, "greeting": "Thank you"}


def charge(order: str, yen: int) -> str:
    charges[step_key()] = yen
    raise ConnectionResetError  # the money has gone, and the reply is lost


def find_charge(order: str, yen: int) -> str | None:
    return f"receipt for {order}" if step_key() in charges else None


def mail(to: str, text: str) -> None:
    if to == "accounts" and not settings["mail is up"]:
        raise ConnectionRefusedError("the mail server is down")
    mails.append(f"{to}: {text}")


@workflow
async def checkout(order: str) -> str:
    receipt = await step(charge, order, 980, effect="send", timeout=10, reconcile=find_charge)
    await step(mail, "customer", settings["greeting"], effect="send")
    await step(mail, "accounts", receipt, effect="send")
    return receipt


async def main() -> None:
    try:
        await checkout.run("A-1", id="order-1")
    except RunFailed as failure:
        print(failure)

    settings.update({"mail is up": True, "greeting": "Thank you!"})  # the deploy rewords a mail that has gone
    for conflict in await runs.check(checkout):
        print(f"Before the deploy: {conflict.reason}")

    run = await checkout.resume("order-1")
    print(run.reason)
    run = await checkout.resume("order-1", "same")
    print(f"{run.output}: {len(charges)} charge, {len(mails)} mails")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["KAJITORI_HOME"] = folder
        os.environ.pop("KAJITORI_DB", None)
        asyncio.run(main())
