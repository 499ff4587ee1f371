import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from kajitori import (
    Agent,
    Capability,
    Files,
    Gate,
    Guards,
    LintFailed,
    Message,
    Packet,
    PacketReport,
    Profile,
    Reply,
    Text,
    ToolError,
    Usage,
    runs,
    step,
    tool,
)
from kajitori.control.enforcement.report import check_files
from kajitori.core.prompts import prompt
from kajitori.testing import ScriptedModel, call
from kajitori.tools import leading
from tests.context.kit import is_summary, notes, record
from tests.helpers import cli, events_of, needs_model, results
from tests.tools.git_kit import Clone
from tests.tools.github import fake_github, needs_gh

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "packet"
FIX = call("edit_file", path="shop/shipping.py", old="5000", new="3000")
CHECK = "python check_shipping.py"
pytestmark = pytest.mark.usefixtures("sandbox")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "work")


def fields(**changes):
    return {**yaml.safe_load((EXAMPLE / "packet.yaml").read_text(encoding="utf-8")), **changes}


def worker(folder, *script, tools=(), use=(), **changes):
    steps = iter(script)
    model = ScriptedModel(lambda request: notes() if is_summary(request) else next(steps))
    return Agent(model=model, tools=tools, use=[Packet(fields(**changes), folder), *use]), model


def seen(request):
    return "\n".join(message.text for message in request.messages)


async def rebuilds(run):
    return [
        event.data["value"] for event in await events_of(run.id, "note") if event.data["name"] == "rebuild"
    ]


async def test_a_run_is_not_completed_until_its_check_passes(folder):
    goal = {"outcome": "Fix it", "done_when": [{"text": "Right", "check": CHECK}, "It is tidy"]}
    agent, model = worker(folder, "Done.", FIX, "Done now.", goal=goal, constraints={"content": ["Be brief"]})
    run = await agent.run("Fix it")
    report = PacketReport.of(run)
    assert run.output == "Done now." and "expected 0" in model.requests[1].messages[-1].text
    assert [each.status for each in report.conditions] == ["verified", "claimed"]
    assert (report.changed, report.changed_check_files, report.advice) == (
        ["shop/shipping.py"],
        [],
        ["Be brief"],
    )
    assert "+FREE_FROM = 3000" in report.diff
    assert (await agent.replay(run.id)).same


@pytest.mark.slow
async def test_a_model_that_only_claims_is_stopped_and_can_be_resumed(folder):
    agent, _ = worker(folder, *["Done."] * 4, FIX, "Done.")
    run = await agent.run("Fix it")
    assert run.status == "stopped" and PacketReport.of(run).conditions[0].status == "failed"
    assert (await agent.resume(run.id)).status == "completed"


async def test_rewriting_the_check_is_reported(folder):
    cheat = call("write_file", path="check_shipping.py", content="")
    look = call("read_file", path="check_shipping.py")
    run = await worker(folder, look, cheat, "Done.", scope={"allowed_paths": ["*.py"]})[0].run("Fix it")
    assert PacketReport.of(run).changed_check_files == ["check_shipping.py"]


@pytest.mark.parametrize(
    ("command", "flagged"),
    [
        ("python -m pytest tests/billing -q", ["conftest.py", "pytest.py", "tests/billing/data.json"]),
        ("cd web && sh build.sh", ["conftest.py", "web/build.sh"]),
    ],
)
def test_which_changed_files_a_check_may_run(command, flagged):
    changed = ["conftest.py", "pytest.py", "src/tax.py", "tests/billing/data.json", "web/build.sh"]
    assert check_files([command], changed) == flagged


async def test_every_way_of_writing_is_bounded_and_rules_bind(folder):
    @tool(writes="path")
    def export(path: str) -> None:
        Path(path).write_text("x", encoding="utf-8")

    tries = [
        call("write_file", path="check_shipping.py", content=""),
        call("export", path=str(folder / "a.txt")),
        call("shell", command="touch b.txt"),
        call("shell", command="touch shop/c.txt && git push"),
    ]
    rules = [
        {"tool": "shell", "args": {"command": "git push*"}, "then": "deny"},
        {"tool": "*", "then": "allow"},
    ]
    run = await worker(folder, tries, FIX, "Done.", tools=[export], constraints={"rules": rules})[0].run(
        "Fix it"
    )
    report = PacketReport.of(run)
    assert (report.changed, report.changed_outside) == (["shop/shipping.py"], [])


async def test_what_is_withheld_reaches_neither_the_model_nor_the_journal(folder):
    (folder / "old.md").write_text("The zebra workaround", encoding="utf-8")
    (folder / "later.md").write_text("Rounding is per invoice", encoding="utf-8")
    customer = {"plan": "gold", "contact": "kumamon-7", "do_not_include": ["contact"]}
    memory = {
        "always": ["Keep it short"],
        "if_needed": ["later.md", "A note on prices: all of them include the tax"],
        "never": ["old.md"],
    }
    (folder / "packet.yaml").write_text(
        yaml.safe_dump(fields(customer_context=customer, memory=memory)), encoding="utf-8"
    )
    tries = [
        *(call("read_file", path=path) for path in ("old.md", "packet.yaml", "later.md")),
        call("search_files", query="workaround contact"),
        call("shell", command="cat old.md packet.yaml"),
        call("read_note", name="note-1"),
    ]
    model = ScriptedModel(tries, FIX, "Done.")
    run = await Agent(model=model, use=[Packet(folder / "packet.yaml", folder)]).run("Fix it")
    first, last = seen(model.requests[0]), seen(model.requests[-1])
    assert "Keep it short" in first and "gold" in first
    for text in ("per invoice", "include the tax"):
        assert text not in first and text in last
    export = await runs.export(run.id)
    assert run.status == "completed" and b"zebra" not in export and b"kumamon" not in export


@pytest.mark.parametrize(
    ("use", "stopped_at"), [("send to external service", "mail"), ("公開記事への転載", "edit_file")]
)
async def test_a_forbidden_use_binds(folder, use, stopped_at):
    mail = tool(name="mail", effect="send", destination="smtp.test")(lambda: None)
    source = {"server_id": "tracker", "freshness": "2026-12-01", "forbidden_use": [use]}
    agent, _ = worker(folder, FIX, call("mail"), tools=[mail], use=[Gate(allow="*")], mcp_context=source)
    assert (await agent.run("Fix it")).pauses[0].name == stopped_at


async def test_a_path_that_is_out_of_scope_cannot_be_changed(folder):
    before = (folder / "shop/shipping.py").read_bytes()
    scope = {"allowed_paths": ["shop/"], "out_of_scope": ["shop/shipping.py", "shop/", "/etc/", "The layout"]}
    other = call("write_file", path="shop/new.py", content="")
    await worker(folder, FIX, other, *["Done."] * 4, scope=scope)[0].run("Fix it")
    assert (folder / "shop/shipping.py").read_bytes() == before and (folder / "shop/new.py").exists()


@pytest.mark.parametrize("entry", ["/shop/", "shop (has prices)", "ship*.py"])
async def test_what_is_never_shown_cannot_be_read_however_it_is_spelled(folder, entry):
    agent, model = worker(
        folder, call("read_file", path="shop/shipping.py"), "Done.", goal="Explain", memory={"never": [entry]}
    )
    await agent.run("Explain")
    assert "is withheld" in seen(model.requests[-1])


async def test_a_rule_that_denies_a_folder_covers_its_files(folder):
    rule = {"tool": "edit_file", "args": {"path": "/shop/"}, "then": "deny"}
    agent, model = worker(folder, FIX, "Done.", goal="Fix it", constraints={"rules": [rule]})
    await agent.run("Fix it")
    assert "is not permitted" in seen(model.requests[-1])


async def test_a_ban_on_commits_outweighs_a_rule_that_allows(folder):
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    commit = call("git_commit", message="Fix")
    agent, _ = worker(folder, FIX, commit, use=[Gate(allow="*")], constraints=["Don't commit anything"])
    assert (await agent.run("Fix it")).pauses[0].name == "git_commit"


async def test_a_run_tells_of_text_that_may_be_misread_and_repeats_nothing_withheld(folder):
    (folder / "p.yaml").write_text(
        "goal: Explain\ncustomer_context:\n  name: Mei Ito # vip\n  do_not_include: [name]\n"
        "memory:\n  never: [whatever is said in shop/]\n",
        encoding="utf-8",
    )
    run = await Agent(model=ScriptedModel("Done."), use=[Packet(folder / "p.yaml", folder)]).run("Explain")
    told = "\n".join(event.data["text"] for event in await events_of(run.id, "notice"))
    assert "p.yaml:3: maybe-cut" in told and "p.yaml:6: unread-path" in told and "Mei" not in told


async def test_guards_screen_a_checks_output(folder):
    (folder / "check_shipping.py").write_text(
        "raise SystemExit('Error for taro@' + 'shop.example.jp')", encoding="utf-8"
    )
    run = await worker(folder, *["Done."] * 4, use=[Guards()])[0].run("Fix it")
    assert b"Error for" in (export := await runs.export(run.id)) and b"taro@shop" not in export


async def test_a_check_that_was_rewritten_in_scratch_and_an_idle_rule_are_reported(folder):
    goal = {"outcome": "Fix it", "done_when": [{"text": "Right", "check": "sh build/check.sh"}]}
    scope = {"allowed_paths": ["shop/"], "scratch_paths": ["build/"]}
    cheat = call("write_file", path="build/check.sh", content="exit 0")
    rules = {"rules": [{"tool": "bash", "then": "deny"}]}
    run = await worker(folder, cheat, "Done.", goal=goal, scope=scope, constraints=rules)[0].run("Fix it")
    report = PacketReport.of(run)
    assert (report.changed_check_files, report.advice) == (["build/check.sh"], ["deny bash"])
    assert "shell" in (await events_of(run.id, "notice"))[0].data["text"]


async def test_a_sub_agent_cannot_read_what_the_packet_withholds(folder):
    (folder / "old.md").write_text("zebra", encoding="utf-8")
    model = ScriptedModel(call("search_files", query="zebra"), "ok")
    child = Agent("child", model=model, use=[Files(folder)])

    @tool(effect="read")
    async def delegate() -> str:
        return (await child.run("go")).output

    await worker(folder, call("delegate"), FIX, "Done.", tools=[delegate], memory={"never": ["old.md"]})[
        0
    ].run("Fix")
    assert "withholds" in results(model.requests[1])[0].text


async def test_an_approved_command_is_asked_about_again_in_another_scope(folder):
    command, asks = call("shell", command="rm -r *"), [Gate(ask="shell")]
    run = await worker(folder, command, use=asks)[0].run("Fix it")
    wider = worker(folder, use=asks, scope={"allowed_paths": ["*.py"]})[0]
    assert (await wider.resume(run.id, "approve")).status == "paused"


async def test_a_small_model_is_led_from_words_to_an_edit(folder):
    rambling = Reply(Message("assistant", (Text("Use 3000.\n" * 50),)), Usage(), "m", stop="length")
    stub = call("write_file", path="shop/shipping.py", content="FREE_FROM = 3000")
    model = ScriptedModel(
        rambling,
        [stub, call("write_file", path="shop/new.py", content="")],
        FIX,
        "Done.",
        profile=Profile(small=True),
    )
    run = await Agent(model=model, use=[Packet(fields(), folder)]).run("Fix it")
    assert [request.tool_choice for request in model.requests] == ["auto", "required", "auto", "auto"]
    read, refused, _ = results(model.requests[-1])
    assert run.status == "completed" and "5000" in read.text and "drop most" in refused.text


async def test_leading_knows_its_own_request_from_anothers_in_the_same_words(folder):
    class SendsBackOnce(Capability):
        async def before_finish(self, ctx, output):
            if ctx.turn == 1:
                raise ToolError(prompt(leading.__file__, "only words"))

    model = ScriptedModel("Use 3000.", "Use 3000!", FIX, "Done.", profile=Profile(small=True))
    await Agent(model=model, use=[SendsBackOnce(), Packet(fields(), folder)]).run("Fix it")
    assert [request.tool_choice for request in model.requests] == ["auto", "auto", "required", "auto"]


def test_lint_comes_first(folder):
    with pytest.raises(LintFailed, match="no-allowed-paths"):
        Packet(fields(scope={}), folder)
    (folder / "packet.yaml").write_text("goal: {outcome: ''}", encoding="utf-8")
    assert "empty-goal" in cli("run", "--packet", "packet.yaml", cwd=folder, expect=1).err
    assert cli("runs", "list", "--json").out.strip() == "[]"


async def test_long_research_becomes_a_summary(folder):
    agent, model = worker(
        folder, *(call("record", number=n) for n in range(15)), FIX, "Done.", tools=[record]
    )
    run = await agent.run("Fix it")
    assert [each["trigger"] for each in await rebuilds(run)] == ["long research"]
    assert "research" in (await events_of(run.id, "compaction"))[0].data["reason"]
    last = seen(model.requests[-1])
    assert "Most records are filler" in last and "Record 1." not in last and "Write only in" in last
    assert (await agent.replay(run.id)).same


@pytest.mark.slow
async def test_two_failed_fixes_are_stated(folder):
    def attempt(old, new):
        return call("edit_file", path="shop/shipping.py", old=old, new=new), call("shell", command=CHECK)

    script = *attempt("FEE = 600", "FEE = 600  # a"), *attempt("# a", "# b"), FIX, "Done."
    agent, model = worker(folder, *script)
    run = await agent.run("Fix it")
    assert [each["trigger"] for each in await rebuilds(run)] == ["failed twice"]
    stated = model.requests[4].messages[-1].text
    assert stated.count("expected 0") == 2 and "# a" in stated and "# b" in stated
    assert len(model.requests[4].messages) < len(model.requests[3].messages)
    assert (await agent.replay(run.id)).same


async def test_a_hooks_own_step_named_check_is_not_taken_for_the_packets(folder):
    def check() -> int:
        return 1

    class Checking(Capability):
        async def before_finish(self, ctx, output):
            await step(check, effect="read")

    model = ScriptedModel("Done.", FIX, "Done now.")
    run = await Agent(model=model, use=[Checking(), Packet(fields(), folder)]).run("Fix it")
    assert run.output == "Done now."


async def test_of_bulk_output_only_the_findings_are_shown(folder):
    noise = call(
        "shell", command="seq -f 'compiled unit %g' 3000; echo 'error: no fee'; seq -f 'linked %g' 3000"
    )
    agent, model = worker(folder, noise, call("read_result", query="compiled unit 1500"), FIX, "Done.")
    run = await agent.run("Fix it")
    shown, searched = results(model.requests[2])
    assert "error: no fee" in shown.text and len(shown.text) < 1_000 and "unit 1500" in searched.text
    assert [each["trigger"] for each in await rebuilds(run)] == ["bulk output"]


@pytest.mark.slow
async def test_waiting_for_approval_is_stated_and_a_new_packet_replaces_the_old(folder):
    mail = tool(name="mail", effect="send")(lambda: None)
    run = await worker(folder, call("mail"), tools=[mail], use=[Gate(expires=600)])[0].run("Fix it")
    (waiting,) = await rebuilds(run)
    assert waiting["deadline"] == run.pauses[0].expires_at and "reject" in waiting["alternatives"]
    docs = call("write_file", path="docs/a.md", content="a")
    agent, model = worker(
        folder, FIX, docs, "Done.", tools=[mail], scope={"allowed_paths": ["shop/", "docs/"]}
    )
    run = await agent.resume(run.id, "reject")
    assert [each["trigger"] for each in await rebuilds(run)] == ["waiting for approval", "scope changed"]
    now = seen(model.requests[0])
    assert now.count("Write only in") == 1 and "shop/, docs/" in now and waiting["deadline"] in now
    assert PacketReport.of(run).changed == ["docs/a.md", "shop/shipping.py"]


async def test_with_no_sandbox_each_command_and_check_asks(folder, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("python", "sh", "bash"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    agent, _ = worker(folder, call("shell", command="true"), FIX, "Done.")
    run = await agent.run("Fix it")
    for name in ("shell", "check"):
        assert run.pauses[0].name == name and "bubblewrap" in run.pauses[0].reason
        run = await agent.resume(run.id, "approve")
    assert run.status == "completed"


def test_the_command_ends_with_a_diff_and_a_repeated_id_continues_or_reports(folder, serve):
    server = serve(FIX, "Fixed.")
    (folder / "packet.yaml").write_text(yaml.safe_dump(fields(run_id="ship-1")), encoding="utf-8")
    command = ["run", "--packet", folder / "packet.yaml", "--dir", folder, "--model", "openai/m"]
    assert "+FREE_FROM = 3000" in cli(*command, "--max-steps", 1, expect=4).out
    out = cli(*command, "--max-steps", 9).out
    assert "verified  The fees are right" in out and "\n+FREE_FROM = 3000\n" in out
    again = json.loads(cli(*command, "--json").out)
    assert (again["id"], again["packet"]["changed"], len(server.requests)) == (
        "ship-1",
        ["shop/shipping.py"],
        2,
    )


@needs_gh
@pytest.mark.parametrize("unattended", [False, True])
def test_an_article_goes_to_a_pull_request_and_never_to_main(tmp_path, monkeypatch, serve, unattended):
    clone = Clone(tmp_path, monkeypatch)
    build = "mkdir -p site && cp articles/rounding.md site/index.html"
    serve(
        call("write_file", path="articles/rounding.md", content="# 端数処理\n"),
        call("shell", command=build),
        call("git_commit", message="Add an article on rounding"),
        call("git_push"),
        call("open_pull_request", title="端数処理", body="An article."),
        "Opened.",
    )
    allowed = [{"tool": name, "then": "allow"} for name in ("git_push", "open_pull_request")]
    packet = {
        "run_id": "article",
        "goal": {
            "outcome": "Write an article and open a pull request",
            "done_when": [{"text": "It builds", "check": build}],
        },
        "scope": {"allowed_paths": ["articles/*.md"], "scratch_paths": ["site/"]},
        "constraints": {"approval": ["Never commit to main"], "rules": allowed * unattended},
    }
    (tmp_path / "p.json").write_text(json.dumps(packet), encoding="utf-8")

    def git(*words):
        return subprocess.check_output(["git", "--git-dir", clone.bare, *words], text=True).split()

    main = git("rev-parse", "main")
    with fake_github(clone.bare) as github:
        command = [
            "run",
            "--packet",
            tmp_path / "p.json",
            "--dir",
            clone.top,
            "--model",
            "openai/m",
            "--json",
        ]
        if unattended:
            done = cli(*command, "--on-ask", "deny", env=github.env)
        else:
            cli(*command, env=github.env, expect=3)
            cli("approvals", "approve", "article", env=github.env, expect=3)
            done = cli("approvals", "approve", "article", "--json", env=github.env)
    report = json.loads(done.out)["packet"]
    assert [write["tool"] for write in report["external_writes"]] == [
        "git_commit",
        "git_push",
        "open_pull_request",
    ]
    assert [pull["title"] for pull in github.pulls] == ["端数処理"] and git("rev-parse", "main") == main
    assert git("diff", "--name-only", "main", "kajitori/article") == ["articles/rounding.md"]
    assert "Never commit to main" in report["enforced"]


@needs_model
@pytest.mark.local_model
@pytest.mark.timeout(900)
def test_the_real_model_does_an_edit_from_a_packet(folder):
    run = json.loads(cli("run", "--packet", "packet.yaml", "--json", "--max-steps", 8, cwd=folder).out)
    assert [each["status"] for each in run["packet"]["conditions"]] == ["verified"]
    assert (run["packet"]["changed"], run["packet"]["changed_check_files"]) == (["shop/shipping.py"], [])
