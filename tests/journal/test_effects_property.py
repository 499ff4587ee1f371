"""The property test of `benchmarks.effects`, at a small size."""

import sys
from collections import Counter

import pytest

from benchmarks.effects.cases import COUNTS, VIOLATIONS, run_cases

CASES = {"sqlite": range(400), "postgres": range(400, 500)}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="its workers are forked")
@pytest.mark.both_stores
@pytest.mark.timeout(600)
async def test_generated_workflows_do_each_effect_once_through_faults_and_deploys(store_kind, monkeypatch):
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "2")
    results = []
    await run_cases(CASES[store_kind], 12, results.append)

    for result in results:
        assert not result.violations, "\n".join([f"Seed {result.seed}", *result.story, *result.violations])
    counts = sum((result.counts for result in results), Counter())
    assert counts["cases"] == len(CASES[store_kind])
    if store_kind == "sqlite":
        assert {name for name in COUNTS if not counts[name]} == set(VIOLATIONS)
