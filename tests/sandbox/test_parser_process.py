import asyncio
import os
import sys
from contextlib import closing

import psutil
import pytest

from kajitori.sandbox import ParserProcess

SOURCE = """
import os, time

def parse(body, how=""):
    print("noise", flush=True)
    if how == "refuse":
        raise LookupError("読めない")
    if how == "hang":
        time.sleep(600)
    if how == "die":
        os._exit(1)
    if how == "grow":
        return bytes(bytearray(400_000_000))
    if how == "import":
        import planted
    return body or str(os.getpid()).encode()
"""


@pytest.fixture
def parser(tmp_path, monkeypatch):
    """Its function is on a path that only this interpreter knows, and the working folder is on that path too."""
    for folder, name in (("library", "toy_parser"), ("work", "planted")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text(SOURCE, encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.chdir(tmp_path / "work")
    from toy_parser import parse

    with closing(ParserProcess(parse, refusal=LookupError, memory_bytes=200_000_000)) as process:
        yield process


def test_one_process_answers_every_request_and_outlives_a_refusal(parser):
    pid, body = parser.parse_sync(b""), os.urandom(3_000_000)
    assert parser.parse_sync(body) == body
    with pytest.raises(LookupError, match="読めない"):
        parser.parse_sync(b"", "refuse")
    assert parser.parse_sync(b"") == pid


@pytest.mark.parametrize("how", ["die", "import", *["grow"] * (sys.platform == "linux")])
def test_a_process_that_fails_is_replaced(parser, how):
    with pytest.raises(ChildProcessError):
        parser.parse_sync(b"", how)
    assert parser.parse_sync(b"next") == b"next"


@pytest.mark.slow
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_timeout_or_a_cancel_ends_the_process(parser, cancelled):
    pid = int(await parser.parse(b"", timeout=60))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(
            parser.parse(b"", "hang", timeout=60 if cancelled else 0.1), 0.1 if cancelled else 60
        )
    assert not psutil.pid_exists(pid)
    assert await parser.parse(b"next", timeout=60) == b"next"


def test_a_closed_parser_starts_no_process(parser):
    pid = int(parser.parse_sync(b""))
    parser.close()
    assert not psutil.pid_exists(pid)
    with pytest.raises(ChildProcessError):
        parser.parse_sync(b"")
