"""Writes a home folder and a project with one of each stored file. `write.py` runs this on the release's code."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from aiohttp import web

from kajitori import Agent, Budget, Mcp, Plan, Schedule, Workspace, evals, home, memory, runs
from kajitori.apps.audit import audit
from kajitori.apps.digest import run_digest
from kajitori.apps.mail import watch
from kajitori.apps.mail.post import tokens
from kajitori.apps.research import Sources, research
from kajitori.channels.slack.ledger import Ledger, Place, Turn
from kajitori.sandbox import Sandbox
from kajitori.testing import ScriptedModel, call
from tests.apps.mail.kit import arrive
from tests.helpers import cli, until
from tests.mail_servers import smtp_server
from tests.mcp.client.kit import Puppet
from tests.released import inputs
from tests.released import programs as p
from tests.released.stores import HERE


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    yield
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def exports():
    await p.manager.run("Have it swapped.", id="first", user="sato", thread="shop")
    await p.manager.resume("first", "approve")
    await p.manager.run("Have it shipped.", id="exported", user="sato", thread="shop")
    Path("export.jsonl").write_bytes(await runs.export("exported"))
    await memory.edit({"Hobbies": "bouldering"}, user="sato")
    write("memory.json", json.dumps(await memory.export("sato"), ensure_ascii=False))
    write("audit-log.jsonl", cli("audit-log").out)


async def evaluated():
    run = await p.clerk.run("Hello.", id="greeting")
    await evals.add_case(run.id, "cases.yaml")
    evals.save_baseline(await evals.evaluate("cases.yaml", p.clerk), "baseline.json")


async def pinned():
    puppet = Puppet(Path("server"), "echo", "wait")
    async with Mcp(puppet.config(), lock="mcp.lock.json") as mcp:
        mcp.pin(await mcp.changes())
    shutil.rmtree("server")


async def planned():
    model = ScriptedModel(call("set_plan", steps=["Back up", "移行する"]), call("finish_step", number=1))
    agent = Agent("planner", model=model, use=[Plan(file=f"{HERE}/PLAN.md")])
    await agent.run("Migrate.", id="plan", budget=Budget(steps=2))


async def scheduled():
    slots = []

    async def job(slot):
        slots.append(slot)
        await asyncio.Event().wait()

    async with running(Schedule("* * * * * *", "UTC").serve("report", job)):
        await until(lambda: slots)
    write("slot.txt", slots[0].isoformat())


async def snapshots():
    """The record of a command is copied while the command is at work, which is as a kill leaves it."""
    write("code/calc.py", "total = 1\n")
    write("code/notes.md", "Mine.\n")
    await Workspace("code", allowed=["*.py"]).remember("task")
    sandbox = Sandbox("code", allowed=["*.py"], confined=True)
    with mock.patch.dict(
        "os.environ", PATH=HERE
    ):  # no jail is found, so that the command can reach the notes
        async with running(sandbox.run("echo Oops. > notes.md; /bin/sleep 60")):
            await until(lambda: "Oops" in Path("code/notes.md").read_text(encoding="utf-8"))
            shutil.copyfile(next(home().glob("workspaces/folders/*/command/before.sqlite")), "before.sqlite")


async def mailed():
    (box := Path("box")).mkdir()
    arrive(box, "old", "The estimate is 150万円.")
    drafts, told = [], []

    async def deliver(run, intro):
        drafts.append(run)

    with smtp_server() as server, mock.patch.dict("os.environ", KAJITORI_SMTP=server.url):
        async with running(watch(inputs.secretary(), deliver, tell=told.append)):
            await until(lambda: told)
            arrive(box, "drafted")
            await until(lambda: drafts)
            await asyncio.sleep(1)  # for the watch to note its place
    login = tokens.Login(
        address=inputs.ME, client=tokens.Client(client_id="made-up"), refresh_token="made-up"
    )
    tokens.store(login, tokens.Grant(access_token="made-up"))


async def digested(archive, on_post=lambda: None):
    async def webhook(request):
        on_post()
        return web.Response(text="ok")

    app = web.Application()
    app.router.add_post("/", webhook)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    write("feed.xml", inputs.FEED)
    model = ScriptedModel(call("final_answer", picks=[inputs.PICK]))
    with mock.patch.dict("os.environ", SLACK_WEBHOOK_URL=f"http://127.0.0.1:{runner.addresses[0][1]}/"):
        await run_digest(inputs.digest_config(archive), slot=inputs.SLOT, model=model)
    await runner.cleanup()


async def researched():
    write("library/tea.md", inputs.FACT)
    for id, steps in (("research-stopped", 2), ("research", 9)):
        options = {
            "id": id,
            "user": id,
            "budget": Budget(steps=steps),
            "model": ScriptedModel(*inputs.RESEARCH),
        }
        await research.run("How is tea made?", Sources(folder=f"{HERE}/library"), depth=0, **options)


async def fill_ledger():
    with contextlib.closing(Ledger("A1")) as ledger:
        await ledger.add(Turn("exported", "U1", "sato", "shop", "ja", "D1", None, "1.0"))
        await ledger.begin("card", "exported", Place("D1"), "pause-1")
        await ledger.confirm("card", "2.0")
        await ledger.begin("unconfirmed", "exported", Place("D1"), None)


async def main(folder):
    for scene in (exports, evaluated, pinned, planned, scheduled, snapshots, mailed, researched, fill_ledger):
        await scene()
    await audit.run([inputs.site(86_400)], language="en", summarise=False, id="audit")
    await digested("delivered")
    killed = subprocess.run([sys.executable, "-m", __spec__.name, folder, "--die"])
    assert killed.returncode == -signal.SIGKILL
    cli("db", "backup", folder / "backup.tar")


if __name__ == "__main__":
    (project := Path(sys.argv[1], "project")).mkdir(parents=True, exist_ok=True)
    os.chdir(project)
    with mock.patch("os.getcwd", lambda: HERE):
        if "--die" in sys.argv:
            asyncio.run(digested("cut-off", lambda: os.kill(os.getpid(), signal.SIGKILL)))
        asyncio.run(main(project.parent))
