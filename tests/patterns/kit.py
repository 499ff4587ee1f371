"""Kills a pattern in mid-run, with a real signal to a real process, and counts model calls at the server."""

import json
import runpy
import subprocess
import sys
import threading

from kajitori import runs
from kajitori.runtime.sync import wait_for
from kajitori.testing import ModelServer, faults
from tests.helpers import cli, until_sync

MODEL = "openai-chat/m"


def text_of(body):
    """All that a request to the server says, instructions included."""
    return json.dumps(body["messages"], ensure_ascii=False)


def fields_of(body):
    """The fields of the typed answer that a request asks for, if it asks for one."""
    for offered in body.get("tools", ()):
        if offered["function"]["name"] == "final_answer":
            return set(offered["function"]["parameters"]["properties"])
    return set()


def killed_and_resumed(monkeypatch, file, name, task, answer, *, after):
    """Runs `file:name` twice: whole, and killed once `after` model calls have finished, then resumed.

    `answer` makes a reply from a request's body, and keeps no state. Both runs must make as many calls and
    give the same output, which is returned as JSON data.
    """
    answered, lock, reached, killed = [], threading.Lock(), threading.Event(), threading.Event()
    killed.set()

    def script(body):
        with lock:
            if killed.is_set() or len(answered) < after:
                answered.append(body)
                return answer(body)
        reached.set()
        killed.wait(60)
        return faults.status(503, "The caller is dead.")

    with ModelServer(script) as server:
        for variable, value in {**server.env, "KAJITORI_MODEL": MODEL}.items():
            monkeypatch.setenv(variable, value)
        whole = runpy.run_path(str(file))[name].run_sync(task).to_data()
        needed = len(answered)
        assert whole["status"] == "completed" and 0 < after < needed, (whole, needed)
        answered.clear()
        killed.clear()

        code = (
            "import sys; from kajitori.runtime import entry; "
            "entry.load_module(sys.argv[1])[sys.argv[2]].run_sync(sys.argv[3], id='killed')"
        )
        process = subprocess.Popen([sys.executable, "-c", code, str(file), name, task])
        try:
            until_sync(lambda: reached.is_set() or process.poll() is not None)
            assert process.poll() is None, "it ended before it could be killed"
            # A reply that is still on its way has not finished, and may rightly be asked for again.
            until_sync(lambda: wait_for(runs.get("killed")).usage.steps == after)
        finally:
            process.kill()
            process.wait()
            killed.set()
        resumed = json.loads(cli("runs", "resume", "killed", "--json").out)  # which finds the code by itself

    assert len(answered) == needed == resumed["usage"]["steps"]
    assert resumed["output"] == whole["output"]
    return resumed["output"]
