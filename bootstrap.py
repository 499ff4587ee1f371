"""Runs a uv command on a machine that has only Python: `python bootstrap.py uv run pytest`.

If uv is not on the PATH, it is installed from PyPI into .bootstrap/, and nowhere else.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / ".bootstrap"


def works(uv: str) -> bool:
    try:
        return subprocess.run([uv, "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


def find_uv() -> str:
    scripts = FOLDER / ("Scripts" if os.name == "nt" else "bin")
    for uv in (shutil.which("uv"), shutil.which("uv", path=str(scripts))):
        if uv and works(uv):
            return uv
    print(f"Installing uv into {FOLDER}", file=sys.stderr)
    pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    has_venv = subprocess.run([sys.executable, "-m", "venv", FOLDER], capture_output=True).returncode == 0
    if has_venv:
        command = [str(scripts / "python"), *pip, "uv"]
    else:  # Debian and Ubuntu ship Python without it
        command = [sys.executable, *pip, "--upgrade", "--target", str(FOLDER), "uv"]
    subprocess.run(command, stdout=sys.stderr, stdin=subprocess.DEVNULL)
    uv = shutil.which("uv", path=str(scripts))
    if uv is None:
        raise SystemExit(
            "uv could not be installed. Install python3-venv or pip, or uv itself: https://docs.astral.sh/uv/"
        )
    return uv


def main() -> int:
    if sys.argv[1:2] != ["uv"]:
        raise SystemExit(__doc__)
    command = [find_uv(), *sys.argv[2:]]
    if os.name == "posix":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too, and decides what it means
    return subprocess.run(command).returncode


if __name__ == "__main__":
    raise SystemExit(main())
