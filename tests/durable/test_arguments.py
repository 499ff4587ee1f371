"""Whoever approves a step sees all that it acts on."""

from kajitori import Gate, step, workflow


async def test_an_approval_shows_deeply_nested_arguments_in_full():
    order = {"a": {"b": {"c": {"d": {"e": {"f": {"to": "x@example.com"}}}}}}}

    def post(order: dict) -> None: ...

    @workflow(use=[Gate(ask=["post"])])
    async def flow() -> None:
        await step(post, order, effect="send")

    (pause,) = (await flow.run()).pauses
    assert pause.arguments == {"order": order}
