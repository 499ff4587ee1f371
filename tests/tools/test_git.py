import os
import shutil
import time

import pytest

from kajitori import Agent, runs, tool
from kajitori.core.error_kinds import fate_of
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.events import Decision
from kajitori.sandbox.scope import WriteScope
from kajitori.testing import ScriptedModel, call
from kajitori.tools.git import Git, is_repository, repository
from kajitori.tools.git.sending import Outgoing, project_of
from tests.helpers import events_of
from tests.tools.git_kit import Clone
from tests.tools.github import TOKEN, fake_github, needs_gh
from tests.tools.workspace.kit import agent, shell, write

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("git"), reason="needs git")]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    return Clone(tmp_path, monkeypatch)


@pytest.fixture
def github(clone, monkeypatch):
    with fake_github(clone.bare) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


def tools(clone, allowed=("docs/",), branch="topic", **options):
    return Git(WriteScope(clone.top, allowed, scratch=["docs/build/"]), branch=branch, **options).git_tools


async def committed(clone, **options):
    commit, *sends = tools(clone, **options)
    clone.write("docs/a.md")
    await commit("Change a")
    return sends


async def test_only_changes_in_scope_are_committed_and_the_users_own_stay(clone):
    clone.write("src/app.py", "staged\n")
    clone.git("add", "src")
    clone.write("src/app.py", "and dirty\n")
    names = {"docs/a.md", "docs/見積 書.md", "docs/-rf", "docs/*", 'docs/"q".md', "docs/.env.example"}
    for path in (*names, "README.md", "docs/build/x", "docs/.env", "docs/.ssh/config"):
        clone.write(path)
    clone.write("docs/note.txt", "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64)
    (clone.top / "docs/old.md").unlink()
    (clone.top / "docs/out").symlink_to("../src/app.py")
    (clone.top / "in").symlink_to("docs/a.md")
    main = clone.git("rev-parse", "main")
    said = await tools(clone)[0]("--amend $(touch x)\n\n# 見積を追加")
    assert clone.committed() == names | {"docs/old.md"}
    assert (
        clone.git("log", "-1", "--format=%an %P %B") == f"kajitori {main} --amend $(touch x)\n\n# 見積を追加"
    )
    assert said.startswith(f"Committed {clone.git('rev-parse', 'topic')[:12]} on topic: 7 files.")
    assert "docs/.env (may hold secrets)" in said and "\n" not in said
    assert clone.git("status", "--porcelain", "-uno").split("\n") == [" M README.md", "MM src/app.py"]
    assert clone.git("show", ":src/app.py") == "staged" and clone.git("rev-parse", "main") == main


async def test_what_the_user_had_left_uncommitted_is_not_committed_with_an_agents_work(clone):
    await agent(clone.top, write("docs/b.md", "b"), write("docs/c.md", "c"), shell("rm README.md")).run("Go.")
    clone.write("docs/c.md", "and then mine")
    clone.write("私のメモ.txt")
    (clone.top / "docs/old.md").unlink()
    git, commit = Git(clone.top, branch="topic"), call("git_commit", message="Add")
    run = await agent(clone.top, shell("mv src/app.py src/main.py"), commit, commit, use=[git]).run("Go.")
    assert clone.committed() == {"docs/b.md", "README.md", "src/app.py", "src/main.py"}
    assert (
        "私のメモ.txt (the user's own change)" in (await events_of(run.id, "tool.finished"))[-1].data["text"]
    )
    await Agent(model=ScriptedModel(commit, "Done."), use=[git]).run("Commit my work.")
    assert clone.committed() == {"docs/c.md", "docs/old.md", "私のメモ.txt"}


async def test_what_the_user_saves_during_a_run_is_named_and_what_any_tool_wrote_is_committed(clone):
    @tool
    def render() -> str:
        """Write the report."""
        clone.write("docs/report.md")
        time.sleep(0.03)  # a file's time is only as fine as the kernel's tick
        return "Rendered."

    drafts = [f"drafts/a rather long name of a private draft {number}.md" for number in range(10)]

    def user():
        for name in ("README.md", *drafts):
            clone.write(name)
        time.sleep(0.03)

    for number in range(60):
        clone.write(f"archive/{number}.txt")
    helper = agent(clone.top, user, write("docs/b.md", "b"), name="helper").as_tool(description="Helps.")
    items = (call("render"), call("helper", goal="Help."), call("git_commit", message="Add"))
    run = await agent(clone.top, *items, tools=[render, helper], use=[Git(clone.top, branch="topic")]).run(
        "Go."
    )
    assert clone.committed() == {"docs/report.md", "docs/b.md"}
    said = (await events_of(run.id, "tool.finished"))[-1].data["text"]
    assert all(f"{name} (not changed by" in said for name in ("README.md", *drafts)) and "21 more" in said


async def test_a_repeated_commit_adds_nothing(clone):
    await committed(clone)
    head = clone.git("rev-parse", "HEAD")
    assert (
        await tools(clone)[0]("Again") == f"Nothing to commit in the allowed paths; topic is at {head[:12]}."
    )


async def test_a_file_and_a_folder_may_change_places(clone):
    shutil.rmtree(clone.top / "src")
    clone.write("src")
    (clone.top / "README.md").unlink()
    clone.write("README.md/a")
    await tools(clone, None)[0]("Swap")
    assert clone.committed() == {"src", "src/app.py", "README.md", "README.md/a"}
    assert not clone.git("status", "--porcelain")


async def test_a_subfolder_commits_only_itself_as_the_user(clone):
    clone.git("config", "user.name", "佐藤")
    clone.git("init", "-q", "docs/nested")
    for path in ("docs/a.md", "README.md", "docs/nested/x"):
        clone.write(path)
    assert "nested repository" in await Git(clone.top / "docs", branch="記事").git_tools[0]("Edit")
    assert clone.committed() == {"docs/a.md"} and clone.git("log", "-1", "--format=%an", "記事") == "佐藤"


@pytest.mark.parametrize("start", [("switch", "--detach"), ("switch", "--orphan", "master")])
async def test_a_detached_or_unborn_head_needs_a_branch(clone, start):
    clone.git(*start)
    clone.write("docs/a.md")
    with pytest.raises(ToolError, match="name one as `branch`"):
        await tools(clone, branch=None)[0]("Edit")
    await committed(clone)
    assert clone.git("branch", "--show-current") == "topic" and clone.committed() == {"docs/a.md"}


async def test_an_existing_branch_is_switched_to_unless_that_would_lose_work(clone):
    clone.git("switch", "-c", "topic")
    clone.write("docs/old.md", "theirs\n")
    earlier = clone.commit("Earlier")
    clone.git("switch", "main")
    mine = clone.write("docs/old.md", "mine\n")
    with pytest.raises(ToolError, match="Nothing was committed or lost"):
        await committed(clone)
    assert mine.read_text(encoding="utf-8") == "mine\n" and clone.git("branch", "--show-current") == "main"
    clone.git("restore", "docs/old.md")
    await committed(clone)
    assert clone.git("rev-parse", "HEAD^") == earlier and clone.committed() == {"docs/a.md"}


async def test_a_merge_in_progress_is_left_alone(clone):
    clone.git("switch", "-c", "side")
    clone.commit("Side")
    clone.git("switch", "-c", "topic", "main")
    clone.git("merge", "--no-ff", "--no-commit", "side")
    with pytest.raises(ToolError, match="merge is in progress"):
        await committed(clone)


@pytest.mark.parametrize(
    ("name", "why"),
    [("main", "protected"), ("release/1", "protected"), ("dev", "the base"), ("trunk", "default")],
)
async def test_a_guarded_branch_gets_no_commit_and_no_push(clone, name, why):
    clone.git("switch", "-C", name)
    clone.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/trunk")
    head, before = clone.commit("Mine"), clone.remote_refs()
    clone.write("docs/a.md")
    commit, push, _ = tools(clone, branch=None, base="dev", protected=["main", "release/*"])
    for attempt in (lambda: commit("Edit"), push):
        with pytest.raises(ToolError, match=why):
            await attempt()
    assert clone.git("rev-parse", "HEAD") == head and clone.remote_refs() == before


async def test_the_remote_is_asked_for_its_default_branch(clone):
    clone.git("switch", "--detach")
    push, _ = await committed(clone, branch="main", protected=())
    before = clone.remote_refs()
    with pytest.raises(ToolError, match="default branch of origin"):
        await push()
    assert clone.remote_refs() == before


@pytest.mark.parametrize(
    "branch", ["Main", "-f", "+x", "a:main", "a b", "", "refs/heads/main", "@{-1}", "HEAD"]
)
def test_a_bad_branch_is_refused_at_once(clone, branch):
    with pytest.raises(UsageError, match="branch"):
        Git(clone.top, branch=branch)


def test_a_folder_outside_any_repository_is_refused(clone):
    assert is_repository(clone.top / "docs") and not is_repository(clone.bare)
    with pytest.raises(UsageError, match="git init"):
        Git(clone.top.parent)


@pytest.mark.parametrize("message", [" \n", "x" * 70_000], ids=["empty", "long"])
async def test_a_bad_message_is_refused(clone, message):
    with pytest.raises(ToolError, match="The message is"):
        await tools(clone)[0](message)


async def test_no_program_in_scope_runs(clone, tmp_path, monkeypatch):
    hooks = [
        "pre-commit",
        "post-commit",
        "pre-push",
        "post-checkout",
        "reference-transaction",
        "post-index-change",
    ]
    for name in (*hooks, "git", "run"):
        script = clone.write(f"docs/bin/{name}", f"#!/bin/sh\necho $0 >> {tmp_path}/ran\n", 0o755)
    clone.write("docs/.gitattributes", "a.md filter=tidy\n")
    clone.write("docs/a.md", "FIRST\n")  # of the same size, so git must read it to see the change
    for key in ("core.fsmonitor", "core.pager", "core.editor", "gpg.program", "filter.tidy.clean"):
        clone.git("config", key, script)
    for key in ("commit.gpgSign", "push.gpgSign", "filter.tidy.required"):
        clone.git("config", key, "true")
    clone.git("config", "core.hooksPath", "docs/bin")
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    commit, push, _ = tools(clone)
    assert "docs/a.md (needs a git filter)" in await commit("Edit")
    await push.reach({})
    assert (await push()).value.startswith("Pushed")
    assert not (tmp_path / "ran").exists()


async def test_settings_or_a_remote_that_the_model_could_write_are_refused(clone):
    push, _ = await committed(clone)
    clone.git("init", "-q", "--bare", "docs/mirror")
    clone.git("remote", "set-url", "origin", "docs/mirror")
    with pytest.raises(ToolError, match="its hooks would run"):
        await push()
    clone.write("docs/gitconfig", "[user]\nname = x\n")
    clone.git("config", "include.path", "../docs/gitconfig")
    with pytest.raises(ToolError, match="which this run may write"):
        await push()


async def test_a_push_sends_the_commit_that_the_gate_saw_and_nothing_else(clone):
    push, _ = await committed(clone)
    clone.git("tag", "-am", "Tag", "v1")
    clone.git("config", "push.followTags", "true")
    clone.git("config", "remote.origin.mirror", "true")
    clone.git("config", "remote.origin.push", "+refs/heads/topic:refs/heads/main")
    before, shown = clone.remote_refs(), clone.git("rev-parse", "HEAD")
    reach = await push.reach({})
    assert reach.destination == str(clone.bare)
    assert reach.subject == f"Push topic at {shown}. Commits: {shown[:12]} Change a. Files: docs/a.md."
    clone.commit("Slipped in")
    await push.invoke({}, None)
    assert clone.remote_refs() == {**before, "topic": shown}
    with pytest.raises(ToolError, match="gate has not been shown"):
        await push.invoke({}, None)


async def test_an_approval_does_not_cover_a_later_commit(clone):
    await committed(clone)
    agent = Agent("a", model=ScriptedModel(call("git_push"), "Done."), use=[Git(clone.top, branch="topic")])
    run = await agent.run("Push.")
    for is_last in (False, True):
        assert run.status == "paused" and "topic" not in clone.remote_refs()
        await runs.decide(run.id, Decision("approve"))
        head = clone.git("rev-parse", "HEAD") if is_last else clone.commit("Slipped in")
        run = await agent.resume(run.id)
    assert run.status == "completed" and clone.remote_refs()["topic"] == head


async def test_a_push_can_be_repeated_and_is_never_forced(clone):
    push, _ = await committed(clone)
    await push()
    before = clone.remote_refs()
    assert "already at" in (await push()).value
    clone.git("commit", "--amend", "-m", "Rewritten")
    with pytest.raises(ToolError, match="never forced"):
        await push()
    assert clone.remote_refs() == before


async def test_a_refusal_by_the_remote_is_passed_on_as_untrusted(clone):
    clone.write(
        clone.bare / "hooks/pre-receive", "#!/bin/sh\necho See https://me:word@ci.test/\nexit 1\n", 0o755
    )
    push, _ = await committed(clone)
    with pytest.raises(ToolError, match=r"hook declined.*See https://ci\.test/"):
        await push()
    assert push.label.trust == "untrusted"


async def test_the_gate_is_shown_no_credentials(clone):
    push, propose = await committed(clone)
    clone.git("remote", "set-url", "origin", f"https://x:{TOKEN}@git.test/acme/site.git?key=1")
    for reach in (await push.reach({}), await propose.reach({"title": "T", "body": ""})):
        assert reach.destination == "https://git.test/acme/site.git" and TOKEN not in reach.subject


@pytest.mark.parametrize(
    "url",
    ["https://github.com/a/b.js", "git@github.com:a/b.js.git", "ssh://git@ssh.github.com:443/a/b.js.git/"],
)
def test_the_project_is_read_from_the_remote(url, monkeypatch):
    monkeypatch.delenv("GH_REPO", raising=False)
    assert str(project_of(Outgoing("topic", "0", url))) == "github.com/a/b.js"


@needs_gh
async def test_a_pull_request_is_opened_once_with_the_text_as_written(clone, github):
    push, propose = await committed(clone, branch="記事/#1&a")
    with pytest.raises(ToolError, match="git_push first"):
        await propose("T", "")
    await push()
    assert "Files: docs/a.md" in (await propose.reach({"title": "T", "body": ""})).subject
    said = await propose("--web 見積", "@README.md\n{owner} $(x)")
    again = await propose("Another", "")
    (pull,) = github.pulls
    assert (pull["title"], pull["body"]) == ("--web 見積", "@README.md\n{owner} $(x)")
    assert (pull["head"], pull["base"]) == ("acme:記事/#1&a", "main")
    assert said == f"Opened {pull['html_url']}" and again.endswith(f"already open: {pull['html_url']}")


@needs_gh
async def test_what_github_refuses_is_explained(clone, github, monkeypatch):
    push, propose = await committed(clone, base="missing")
    await push()
    with pytest.raises(ToolError, match=r"422.*base"):
        await propose("T", "")
    monkeypatch.setenv("GH_TOKEN", "expired")
    with pytest.raises(ToolError, match="Bad credentials"):
        await propose("T", "")


@needs_gh
async def test_a_send_that_times_out_has_an_unknown_outcome_and_is_safe_to_retry(clone, github, monkeypatch):
    push, propose = await committed(clone)
    await push()
    github.stall = True
    run_process = repository.run_process

    def impatient(argv, **options):
        return run_process(argv, **{**options, "timeout": 3 if "--method=POST" in argv else 60})

    monkeypatch.setattr(repository, "run_process", impatient)
    with pytest.raises(TimeoutError):
        await propose("T", "")
    assert not propose.repeatable
    assert "already open" in await propose("T", "") and len(github.pulls) == 1


async def publish(clone, name, **arguments):
    model = ScriptedModel(call(name, **arguments), "Done.")
    agent = Agent("a", model=model, use=[Git(clone.top, branch="topic")])
    run = await agent.resume((await agent.run("Publish.")).id, "approve")
    return run, model.requests[-1].messages[-1].text


def die_in(clone, hook):
    """The remote's side of the next push ends in this hook, without a verdict."""
    script = clone.bare / "hooks" / hook
    script.write_text(
        '#!/bin/sh\n[ "$1" = prepared ] || [ "$1" = preparing ] && exit 0\nrm "$0"\nkill -9 $PPID\n',
        encoding="utf-8",
    )
    script.chmod(0o755)


@pytest.mark.skipif(os.name == "nt", reason="needs a shell")
async def test_a_push_whose_verdict_is_lost_is_found_on_the_remote(clone):
    await committed(clone)
    die_in(clone, "reference-transaction")
    run, said = await publish(clone, "git_push")
    assert run.status == "completed" and said == f"topic on origin is at {clone.remote_refs()['topic'][:12]}."


@pytest.mark.skipif(os.name == "nt", reason="needs a shell")
async def test_a_push_that_never_landed_is_made_again_when_its_time_is_over(clone, monkeypatch):
    monkeypatch.setattr("kajitori.tools.git.capability._TIMEOUT", 3.0)
    await committed(clone)
    die_in(clone, "pre-receive")
    run, said = await publish(clone, "git_push")
    assert run.status == "completed" and said.startswith(f"Pushed {clone.remote_refs()['topic'][:12]}")


@needs_gh
async def test_a_pull_request_behind_a_gateways_error_is_found(clone, github):
    push, _ = await committed(clone)
    await push()
    github.status = 502
    run, said = await publish(clone, "open_pull_request", title="T", body="B")
    assert run.status == "completed" and "is open: " in said
    assert [method for method, _ in github.requests].count("POST") == 1


@needs_gh
@pytest.mark.parametrize(("status", "fate"), [(403, "failed"), (504, "unknown")])
async def test_only_githubs_refusal_is_a_failure(clone, github, status, fate):
    push, propose = await committed(clone)
    await push()
    github.status = status
    with pytest.raises((ToolError, ConnectionError)) as raised:
        await propose("T", "")
    assert fate_of(raised.value) == fate


@needs_gh
async def test_three_calls_in_one_reply_run_in_order(clone, github):
    clone.write("docs/a.md")
    calls = [
        call("git_commit", message="Edit"),
        call("git_push"),
        call("open_pull_request", title="T", body="B"),
    ]
    agent = Agent("a", model=ScriptedModel(calls, "Done."), use=[Git(clone.top, branch="topic")])
    run = await agent.run("Publish.")
    for _ in range(2):
        await runs.decide(run.id, Decision("approve"))
        run = await agent.resume(run.id)
    assert run.status == "completed" and len(github.pulls) == 1
    assert clone.remote_refs()["topic"] == clone.git("rev-parse", "HEAD") != clone.git("rev-parse", "main")
