"""Every command and flag."""

import argparse

from kajitori import __version__
from kajitori.cli.audit_flags import add_audit
from kajitori.cli.db_flags import add_db
from kajitori.cli.digest_flags import add_digest
from kajitori.cli.evals_flags import add_eval
from kajitori.cli.flags import (
    EXIT_CODES,
    Commands,
    Parser,
    add_code,
    add_command,
    add_starting,
    add_working,
    count,
)
from kajitori.cli.knowledge_flags import add_knowledge
from kajitori.cli.logs_flags import add_logs
from kajitori.cli.mail_flags import add_mail
from kajitori.cli.mcp_flags import add_mcp
from kajitori.cli.memory_flags import add_memory
from kajitori.cli.research_flags import add_research
from kajitori.cli.schedule_flags import add_schedule
from kajitori.cli.serve_flags import add_serve
from kajitori.cli.services_flags import add_services
from kajitori.cli.slack_flags import add_slack
from kajitori.cli.studio_flags import add_studio
from kajitori.cli.worker_flags import add_worker

_STATUSES = ("queued", "running", "paused", "stopped", "failed", "completed", "cancelled")


def parse(argv: list[str] | None) -> argparse.Namespace:
    return build().parse_args(argv)


def build() -> Parser:
    root = Parser(prog="kajitori", description="Run agents that survive a crash.", epilog=EXIT_CODES)
    root.add_argument("--version", action="version", version=f"kajitori {__version__}")
    commands = root.add_subparsers(metavar="COMMAND", required=True)

    run = add_command(commands, "run", "working:run", "do one task and print the answer")
    run.add_argument("input", nargs="?", help="the task; piped stdin is added to it")
    run.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated"
    )
    run.add_argument("--id", help="the run's id; the same id again continues or reports that run")
    run.add_argument("--handoff", metavar="FILE", help="start from a document of `runs handoff`")
    run.add_argument(
        "--packet", metavar="FILE", help="do what a packet says, with the tools that act, in --dir"
    )
    run.add_argument("--detach", action="store_true", help="leave it to the workers, print its id and exit")
    add_starting(run)

    add_starting(add_command(commands, "chat", "chat:chat", "talk to an agent"))
    for add in (add_research, add_audit, add_mail, add_digest, add_logs, add_slack, add_schedule):
        add(commands)
    _runs(commands.add_parser("runs", help="inspect and steer past and live runs"))

    _approvals(commands.add_parser("approvals", help="answer the runs that wait for a person"))
    audit = add_command(
        commands, "audit-log", "audit_log:audit_log", "print who did what and why, as sealed JSON Lines"
    )
    audit.add_argument("run", nargs="?", metavar="ID", help="one run and its sub-agents (default: all)")
    audit.add_argument("--user", help="only this user's runs")
    audit.add_argument("--since", metavar="DATE", help="only from this date on")
    audit.add_argument("--verify", metavar="FILE", help="check a log that was printed earlier")
    _packets(commands)
    add_serve(commands)
    add_studio(commands)
    add_worker(commands)
    add_services(commands)
    add_db(commands)
    add_eval(commands)
    add_mcp(commands)
    add_memory(commands)
    add_knowledge(commands)
    _guards(commands.add_parser("guard", help="try the guards on some text"))

    doctor = add_command(commands, "doctor", "doctor:doctor", "check this machine and the settings")
    doctor.add_argument("--model", help="the model to check the settings of")
    init = add_command(commands, "init", "scaffold:init", "make a project with an agent and a test")
    init.add_argument("folder", nargs="?", default=".", help="where (default: here)")
    return root


def _approvals(approvals: Parser) -> None:
    commands = approvals.add_subparsers(metavar="COMMAND", required=True)
    listing = add_command(commands, "list", "approvals:list_", "list what waits, oldest first")
    listing.add_argument("--user", help="only this user's")
    approve = add_command(commands, "approve", "approvals:approve", "let a call run, and resume its run")
    approve.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="change an argument; may be repeated"
    )
    for command in (
        approve,
        add_command(commands, "reject", "approvals:reject", "refuse a call, and resume its run"),
    ):
        command.add_argument(
            "approval", metavar="ID", help="the approval's id, or its run's if that has only one"
        )
        command.add_argument("--reason", default="", help="why; the model is told that of a rejection")
        command.add_argument("--by", default="", metavar="NAME", help="who decides (default: your login)")
        command.add_argument("--no-resume", action="store_true", help="only record the answer")


def _packets(commands: "Commands[Parser]") -> None:
    lint = add_command(commands, "lint", "packets:lint", "check packets before they are run")
    lint.add_argument("files", nargs="+", metavar="FILE", help="packets, in YAML or JSON")
    lint.add_argument("--config", metavar="FILE", help="a file with a context_lint block")

    packet = commands.add_parser("packet", help="write the packet that a run is given")
    inner = packet.add_subparsers(metavar="COMMAND", required=True)
    init = add_command(inner, "init", "packets:init", "start a packet, with the git state filled in")
    init.add_argument("file", nargs="?", metavar="FILE", help="where (default: stdout)")
    init.add_argument("--goal", help="the outcome")
    init.add_argument("--dir", default=".", metavar="FOLDER", help="the working folder (default: here)")
    evidence = add_command(inner, "evidence", "packets:evidence", "turn a raw log into an evidence entry")
    evidence.add_argument("log", metavar="LOG", help="a file, or - for stdin")
    evidence.add_argument("--source", help="what to call it (default: the file's name)")
    show = add_command(inner, "show", "packets:show", "print a packet as the model is given it")
    show.add_argument("file", metavar="FILE", help="the packet")
    show.add_argument("--dir", default=".", metavar="FOLDER", help="the working folder (default: here)")


def _guards(guard: Parser) -> None:
    commands = guard.add_subparsers(metavar="COMMAND", required=True)
    test = add_command(commands, "test", "guards:test", "show each guard's verdict on a text")
    test.add_argument("text", nargs="?", help="the text (default: stdin)")
    test.add_argument("--file", metavar="FILE", help="read the text from a file")
    test.add_argument(
        "--stage", choices=("input", "result", "output"), default="input", help="where it is met"
    )
    test.add_argument(
        "--agent", metavar="FILE.py:NAME", help="use this agent's guards, not the built-in ones"
    )
    test.add_argument("--model", help="a model for names and doubtful cases (default: rules alone)")


def _runs(runs: Parser) -> None:
    commands = runs.add_subparsers(metavar="COMMAND", required=True)

    def on_a_run(name: str, handler: str, summary: str) -> Parser:
        command = add_command(commands, name, handler, summary)
        command.add_argument("run", metavar="ID", help="a run's id, or enough of its start")
        return command

    listing = add_command(commands, "list", "records:list_runs", "list runs, newest first")
    listing.add_argument("--limit", type=count, default=20, metavar="N", help="how many (default: 20)")
    listing.add_argument("--status", choices=_STATUSES, help="only those with this status")
    listing.add_argument("--user", help="only this user's")
    listing.add_argument("--thread", help="only this thread's")

    show = on_a_run("show", "records:show", "show a run, the tree of its steps and its events")
    show.add_argument(
        "--request", type=count, metavar="N", help="print the exact body of model call N, from 1"
    )

    explain = on_a_run("explain", "explain:explain", "show what each model call was sent, left out and cost")
    explain.add_argument("--call", type=count, metavar="N", help="list every part of model call N")
    handoff = on_a_run("handoff", "working:handoff", "write a document from which a fresh run can go on")
    handoff.add_argument("--model", action="append", help="who writes it (default: the run's model)")
    handoff.add_argument("--end", action="store_true", help="also cancel the run, so that it is not resumed")

    resume = on_a_run("resume", "working:resume", "go on after a crash, a pause, a failure or a limit")
    choices = ("approve", "reject", "wake", "happened", "retry", "failed", "same")
    resume.add_argument("decision", nargs="?", choices=choices, help="the answer to its pause")
    resume.add_argument("--answer", metavar="TEXT", help="the answer to its question, as text or JSON")
    resume.add_argument("--pause", metavar="ID", help="which pause, if it has several")
    resume.add_argument("--note", default="", help="a reason, which the model is told")
    resume.add_argument("--result", metavar="JSON", help="what a step that happened returned")
    add_working(resume)

    follow = on_a_run("follow", "submitting:follow", "show a run's progress until it ends or pauses")
    follow.add_argument("-q", "--quiet", action="store_true", help="show only the result")
    on_a_run("cancel", "records:cancel", "end a run for good, in whichever process it is")
    on_a_run("send", "records:send", "say something to a run").add_argument("text", help="what to say")

    undo = on_a_run("undo", "undo:undo", "take back what a run changed in its workspace")
    undo.add_argument(
        "--path", action="append", default=[], help="only this, from the workspace's folder; may be repeated"
    )
    undo.add_argument("-n", "--dry-run", action="store_true", help="only show what would change")
    undo.add_argument(
        "--force", action="store_true", help="also where somebody else has changed a file since"
    )
    undo.add_argument("--redo", action="store_true", help="take back the undo")

    add_code(on_a_run("replay", "working:replay", "run the code again on the recorded results"))

    check = add_command(
        commands, "check", "checking:check", "see whether new code can resume the unfinished runs"
    )
    check.add_argument(
        "--agent",
        action="append",
        required=True,
        metavar="FILE",
        help="a file or module, or FILE:NAME; may be repeated",
    )

    fork = on_a_run("fork", "working:fork", "branch a run at an event, and run the branch")
    fork.add_argument(
        "--at", type=count, metavar="SEQ", help="the last event kept (default: before the last call)"
    )
    fork.add_argument("--no-run", action="store_true", help="leave the fork queued")
    fork.add_argument(
        "--repeat-effects", action="store_true", help="let it do again the effects after that event"
    )
    add_working(fork)

    export = on_a_run("export", "records:export", "write a run as JSON Lines")
    export.add_argument("-o", "--output", metavar="FILE", help="where (default: stdout)")
    trace = on_a_run("trace", "tracing:trace", "send a past run to the OTLP receiver")
    trace.add_argument("--content", action="store_true", help="with its messages, arguments and results")
    importing = add_command(commands, "import", "records:import_", "add an exported run to this journal")
    importing.add_argument("file", metavar="FILE", help="an export, or - for stdin")
    delete = on_a_run("delete", "records:delete", "erase a run's text for good")
    delete.add_argument("--forks", action="store_true", help="and its forks, which share that text")
