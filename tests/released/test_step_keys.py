"""A step or a sub-agent that was given one of our own types keeps the key that the release gave it."""

from datetime import UTC, datetime
from hashlib import sha256

import pytest

from kajitori import Budget, Label, Pause, Profile, Run, Usage
from kajitori.apps.audit import Target
from kajitori.apps.research import Sources
from kajitori.durable.arguments import fingerprint
from kajitori.sandbox import Limits

# Each digest is of the fingerprint that the release made.
RELEASED = {
    "08a59cfa1a1b": Profile(small=True),
    "aa4206a4d997": Pause("p", "r", "input", "s", "n", "why"),
    "8c2a43a4c36e": Run("r", "n", "completed", Usage(), "u", None, datetime(2026, 1, 1, tzinfo=UTC)),
    "b91644410ab1": Target(url="https://example.com/"),
    "ff9eb3a6757f": Sources(urls=("https://example.com/",)),
    "13d02c77a5e1": Limits(),
    "d5398c2ff603": Label("web", "untrusted"),
    "76bdc05bd2b2": Budget(steps=3),
}


@pytest.mark.parametrize("digest", RELEASED, ids=lambda digest: type(RELEASED[digest]).__name__)
def test_a_field_that_a_type_has_gained_is_not_in_its_fingerprint(digest):
    assert sha256(fingerprint("f", RELEASED[digest])).hexdigest()[:12] == digest
