"""The official conformance suite, against the server and the client."""

from pathlib import Path

import pytest

from benchmarks import mcp_conformance as conformance


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_every_applicable_scenario_passes(tmp_path):
    if why := conformance.missing():
        pytest.skip(why)
    sides = await conformance.measure(tmp_path)
    assert (len(sides["server"]), len(sides["client"])) == (32, 26)
    assert conformance.failures(sides) == {}
    manual = (Path(__file__).parents[3] / "docs" / "mcp-server.md").read_text(encoding="utf-8")
    for side, names in conformance.NOT_APPLICABLE.items():
        assert all(sides[side][name] and f"`{name}`" in manual for name in names)
