"""This module analyses the logs at some paths, and writes the analysis as JSON, CSV or HTML."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import date
from typing import Any

from kajitori import UsageError
from kajitori.apps.logs import sources, workers
from kajitori.apps.logs.advice import advise
from kajitori.apps.logs.charts import charts
from kajitori.apps.logs.counting import UniqueCalls, count
from kajitori.apps.logs.days import Days
from kajitori.apps.logs.figures import BREAKDOWNS, By, Figures
from kajitori.apps.logs.records import Chain, ParsedLog
from kajitori.apps.logs.spending import FIELDS, Spending, total
from kajitori.apps.logs.tables import Tables
from kajitori.apps.rendering import render
from kajitori.language import Language, Words
from kajitori.models import rates
from kajitori.text import mend

_HTML_ROWS = 31
# A spreadsheet would run the first as a formula, and turn an id like the second into a number.
_NOT_TEXT = re.compile(r"\s*[-=+@＝＋－＠]|[\t\r\n]|\d+(e\d+)?$")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f]")


class Analysis:
    """An Analysis shows where the tokens went. `analyse` makes it."""

    def __init__(self, figures: Figures) -> None:
        self.figures = figures

    @property
    def total(self) -> Spending:
        return self.figures.total

    def by(self, what: By) -> dict[str, Spending]:
        """Days in order, and the others dearest first."""
        if what not in BREAKDOWNS:
            raise UsageError(f"There is no breakdown by {what!r}. Choose from {', '.join(BREAKDOWNS)}.")
        return self.figures.by(what)

    def advice(self, language: Language = "en") -> list[str]:
        """Returns what the figures suggest changing."""
        return list(advise(self.figures, Words(__file__, language)).values())

    def to_data(self, language: Language = "en") -> dict[str, Any]:
        """Returns all the figures, as JSON data."""
        figures, whole = self.figures, self.total
        breakdowns = {
            f"by_{what}": [{"id": name, **spent.to_data()} for name, spent in self.by(what).items()]
            for what in BREAKDOWNS
        }
        projects = {cell.session: cell.project for cell in figures.cells}
        for row in breakdowns["by_session"]:
            row["project"] = projects[row["id"]]
        advice = advise(figures, Words(__file__, language))
        return {
            "version": 1,
            "timezone": figures.timezone,
            "totals": {name: getattr(whole, name) for name in FIELDS},
            **{name: value for name, value in whole.to_data().items() if name not in FIELDS},
            "sessions": len(projects),
            "turns": figures.turns,
            **breakdowns,
            "tools": [{"id": name, **asdict(tool)} for name, tool in figures.tools.items()],
            **{name: asdict(spread) for name, spread in figures.spreads.items()},
            "sub_agent_totals": total(each.spent for each in figures.sub_agents).to_data(),
            "sub_agents": [
                {"id": each.id, "type": each.type, "session": each.session, **each.spent.to_data()}
                for each in figures.sub_agents
            ],
            "system_reminders": {"count": figures.reminders, "characters": figures.reminder_characters},
            "compactions": [asdict(each) for each in figures.compactions],
            "leaked_tool_calls": [asdict(each) for each in figures.leaks],
            "largest_results": [asdict(each) for each in figures.largest_results],
            "context_growth": [
                {"id": each.session, "calls": len(each.sizes), "per_call": each.per_call}
                | {"first": each.sizes[0], "peak": max(each.sizes), "last": each.sizes[-1]}
                for each in figures.growth
            ],
            "files": figures.files,
            "skipped": [
                {
                    "path": mend(each.path),
                    "fault": each.fault,
                    "first_line": each.first_line,
                    "lines": each.lines,
                }
                for each in figures.skipped
            ],
            "advice": [{"id": rule, "text": text} for rule, text in advice.items()],
        }

    def to_csv(self, by: By | None = None) -> str:
        """Returns one breakdown, or a row for each day, project, session, agent and model, for a pivot table."""
        if by:
            header, rows = [str(by)], [([name], spent) for name, spent in self.by(by).items()]
        else:
            header = ["day", "project", "session", "agent", "model"]
            rows = [(list(c[:-1]), c.spent) for c in self.figures.cells]
        text = io.StringIO()
        text.write("\ufeff")  # without it, Excel in Japan reads cp932
        writer = csv.writer(text)
        writer.writerow([*header, *Spending().to_data()])
        writer.writerows([*map(_as_text, names), *spent.to_data().values()] for names, spent in rows)
        return text.getvalue()

    def to_html(self, language: Language = "en") -> str:
        say = Words(__file__, language)
        tables = Tables(self.figures, say, _HTML_ROWS)
        shown = [tables.totals(), *map(tables.breakdown, BREAKDOWNS), *tables.details()]
        return render(
            __file__,
            "report.html",
            language,
            headline=tables.headline(),
            skipped=tables.skipped(),
            key_figures=tables.key_figures(),
            tables=shown if self.figures.cells else [],
            charts=charts(self.figures, say),
            advice=self.advice(language),
        )


def analyse(
    *paths: str | os.PathLike[str],
    journal: bool = False,
    timezone: str | None = None,
    since: date | str | None = None,
    until: date | str | None = None,
    project: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Analysis:
    """Reads Claude Code logs, kajitori journals and exports. With no path, Claude Code's usual folders.

    `journal` reads this machine's own runs. `on_progress` is told the bytes done and the bytes in all.
    """
    days = Days(timezone, since, until)
    given = [os.fspath(path) for path in paths] or ([] if journal else sources.usual_folders())
    found = sources.find(given) if given else sources.Sources()
    ledger, skipped, files = UniqueCalls(), found.skipped, 0
    for reading in _readings(found, journal, on_progress):
        files += 1
        if files == 1:
            rates("claude-")  # loads the price list while the workers are still reading
        skipped += reading.skipped
        for chain in reading.chains:
            ledger.add(chain)
    unread = [each for each in skipped if not each.lines]
    if not ledger.chains and unread and len(unread) >= files:
        cause = "cannot be read. Check its permissions"
        if unread[0].fault == "not_a_log":
            cause = (
                "is neither a Claude Code log (JSON Lines, not compressed) nor a kajitori journal or export"
            )
        raise UsageError(f"{mend(unread[0].path)} {cause}.")
    figures = count(_of_project(list(ledger.chains.values()), project), days)
    figures.files, figures.skipped = files, skipped
    return Analysis(figures)


def _readings(
    found: sources.Sources, own_journal: bool, on_progress: Callable[[int, int], None] | None
) -> Iterator[ParsedLog]:
    journals: list[str | None] = [*found.journals, *([None] if own_journal else [])]
    done, size = 0, sum(found.logs.values())
    with contextlib.closing(workers.read_all(found.logs)) as readings:
        for path, reading in zip(found.logs, readings, strict=True):
            if reading.is_export:
                journals.append(path)
            else:
                yield reading
            done += found.logs[path]
            if on_progress:
                on_progress(done, size)
    if journals:
        from kajitori.apps.logs import journal  # it loads the whole harness

        yield from map(journal.read, journals)


def _of_project(chains: list[Chain], wanted: str | None) -> list[Chain]:
    """Picks the chains of a project.

    A project's whole name picks it alone. Any other text picks all that contain it.
    """
    if wanted is None:
        return chains
    is_relative = wanted.replace(os.sep, "/").split("/")[0] in (".", "..", "~")
    part = _folded(os.path.abspath(os.path.expanduser(wanted)) if is_relative else wanted)
    names = {chain.project: _folded(chain.project) for chain in chains}
    chosen = {name for name, folded in names.items() if folded == part}
    chosen = chosen or {name for name, folded in names.items() if part in folded}
    # Claude Code writes a `-` for each letter that is not ASCII, too.
    plain = re.sub("[^a-z0-9]", "-", part).strip("-")
    chosen = chosen or {name for name, folded in names.items() if plain and folded == plain}
    if not chosen:
        raise UsageError(f"No project has {wanted!r} in its name. `kajitori logs --by project` lists them.")
    return [chain for chain in chains if chain.project in chosen]


def _folded(name: str) -> str:
    """Folds a project's name for comparing. Claude Code names a project after its path, with `-` for each sign."""
    return re.sub(r"[\W_]", "-", unicodedata.normalize("NFKC", name).casefold()).strip("-")


def _as_text(name: str) -> str:
    return ("'" if _NOT_TEXT.match(name) else "") + _CONTROLS.sub(" ", name)
