import asyncio
import contextlib
import sys

import psutil
import pytest

from kajitori.core.errors import UsageError
from kajitori.sandbox import ProcessResult, ProcessTimeout, run_process
from kajitori.sandbox.process import MAX_OUTPUT_BYTES

SLEEP = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(100)']%s).pid"
# A child, one in a session of its own and, where there are process groups, one whose parent has gone.
FAMILY = f"""
pids = [os.getpid(), {SLEEP % ""}, {SLEEP % ", start_new_session=True"}]
if sys.platform != "win32":
    orphan = "import subprocess, sys; print({SLEEP % ", stdout=subprocess.DEVNULL"})"
    pids.append(int(subprocess.check_output([sys.executable, "-c", orphan])))
print(*pids, flush=True)
open("pids.tmp", "w").write(" ".join(map(str, pids)))
os.rename("pids.tmp", "pids")
time.sleep(100)
"""


def python(code):
    return [sys.executable, "-c", f"import os, subprocess, sys, time\n{code}"]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


async def survivors(pids):
    for _ in range(500):
        if not any(map(is_alive, pids)):
            break
        await asyncio.sleep(0.02)
    return [pid for pid in pids if is_alive(pid)]


async def test_the_exit_code_and_both_streams_come_back(tmp_path):
    code = "sys.stdout.write(os.path.basename(os.getcwd())); sys.stderr.write('no'); sys.exit(3)"
    assert await run_process(python(code), cwd=tmp_path) == ProcessResult(3, tmp_path.name, "no")


async def test_input_larger_than_a_pipe_is_passed_as_utf8():
    text = "見積" * 100_000
    result = await run_process(python("sys.stdout.buffer.write(sys.stdin.buffer.read())"), input=text)
    assert result.stdout == text


async def test_a_program_may_leave_its_input_unread():
    assert (await run_process(python("pass"), input=b"x" * 1_000_000)).exit_code == 0


async def test_a_program_that_reads_its_input_does_not_wait():
    assert (await run_process(python("sys.stdout.write(repr(sys.stdin.read()))"))).stdout == "''"


async def test_a_background_child_that_keeps_the_pipe_open_is_not_waited_for():
    pid = int((await run_process(python(f"print({SLEEP % ''})"))).stdout)
    assert is_alive(pid)
    psutil.Process(pid).kill()


async def test_a_cancel_ends_the_whole_process_tree(tmp_path):
    task = asyncio.create_task(run_process(python(FAMILY), cwd=tmp_path))
    while not (tmp_path / "pids").exists() and not task.done():
        await asyncio.sleep(0.02)
    pids = list(map(int, (tmp_path / "pids").read_text(encoding="utf-8").split()))
    assert all(map(is_alive, pids))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await survivors(pids) == []


async def test_a_cancel_while_the_program_starts_ends_it():
    before = set(psutil.Process().children())
    task = asyncio.create_task(run_process(python("time.sleep(100)")))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert set(psutil.Process().children()) <= before


async def test_a_timeout_ends_the_whole_process_tree_and_keeps_the_output(tmp_path):
    for timeout in (1, 4, 16):  # a busy machine may need longer to start the family
        with pytest.raises(ProcessTimeout, match="did not finish") as caught:
            await run_process(python(FAMILY), cwd=tmp_path, timeout=timeout)
        if pids := list(map(int, caught.value.stdout.split())):
            break
    assert len(pids) >= 3
    assert await survivors(pids) == []


async def test_a_flood_of_output_keeps_its_start_and_its_end():
    code = "sys.stdout.buffer.write(('start' + '語' * 3_000_000 + 'end').encode())"
    output = (await run_process(python(code))).stdout
    assert output.startswith("start語") and output.endswith("語end") and "bytes left out" in output
    assert len(output.encode()) < MAX_OUTPUT_BYTES + 100


async def test_output_that_is_not_utf8_still_comes_back():
    code = "sys.stdout.buffer.write('見積'.encode('cp932')); sys.stderr.buffer.write(b'a\\x81')"
    assert await run_process(python(code)) == ProcessResult(0, "見積", "a\ufffd")


async def test_a_command_that_cannot_run_says_why(tmp_path):
    with pytest.raises(UsageError, match="as a list"):
        await run_process("git status")
    with pytest.raises(FileNotFoundError):
        await run_process([tmp_path / "absent"])
