import subprocess
import sys

import pytest

from kajitori.journal.locks import Locks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a lock to its descriptor")
START = "import os, sys; from kajitori.journal.locks import Locks; locks = Locks(sys.argv[1])\n"
FORKS = """
assert locks.take("run")
if os.fork() == 0:
    print("forked", flush=True)
    sys.stdin.read()
os._exit(0)
"""


def test_a_tool_that_reads_the_lock_file_frees_no_run(tmp_path):
    locks = Locks(path := tmp_path / "journal.lock")
    assert locks.take("a") and locks.take("b")
    locks.release("b")
    path.read_bytes()
    probe = START + "print(locks.is_taken('a'), locks.is_taken('b'))"
    assert subprocess.check_output([sys.executable, "-c", probe, path], text=True) == "True False\n"


def test_a_forked_child_does_not_keep_the_runs_of_its_dead_parent(tmp_path):
    command = [sys.executable, "-c", START + FORKS, path := tmp_path / "journal.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n" and parent.wait() == 0
        assert Locks(path).take("run")
