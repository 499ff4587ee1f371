"""`kajitori digest` and its subcommands."""

from __future__ import annotations

import json
import shlex
import unicodedata
from argparse import Namespace
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kajitori.apps import digest as app
from kajitori.apps.digest import Archive, Config, Digest, Outcome, read_source, run_digest, send_digest
from kajitori.apps.digest.delivery import TERMINAL
from kajitori.apps.language import Language, Words, system_language
from kajitori.cli import wording
from kajitori.cli.digest_flags import DEFAULT_CONFIG
from kajitori.cli.progress import Progress, outcome
from kajitori.cli.reports import Report
from kajitori.cli.stopping import until_stopped
from kajitori.cli.terminal import say, show, show_json, show_table, write_new
from kajitori.cli.working import options_of
from kajitori.core.errors import UsageError


def init(arguments: Namespace) -> int:
    language: Language = arguments.lang or system_language()
    path = Path(arguments.file or arguments.config).expanduser()
    write_new(str(path), Path(app.__file__).with_name(f"starter.{language}.yaml").read_bytes())
    if arguments.json:
        show_json({"path": str(path.absolute())})
    else:
        _advise(_words(language)("written", path=path), str(path))
    return 0


async def fetch(arguments: Namespace) -> int:
    items = await read_source(arguments.source, timezone=arguments.timezone)
    if arguments.json:
        show_json([item.model_dump(mode="json") for item in items])
        return 0
    for item in items:
        show(f"{f'{item.date:%Y-%m-%d %H:%M}Z' if item.date else '-':17}  {item.title}\n{'':19}{item.url}")
    if not items:
        say("It has no items with a link.")
    return 0


async def run(arguments: Namespace) -> int:
    config, report = _config(arguments), Report(arguments)
    if not arguments.watch:
        return await _make(arguments, config, _slot(arguments.slot, config), report, send=True)
    if arguments.slot:
        raise UsageError("--watch takes its slots from the config's times. Leave --slot out.")
    return await _watch(arguments, config, report)


async def collect(arguments: Namespace) -> int:
    config = _config(arguments)
    return await _make(arguments, config, _slot(arguments.slot, config), Report(arguments), send=False)


async def send(arguments: Namespace) -> int:
    result = await send_digest(_config(arguments), arguments.id, again=arguments.again, to=arguments.to)
    if arguments.json:
        show_json({"id": result.digest.id, **result.model_dump(mode="json")})
    elif any(each.is_new and each.destination == TERMINAL for each in result.deliveries):
        show(result.digest.to_text(), end="")
    return _tell_deliveries(result, arguments.config, quiet=False)


def show_(arguments: Namespace) -> int:
    report, record = Report(arguments), Archive(str(_config(arguments).archive)).get(arguments.id)
    report.write(
        record.model_dump_json(indent=2) if report.format == "json" else _text(record.digest, report)
    )
    return 0


def list_(arguments: Namespace) -> int:
    archive = Archive(str(_config(arguments).archive))
    listed: list[dict[str, Any]] = []
    rows = [["ID", "SLOT", "PICKS", "COST", "DELIVERIES"]]
    for id in archive.ids()[::-1][: arguments.limit]:
        record, deliveries = archive.get(id), archive.deliveries(id)
        slot, picks = record.digest.slot, len(record.digest.picks)
        tries = [each.model_dump(mode="json", exclude={"is_new"}) for each in deliveries]
        listed.append(
            {
                "id": id,
                "slot": slot.isoformat(),
                "picks": picks,
                "usage": asdict(record.usage),
                "deliveries": tries,
            }
        )
        states = ", ".join(f"{each.destination} {each.status}" for each in deliveries) or "-"
        rows.append([id, f"{slot:%Y-%m-%d %H:%M}", str(picks), wording.cost(record.usage.usd), states])
    if arguments.json:
        show_json(listed)
    else:
        show_table(rows) if listed else say(f"There is no digest in {archive.location} yet.")
    return 0


async def _make(
    arguments: Namespace, config: Config, slot: datetime | None, report: Report, *, send: bool
) -> int:
    progress = Progress(quiet=arguments.quiet, as_json=True)  # the model's words are not the result
    options: dict[str, Any] = dict(options_of(arguments, progress))
    done = await outcome(progress, run_digest(config, slot=slot, send=send, **options))
    progress.clear()
    if report.format == "json":
        report.write(json.dumps(done.to_data(), ensure_ascii=False))
    if done.status != "completed":
        return progress.account(done)
    result: Outcome = done.output
    if progress.run_id is None:  # another process did the work, and has shown it
        found = [each.model_copy(update={"is_new": False}) for each in result.deliveries]
        result = Outcome(digest=result.digest, is_new=False, deliveries=found)
    words = _words(result.digest.language)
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


async def _watch(arguments: Namespace, config: Config, report: Report) -> int:
    """The config is read again for each slot, so that only a change of its times needs a restart."""
    schedule = config.schedule

    def announce() -> None:
        say(_words(config.writes_in)("waiting", time=schedule.next().isoformat(" ", "minutes")))

    async def job(slot: datetime) -> None:
        try:
            await _make(arguments, _config(arguments), slot, report, send=True)
        finally:
            announce()

    announce()
    return await until_stopped(schedule.serve(f"digest {config.archive}", job))


def _tell_deliveries(result: Outcome, config: str, *, quiet: bool) -> int:
    words, made = _words(result.digest.language), [each for each in result.deliveries if each.is_new]
    for each in made:
        if each.status == "sent" and each.destination != TERMINAL and not quiet:
            say(words("sent", destination=each.destination))
    if not (result.is_new or made or result.problems or quiet):
        _advise(words("already", id=result.digest.id), config)
    for line in result.problems:
        _advise(line, config)
    return 1 if result.problems else 0


def _advise(line: str, config: str) -> None:
    """Its commands name the config. Pasted without it, they would send another config's digest of that slot."""
    flag = "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(config)}"
    say(line.replace("kajitori digest", f"kajitori digest{flag}"))


def _config(arguments: Namespace) -> Config:
    if not Path(arguments.config).expanduser().exists():
        raise UsageError(f"There is no {arguments.config}. Write one with: kajitori digest init")
    config = Config.read(arguments.config)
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


def _text(digest: Digest, report: Report) -> str:
    return {"text": digest.to_text, "markdown": digest.to_markdown, "html": digest.to_html}[report.format]()


def _words(language: Language) -> Words:
    return Words(app.__file__, language)
