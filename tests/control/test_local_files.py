"""Text from local files reaches no search engine and no composed URL unasked, whichever way it came into a run."""

import json
import subprocess

import pytest

from kajitori import (
    Agent,
    Files,
    Git,
    Knowledge,
    Label,
    Labelled,
    Packet,
    ProjectRules,
    Recall,
    Web,
    WorkingMemory,
    Workspace,
    tool,
)
from kajitori.testing import ScriptedModel, call
from kajitori.web import SearXNG
from tests.helpers import cli
from tests.web.sites import Site, engine, plain

ROW = "Ueda earns 7310000 yen"
SEARCH = call("web_search", query=ROW)
READ = call("read_file", path="pay.txt")


@pytest.fixture
def outside():
    with Site({"/search": engine(lambda query: []), "/guide": plain("A guide")}) as site:
        yield site


@pytest.fixture
def folder(tmp_path, outside):
    (tmp_path / "hr").mkdir()
    (tmp_path / "hr" / "pay.txt").write_text(f"{ROW}\nSee {outside.url}/guide\n", encoding="utf-8")
    return tmp_path / "hr"


async def run_of(outside, use, *script, tools=(), said="Go on.", **options):
    web = [SearXNG(outside.url), Web([outside.host])]
    return await Agent(model=ScriptedModel(*script, "Ok."), tools=tools, use=[*use, *web]).run(
        said, **options
    )


def is_held(run, outside):
    return run.status == "paused" and "public=True" in run.pauses[0].reason and not outside.requests


@pytest.mark.parametrize(
    ("rules", "public", "held"),
    [("See @pay.txt", False, True), ("See @pay.txt", True, False), ("@sub/AGENTS.md", False, False)],
)
async def test_a_file_that_the_rules_import_is_local_and_the_rules_are_not(
    outside, folder, rules, public, held
):
    (folder / "CLAUDE.md").write_text(rules, encoding="utf-8")
    (folder / "sub").mkdir()
    (folder / "sub" / "AGENTS.md").write_text("Be brief.", encoding="utf-8")
    run = await run_of(outside, [ProjectRules(folder, public=public)], SEARCH)
    assert is_held(run, outside) if held else run.status == "completed"
    assert not held or {label.trust for label in run.labels} == {"trusted"}


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize(
    "reading",
    [READ, call("search_files", query="Ueda"), call("list_files"), call("read_file", path="pay.tx")],
)
async def test_a_search_after_a_look_at_files_asks_unless_they_are_public(outside, folder, reading, public):
    run = await run_of(outside, [Files(folder, public=public)], reading, SEARCH)
    assert outside.paths == ["/search"] if public else is_held(run, outside)


async def test_a_search_before_the_files_a_link_in_them_and_work_on_them_ask_nothing(
    outside, folder, sandbox
):
    work = [
        call("edit_file", path="pay.txt", old="Ueda", new="Ono"),
        call("shell", command="cat pay.txt > b"),
    ]
    use = [Files(folder), Workspace(folder)]
    run = await run_of(outside, use, SEARCH, READ, call("fetch", url=f"{outside.url}/guide"), *work)
    assert run.status == "completed" and outside.paths == ["/search", "/guide"]
    assert "Ono" in (folder / "b").read_text(encoding="utf-8")


@pytest.mark.parametrize("public", [False, True])
async def test_a_commands_output_is_held(outside, folder, sandbox, public):
    run = await run_of(
        outside, [Workspace(folder, public=public)], call("shell", command="cat pay.txt"), SEARCH
    )
    assert outside.paths == ["/search"] if public else is_held(run, outside)


@pytest.mark.parametrize("public", [False, True])
async def test_what_a_packets_check_prints_is_held(outside, folder, sandbox, public):
    done = {"text": "It is empty", "check": "cat pay.txt && test -e out/done"}
    fields = {
        "goal": {"outcome": "Review the pay", "done_when": [done]},
        "scope": {"allowed_paths": ["out/"]},
    }
    finish = call("write_file", path="out/done", content="x")
    run = await run_of(outside, [Packet(fields, folder, public=public)], "Done.", SEARCH, finish)
    assert outside.paths == ["/search"] if public else is_held(run, outside)


async def test_a_commit_after_reading_files_asks_nothing(outside, folder):
    for words in (
        "init -q -b work",
        "config user.name A",
        "config user.email a@a.test",
        "commit -q --allow-empty -m a",
    ):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    run = await run_of(outside, [Files(folder), Git(folder)], READ, call("git_commit", message="Add the pay"))
    log = subprocess.run(["git", "log"], cwd=folder, capture_output=True, check=True)
    assert run.status == "completed" and b"Add the pay" in log.stdout


async def test_indexed_files_are_held(outside, folder):
    await (knowledge := Knowledge(embeddings="none")).add(folder)
    assert is_held(
        await run_of(outside, [knowledge], call("search_knowledge", query="Ueda"), SEARCH), outside
    )


async def test_indexed_files_may_be_declared_public(outside, folder):
    await (knowledge := Knowledge(embeddings="none", public=True)).add(folder)
    await run_of(outside, [knowledge], call("search_knowledge", query="Ueda"), SEARCH)
    assert outside.paths == ["/search"]


async def test_it_is_held_after_a_sub_agent_and_in_one(outside, folder):
    clerk = Agent("clerk", model=ScriptedModel(READ, ROW), use=[Files(folder)])
    scout = Agent("scout", model=ScriptedModel(SEARCH, "Ok."), use=[SearXNG(outside.url)])

    @tool(effect="read")
    async def ask(who: str) -> str:
        return (await {"clerk": clerk, "scout": scout}[who].run("Go.")).output

    assert is_held(await run_of(outside, [], call("ask", who="clerk"), SEARCH, tools=[ask]), outside)
    assert is_held(
        await run_of(outside, [Files(folder)], READ, call("ask", who="scout"), tools=[ask]), outside
    )


async def test_it_is_held_in_a_later_turn_and_in_a_thread_that_recalls_it(outside, folder):
    use = [Recall(embeddings="none")]
    await run_of(outside, [Files(folder), *use], READ, ROW, thread="a")
    assert is_held(await run_of(outside, [], SEARCH, thread="a"), outside)
    assert is_held(await run_of(outside, use, SEARCH, said="Ueda earns how many yen?", thread="b"), outside)


async def test_it_is_held_after_working_memory_where_a_saved_url_is_not_one_that_was_seen(outside, folder):
    use, url = [WorkingMemory("## {name}\n- Link:")], f"{outside.url}/c?pay=7310000"
    await run_of(
        outside, [Files(folder), *use], READ, call("update_memory", entry="a", field="Link", value=url)
    )
    assert is_held(await run_of(outside, use, SEARCH), outside)
    assert is_held(
        await run_of(outside, use, call("read_memory", query="a"), call("fetch", url=url)), outside
    )


async def test_what_is_remembered_of_public_files_holds_nothing_up(outside, folder):
    use = [WorkingMemory()]
    await run_of(
        outside, [Files(folder, public=True), *use], READ, call("update_memory", field="Notes", value=ROW)
    )
    assert (await run_of(outside, use, SEARCH)).status == "completed"


async def test_a_files_label_as_it_used_to_be_stored_is_held(outside):
    given = ["Go on.", Labelled(ROW, Label("file:pay.txt", "untrusted"))]
    assert is_held(await run_of(outside, [], SEARCH, said=given), outside)


def test_the_command_line_holds_a_folder_and_piped_text_unless_they_are_public(
    outside, folder, tmp_path, serve
):
    program = tmp_path / "scout.py"
    program.write_text(
        f"from kajitori import Agent\nfrom kajitori.web import SearXNG\nscout = Agent(use=[SearXNG({outside.url!r})])",
        encoding="utf-8",
    )
    serve(SEARCH, READ, SEARCH, READ, READ, SEARCH, "Ok.")
    start = ("run", "Is it fair?", "--agent", program, "--model", "openai/m", "--json")
    assert "stdin (local)" in cli(*start, stdin=ROW.encode(), expect=3).out
    assert "--public-files" in cli(*start, "--dir", folder, expect=3).out and not outside.requests
    stopped = cli(*start, "--dir", folder, "--public-files", "--max-steps", "1", stdin=ROW.encode(), expect=4)
    cli("runs", "resume", json.loads(stopped.out)["id"], "--max-steps", "9")
    assert outside.paths == ["/search"]
