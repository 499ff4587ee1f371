"""Evals run cases on variants of an agent, score the runs, and compare the variants."""

from kajitori.evals.answers import Answer
from kajitori.evals.baseline import assert_passes, regressions, save_baseline
from kajitori.evals.case_files import add_case
from kajitori.evals.evaluation import evaluate, evaluate_sync, rescore
from kajitori.evals.judging import Judge
from kajitori.evals.results import Result, Score, Trial
from kajitori.evals.storage import history, keep, load

__all__ = [
    "Answer",
    "Judge",
    "Result",
    "Score",
    "Trial",
    "add_case",
    "assert_passes",
    "evaluate",
    "evaluate_sync",
    "history",
    "keep",
    "load",
    "regressions",
    "rescore",
    "save_baseline",
]
