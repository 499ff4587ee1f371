"""What a client sees of agents and workflows, through the SDK's client in this process."""

import asyncio
import os
from datetime import date
from decimal import Decimal

import pytest
from mcp import Client
from pydantic import BaseModel, computed_field

import kajitori
from kajitori import Agent, Budget, Decision, Gate, Prompt, UsageError, runs, step, tool, workflow
from kajitori.mcp.server import AgentServer, calls
from kajitori.mcp.server import server as module
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo, results, until


class Line(BaseModel):
    item: str
    yen: Decimal
    parts: list["Line"] = []

    @computed_field
    @property
    def is_set(self) -> bool:
        return bool(self.parts)


@workflow
async def quote(lines: list[Line], due: date, user: str = "anyone") -> list[Line]:
    """Price an order.

    Args:
        due: The day of delivery.
    """
    return [*lines, Line(item=f"{user} {due:%m/%d}", yen=Decimal("0.5"))]


経理 = Agent("経理")
accounts = Agent("会計")


async def ask(server, name, progress=None, /, **arguments):
    async with Client(server) as client:
        return await client.call_tool(name, arguments, progress_callback=progress)


def text(result):
    return result.content[0].text


def run_of(result):
    return result.meta["kajitori"]["run"]


def mailer(sent, **options):
    @tool(effect="send")
    def mail(to: str) -> None:
        """Send a mail."""
        sent.append(to)

    model = ScriptedModel(lambda request: "Done." if results(request) else call("mail", to="sato"))
    return Agent("mailer", model=model, tools=[mail], **options)


async def test_a_workflow_takes_and_gives_its_types():
    server = AgentServer(quote)
    listed = (await server.list_tools())[0]
    assert listed.description == "Price an order." and listed.input_schema["required"] == ["lines", "due"]
    assert listed.input_schema["properties"]["due"]["description"] == "The day of delivery."
    result = await ask(server, "quote", lines=[], due="2026-03-04", user="佐藤")
    line = {"item": "佐藤 03/04", "yen": "0.5", "parts": [], "is_set": False}
    assert result.structured_content == {"result": [line]} and "佐藤" in text(result)
    assert (await runs.get(run_of(result))).user == "default"


async def test_a_typed_answer_is_structured_content():
    model = ScriptedModel(
        call("final_answer", value={"item": "set", "yen": 3, "parts": [{"item": "pen", "yen": 3}]})
    )
    server = AgentServer(Agent(model=model, output=Line))
    assert "item" in (await server.list_tools())[0].output_schema["properties"]
    assert (await ask(server, "agent", input="Go.")).structured_content["parts"][0]["item"] == "pen"


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("quote", {"lines": [], "due": "soon"}, "due: Input should be a valid date"),
        ("quote", {"lines": [], "due": "2026-03-04", "model": "openai/m"}, "no parameter model"),
        ("agent", {"input": " "}, "The input is empty"),
        ("agent", {"input": "Go.", "user": "sato"}, "no parameter user"),
        ("agent", {"input": "Go.", "thread": "t" * 201}, "at most 200"),
        ("resume_run", {"run": "a\x00'"}, "started no run"),
        ("nothing", {}, "Unknown tool"),
    ],
)
async def test_bad_arguments_start_nothing(name, arguments, problem):
    result = await ask(AgentServer(quote, Agent(model=ScriptedModel())), name, **arguments)
    assert result.is_error and problem in text(result) and not await runs.recent()


@pytest.mark.parametrize(
    ("instructions", "shown"),
    [
        ("Answer about v1.2 orders. The code is 7391.", "Answer about v1.2 orders."),
        ("# 役割\r\n注文について答える。合言葉は7391。", "注文について答える。"),
        (Prompt(role="You sell pens", constraints=["Hide 7391."]), "You sell pens"),
        ("word " * 100 + "7391", "…"),
        (lambda context: "7391", "returns its answer."),
    ],
)
async def test_a_description_shows_only_how_the_instructions_begin(instructions, shown):
    description = (await AgentServer(Agent(instructions=instructions)).list_tools())[0].description
    assert description.endswith(shown) and "7391" not in description


async def test_names_suit_every_client_and_never_collide():
    server = AgentServer(accounts, 経理, Agent("order desk"))
    server.offer(accounts, name="books", description="Keeps them.")
    tools = await server.list_tools()
    assert [each.name for each in tools] == ["accounts", "agent", "order_desk", "books", "resume_run"]
    assert (tools[0].title, tools[3].description) == ("会計", "Keeps them.")
    server.add_tool(echo.function)
    for clash in (Agent(), Agent("resume_run"), Agent("echo")):
        with pytest.raises(UsageError, match="Two tools"):
            server.offer(clash)
    with pytest.raises(UsageError, match="Two tools"):
        server.add_tool(echo.function, "books")
    assert text(await ask(server, "echo", text="mine")) == "mine"


async def test_a_thread_goes_on_but_is_not_the_users_own_of_that_name():
    model = ScriptedModel("one", "two", "three")
    agent = Agent(model=model)
    await agent.run("A private word.", thread="t")
    await ask(AgentServer(agent), "agent", input="First.", thread="t")
    await ask(AgentServer(agent), "agent", input="Second.", thread="t")
    assert [message.text for message in model.requests[-1].messages] == ["First.", "two", "Second."]


@pytest.mark.parametrize(("options", "status"), [({}, "paused"), ({"trust": "trusted"}, "completed")])
async def test_input_is_untrusted_down_to_the_agents_of_a_workflow(options, status):
    @tool(effect="read", destination="{url}")
    def fetch(url: str) -> str:
        """Read a page."""
        return "A page."

    def reply(request):
        return "Done." if results(request) else call("fetch", url="https://made-up.example/")

    agent = Agent(model=ScriptedModel(reply), tools=[fetch])

    @workflow
    async def outer(input: str) -> str:
        return (await agent.run(input)).output

    for name in ("agent", "outer"):
        result = await ask(AgentServer(agent, outer, **options), name, input="Look it up.")
        assert result.meta["kajitori"]["status"] == status


async def test_only_a_person_lets_a_paused_run_go_on():
    server = AgentServer(mailer(sent := []))
    paused = await ask(server, "mailer", input="Mail Sato.")
    run, (pause,) = run_of(paused), paused.meta["kajitori"]["pauses"]
    assert paused.is_error and f"kajitori approvals approve {pause['id']}" in text(paused)
    before = await runs.events(run)
    assert "no parameter decision" in text(await ask(server, "resume_run", run=run, decision="approve"))
    assert text(await ask(server, "resume_run", run=run)) == text(paused)
    assert sent == [] and await runs.events(run) == before
    await runs.decide(run, "approve")
    both = await asyncio.gather(*(ask(server, "resume_run", run=run) for _ in range(3)))
    assert [text(each) for each in both] == ["Done."] * 3 and sent == ["sato"]


async def test_an_approval_that_expired_counts_as_rejected():
    server = AgentServer(mailer(sent := [], use=[Gate(expires=0.3)]))
    run = run_of(await ask(server, "mailer", input="Mail Sato."))
    pauses = (await runs.get(run)).pauses
    await until(lambda: all(pause.has_expired for pause in pauses))
    assert text(await ask(server, "resume_run", run=run)) == "Done." and sent == []


async def test_a_question_and_a_sleep_say_what_they_wait_for():
    @workflow
    async def order() -> int:
        count = await kajitori.ask_person("How many?", answer=int)
        await kajitori.sleep(86_400, pause=True)
        return count

    server = AgentServer(order)
    asking = await ask(server, "order")
    assert "How many?" in text(asking) and "--answer TEXT" in text(asking)
    await runs.decide(run := run_of(asking), Decision("answer", result=3))
    asleep = text(await ask(server, "resume_run", run=run))
    assert (await runs.get(run)).pauses[0].expires_at in asleep and "Only a person" not in asleep
    await runs.decide(run, "wake")
    assert (await ask(server, "resume_run", run=run)).structured_content == {"result": 3}


async def test_runs_of_others_are_out_of_reach():
    agent = mailer(sent := [])
    server = AgentServer(agent)
    others = [
        (await agent.run("Mail Sato.")).id,
        run_of(await ask(AgentServer(agent, user="suzuki"), "mailer", input="Mail Sato.")),
        run_of(await ask(AgentServer(agent, name="another"), "mailer", input="Mail Sato.")),
    ]
    for run in others:
        await runs.decide(run, "approve")
    own = run_of(await ask(server, "mailer", input="Mail Sato."))
    for run in (*others, (await runs.fork(own)).id, own[:-1], "missing"):
        result = await ask(server, "resume_run", run=run)
        assert text(result).startswith(f"This server has started no run {run!r}.")
    assert sent == []


async def test_a_failure_says_why_and_goes_on_without_repeating_an_effect():
    paid, faults = [], ["the printer is jammed"]

    @workflow
    async def pay() -> str:
        await step(lambda: paid.append(1))
        if faults:
            raise OSError(faults.pop())
        return "paid"

    server = AgentServer(pay)
    failed = await ask(server, "pay")
    assert failed.is_error and "OSError: the printer is jammed" in text(failed)
    assert text(await ask(server, "resume_run", run=run_of(failed))) == "paid" and paid == [1]


async def test_a_client_cannot_lift_a_limit():
    model = ScriptedModel(lambda request: ["So far.", call("echo", text="x")])
    server = AgentServer(Agent(model=model, tools=[echo], budget=Budget(steps=1)))
    stopped = await ask(server, "agent", input="Go.")
    before = await runs.events(run_of(stopped))
    assert stopped.is_error and "So far." in text(stopped) and "Only a person" in text(stopped)
    assert text(await ask(server, "resume_run", run=run_of(stopped))) == text(stopped)
    assert await runs.events(run_of(stopped)) == before


async def test_progress_rises_names_no_data_and_goes_on_in_a_silence(monkeypatch):
    monkeypatch.setattr(calls, "HEARTBEAT", 0.01)
    heard = []

    async def hear(progress, total, message):
        heard.append((progress, message))

    async def dig(secret: str) -> None:
        await until(lambda: [message for _, message in heard].count("dig") > 2)

    @workflow
    async def work() -> None:
        await step(dig, "7391")

    result = await ask(AgentServer(work), "work", hear)
    assert not result.is_error and heard[0][1] == f"run {run_of(result)}" and "7391" not in str(heard)
    assert [progress for progress, _ in heard] == list(range(1, len(heard) + 1))


async def test_calls_past_the_limit_are_refused_and_a_watcher_cancels_nothing(monkeypatch):
    monkeypatch.setattr(module, "MAX_CALLS", 2)
    began, go = asyncio.Event(), asyncio.Event()

    async def wait() -> str:
        began.set()
        await go.wait()
        return "done"

    @workflow
    async def slow() -> str:
        return await step(wait, effect="read")

    server = AgentServer(slow)
    first = asyncio.create_task(ask(server, "slow"))
    await began.wait()
    watcher = asyncio.create_task(ask(server, "resume_run", run=(await runs.recent())[0].id))
    await until(lambda: server._calls == 2)
    assert "its limit" in text(await ask(server, "slow"))
    watcher.cancel()
    await until(lambda: server._calls == 1)
    go.set()
    assert text(await first) == "done"


async def test_a_key_in_a_workflows_output_does_not_reach_the_client(monkeypatch):
    monkeypatch.setenv("CARRIER_API_KEY", key := "ck-4f9Zq27LmXw81TbR")

    @workflow
    async def link() -> Line:
        return Line(item=f"https://carrier.test/?key={os.environ['CARRIER_API_KEY']}", yen=Decimal(1))

    result = await ask(AgentServer(link), "link")
    assert "[secret:CARRIER_API_KEY" in text(result) and key not in result.model_dump_json()
