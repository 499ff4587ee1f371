"""A saved fold changes what a turn costs and nothing else, and it goes with the events that it was made from."""

import cProfile
import pstats
import random
import time

import pytest

import kajitori
from benchmarks import scaling
from kajitori import (
    Agent,
    Capability,
    ContextEngine,
    Files,
    Guards,
    History,
    Label,
    Labelled,
    Recall,
    RunFailed,
    WorkingMemory,
    Workspace,
    memory,
    runs,
    tool,
)
from kajitori.context.projection import Projection, project
from kajitori.core.messages import ToolResult
from kajitori.core.text import dump
from kajitori.journal import folds, rows
from kajitori.journal.folds import EarlierTurns
from kajitori.journal.journal import current_journal
from kajitori.memory.pruning import prune_runs
from kajitori.memory.working import notes
from kajitori.memory.working.changes import Change
from kajitori.testing import ScriptedModel, call
from tests.memory.kit import seen, stored_bytes, turn

SECRET = "zqxjvkprivate"
NEVER = 10**9


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(folds, "SAVE_AFTER", 1)


async def sql(query):
    return await current_journal().database.submit(lambda db: list(db.execute(query)), "write")


async def saved():
    return dict(await sql("SELECT name, state FROM folds WHERE state IS NOT NULL"))


async def earlier_than_the_next(run):
    journal = current_journal()
    return EarlierTurns(journal.database, (run.id, await journal.last_seq(await journal.row(run.id))))


@tool(effect="read")
async def look(n: int, padding: str = "") -> Labelled:
    """Look."""
    label = Label(f"source {n % 5}", "untrusted" if n % 7 == 0 else "trusted", "public")
    return Labelled(f"Result {n} of somebody{n}@example.com. " + "Some words. " * (n * 3), label)


@tool(effect="read", destination="{url}", label=Label("web", "untrusted", "public"))
async def fetch(url: str) -> str:
    """Fetch."""
    return f"See (https://example.org/{int(url.rpartition('/')[2]) + 1})."


@tool
async def pay(n: int) -> str:
    """Pay."""
    if n % 2:
        raise ConnectionResetError("The reply was lost.")
    return "Paid."


class Meddling(Capability):
    """Notes, pins and compacts as the input says."""

    async def before_run(self, ctx):
        number = int(ctx.input.text.split()[1])
        if number % 5 == 0:
            ctx.note(f"note {number % 3}", number)
        if number % 11 == 0:
            ctx.add(f"Pinned {number}.", reason="test", pin=number % 2 == 0 or "one pin")
        if number % 17 == 0:
            ctx.compact(f"Summary {number}.", keep_last=3, reason="test")


async def random_thread(seed, user, folder):
    """Returns all that a model was sent and a caller was told. It depends on the seed alone."""
    chance, script, told, done = random.Random(seed), [], [], []

    def reply(request):
        told.append((request.epoch, tuple(request.messages), request.cache and request.cache.points))
        if request.tool_choice == "required":
            lists = dict.fromkeys(("facts", "decisions", "failed", "open_items", "files"), ())
            return call(request.epoch.tools[0].name, goal=f"Goal {len(told)}", **lists)
        return script.pop() if script else f"Answer {len(told) % 9}."

    def some_call():
        n = chance.randrange(40)
        ids = [
            part.call_id
            for _, messages, _ in told[::7]
            for m in messages
            for part in m.parts
            if type(part) is ToolResult
        ]
        return chance.choice(
            [
                *[call("look", n=n, padding="x " * chance.choice([0, 200]))] * 4,
                call("fetch", url=f"https://example.org/{n % 4}"),
                call("pay", n=n % 4),
                call("read_result", id=chance.choice([*ids, f"msg{n}"])),
                call("read_result", query=f"Result {n}"),
                call(
                    "update_memory",
                    field="Likes",
                    value=f"thing {n % 6}",
                    how=chance.choice(["add", "remove"]),
                ),
                call("read_file", path=f"{n % 2}.txt"),
                call("write_file", path=f"{n % 2}.txt", content=f"Line {n}\n"),
                ValueError("The model broke."),
            ]
        )

    use = [Meddling(), Files(folder), Workspace(folder), WorkingMemory("# User\n- Likes:")]
    use += [ContextEngine(window=chance.choice([5_000, 8_000]), keep_results=2, result_tokens=250)]
    use += chance.sample([History(chance.choice([4, 12])), Guards(), Recall(embeddings="none")], seed % 4)
    agent = Agent(model=ScriptedModel(reply), tools=[look, fetch, pay], use=use)
    for number in range(1, 46):
        script[:] = [some_call() for _ in range(chance.choice([0, 1, 1, 3]))]
        text = f"Turn {number} " + chance.choice(
            ["Never shout.", "Again.", "https://example.org/0", "Long. " * 150]
        )
        dice = chance.random()
        try:
            if dice < 0.06 and done:
                await runs.delete(done.pop(chance.randrange(len(done))), forks=True)
                continue
            if dice < 0.12 and done:
                run = await agent.resume((await runs.fork(chance.choice(done), repeat_effects=True)).id)
            elif dice < 0.15:
                (folder / "0.txt").write_text(f"Changed {number}\n", encoding="utf-8")
                continue
            else:
                done.append(f"{user}-{number}")
                run = await agent.run(text, thread="t", user=user, id=done[-1])
        except RunFailed as failure:
            run = failure.run
        labels = [(label.source, label.trust, label.sensitivity) for label in run.labels]
        told.append((run.status, (), (labels, run.notes, [(pause.kind, pause.name) for pause in run.pauses])))
    return [repr(each).replace(str(folder), "") for each in told]


@pytest.mark.slow
@pytest.mark.both_stores
@pytest.mark.parametrize("seed", range(4))
async def test_a_random_thread_goes_the_same_way_with_saved_folds_and_without(seed, monkeypatch, tmp_path):
    outcomes = []
    for user, save_after in (("without", NEVER), ("with", (1, 12, 32)[seed % 3])):
        monkeypatch.setattr(folds, "SAVE_AFTER", save_after)
        (folder := tmp_path / user).mkdir()
        outcomes.append(await random_thread(seed, user, folder))
    for without, with_folds in zip(*outcomes, strict=True):
        assert with_folds == without


@pytest.mark.slow
async def test_a_restored_projection_has_all_the_state_of_one_that_read_every_event(eager):
    for n in range(30):
        use = [History(6), ContextEngine(window=3_000, keep_results=2)]
        run, _ = await turn(use, f"Turn {n}", call("look", n=n), "Done.", tools=[look], thread="t")
        earlier = await earlier_than_the_next(run)
        restored, whole = await project(earlier, 2), Projection(await earlier.events(), 2)
        assert dump(restored.to_data()) == dump(whole.to_data())
    await restored.recover(everything=True)
    assert (restored.texts, restored.calls, restored.results) == (whole.texts, whole.calls, whole.results)


@pytest.fixture
def rows_read(monkeypatch):
    """Counts the events, runs and updates of notes that are fetched."""
    counts = []

    def counting(module, name):
        read = getattr(module, name)

        def counted(*arguments):
            counts.append(len(found := read(*arguments)))
            return found

        monkeypatch.setattr(module, name, counted)

    counting(rows, "own_events"), counting(rows, "select"), counting(notes, "_rows")
    return counts


@pytest.mark.slow
@pytest.mark.both_stores
@pytest.mark.parametrize(
    "kind",
    [
        "history",
        "compaction",
        "tools_and_compaction",
        "urls",
        "guards",
        "working_memory",
        "recall",
        "observations",
        "workspace",
    ],
)
async def test_a_late_turn_reads_no_more_rows_than_an_early_one(kind, rows_read, monkeypatch, tmp_path):
    monkeypatch.setattr(folds, "SAVE_AFTER", 8)
    chat, read = scaling.Chat("ann", *scaling.threads(tmp_path)[kind]), []
    for _ in range(80):
        rows_read.clear()
        await chat.turn()
        read.append(sum(rows_read))
    assert sum(read[60:]) <= 1.25 * sum(read[20:40])


async def test_a_capability_still_gets_every_earlier_event(eager):
    class Reading(Capability):
        async def before_run(self, ctx):
            got[:] = ctx.earlier

    got, done = [], [(await turn([History(2)], f"Turn {n}", thread="t"))[0] for n in range(8)]
    await turn([History(2), Reading()], "Last", thread="t")
    assert await saved() and got == [event for run in done for event in await runs.events(run.id)]


@pytest.mark.both_stores
@pytest.mark.parametrize("how", ["delete", "forget", "prune"])
async def test_no_fold_outlasts_what_it_was_made_from(how, eager, home):
    use = [History()] if how == "prune" else [History(), WorkingMemory("# User\n- Likes:")]
    script = [] if how == "prune" else [call("update_memory", field="Likes", value=SECRET), "Ok."]
    first, _ = await turn(use, SECRET, *script, thread="t", user="ann")
    for thread in "tttuuu":
        await turn(use, "More.", thread=thread, user="ann")
    assert SECRET in str(await sql("SELECT state FROM folds"))
    if how == "delete":
        await runs.delete(first.id)
    else:
        await (memory.forget("ann") if how == "forget" else prune_runs(current_journal(), time.time() + 1))
        assert await sql("SELECT * FROM folds") == []
    assert SECRET.encode() not in stored_bytes(home)
    for thread in "tu":
        assert SECRET not in seen((await turn(use, "Well?", thread=thread, user="ann"))[1])


@pytest.mark.both_stores
async def test_what_was_read_before_a_deletion_is_not_saved_after_it(eager):
    done = [(await turn([], text, thread="t"))[0] for text in (SECRET, "Two", "Three", "Four")]
    slow = await earlier_than_the_next(done[-1])
    await slow.events()
    await runs.delete(done[0].id)
    await project(await earlier_than_the_next(done[-1]), 10)  # which reserves the row again
    await project(slow, 10)
    assert await saved() == {}


async def test_a_turn_that_is_imported_again_comes_back_into_its_thread(eager):
    first, _ = await turn([], SECRET, thread="t")
    exported = await runs.export(first.id)
    await turn([], "Two", thread="t")
    await runs.delete(first.id)
    for _ in range(3):
        await turn([], "More.", thread="t")
    await runs.import_(exported)
    assert SECRET in seen((await turn([], "Well?", thread="t"))[1])


@pytest.mark.parametrize(
    "change", ["state = CAST('{}' AS BLOB)", "state = CAST('[' AS BLOB)", "release = '0'"]
)
async def test_a_fold_that_is_damaged_or_of_another_release_is_made_again(change, eager):
    use = [History(), WorkingMemory("# User\n- Likes:")]
    for n in range(4):
        await turn(
            use, f"Turn {n}", call("update_memory", field="Likes", value=f"tea {n}"), "Ok.", thread="t"
        )
    await sql(f"UPDATE folds SET {change}")
    shown = seen((await turn(use, "Well?", thread="t"))[1])
    assert "Turn 0" in shown and "tea 3" in shown
    assert b"Turn 0" in (await saved())["context 10"] and b"trusted" in (await saved())["labels"]


def test_each_release_has_folds_of_its_own():
    assert kajitori.__version__ == folds.RELEASE


@pytest.mark.parametrize("seed", range(3))
async def test_a_note_holds_the_same_from_its_saved_tree_as_from_every_update(seed, monkeypatch):
    monkeypatch.setattr(folds, "SAVE_AFTER", 3)
    chance, key = random.Random(seed), notes.Key("ann")
    for n in range(60):
        path = chance.choice([["a"], ["b", "c"], ["b", "d"], ["e", "f", "g"]])
        value = chance.choice(["one", "two; three", "two; four", 5, ["x", "y"], {"k": [1]}])
        change = Change(chance.choice(["set", "set", "add", "clear"]), path, value)
        await notes.write(
            key, [change], Label("web", chance.choice(["trusted", "untrusted"])), run=f"r{n % 9}"
        )
        whole = await notes.read(key)
        assert await notes.contents(key) == (whole.data, whole.sources)
    assert await saved()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["agent", "urls", "workflow"])
async def test_a_run_and_its_replay_make_calls_in_proportion_to_the_steps(kind, tmp_path):
    run, calls = scaling.long_runs(tmp_path)[kind], []
    for steps in (5, 40, 400):
        with cProfile.Profile() as profile:
            await run(steps)
        calls.append(pstats.Stats(profile).total_calls / steps)
    assert calls[2] < 1.2 * calls[1]
