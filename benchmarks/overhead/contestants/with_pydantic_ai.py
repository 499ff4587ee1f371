"""The task in Pydantic AI, which traces nothing unless asked to."""

import asyncio

from pydantic_ai import Agent, AgentRunResultEvent, ModelSettings, UsageLimits

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.task import lookup

settings = ModelSettings(timeout=jobs.TIMEOUT_SECONDS)
agent = Agent("openai-chat:scripted", name="overhead", tools=[lookup], model_settings=settings)
limits = UsageLimits(request_limit=jobs.options()["steps"] + 1)


async def run(question: str, stream: bool) -> str:
    if not stream:
        return (await agent.run(question, usage_limits=limits)).output
    async with agent.run_stream_events(question, usage_limits=limits) as events:
        async for event in events:
            if isinstance(event, AgentRunResultEvent):
                output = event.result.output
    return output


asyncio.run(jobs.serve(run))
