"""The task in LangGraph's ready agent. It has a checkpointer only where the size of that is measured."""

import asyncio
from functools import partial

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from benchmarks.overhead.contestants import jobs
from benchmarks.overhead.task import lookup

options = jobs.options()
build = partial(create_agent, ChatOpenAI(model="scripted", timeout=jobs.TIMEOUT_SECONDS), [lookup])


async def run(agent, question: str, stream: bool) -> str:
    state = {"messages": [{"role": "user", "content": question}]}
    config = {"recursion_limit": 2 * options["steps"] + 2, "configurable": {"thread_id": question}}
    if not stream:
        return (await agent.ainvoke(state, config))["messages"][-1].content
    text = ""
    async for chunk, source in agent.astream(state, config, stream_mode="messages"):
        if source["langgraph_node"] == "model":
            text += chunk.content
    return text


async def main() -> None:
    if not options.get("checkpointer"):
        await jobs.serve(partial(run, build()))
        return
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        await jobs.serve(partial(run, build(checkpointer=saver)))


asyncio.run(main())
