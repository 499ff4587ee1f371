"""A model changes a file only as it has seen it."""

import os
import subprocess
import sys

import pytest

from kajitori import Agent, Gate, Workspace, runs, step, tool, workflow
from kajitori.core.model import Profile
from kajitori.sandbox import tree
from kajitori.testing import call
from kajitori.tools import file_versions
from tests.helpers import events_of
from tests.tools.workspace.kit import agent, edit, read, saves, script, shell, write

pytestmark = pytest.mark.slow

MINUTES = "議題\n予算\n"
MINE = "議題\n予算\n私の追記\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "minutes.md").write_bytes(MINUTES.encode())
    return tmp_path / "minutes.md"


async def told(run):
    return [event.data["text"] for event in await events_of(run.id, "tool.finished")]


def text(file):
    return file.read_bytes().decode()


@pytest.mark.parametrize("change", [write("minutes.md", "新\n"), edit("minutes.md", "予算", "決算")])
@pytest.mark.parametrize("look", [read("minutes.md"), shell("cat -n minutes.md")])
async def test_a_change_is_refused_until_the_file_is_read_again(file, look, change):
    def is_intact():
        assert text(file) == MINE

    run = await agent(file.parent, look, saves(file, MINE), change, is_intact, look, change).run("Go.")
    _, refused, _, done = await told(run)
    assert "Read it again" in refused and done.startswith(("Wrote", "Edited"))


async def test_a_save_that_keeps_the_size_and_the_time_is_noticed_and_a_touch_is_not(file):
    def swap():
        before = file.stat()
        file.write_bytes("予算\n議題\n".encode())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    await agent(file.parent, read(file.name), swap, write(file.name, "x")).run("Go.")
    assert text(file) == "予算\n議題\n"
    await agent(file.parent, read(file.name), file.touch, write(file.name, "x")).run("Go.")
    assert text(file) == "x"


async def test_a_read_does_not_count_for_a_write_in_the_same_reply(file):
    both = [read(file.name), write(file.name, "x")]
    await agent(file.parent, read(file.name), saves(file, MINE), both).run("Go.")
    assert text(file) == MINE
    await agent(file.parent, [read(file.name), edit(file.name, "予算", "決算")], write(file.name, "x")).run(
        "Go."
    )
    assert text(file) == "x"


async def test_an_old_file_that_was_never_read_can_be_overwritten_and_brought_back(file):
    run = await agent(file.parent, write(file.name, "x")).run("Go.")
    assert text(file) == "x"
    await runs.undo(run.id)
    assert text(file) == MINUTES


async def test_a_file_that_was_saved_meanwhile_and_never_read_can_be_edited_and_not_overwritten(file):
    new = file.with_name("new.md")
    run = await agent(
        file.parent,
        *(shell("sleep 0.02"), saves(file, MINUTES)),  # a file's time is only as fine as the kernel's tick
        *(write(file.name, "x"), edit(file.name, "予算", "決算"), write(file.name, "x")),
        *(read("new.md"), saves(new, "mine"), write("new.md", "x")),
        *(shell("wc -l new.md; mv new.md moved.md"), write("moved.md", "x")),
    ).run("Go.")
    assert (text(file), text(file.with_name("moved.md"))) == ("議題\n決算\n", "mine")
    assert sum("have not read it" in each for each in await told(run)) == 4


async def test_a_file_that_the_user_deleted_is_not_brought_back_unawares(file):
    run = await agent(file.parent, read(file.name), file.unlink, *[write(file.name, "x")] * 2).run("Go.")
    assert ["deleted" in each for each in await told(run)] == [False, True, False] and text(file) == "x"


@pytest.mark.parametrize("by_shell", [False, True])
async def test_a_file_is_overwritten_only_once_all_of_it_has_been_read(file, by_shell):
    file.write_text("".join(f"item number {n}\n" for n in range(60)), encoding="utf-8")
    looks = [read(file.name, start=str(start)) for start in (1, 21, 41)]
    if by_shell:
        looks = [shell(f"sed -n {start},+19p {file.name}") for start in (1, 21, 41)]
    items = (looks[0], looks[2], write(file.name, "x"), looks[1], write(file.name, "x"))
    one = agent(file.parent)
    run = await one.run("Go.", model=script(*items, profile=Profile(result_tokens=200)))
    assert "only a part" in (await told(run))[2] and text(file) == "x"


async def test_the_models_own_writes_and_commands_need_no_new_read(file):
    changes = [
        *(edit(file.name, "予算", "決算"), write(file.name, "a\n"), write(file.name, "b\n")),
        *(shell("sed -i s/b/c/ *.md"), write(file.name, "d\n"), shell("echo e >> ./minutes.md")),
        *(write(file.name, "f\n"), shell("mkdir d; mv minutes.md d/; cd d; echo 1 > 'n 1.txt'")),
        *(write("d/minutes.md", "g\n"), write("d/n 1.txt", "2\n"), write(file.name, "h\n")),
        *(shell("find . -name minutes.md | xargs sed -i s/h/i/"), edit(file.name, "i", "j")),
    ]
    run = await agent(file.parent, read(file.name), *changes).run("Go.")
    assert not [each for each in await told(run) if each.startswith("Not ")] and text(file) == "j\n"


async def test_a_command_cannot_write_a_file_that_has_changed_since_it_was_read(sandbox, file):
    clobber = shell("echo x > minutes.md")
    run = await agent(file.parent, read(file.name), saves(file, MINE), clobber, shell("rm *.md")).run("Go.")
    assert text(file) == MINE and "read them again: minutes.md" in (await told(run))[1]
    await agent(file.parent, read(file.name), saves(file, "y\n"), shell("cat *.md"), clobber).run("Go.")
    assert text(file) == "x\n"


@pytest.mark.parametrize(
    "command",
    ["sh -c 'echo x > minutes.md'", "echo x > $PWD/minutes.md", "find . -type f -delete 2>&-; true"],
)
async def test_nor_can_a_command_that_does_not_name_it(sandbox, file, command):
    run = await agent(file.parent, read(file.name), saves(file, MINE), shell(command)).run("Go.")
    assert text(file) == MINE and "read them again: minutes.md" in (await told(run))[1]


async def test_a_glance_at_a_changed_file_lets_a_command_amend_it_and_not_replace_it(sandbox, file):
    items = (read(file.name), saves(file, MINE), shell("head -1 minutes.md"), shell("echo x > minutes.md"))
    await agent(file.parent, *items, shell("echo y >> minutes.md")).run("Go.")
    assert text(file) == MINE + "y\n"


async def test_with_no_sandbox_the_model_and_the_user_are_told_afterwards(file, monkeypatch):
    monkeypatch.setenv("PATH", str(file.parent))
    clobber = shell("f=minutes; echo x > $f.md")
    run = await agent(file.parent, read(file.name), saves(file, MINE), clobber).run("Go.")
    assert "may be lost: minutes.md" in (await told(run))[1]
    assert f"undo {run.id} --path minutes.md" in (await events_of(run.id, "notice"))[0].data["text"]
    assert await runs.undo(run.id, paths=[file.name]) and text(file) == MINE


async def test_a_save_while_a_command_runs_is_not_taken_for_the_models(file):
    def soon():
        command = "until [ -e began ]; do sleep 0.01; done; echo mine >> minutes.md; touch saved"
        user.append(subprocess.Popen(["sh", "-c", command], cwd=file.parent))

    user = []
    waiting = shell("cat minutes.md; touch began; until [ -e saved ]; do sleep 0.01; done")
    await agent(file.parent, read(file.name), soon, waiting, write(file.name, "x")).run("Go.")
    assert user[0].wait() == 0 and text(file).endswith("mine\n")


async def test_a_save_at_the_last_moment_is_not_overwritten(file, monkeypatch):
    fill = tree._fill
    monkeypatch.setattr(tree, "_fill", lambda *given: (fill(*given), saves(file, MINE)()))
    run = await agent(file.parent, read(file.name), write(file.name, "x")).run("Go.")
    assert text(file) == MINE and os.listdir(file.parent) == [file.name] and await runs.undo(run.id) == []


@pytest.mark.parametrize("is_saved", [False, True])
async def test_a_read_in_an_earlier_turn_counts(file, is_saved):
    await agent(file.parent, read(file.name)).run("Look.", thread="t")
    if is_saved:
        saves(file, MINE)()
    await agent(file.parent, write(file.name, "x")).run("Go.", thread="t")
    assert text(file) == (MINE if is_saved else "x")


@pytest.mark.parametrize(
    ("is_saved", "has_sightings"), [(False, True), (True, True), (False, False), (True, False)]
)
async def test_a_read_counts_after_an_approval_in_another_process(file, monkeypatch, is_saved, has_sightings):
    if not has_sightings:  # as in a run that was paused before they were recorded
        monkeypatch.setattr(file_versions, "record", lambda found: None)
    run = await agent(
        file.parent, read(file.name), write(file.name, "x"), use=[Gate(ask=["write_file"])]
    ).run("Go.")
    assert run.status == "paused"
    if is_saved:
        saves(file, "議題\n")()
    code = (
        "import asyncio, sys; from kajitori import Gate; from tests.tools.workspace.kit import agent; "
        "asyncio.run(agent(sys.argv[1], use=[Gate(ask=['write_file'])]).resume(sys.argv[2], 'approve'))"
    )
    subprocess.run([sys.executable, "-c", code, file.parent, run.id], check=True)
    assert (await runs.get(run.id)).status == "completed" and text(file) == ("議題\n" if is_saved else "x")


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("reader", ["parent", "child"])
async def test_a_read_by_a_sub_agent_or_its_caller_counts(file, reader, is_saved):
    user = saves(file, MINE if is_saved else MINUTES)
    look, changes = read(file.name), (edit(file.name, "予算", "決算"),) * is_saved + (write(file.name, "x"),)
    child = agent(file.parent, *([look] if reader == "child" else changes), name="helper")
    delegate = call("helper", goal="Help.")
    items = (delegate, user, *changes) if reader == "child" else (look, user, delegate)
    await agent(file.parent, *items, tools=[child.as_tool(description="Helps.")]).run("Go.")
    assert text(file) == (MINE if is_saved else "x")


async def test_a_sub_agents_fresh_read_does_not_excuse_its_callers_old_one(file):
    helper = agent(file.parent, read(file.name), name="helper").as_tool(description="Helps.")
    items = (read(file.name), saves(file, MINE), call("helper", goal="Look."), write(file.name, "x"))
    await agent(file.parent, *items, tools=[helper]).run("Go.")
    assert text(file) == MINE


async def test_a_tool_of_the_users_own_can_do_the_reading(file):
    @tool(effect="read")
    def fetch_document(name: str) -> str:
        """Give a document."""
        return text(file)

    look = call("fetch_document", name=file.name)
    items = (
        look,
        saves(file, "議題\n"),
        write(file.name, "x"),
        look,
        edit(file.name, "議題", "z"),
        write(file.name, "y"),
    )
    run = await Agent(model=script(*items), tools=[fetch_document], use=[Workspace(file.parent)]).run("Go.")
    assert (await told(run))[1].startswith("Not changed") and text(file) == "y"


async def test_a_step_of_the_users_own_code_is_not_checked_and_can_be_undone(file):
    write_file = Workspace(file.parent).acting_tools[0]

    @workflow
    async def stamp() -> str:
        return await step(write_file, file.name, "x", key="stamp")

    run = await stamp.run()
    assert text(file) == "x" and await runs.undo(run.id) and text(file) == MINUTES


async def test_a_run_with_refusals_replays(file):
    items = (
        read(file.name),
        saves(file, MINE),
        write(file.name, "x"),
        shell("cat *.md"),
        write(file.name, "x"),
    )
    run = await (coder := agent(file.parent, *items)).run("Go.")
    assert (await coder.replay(run.id)).same
