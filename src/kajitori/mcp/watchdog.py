"""This module runs a server, and ends its whole process group once the server or kajitori is gone, even by `kill -9`.

A script for POSIX, started as the leader of a session: `python -I -S watchdog.py PARENT_PID COMMAND...`.
"""

import os
import signal
import sys
import time

POLL_SECONDS = 0.2
GRACE_SECONDS = 1.0


def main(parent: int, command: list[str]) -> None:
    if sys.platform == "win32":
        raise SystemExit("On Windows a job object does this.")
    try:
        # Python ignores these two signals, and the server would inherit that.
        child = os.posix_spawnp(command[0], command, os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        raise SystemExit(f"Cannot run {command[0]}: {error.strerror}") from None
    os.close(0)
    os.close(1)  # or the client would not see the server's end of the pipe close
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, lambda *_: watch(parent))
    signal.setitimer(signal.ITIMER_REAL, POLL_SECONDS, POLL_SECONDS)
    try:
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            how = f"exit status {code}" if code > 0 else f"signal {-code}"
            os.write(2, f"\n[It ended with {how}.]\n".encode())
    finally:
        os.killpg(0, signal.SIGKILL)


def watch(parent: int) -> None:
    if sys.platform != "win32" and os.getppid() != parent:
        signal.setitimer(signal.ITIMER_REAL, 0)
        os.killpg(0, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
