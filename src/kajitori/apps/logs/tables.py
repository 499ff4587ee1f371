"""This module lays out the figures as tables of text, which the terminal and the HTML page both show."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kajitori.apps.logs.figures import FIELDS, By, Compaction, Figures, Leak, Result, Spending, total
from kajitori.language import Words

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
KINDS = ("input", "output", "cache_write", "cache_read")  # the phrases for the four counts
_MOST_NOTES = 5


@dataclass(frozen=True, slots=True)
class Table:
    """A Table holds rows of text. The first `names` columns hold text, and the others numbers."""

    id: str
    title: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    note: str = ""


def dollars(usd: float) -> str:
    sign, size = "-" if usd < 0 else "", abs(usd)
    return f"{sign}${size:.4f}" if 0 < size < 0.01 else f"{sign}${size:,.2f}"


def brief(count: float) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:.2f}{unit}"
    return f"{count:,.0f}"


def short_id(name: str) -> str:
    return name[:8] if _UUID.fullmatch(name) else name


class Tables:
    """Tables lays out the figures. Each table has `limit` rows at most, or all of them if that is None."""

    def __init__(self, figures: Figures, say: Words, limit: int | None) -> None:
        self.figures, self.say, self.limit = figures, say, limit

    def headline(self) -> str:
        figures, cells = self.figures, self.figures.cells
        if not cells:
            return self.say("nothing")
        counts = {"calls": figures.total.calls, "sessions": len({cell.session for cell in cells})}
        return self.say("headline", first=cells[0].day, last=cells[-1].day, zone=figures.timezone, **counts)

    def cost(self, spent: Spending) -> str:
        if not spent.unpriced_calls:
            return dollars(spent.known_cost_usd)
        return f"{dollars(spent.known_cost_usd)}+?" if spent.known_cost_usd else self.say("unknown")

    def key_figures(self) -> dict[str, str]:
        whole = self.figures.total
        ratio, cost, saved = self._spending(whole)[-3:]
        return {self.say("cost"): cost, self.say("saved_long"): saved, self.say("ratio_long"): ratio}

    def totals(self) -> Table:
        whole, costs = self.figures.total, self.figures.list_cost
        rows = []
        for kind, name, usd in zip(KINDS, FIELDS, costs, strict=True):
            count, cost = getattr(whole, name), dollars(usd) if any(costs) else "-"
            rows.append([self.say(kind), f"{count:,}", f"{count / max(1, whole.tokens):.1%}", cost])
        return self._table("totals", "kind tokens share list_cost", rows)

    def breakdown(self, what: By) -> Table:
        sums = self.figures.by(what)
        names = list(sums)
        if self.limit:
            names = names[-self.limit :] if what == "day" else names[: self.limit]
        shown = short_id if self.limit else str
        rows = [[shown(name), *self._spending(sums[name])] for name in names]
        note = self.say("more_by", shown=len(rows), count=len(sums), by=what) if len(rows) < len(sums) else ""
        return self._table(f"by_{what}", f"{what} calls {' '.join(KINDS)} ratio cost saved", rows, note=note)

    def details(self) -> Iterator[Table]:
        yield from (self._tools(), self._spreads(), self._sub_agents(), self._reminders())
        yield from (self._compactions(), self._leaks(), self._results(), self._growth())

    def skipped(self) -> list[str]:
        """Returns one sentence for each kind of thing that could not be read."""
        notes = []
        for fault in dict.fromkeys(each.fault for each in self.figures.skipped):
            found = [each for each in self.figures.skipped if each.fault == fault]
            places = [f"{each.path}:{each.first_line}" if each.lines else each.path for each in found]
            where = ", ".join(places[:_MOST_NOTES]) + (", …" if len(places) > _MOST_NOTES else "")
            count = sum(each.lines or 1 for each in found)
            notes.append(self.say(f"skipped_{fault}", count=count, where=where))
        return notes

    def _spending(self, spent: Spending) -> list[str]:
        ratio = spent.cache_ratio
        return [
            *(brief(getattr(spent, name)) for name in ("calls", *FIELDS)),
            "-" if ratio is None else f"{ratio:,.{1 if ratio < 100 else 0}f}x",
            self.cost(spent),
            self.say("unknown") if spent.saved_usd is None else dollars(spent.saved_usd),
        ]

    def _tools(self) -> Table:
        tools = self.figures.tools
        calls, errors = sum(t.calls for t in tools.values()), sum(t.errors for t in tools.values())
        rows = [
            [name, f"{t.calls:,}", f"{t.calls / calls:.1%}", f"{t.errors:,}", brief(t.result_characters)]
            for name, t in tools.items()
        ]
        note = self.say("tools_note", calls=calls, errors=errors) if calls else ""
        return self._table("tools", "tool calls share errors result_characters", rows, note=note)

    def _spreads(self) -> Table:
        rows = [
            [self.say(name), f"{spread.median:,g}", f"{spread.maximum:,}"]
            for name, spread in self.figures.spreads.items()
        ]
        return self._table("spreads", "what median maximum", rows, note=self.say("turns_note"))

    def _sub_agents(self) -> Table:
        agents = self.figures.sub_agents
        whole = total(each.spent for each in agents)
        rows = [
            [short_id(name), kind or "-", short_id(session), brief(s.calls), brief(s.tokens), self.cost(s)]
            for name, kind, session, s in agents[: self.limit]
        ]
        share = whole.tokens / max(1, self.figures.total.tokens)
        note = self.say("sub_agents_note", count=len(agents), share=share, cost=self.cost(whole))
        columns = "agent type session calls tokens cost"
        return self._table("sub_agents", columns, rows, 3, note if agents else "", len(agents))

    def _reminders(self) -> Table:
        count, characters = self.figures.reminders, self.figures.reminder_characters
        note = self.say("reminders_note", count=count, characters=characters) if count else ""
        return self._table("reminders", "", [], note=note)

    def _compactions(self) -> Table:
        found = self.figures.compactions
        rows = [
            [
                *_place(each),
                self.say(each.trigger) if each.trigger in ("auto", "manual") else each.trigger,
                f"{each.after_call:,}/{each.of_calls:,}",
                *("-" if size is None else brief(size) for size in (each.tokens_before, each.tokens_after)),
            ]
            for each in reversed(found)
        ]
        counts = {kind: sum(each.trigger == kind for each in found) for kind in ("auto", "manual")}
        note = self.say("compactions_note", **counts) if found else ""
        return self._table("compactions", "session time trigger position before after", rows, 3, note)

    def _leaks(self) -> Table:
        rows = [[*_place(each), each.tool] for each in self.figures.leaks[::-1]]
        return self._table("leaks", "session time tool", rows, 3)

    def _results(self) -> Table:
        rows = [
            [each.tool, *_place(each), brief(each.characters), brief(each.later_calls)]
            for each in self.figures.largest_results
        ]
        return self._table("results", "tool session time characters later_calls", rows, 3)

    def _growth(self) -> Table:
        found = self.figures.growth
        rows = [
            [
                short_id(each.session),
                *map(brief, (len(each.sizes), each.sizes[0], max(each.sizes), each.sizes[-1], each.per_call)),
            ]
            for each in found[: self.limit]
        ]
        return self._table("growth", "session calls first peak last per_call", rows, count=len(found))

    def _table(
        self, name: str, columns: str, rows: list[list[str]], names: int = 1, note: str = "", count: int = 0
    ) -> Table:
        shown, count = rows[: self.limit], count or len(rows)
        if len(shown) < count:
            note = f"{note} {self.say('more', shown=len(shown), count=count)}".strip()
        header = [self.say(column) for column in columns.split()]
        note = note or ("" if rows else self.say("none"))
        return Table(name, self.say(f"title_{name}"), header, shown, names, note)


def _place(found: Compaction | Leak | Result) -> tuple[str, str]:
    """Returns the session and the minute."""
    return short_id(found.session), found.time[:16].replace("T", " ")
