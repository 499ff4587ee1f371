"""A run that is killed in the middle of a payment, and resumed without paying twice.

    uv run python examples/crash.py

It uses a scripted model and a journal of its own, so it needs no key and leaves nothing behind.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kajitori import Agent, Request, tool
from kajitori.testing import ScriptedModel, call


def ledger() -> Path:
    return Path(os.environ["KAJITORI_HOME"], "ledger.txt")


@tool(effect="write")
def pay(yen: int) -> str:
    """Pay the invoice."""
    with ledger().open("a", encoding="utf-8") as file:
        print(yen, file=file)
    if "--die" in sys.argv:
        os._exit(9)  # the money has gone, and the journal has not heard
    return "Paid."


def script(request: Request) -> object:
    return "The invoice is paid." if request.messages[-1].role == "tool" else call("pay", yen=1_500_000)


clerk = Agent("clerk", model=ScriptedModel(script), tools=[pay])


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["KAJITORI_HOME"] = folder
        os.environ.pop("KAJITORI_DB", None)
        subprocess.run([sys.executable, __file__, "--die"])

        run = clerk.resume_sync("invoice-1")
        print(f"After the crash the run is {run.status}: {run.reason}")

        has_paid = ledger().exists()  # what a person would check at the bank
        run = clerk.resume_sync(run.id, "happened" if has_paid else "retry")
        print(run.output)
        print(f"Payments made: {len(ledger().read_text(encoding='utf-8').split())}")


if __name__ == "__main__":
    if "--die" in sys.argv:
        clerk.run_sync("Pay the invoice.", id="invoice-1")
    else:
        main()
