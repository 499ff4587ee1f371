"""The task in the OpenAI Agents SDK, over Chat Completions, with no session and no tracing."""

import asyncio

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.task import lookup

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(timeout=jobs.TIMEOUT_SECONDS))
agent = Agent("overhead", model=model, tools=[function_tool(lookup)])
turns = jobs.options()["steps"] + 1


async def run(question: str, stream: bool) -> str:
    if not stream:
        return (await Runner.run(agent, question, max_turns=turns)).final_output
    result = Runner.run_streamed(agent, question, max_turns=turns)
    async for _ in result.stream_events():
        pass
    return result.final_output


asyncio.run(jobs.serve(run))
