"""What the official client's retries get: their own request's answer, and no effect twice."""

import asyncio
import contextlib
import itertools

import openai
import pytest

from kajitori import Agent, tool
from kajitori.server import Limits, retries
from kajitori.testing import ScriptedModel, call
from tests.helpers import results, sql, until
from tests.server.parts import start
from tests.server.test_openai import official, text_of

pytestmark = [pytest.mark.slow, pytest.mark.both_stores]
ORDER = {"model": "shop", "messages": [{"role": "user", "content": "お茶を一箱"}]}


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(retries, "HEARTBEAT_SECONDS", 0.5)


class Shop:
    """Numbers each order, and confirms it only while it is `open`."""

    def __init__(self, effect="write"):
        self.orders, self.open, numbers = [], asyncio.Event(), itertools.count(1)
        self.open.set()

        @tool(effect=effect)
        async def order() -> str:
            """Place the order."""
            self.orders.append(f"order {next(numbers)}")
            return self.orders[-1]

        async def reply(request):
            if request.messages[-1].role != "tool" and request.messages[-1].text != "Browsing.":
                return call("order")
            await self.open.wait()
            return results(request)[-1].text if results(request) else "Bye."

        self.agent = Agent("shop", model=ScriptedModel(reply), tools=[order])


class Relay:
    """A proxy that takes one fault from `faults` for each connection, and sends it to the last of `servers`."""

    def __init__(self, *servers):
        self.servers, self.faults, self.connections = list(servers), [], 0
        self.cut = asyncio.Event()

    async def serve(self, reader, writer):
        self.connections += 1
        fault = self.faults.pop(0) if self.faults else None
        if fault == "lose request":
            return writer.close()
        port = int((self.servers.pop(0) if self.servers[1:] else self.servers[0]).rpartition(":")[2])
        answers, onward = await asyncio.open_connection("127.0.0.1", port)

        async def copy(source, target):
            with contextlib.suppress(OSError):
                while data := await source.read(65_536):
                    target.write(data)

        back = answers.read(1) if fault == "lose answer" else copy(answers, writer)
        ends = [back, copy(reader, onward), *([self.cut.wait()] if fault in ("cut", "cut client") else [])]
        tasks = [asyncio.ensure_future(each) for each in ends]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        writer.close()
        if fault == "cut client":
            await answers.read(1)
        return onward.close()


@pytest.fixture
async def relay():
    async with contextlib.AsyncExitStack() as stack:

        async def make(*servers):
            made = Relay(*(getattr(each, "url", each) for each in servers))
            server = await asyncio.start_server(made.serve, "127.0.0.1", 0)
            stack.callback(server.close)
            made.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            return made

        yield make


async def ask(target, stream=False, **options):
    async with official(target, default_headers={"Connection": "close"}, **options) as ai:
        reply = await ai.chat.completions.create(**ORDER, stream=stream)
        return await text_of(reply) if stream else reply.choices[0].message.content


async def abandon(shop, target):
    """A request whose client goes away for good while its run is at work."""
    shop.open.clear()
    count, asking = len(shop.orders), asyncio.create_task(ask(target))
    await until(lambda: len(shop.orders) > count)
    asking.cancel()
    await until(lambda: sql("SELECT 1 FROM open_requests WHERE NOT waiting"))
    shop.open.set()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_a_busy_server_refused_gets_its_own_answer_from_the_next(api, relay, stream):
    shop = Shop()
    busy, free = await api(shop.agent, limits=Limits(runs=1)), await api(shop.agent)
    assert await ask(free, stream) == "order 1"
    shop.open.clear()
    await start(busy, "shop", "Browsing.", wait=False)
    proxy = await relay(busy, free)
    asking = asyncio.create_task(ask(proxy, stream))
    await until(lambda: proxy.connections == 2)
    shop.open.set()
    assert await asking == "order 2" and not sql("SELECT 1 FROM open_requests")


async def test_a_request_over_the_rate_gets_its_own_answer(api, relay):
    shop = Shop()
    client = await api(shop.agent, limits=Limits(requests_per_minute=30))
    assert await ask(client) == "order 1"
    while (await client.get("/api/me")).headers.get("retry-after") != "2":
        pass
    assert await ask(proxy := await relay(client)) == "order 2" and proxy.connections > 1


async def test_a_request_that_a_closing_server_refused_gets_its_own_answer(api, relay):
    shop = Shop()
    old, new = await api(shop.agent), await api(shop.agent)
    assert await ask(old) == "order 1"
    old.app.state.supervisor.interrupt()
    assert await ask(await relay(old, old, new)) == "order 2"


async def test_a_retry_joins_its_own_run_and_not_a_later_one_with_the_same_body(api, relay):
    shop = Shop()
    first, second = await api(shop.agent), await api(shop.agent)
    shop.open.clear()
    proxy = await relay(first, second)
    proxy.faults = ["cut", "lose request"]
    mine = asyncio.create_task(ask(proxy))
    await until(lambda: shop.orders)
    other = asyncio.create_task(ask(first))
    await until(lambda: shop.orders[1:])
    proxy.cut.set()
    await until(lambda: sql("SELECT 1 FROM open_requests WHERE retries = 2"))
    shop.open.set()
    assert [await mine, await other] == shop.orders == ["order 1", "order 2"]


async def test_two_requests_that_are_cut_off_together_get_a_run_each(api, relay):
    shop = Shop()
    proxy = await relay(await api(shop.agent))
    proxy.faults = ["cut", "cut"]
    shop.open.clear()
    both = asyncio.gather(ask(proxy), ask(proxy))
    await until(lambda: shop.orders[1:])
    proxy.cut.set()
    await until(lambda: proxy.connections == 4)
    shop.open.set()
    assert sorted(await both) == shop.orders == ["order 1", "order 2"]


@pytest.mark.parametrize("fault", ["lose request", "lose answer"])
async def test_a_retry_that_could_be_either_gets_no_old_answer_and_repeats_no_effect(api, relay, fault):
    shop = Shop()
    proxy = await relay(await api(shop.agent))
    if fault == "lose request":
        await ask(proxy)
    proxy.faults = [fault]
    with pytest.raises(openai.ConflictError) as refused:
        await ask(proxy)
    assert (refused.value.code, shop.orders) == ("ambiguous_retry", ["order 1"])
    assert await ask(proxy) == "order 2"


@pytest.mark.parametrize("earlier", ["none", "only read"])
async def test_a_retry_that_never_arrived_before_is_answered_where_no_effect_can_repeat(api, relay, earlier):
    shop = Shop("write" if earlier == "none" else "read")
    proxy = await relay(await api(shop.agent))
    before = [] if earlier == "none" else [await ask(proxy)]
    proxy.faults = ["lose request"]
    assert [*before, await ask(proxy)] == shop.orders


async def test_a_retry_does_not_join_a_run_whose_own_client_still_waits(api, relay):
    shop = Shop()
    proxy = await relay(await api(shop.agent))
    shop.open.clear()
    other = asyncio.create_task(ask(proxy))
    await until(lambda: shop.orders)
    proxy.faults = ["lose request"]
    with pytest.raises(openai.ConflictError):
        await ask(proxy)
    shop.open.set()
    assert [await other] == shop.orders


async def test_a_retry_does_not_join_a_run_that_its_client_gave_up_long_ago(api, relay):
    shop = Shop("read")
    proxy = await relay(await api(shop.agent))
    await abandon(shop, proxy)
    sql("UPDATE open_requests SET time = time - 60")
    proxy.faults = ["lose request"]
    assert await ask(proxy) == "order 2"


async def test_a_retry_after_a_timeout_joins_its_run_behind_a_proxy_that_keeps_the_connection(api, relay):
    shop = Shop()
    proxy = await relay(await api(shop.agent))
    proxy.faults = ["cut client"]
    shop.open.clear()
    asking = asyncio.create_task(ask(proxy, timeout=2, max_retries=8))
    await until(lambda: proxy.connections > 1 and shop.orders)
    shop.open.set()
    assert [await asking] == shop.orders == ["order 1"]


SHOP = """
import asyncio, pathlib
from kajitori import Agent, tool
from kajitori.testing import ScriptedModel, call

@tool
def order() -> str:
    "Place the order."
    with open(pathlib.Path(__file__).with_name("orders"), "a") as file:
        file.write("x")
    return "placed"

async def reply(request):
    if request.messages[-1].role != "tool":
        return call("order")
    pathlib.Path(__file__).with_name("asked").touch()
    while not pathlib.Path(__file__).with_name("open").exists():
        await asyncio.sleep(0.02)
    return "Placed."

agent = Agent("shop", model=ScriptedModel(reply), tools=[order])
"""


async def test_a_retry_joins_its_run_after_the_server_was_killed(command, relay, tmp_path):
    (file := tmp_path / "shop.py").write_text(SHOP, encoding="utf-8")
    (doomed, first), (_, second) = (command(file, KAJITORI_LEASE_SECONDS="2") for _ in range(2))
    asking = asyncio.create_task(ask(await relay(first, second)))
    await until((tmp_path / "asked").exists)
    doomed.kill()
    (tmp_path / "open").touch()
    assert (await asking, (tmp_path / "orders").read_text()) == ("Placed.", "x")
