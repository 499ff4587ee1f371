"""The SQL dialect stays behind the journal."""

from pathlib import Path

import kajitori


def test_nothing_outside_the_journal_asks_which_database_it_has():
    root = Path(kajitori.__file__).parent
    outside = [file for file in root.rglob("*.py") if not file.is_relative_to(root / "journal")]
    assert outside and not [file for file in outside if "is_postgres" in file.read_text(encoding="utf-8")]
