"""`kajitori digest` makes, archives and delivers a news digest."""

from __future__ import annotations

import argparse
import json
import shlex
import unicodedata
from argparse import Namespace
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kajitori.apps import digest as app
from kajitori.core.errors import UsageError
from kajitori.core.model import Listener
from kajitori.language import Language, Words, system_language
from kajitori.terminal import wording
from kajitori.terminal.console import ReportOutput, say, show, show_json, show_table, write_new
from kajitori.terminal.flags import (
    Parser,
    add_command,
    add_language,
    add_report,
    add_running,
    count,
    set_handler,
)
from kajitori.terminal.progress import Progress, outcome

if TYPE_CHECKING:
    from kajitori.apps.digest import Config, Digest, Outcome
    from kajitori.evals.results import Result


DEFAULT_CONFIG = "digest.yaml"
_FORMATS = ("text", "markdown", "html", "json")


def configure(parser: Parser) -> None:
    set_handler(parser, run)
    inner = parser.add_subparsers(metavar="COMMAND", help="(default: run)")

    init_parser = add_command(inner, "init", init, "write a config to start from")
    init_parser.add_argument("file", nargs="?", metavar="FILE", help="the same as --config")
    add_language(init_parser)

    fetch_parser = add_command(inner, "fetch", fetch, "list what one source gives")
    fetch_parser.add_argument(
        "source", metavar="URL|FILE", help="a feed, a page, an OPML file, or hackernews"
    )
    fetch_parser.add_argument(
        "--timezone",
        default="Asia/Tokyo",
        metavar="ZONE",
        help="of dates that name none (default: Asia/Tokyo)",
    )

    run_parser = add_command(inner, "run", run, "collect the current slot's digest and deliver it, once")
    collect_parser = add_command(inner, "collect", collect, "make and archive a digest, and deliver nothing")
    for command in (parser, run_parser, collect_parser):
        command.add_argument(
            "--slot",
            metavar="TIME",
            help="now, or such as 2026-01-02T06:30 (default: the latest of its times)",
        )
        add_language(command, "the config's")
        add_report(command, *_FORMATS)
        add_running(command)
    for command in (parser, run_parser):
        command.add_argument(
            "--watch", action="store_true", help="stay, and run at each of the config's times"
        )

    send_parser = add_command(inner, "send", send, "deliver an archived digest, with no model call")
    send_parser.add_argument("--again", action="store_true", help="also where it has gone, or may have")
    send_parser.add_argument(
        "--to", metavar="DESTINATION", help="only this one, or this kind: file, mail or slack"
    )
    show_parser = add_command(inner, "show", show_, "print an archived digest, or all its record as JSON")
    add_report(show_parser, *_FORMATS)
    for command in (send_parser, show_parser):
        command.add_argument("id", nargs="?", metavar="ID", help="(default: the latest)")

    listing = add_command(inner, "list", list_, "list the archive, newest first")
    listing.add_argument("--limit", type=count, default=20, metavar="N", help="(default: 20)")

    for command in (parser, init_parser, run_parser, collect_parser, send_parser, show_parser, listing):
        command.add_argument(
            "-c", "--config", default=DEFAULT_CONFIG, metavar="FILE", help=f"(default: {DEFAULT_CONFIG})"
        )
    _keep_earlier_flags(parser, *inner.choices.values())


def _keep_earlier_flags(outer: Parser, *commands: Parser) -> None:
    """Keeps a subcommand's defaults from replacing the flags before it, as in `digest --config FILE send`."""
    actions = (parser._actions for parser in (outer, *commands))  # noqa: SLF001 (argparse has no public list)
    shared, *inner = ({each.dest: each for each in listed} for listed in actions)
    for action in (action for actions in inner for action in actions.values()):
        if action.dest in shared:
            action.default = argparse.SUPPRESS


def init(arguments: Namespace) -> int:
    language: Language = arguments.lang or system_language()
    path = Path(arguments.file or arguments.config).expanduser()
    write_new(str(path), Path(__file__).with_name(f"starter.{language}.yaml").read_bytes())
    if arguments.json:
        show_json({"path": str(path.absolute())})
    else:
        _advise(Words(__file__, language)("written", path=path), str(path))
    return 0


async def fetch(arguments: Namespace) -> int:

    items = await app.read_source(arguments.source, timezone=arguments.timezone)
    if arguments.json:
        show_json([item.model_dump(mode="json") for item in items])
        return 0
    for item in items:
        show(f"{f'{item.date:%Y-%m-%d %H:%M}Z' if item.date else '-':17}  {item.title}\n{'':19}{item.url}")
    if not items:
        say("It has no items with a link.")
    return 0


async def run(arguments: Namespace) -> int:
    config, report = _config(arguments), ReportOutput(arguments)
    if not arguments.watch:
        return await _make(arguments, config, _slot(arguments.slot, config), report, send=True)
    if arguments.slot:
        raise UsageError("--watch takes its slots from the config's times. Leave --slot out.")
    return await _watch(arguments, config, report)


async def collect(arguments: Namespace) -> int:
    config = _config(arguments)
    return await _make(arguments, config, _slot(arguments.slot, config), ReportOutput(arguments), send=False)


async def send(arguments: Namespace) -> int:
    from kajitori.apps.digest.delivery import TERMINAL

    result = await app.send_digest(_config(arguments), arguments.id, again=arguments.again, to=arguments.to)
    if arguments.json:
        show_json({"id": result.digest.id, **result.model_dump(mode="json")})
    elif any(each.is_new and each.destination == TERMINAL for each in result.deliveries):
        show(result.digest.to_text(), end="")
    return _tell_deliveries(result, arguments.config, quiet=False)


def show_(arguments: Namespace) -> int:

    report, record = ReportOutput(arguments), app.Archive(str(_config(arguments).archive)).get(arguments.id)
    report.write(
        record.model_dump_json(indent=2) if report.format == "json" else _text(record.digest, report)
    )
    return 0


def list_(arguments: Namespace) -> int:

    archive = app.Archive(str(_config(arguments).archive))
    listed: list[dict[str, Any]] = []
    rows = [["ID", "SLOT", "PICKS", "COST", "DELIVERIES"]]
    for id in archive.ids()[::-1][: arguments.limit]:
        record, deliveries = archive.get(id), archive.deliveries(id)
        slot, picks, usage = record.digest.slot, len(record.digest.picks), asdict(record.usage)
        tries = [each.model_dump(mode="json", exclude={"is_new"}) for each in deliveries]
        listed.append(
            {"id": id, "slot": slot.isoformat(), "picks": picks, "usage": usage, "deliveries": tries}
        )
        states = ", ".join(f"{each.destination} {each.status}" for each in deliveries) or "-"
        rows.append([id, f"{slot:%Y-%m-%d %H:%M}", str(picks), wording.cost(record.usage.usd), states])
    if arguments.json:
        show_json(listed)
    else:
        show_table(rows) if listed else say(f"There is no digest in {archive.location} yet.")
    return 0


async def _make(
    arguments: Namespace, config: Config, slot: datetime | None, report: ReportOutput, *, send: bool
) -> int:
    from kajitori.terminal.running import options_of

    progress = Progress(quiet=arguments.quiet, as_json=True)  # the model's words are not the result
    options: dict[str, Any] = dict(options_of(arguments, progress))
    done = await outcome(progress, app.run_digest(config, slot=slot, send=send, **options))
    progress.clear()
    if report.format == "json":
        report.write(json.dumps(done.to_data(), ensure_ascii=False))
    if done.status != "completed":
        return progress.account(done)
    result: Outcome = done.output
    if progress.run_id is None:  # another process did the work, and has shown it
        found = [each.model_copy(update={"is_new": False}) for each in result.deliveries]
        result = app.Outcome(digest=result.digest, is_new=False, deliveries=found)
    words = Words(__file__, result.digest.language)
    is_news = result.is_new or any(each.is_new for each in result.deliveries)
    if report.format != "json" and (is_news or report.path or not send):
        report.write(_text(result.digest, report))
    for source in result.digest.failures if result.is_new else ():
        say(words("source_failed", name=source.name, error=source.error))
    progress.account(done)
    if send:
        return _tell_deliveries(result, arguments.config, quiet=arguments.quiet)
    if result.digest.picks and not arguments.quiet:
        _advise(words("collected", id=result.digest.id), arguments.config)
    return 0


async def _watch(arguments: Namespace, config: Config, report: ReportOutput) -> int:
    """Makes each slot's digest until it is stopped, reading the config anew. Only a change of times needs a restart."""
    from kajitori.terminal.running import until_stopped

    schedule = config.schedule

    def announce() -> None:
        say(Words(__file__, config.writes_in)("waiting", time=schedule.next().isoformat(" ", "minutes")))

    async def job(slot: datetime) -> None:
        try:
            await _make(arguments, _config(arguments), slot, report, send=True)
        finally:
            announce()

    announce()
    return await until_stopped(schedule.serve(f"digest {config.archive}", job))


def _tell_deliveries(result: Outcome, config: str, *, quiet: bool) -> int:
    from kajitori.apps.digest.delivery import TERMINAL

    words, made = Words(__file__, result.digest.language), [each for each in result.deliveries if each.is_new]
    for each in made:
        if each.status == "sent" and each.destination != TERMINAL and not quiet:
            say(words("sent", destination=each.destination))
    if not (result.is_new or made or result.problems or quiet):
        _advise(words("already", id=result.digest.id), config)
    for line in result.problems:
        _advise(line, config)
    return 1 if result.problems else 0


def _advise(line: str, config: str) -> None:
    """Says advice with the config named in its commands, which would otherwise send another config's digest."""
    flag = "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(config)}"
    say(line.replace("kajitori digest", f"kajitori digest{flag}"))


def _config(arguments: Namespace) -> Config:

    if not Path(arguments.config).expanduser().exists():
        raise UsageError(f"There is no {arguments.config}. Write one with: kajitori digest init")
    config = app.Config.read(arguments.config)
    return config.model_copy(update={"language": arguments.lang}) if arguments.lang else config


def _slot(text: str | None, config: Config) -> datetime | None:
    if text is None:
        return None
    text = unicodedata.normalize("NFKC", text).strip().upper()
    try:
        slot = datetime.now(UTC) if text == "NOW" else datetime.fromisoformat(text)
        if not 2000 <= slot.year < 3000:
            raise ValueError(text)
    except ValueError:
        raise UsageError(f"--slot is `now` or a time such as 2026-01-02T06:30; got {text!r:.60}.") from None
    return slot if slot.tzinfo else slot.replace(tzinfo=config.zone)


def _text(digest: Digest, report: ReportOutput) -> str:
    return {"text": digest.to_text, "markdown": digest.to_markdown, "html": digest.to_html}[report.format]()


async def suite(arguments: Namespace, listener: Listener) -> Result:
    """Runs `kajitori eval --suite digest`."""
    from kajitori.apps.digest.suite import digest_suite

    archive = _archive(arguments.archive or DEFAULT_CONFIG)
    return await digest_suite(archive, labels=arguments.labels, judge=arguments.judge, listener=listener)


def _archive(given: str) -> str:
    """Returns the archive's location. A digest's configuration stands for its archive."""

    if "://" in given:
        return given
    if not (path := Path(given).expanduser()).exists():
        raise UsageError(f"There is no {given}. Name a digest's YAML file, or its archive, with --archive.")
    return str(path if path.is_dir() else app.Config.read(given).archive)
