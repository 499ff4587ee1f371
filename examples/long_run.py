"""A 300-step run in a 16,000-token window that still finds a fact from its third step.

    uv run python examples/long_run.py

It uses a scripted model, so it needs no key. It prints the command that explains the run.
"""

from kajitori import Agent, Budget, ContextEngine, Request, tool
from kajitori.testing import ScriptedModel, call

PAGES = 300


@tool(effect="read")
def read_page(number: int) -> str:
    """Read one page of the ledger."""
    return "The locker code is 7391." if number == 3 else f"Page {number}. " + "Nothing to report. " * 80


def write_notes(request: Request) -> object:
    return call(
        "write_notes",
        goal="Find the code",
        facts=["Most pages have nothing to report"],
        decisions=[{"decision": "Read in order", "why": "no page may be skipped"}],
        failed=[],
        open_items=["The remaining pages"],
        files=[],
    )


def answer(request: Request) -> str:
    return next(line for line in request.messages[-1].text.splitlines() if "locker code" in line)


reading = [call("read_page", number=number) for number in range(1, PAGES + 1)]
auditor = Agent(
    "auditor",
    model=ScriptedModel(*reading, call("read_result", query="locker"), answer),
    tools=[read_page],
    budget=Budget(steps=PAGES + 2),
    use=[ContextEngine(window=16_000, model=ScriptedModel(write_notes))],
)

if __name__ == "__main__":
    run = auditor.run_sync("Find the code for the locker. Never skip a page.")
    print(run.output)
    print(f"kajitori runs explain {run.id}")
