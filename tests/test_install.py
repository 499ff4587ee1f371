"""A wheel and a git URL each install outside the checkout, and do the main job there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kajitori.models import local

ROOT = Path(__file__).resolve().parents[1]
UV = os.environ.get("UV") or shutil.which("uv")


def run(*command, cwd):
    done = subprocess.run(
        [str(part) for part in command], cwd=cwd, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


@pytest.mark.local_model
@pytest.mark.timeout(900)
@pytest.mark.skipif(
    not (UV and shutil.which("git") and (ROOT / ".git").exists()), reason="needs uv and a git clone"
)
@pytest.mark.skipif(not local.is_ready(), reason="the local model is fetched by the first `kajitori run`")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_answers_from_files(source, tmp_path):
    if source == "wheel":
        run(UV, "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
    requirement = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(UV, "pip", "install", "--python", "env", requirement, cwd=tmp_path)
    kajitori = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "kajitori"
    (tmp_path / "site").mkdir()
    page = "<title>Office</title><p>The door code of the bicycle shed is 4817.</p>"
    (tmp_path / "site" / "office.html").write_text(page, encoding="utf-8")

    answer = run(kajitori, "run", "What is the code for the bicycle shed?", "--dir", "site", cwd=tmp_path)
    assert "4817" in answer and "office.html" in answer
    run(kajitori, "init", "project", cwd=tmp_path)
    assert "file:" in (tmp_path / "project" / "pyproject.toml").read_text(encoding="utf-8")
