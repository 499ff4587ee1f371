"""The task in Agno, with no database and no telemetry."""

import asyncio

from agno.agent import Agent, RunEvent
from agno.models.openai import OpenAIChat

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.task import lookup

model = OpenAIChat(id="scripted", timeout=jobs.TIMEOUT_SECONDS)
agent = Agent(name="overhead", model=model, tools=[lookup], telemetry=False)


async def run(question: str, stream: bool) -> str:
    if not stream:
        return (await agent.arun(question, stream=False)).content
    text = ""
    async for event in agent.arun(question, stream=True):
        if event.event == RunEvent.run_content:
            text += event.content or ""
    return text


asyncio.run(jobs.serve(run))
