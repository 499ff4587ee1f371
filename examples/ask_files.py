"""A typed answer from a folder of documents, on the default model.

uv run python examples/ask_files.py docs "Which exit code means that a run is paused?"
"""

import asyncio
import sys

from pydantic import BaseModel

from kajitori import Agent, Event, Files


class Finding(BaseModel):
    answer: str
    found: bool


def show(event: Event) -> None:
    if event.kind == "tool.started":
        print(event.data["name"], event.data["arguments"], file=sys.stderr)
    elif event.kind == "notice":
        print(event.data["text"], file=sys.stderr)


async def main(folder: str, question: str) -> None:
    librarian = Agent("librarian", use=[Files(folder)], output=Finding)
    run = await librarian.run(question, on_event=show)
    print(run.output.answer if run.output.found else "The files do not say.")
    # From the run's labels, not from the model: a small one may name a file that it never saw.
    print("Read:", *(label.source for label in run.labels if label.source.startswith("file:")))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
