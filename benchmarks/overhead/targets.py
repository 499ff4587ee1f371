"""The targets, and whether the figures meet them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

from benchmarks.command import Figures
from benchmarks.overhead.peers import PACKAGES, PYTHON_PEERS

COMPARISONS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge}
ALL_PEERS = list(PACKAGES)


@dataclass(frozen=True)
class Target:
    title: str
    key: str
    comparison: str
    bound: str
    rivals: Sequence[str] = ()

    def verdict(self, figures: Figures, measured: Collection[str]) -> str:
        """A peer that did not run might have been the best, so without it a target can only be missed."""
        if self.key not in figures:
            return "not measured"
        if not COMPARISONS[self.comparison](figures[self.key], float(Fraction(self.bound))):
            return "missed"
        absent = [name for name in self.rivals if name not in measured]
        return f"unproven without {', '.join(absent)}" if absent else "met"


TARGETS = [
    Target("CPU per step, to the fastest peer", "ratio_to_fastest_peer", "at most", "1/5", ALL_PEERS),
    Target("  streamed", "streamed_ratio_to_fastest_peer", "at most", "1/5", ALL_PEERS),
    Target("  pruning", "pruning_ratio_to_fastest_peer", "at most", "1/5", ALL_PEERS),
    Target("  pruning, streamed", "pruning_streamed_ratio_to_fastest_peer", "at most", "1/5", ALL_PEERS),
    Target("A late step, to an early one", "growth_ratio_late_to_early", "at most", "1.5"),
    Target("  pruning", "growth_pruning_ratio_late_to_early", "at most", "1.5"),
    Target("  an instant server", "growth_instant_ratio_late_to_early", "at most", "1.5"),
    Target("  an instant server, pruning", "growth_instant_pruning_ratio_late_to_early", "at most", "1.5"),
    Target("Start, to the fastest Python peer", "start_ratio_to_fastest_python_peer", "at most", "1/3", PYTHON_PEERS),
    Target("  a listed model", "start_listed_model_ratio_to_fastest_python_peer", "at most", "1/3", PYTHON_PEERS),
    Target("--help, to a bare interpreter", "help_ratio_to_interpreter", "at most", "5"),
    Target("Concurrent runs a second, to the best peer", "concurrent_ratio_to_best_peer", "at least", "3", ALL_PEERS),
    Target("  memory, to that peer", "concurrent_memory_ratio_to_best_peer", "under", "1", ALL_PEERS),
    Target("  memory, to the smallest", "concurrent_memory_ratio_to_smallest_peer", "under", "1", ALL_PEERS),
    Target("Journal bytes a step, late to early", "journal_ratio_late_to_early", "at most", "1.1"),
    Target("Journal, to the conversation, 1,000 steps", "journal_1000_steps_ratio_to_conversation", "at most", "2"),
    Target("  100 steps", "journal_100_steps_ratio_to_conversation", "at most", "2"),
    Target("Resume, to the run's overhead", "resume_ratio_to_run_overhead", "under", "1/20"),
    Target("  pruning", "resume_pruning_ratio_to_run_overhead", "under", "1/20"),
    Target("Local tokens a second, to the bare runtime", "local_ratio_to_bare", "at least", "0.95"),
    Target("Local prompt tokens evaluated twice", "local_prompt_tokens_evaluated_twice", "at most", "0"),
]  # fmt: skip


def totals(figures: Figures, measured: Collection[str]) -> Figures:
    verdicts = [target.verdict(figures, measured) for target in TARGETS]
    met, missed = verdicts.count("met"), verdicts.count("missed")
    return {"targets_met": met, "targets_missed": missed, "targets_undecided": len(verdicts) - met - missed}


def table(figures: Figures, measured: Collection[str]) -> str:
    rows = [("measure", "target", "figure", "result")]
    for target in TARGETS:
        figure = f"{figures[target.key]:.3g}" if target.key in figures else "-"
        rows.append(
            (target.title, f"{target.comparison} {target.bound}", figure, target.verdict(figures, measured))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
