"""mypy and pyright find a user's mistakes, and refuse nothing that is right."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = ["tests/agent/user_types.py", "tests/durable/step_types.py"]
CHECKERS = {
    "mypy": [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", CHECKERS)
def test_a_checker_flags_the_marked_lines_and_no_others(checker):
    if not shutil.which(CHECKERS[checker][0]):
        pytest.skip("needs pyright: npm install -g pyright")
    printed = subprocess.run([*CHECKERS[checker], *FILES], cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {(name, int(line)) for name, line in re.findall(r"(\w+\.py):(\d+):(?:\d+ -)? error", printed)}
    marked = {
        (Path(file).name, number)
        for file in FILES
        for number, line in enumerate((ROOT / file).read_text(encoding="utf-8").splitlines(), 1)
        if "# BUG" in line
    }
    assert flagged == marked, printed
