"""This module analyses the logs at some paths, draws advice from the figures, and writes JSON, CSV or HTML."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import date
from typing import Any

import msgspec

from kajitori import UsageError
from kajitori.apps.logs import sources
from kajitori.apps.logs.charts import charts
from kajitori.apps.logs.counting import Days, Tally, UniqueCalls
from kajitori.apps.logs.figures import BREAKDOWNS, FIELDS, LONG_CONTEXT, By, Figures, Spending, total
from kajitori.apps.logs.records import Chain, ParsedLog
from kajitori.apps.logs.tables import Tables, dollars, short_id
from kajitori.apps.rendering import render
from kajitori.language import Language, Words
from kajitori.models import rates
from kajitori.text import mend, shorten

_HTML_ROWS = 31
# A spreadsheet would run the first as a formula, and turn an id like the second into a number.
_NOT_TEXT = re.compile(r"\s*[-=+@＝＋－＠]|[\t\r\n]|\d+(e\d+)?$")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f]")
_NOTABLE = 0.02  # of the cost
_Piece = tuple[str, dict[str, object]]


class Analysis:
    """An Analysis shows where the tokens went. `analyse` makes it."""

    def __init__(self, figures: Figures) -> None:
        self.figures = figures

    @property
    def total(self) -> Spending:
        return self.figures.total

    def by(self, what: By) -> dict[str, Spending]:
        """Returns the sums by name: days in order, and the others dearest first."""
        if what not in BREAKDOWNS:
            raise UsageError(f"There is no breakdown by {what!r}. Choose from {', '.join(BREAKDOWNS)}.")
        return self.figures.by(what)

    def advice(self, language: Language = "en") -> list[str]:
        """Returns what the figures suggest changing."""
        return list(_advise(self.figures, Words(__file__, language)).values())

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
        advice = _advise(figures, Words(__file__, language))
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
            "skipped": [msgspec.structs.asdict(each) | {"path": mend(each.path)} for each in figures.skipped],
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
    for log in _parsed(found, journal, on_progress):
        files += 1
        if files == 1:
            rates("claude-")  # loads the price list while the workers are still reading
        skipped += log.skipped
        for chain in log.chains:
            ledger.add(chain)
    unread = [each for each in skipped if not each.lines]
    if not ledger.chains and unread and len(unread) >= files:
        path = mend(unread[0].path)
        if unread[0].fault != "not_a_log":
            raise UsageError(f"{path} cannot be read. Check its permissions.")
        raise UsageError(
            f"{path} is neither a Claude Code log (JSON Lines, not compressed) nor a kajitori journal or export."
        )
    tally = Tally(days)
    for chain in _of_project(list(ledger.chains.values()), project):
        tally.add(chain)
    figures = tally.finish()
    figures.files, figures.skipped = files, skipped
    return Analysis(figures)


def _parsed(
    found: sources.Sources, own_journal: bool, on_progress: Callable[[int, int], None] | None
) -> Iterator[ParsedLog]:
    journals: list[str | None] = [*found.journals, *([None] if own_journal else [])]
    done, size = 0, sum(found.logs.values())
    with contextlib.closing(sources.read_all(found.logs)) as logs:
        for path, log in zip(found.logs, logs, strict=True):
            if log.is_export:
                journals.append(path)
            else:
                yield log
            done += found.logs[path]
            if on_progress:
                on_progress(done, size)
    if journals:
        from kajitori.apps.logs import journal  # it loads the whole harness

        yield from map(journal.read, journals)


def _of_project(chains: list[Chain], wanted: str | None) -> list[Chain]:
    """Picks the chains of the project that has this whole name, or else of all whose names contain it."""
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


def _advise(figures: Figures, say: Words) -> dict[str, str]:
    """Returns the advice with its figures, by the name of the rule. A rule says nothing unless it would matter."""
    if not figures.cells:
        return {}
    pieces = [*_on_cost(figures), *_on_context(figures), *_on_tools(figures)] or [("none", {})]
    return {rule: say(f"advice_{rule}", **values) for rule, values in pieces}


def _on_cost(figures: Figures) -> Iterator[_Piece]:
    whole = figures.total
    cost = whole.known_cost_usd
    wastes = {"long_context": figures.long_context, "expired": figures.expired}
    for rule, waste in sorted(wastes.items(), key=lambda item: -item[1].usd):
        if cost and waste.usd >= _NOTABLE * cost:
            money = {"usd": dollars(waste.usd), "share": waste.usd / cost}
            yield rule, {"calls": waste.calls, "tokens": waste.tokens, "limit": LONG_CONTEXT, **money}
    hits = whole.cache_read_input_tokens / max(1, whole.prompt_tokens)
    sessions = figures.spreads["model_calls_per_session"]
    if whole.cost_usd != 0 and sessions.median >= 5 and whole.prompt_tokens >= 100_000 and hits < 0.5:
        yield "cache", {"share": hits}
    on_opus = total(cell.spent for cell in figures.cells if cell.agent and "opus" in cell.model)
    if cost and on_opus.known_cost_usd >= 5 * _NOTABLE * cost:
        yield "sub_agents", {"usd": dollars(on_opus.known_cost_usd), "share": on_opus.known_cost_usd / cost}
    if whole.unpriced_calls:
        models = [name for name, spent in figures.by("model").items() if spent.unpriced_calls]
        yield "unpriced", {"calls": whole.unpriced_calls, "models": shorten(", ".join(models), 200)}


def _on_context(figures: Figures) -> Iterator[_Piece]:
    if figures.growth and (first := statistics.median(each.sizes[0] for each in figures.growth)) >= 25_000:
        yield "start", {"tokens": round(first)}
    if automatic := [each for each in figures.compactions if each.trigger == "auto"]:
        yield "compactions", {"count": len(automatic)}
    results = sum(tool.result_characters for tool in figures.tools.values())
    if figures.reminder_characters >= max(10_000, results / 10):
        yield "reminders", {"count": figures.reminders, "characters": figures.reminder_characters}


def _on_tools(figures: Figures) -> Iterator[_Piece]:
    large = [each for each in figures.largest_results if each.characters >= 20_000 and each.later_calls >= 5]
    if large:
        worst = max(large, key=lambda each: each.characters * each.later_calls)
        yield "result", {**asdict(worst), "session": short_id(worst.session)}
    failing = {name: t for name, t in figures.tools.items() if t.errors >= max(5, t.calls / 10)}
    if failing:
        name, tool = max(failing.items(), key=lambda item: item[1].errors)
        yield "errors", {"tool": name, "errors": tool.errors, "calls": tool.calls}
    if figures.leaks:
        yield "leaks", {"count": len(figures.leaks), "session": short_id(figures.leaks[-1].session)}
