"""The process that test_crash.py kills. Its effects go to a ledger that the journal knows nothing of."""

import asyncio
import os
import sys
import time

from kajitori import Agent, Budget, step, tool, workflow


def pay(name: str) -> str:
    time.sleep(0.002)
    ledger = os.open(os.environ["LEDGER"], os.O_WRONLY | os.O_APPEND)
    os.write(ledger, f"{name}\n".encode())
    os.close(ledger)
    time.sleep(0.002)
    return "receipt"


@tool(effect="read")
def look(name: str) -> str:
    return name


clerk = Agent("clerk", model="openai-chat/m", tools=[pay, look], budget=Budget(steps=None))


@workflow
async def payroll(job: str) -> int:
    async def directly() -> None:
        for number in range(4):
            await step(pay, f"{job}-direct-{number}", effect="send")

    run, _ = await asyncio.gather(clerk.run(job), directly())
    await step(pay, f"{job}-last", effect="send")
    return run.usage.steps


async def main(job: str, is_new: bool) -> None:
    def tick(event):
        if event.seq:
            print(flush=True)

    if is_new:
        await payroll.run(job, id=job, on_event=tick)
    else:
        await payroll.resume(job, on_event=tick)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2] == "new"))
