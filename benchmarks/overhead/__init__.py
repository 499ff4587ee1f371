"""What the harness itself costs, beside five others and a bare loop. docs/overhead.md has the method.

Every peer's process imports this package, so nothing but the standard library is imported here.
"""

from benchmarks.overhead.task import QUESTION, STEPS, lookup

__all__ = ["harness", "lookup"]


async def harness(given, *, stream: bool) -> str:
    """The task through kajitori in this process, with the tool `given`, for other benchmarks."""
    from benchmarks.overhead.contestants.with_kajitori import answer, build

    return await answer(build(given, STEPS), QUESTION, stream)
