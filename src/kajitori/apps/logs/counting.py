"""This module counts each call once, however many files hold it, and works out the figures."""

from __future__ import annotations

import contextlib
import heapq
import math
import os
import re
import statistics
import sys
import time
import unicodedata
import zoneinfo
from bisect import bisect_right
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from itertools import pairwise

from kajitori import UsageError
from kajitori.apps.logs.figures import (
    LONG_CONTEXT,
    Cell,
    Compaction,
    Figures,
    Growth,
    Leak,
    Prices,
    Result,
    Spending,
    Spread,
    SubAgent,
    ToolFigures,
    spending_of,
    total,
    weight,
)
from kajitori.apps.logs.records import Call, Chain
from kajitori.models import Rates
from kajitori.text import time_zone

_LARGEST = 10
_CACHE_SECONDS = 300
_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(1[0-4]|0?\d)(?::?(00|15|30|45))?")
_DATE = re.compile(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?|(\d{4})(\d\d)(\d\d)")


class Days:
    """Days are the days from `since` to `until`, both included, in a time zone."""

    def __init__(self, zone: str | None, since: date | str | None, until: date | str | None) -> None:
        self._zone = _machine_zone() if zone is None else _named_zone(zone)
        self.zone_name = str(self._zone or time.strftime("%Z"))
        self.since, self.until = _day("--since", since), _day("--until", until)
        if self.since and self.until and self.since > self.until:
            raise UsageError(f"--since {self.since} is after --until {self.until}. Swap them.")
        self._known: dict[float, str] = {}

    def of(self, moment: float) -> str:
        """Returns the day in ISO 8601, or an empty string if it is out of range."""
        quarter = moment // 900  # every zone's midnight falls on a quarter of an hour
        if (day := self._known.get(quarter)) is None:
            day = datetime.fromtimestamp(moment, self._zone).date().isoformat()
            is_wanted = (self.since or day) <= day <= (self.until or day)
            day = self._known[quarter] = day if is_wanted else ""
        return day

    def stamp(self, moment: float) -> str:
        return datetime.fromtimestamp(moment, UTC).astimezone(self._zone).isoformat(timespec="seconds")


def _machine_zone() -> tzinfo | None:
    """Returns this machine's zone, or None to leave it to the C library, which also reads a TZ such as `JST-9`."""
    if name := os.environ.get("TZ"):
        with contextlib.suppress(LookupError, ValueError, OSError):
            return zoneinfo.ZoneInfo(name.removeprefix(":"))
    return None


def _named_zone(given: str) -> tzinfo:
    name = unicodedata.normalize("NFKC", given).strip()
    if offset := _OFFSET.fullmatch(name.lower()):
        shift = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(shift if offset[1] == "+" else -shift)
    return time_zone(name)


def _day(flag: str, given: date | str | None) -> str | None:
    if not isinstance(given, str):
        return None if given is None else given.isoformat()[:10]
    with contextlib.suppress(ValueError):
        if match := _DATE.fullmatch(unicodedata.normalize("NFKC", given).strip()):
            return date(*(int(part) for part in match.groups() if part)).isoformat()
    raise UsageError(f"{flag} takes a day with the year first, such as 2026-01-31, and got {given[:60]!r}.")


class UniqueCalls:
    """UniqueCalls holds every chain with no call twice, though a resumed session's file starts with copies."""

    def __init__(self) -> None:
        self.chains: dict[tuple[str, str, str], Chain] = {}
        self._calls: dict[str, Call] = {}
        self._boundaries: set[str] = set()

    def add(self, found: Chain) -> None:
        key = (found.project, found.session, found.agent)
        chain = self.chains.setdefault(key, Chain(*key, found.agent_type))
        for call in found.calls:
            known = self._calls.setdefault(call.id, call)
            if known.time != call.time and known.prompt != call.prompt:  # some gateways use an id again
                known = self._calls.setdefault(f"{call.id} {call.time}", call)
            if known is call:
                call.model = sys.intern(call.model)
                chain.calls.append(call)
            else:
                _complete(known, call)
        chain.boundaries += [each for each in found.boundaries if each.id not in self._boundaries]
        self._boundaries.update(each.id for each in found.boundaries)


def _complete(known: Call, copy: Call) -> None:
    """Completes a call from its copy. The first file may have ended in the middle of the reply."""
    if copy.output > known.output:
        for name in ("input", "output", "cache_write", "cache_write_1h", "cache_read", "prompt"):
            setattr(known, name, getattr(copy, name))
    known.tools = max(known.tools, copy.tools, key=lambda uses: (len(uses), sum(u.characters for u in uses)))


class Tally:
    """A Tally works out the figures from the chains that are added to it."""

    def __init__(self, days: Days) -> None:
        self.days, self.prices, self.figures = days, Prices(), Figures(days.zone_name)
        self.turns: list[list[int]] = []  # model calls and tool calls
        self.session_calls: Counter[str] = Counter()
        self.session_tools: Counter[str] = Counter()
        self.tools_per_reply: list[int] = []
        self.largest: list[Result] = []  # a heap
        self.growth: dict[str, Growth] = {}

    def add(self, chain: Chain) -> None:
        chain.calls.sort(key=lambda call: call.time)
        calls = chain.calls
        if self.days.since or self.days.until:
            calls = [call for call in calls if self.days.of(call.time)]
        self._compactions(chain)
        if not calls:
            return
        self._spending(chain, calls)
        self.session_calls[chain.session] += len(calls)
        if replies := [call for call in calls if not call.is_aside]:
            self._replies(chain, replies)
            self._expiries(replies)
            if not chain.agent:
                self._turns(chain, replies)

    def finish(self) -> Figures:
        figures = self.figures
        samples = {
            "model_calls_per_turn": [calls for calls, _ in self.turns],
            "tool_calls_per_turn": [tools for _, tools in self.turns],
            "model_calls_per_session": list(self.session_calls.values()),
            "tool_calls_per_session": [self.session_tools[session] for session in self.session_calls],
            "tool_calls_per_model_call": self.tools_per_reply,
        }
        figures.spreads = {name: Spread(statistics.median(v), max(v)) for name, v in samples.items() if v}
        figures.turns = len(self.turns)
        figures.tools = dict(sorted(figures.tools.items(), key=lambda item: (-item[1].calls, item[0])))
        figures.largest_results = sorted(self.largest, reverse=True)
        figures.growth = sorted(self.growth.values(), key=lambda each: (-max(each.sizes), each.session))
        figures.sub_agents.sort(key=lambda each: (weight(each.spent), each.id), reverse=True)
        figures.compactions.sort(key=lambda each: each.time)
        figures.leaks.sort(key=lambda each: each.time)
        figures.cells.sort(key=lambda cell: cell[:-1])
        return figures

    def _spending(self, chain: Chain, calls: list[Call]) -> None:
        figures = self.figures
        alike: dict[tuple[str, str, int], tuple[Rates | None, list[Call]]] = {}
        for call in calls:
            listed = self.prices.of(call)
            key = (self.days.of(call.time), call.model, id(listed))
            if key not in alike:
                alike[key] = (listed, [])
            alike[key][1].append(call)
            if call.prompt > LONG_CONTEXT and listed:
                figures.long_context.calls += 1
                figures.long_context.tokens += call.prompt - LONG_CONTEXT
                figures.long_context.usd += (call.prompt - LONG_CONTEXT) * listed.cache_read / 1e6
        cells: dict[tuple[str, str], list[Spending]] = {}
        for (day, model, _), (listed, group) in alike.items():
            spent, parts = spending_of(group, listed)
            cells.setdefault((day, model), []).append(spent)
            figures.list_cost = [a + b for a, b in zip(figures.list_cost, parts, strict=True)]
        sums = [
            Cell(day, chain.project, chain.session, chain.agent, model, total(spendings))
            for (day, model), spendings in cells.items()
        ]
        figures.cells += sums
        if chain.agent:
            spent = total(cell.spent for cell in sums)
            figures.sub_agents.append(SubAgent(chain.agent, chain.agent_type, chain.session, spent))

    def _replies(self, chain: Chain, replies: list[Call]) -> None:
        figures, largest = self.figures, self.largest
        for call in replies:
            if call.reminders:
                figures.reminders += call.reminders
                figures.reminder_characters += call.reminder_characters
            for name in call.leaked:
                figures.leaks.append(Leak(chain.session, self.days.stamp(call.time), name))
            for use in call.tools:
                tool = figures.tools.get(use.name) or figures.tools.setdefault(use.name, ToolFigures())
                tool.calls += 1
                tool.errors += use.failed
                tool.result_characters += use.characters
                if use.characters > (largest[0].characters if len(largest) == _LARGEST else 0):
                    place = (chain.session, self.days.stamp(call.time), _later_calls(chain, call))
                    heapq.heappush(largest, Result(use.characters, use.name, *place))
                    if len(largest) > _LARGEST:
                        heapq.heappop(largest)
        counts = [len(call.tools) for call in replies]
        self.tools_per_reply += counts
        self.session_tools[chain.session] += sum(counts)

    def _expiries(self, replies: list[Call]) -> None:
        """Finds the calls at which, after a pause, most of the context was written again instead of being read."""
        for before, call in pairwise(replies):
            if call.time - before.time <= _CACHE_SECONDS or call.model != before.model:
                continue
            again = min(call.cache_write, before.prompt - call.cache_read)
            has_expired = call.prompt >= before.prompt and again > before.prompt / 2
            if has_expired and (listed := self.prices.of(call)):
                rate = listed.cache_write_1h if call.cache_write_1h else listed.cache_write
                self.figures.expired.calls += 1
                self.figures.expired.tokens += again
                self.figures.expired.usd += again * (rate - listed.cache_read) / 1e6

    def _turns(self, chain: Chain, replies: list[Call]) -> None:
        for call in replies:
            if call.opens_turn or call is replies[0]:
                self.turns.append(turn := [0, 0])
            turn[0] += 1
            turn[1] += len(call.tools)
        growth = self.growth.setdefault(chain.session, Growth(chain.session, []))
        growth.sizes.extend([call.prompt for call in replies])

    def _compactions(self, chain: Chain) -> None:
        if not chain.boundaries:
            return
        replies = [call for call in chain.calls if not call.is_aside]
        for each in chain.boundaries:
            if not self.days.of(each.time):
                continue
            position = bisect_right(replies, each.time, key=lambda call: call.time)
            before = each.tokens_before or (replies[position - 1].prompt if position else None)
            # The next prompt is the better figure: the log's own leaves out the instructions and the tools.
            after = replies[position].prompt if position < len(replies) else each.tokens_after
            when = (self.days.stamp(each.time), each.trigger, position, len(replies))
            self.figures.compactions.append(Compaction(chain.session, chain.agent, *when, before, after))


def _later_calls(chain: Chain, call: Call) -> int:
    end = min((each.time for each in chain.boundaries if each.time > call.time), default=math.inf)
    first, last = (bisect_right(chain.calls, time, key=lambda each: each.time) for time in (call.time, end))
    return last - first
