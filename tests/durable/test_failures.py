import dataclasses
import enum
import json
import smtplib
import sqlite3
import subprocess
import sys
from concurrent.futures import Future
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from kajitori import Decision, ModelError, NotStorable, RunFailed, ask_person, step, workflow
from kajitori.core.error_kinds import fate_of, is_network_error
from kajitori.core.text import dump
from kajitori.core.usage import Usage
from kajitori.durable.snapshot import rebuild_failure, record_failure, same_type
from tests import faulty_service as clients
from tests.faulty_service import CLIENTS, KEY, raised, refusing, serving


@pytest.fixture(scope="module")
def url():
    with serving() as address:
        yield address


def stored(error):
    return dump(record_failure(error)).decode()


def again(error):
    """Twice over, since an outer step records the error that an inner one has rebuilt."""
    for _ in range(2):
        error = rebuild_failure(json.loads(stored(error)))
    return error


def of_response(error):
    response = error.response
    return [
        *(response.status_code, response.text, response.content, response.json(), bool(response)),
        *(response.headers["retry-after"], response.headers.get("Absent"), response.url),
        *(error.request.method, error.request.url, response.request.method, hasattr(response, "absent")),
    ]


def of_sdk(error):
    return [*of_response(error), error.status_code, error.body, error.message, getattr(error, "code", None)]


READINGS = {
    clients.with_requests: lambda e: [*of_response(e), e.response.ok, e.response.reason],
    clients.with_httpx: lambda e: [*of_response(e), e.response.is_client_error, e.request.url.path],
    clients.with_urllib: lambda e: [e.code, e.status, e.reason, e.read(), e.headers["retry-after"], e.url],
    clients.with_aiohttp: lambda e: [e.status, e.message, e.headers["retry-after"], e.request_info.url],
    clients.with_boto3: lambda e: [e.response["Error"], e.operation_name],
    clients.with_openai: of_sdk,
    clients.with_anthropic: of_sdk,
    clients.with_slack: lambda e: [e.response["error"], e.response.get("x"), e.response.status_code],
}


@pytest.mark.slow
@pytest.mark.parametrize("client", READINGS)
def test_a_rebuilt_http_error_reads_like_the_live_one(url, client):
    live = raised(client, f"{url}/429")
    rebuilt = again(live)
    assert isinstance(rebuilt, type(live)) and str(rebuilt) == str(live)
    assert READINGS[client](rebuilt) == READINGS[client](live)
    assert isinstance(getattr(rebuilt, "response", None), type(getattr(live, "response", None)))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_rebuilt_error_has_the_same_type_and_fate_and_no_key(url, client):
    with refusing() as port:
        errors = [
            raised(client, each) for each in (f"{url}/reset", f"{url}/cut", f"http://127.0.0.1:{port}/")
        ]
    if client is not clients.with_http_client:
        errors += [raised(client, f"{url}/{status}") for status in (403, 502)]
    for live in errors:
        rebuilt = again(live)
        assert isinstance(rebuilt, type(live)) and same_type(live, record_failure(live))
        assert (fate_of(rebuilt), str(rebuilt)) == (fate_of(live), str(live))
        assert is_network_error(rebuilt) == is_network_error(live)
        assert KEY not in stored(live)


@pytest.mark.parametrize("client", [clients.with_requests, clients.with_httpx, clients.with_urllib])
def test_credentials_in_a_url_are_not_stored(url, client):
    assert "hunter2" not in stored(raised(client, f"{url}/404?api_key=hunter2"))
    assert "hunter2" not in stored(ValueError("cannot reach postgresql://me:hunter2@db/shop"))


def test_recording_leaves_a_streamed_body_to_the_handler(url):
    import requests

    with requests.post(f"{url}/404", stream=True) as response:
        rebuilt = again(raised(response.raise_for_status))
        assert b"no_stock" in response.raw.read()
    with pytest.raises(NotStorable, match="json"):
        rebuilt.response.json()


def test_a_class_that_botocore_makes_is_caught_in_another_process(url):
    code = """
import json, sys
from kajitori.durable.snapshot import rebuild_failure
from tests.faulty_service import sqs
client = sqs(sys.argv[1])
try:
    raise rebuild_failure(json.loads(sys.stdin.buffer.read()))
except client.exceptions.QueueDoesNotExist as error:
    print(error.response["Error"]["Code"])
"""
    assert run_python(code, raised(clients.with_boto3, f"{url}/400"), url) == "QueueDoesNotExist"


def test_an_error_of_a_module_that_is_not_loaded_causes_no_import(url):
    code = """
import json, sys
from kajitori.durable.snapshot import rebuild_failure
try:
    raise rebuild_failure(json.loads(sys.stdin.buffer.read()))
except OSError as error:
    print(type(error).__name__, error.response.status_code, "requests" in sys.modules)
"""
    assert run_python(code, raised(clients.with_requests, f"{url}/410")) == "HTTPError 410 False"


def run_python(code, error, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, input=stored(error).encode(), cwd=root).decode().strip()


class Reason(enum.Enum):
    FUNDS = "funds"


class Point(NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Money:
    amount: Decimal


@dataclasses.dataclass
class ShopConfig:
    value: str


class Order(BaseModel):
    count: int = Field(gt=0)
    code: str = "a"
    colour: str = "red"

    @field_validator("code")
    @classmethod
    def _code(cls, value):
        raise ValueError("no such code")

    @field_validator("colour")
    @classmethod
    def _colour(cls, value):
        raise PydanticCustomError("colour", "no {colour}", {"colour": value})


class Declined(Exception):
    __slots__ = ("detail",)

    def __new__(cls, *, detail):
        return super().__new__(cls)

    def __init__(self, *, detail):
        self.detail = detail

    def __str__(self):
        return f"declined: {self.detail}"


@pytest.mark.parametrize(
    "detail",
    [
        *(Reason.FUNDS, Decimal("1.10"), Point(1), Money(Decimal(3)), Order(count=1), (1, [2]), {1: {"a"}}),
        *(datetime(2026, 1, 2, tzinfo=UTC), datetime(2026, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo")), date.min),
        *(timedelta(1), UUID(int=1), Path("a/b"), b"\xff\0", 10**30, float("inf"), {"is": "lost"}, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_attributes_of_a_users_error_come_back(detail):
    rebuilt = again(Declined(detail=detail))
    assert type(rebuilt) is Declined and type(rebuilt.detail) is type(detail) and rebuilt.detail == detail


def violate_a_constraint():
    with sqlite3.connect(":memory:") as connection:
        connection.executescript("create table t (a unique); insert into t values (1), (1)")


@pytest.mark.parametrize(
    ("live", "names"),
    [
        (subprocess.CalledProcessError(3, ["x"], b"\xffout", b"err"), "returncode cmd stdout stderr"),
        (subprocess.TimeoutExpired("x", 1.5), "cmd timeout output"),
        (raised(Path("/no/such").rename, "/no/other"), "errno strerror filename filename2"),
        (OSError("plain"), "errno filename"),
        (smtplib.SMTPDataError(552, b"large"), "smtp_code smtp_error"),
        (smtplib.SMTPRecipientsRefused({"a@example.com": (550, b"no")}), "recipients"),
        (raised(violate_a_constraint), "sqlite_errorcode sqlite_errorname"),
        (raised(json.loads, "[1,\n x"), "msg doc pos lineno colno"),
        (raised("あ".encode, "ascii"), "encoding object start end reason"),
        (raised(compile, "a b", "f", "exec"), "msg lineno offset"),
        (ModuleNotFoundError("no", name="x"), "name"),
        (ModelError("busy", fault="transient", status=529, usage=Usage()), "fault status usage"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_common_errors_come_back(live, names):
    rebuilt = again(live)
    assert (type(rebuilt), str(rebuilt), rebuilt.args) == (type(live), str(live), live.args)
    for name in names.split():
        assert getattr(rebuilt, name) == getattr(live, name)


def test_a_validation_error_keeps_its_lines():
    live = raised(Order, count=0, code="z", colour="blue")
    rebuilt = again(live)
    assert type(rebuilt) is ValidationError and str(rebuilt) == str(live)
    assert repr(rebuilt.errors()) == repr(live.errors())


def test_a_postgresql_error_keeps_its_diagnostics(postgres):
    import psycopg

    with psycopg.connect(postgres) as connection:
        live = raised(connection.execute, "create table t (a int unique); insert into t values (1), (1)")
    rebuilt = again(live)
    assert type(rebuilt) is psycopg.errors.UniqueViolation
    assert (rebuilt.sqlstate, rebuilt.diag.constraint_name) == ("23505", "t_a_key")


async def test_a_failed_run_comes_back_with_its_error():
    @workflow
    async def broken() -> None:
        raise KeyError("k")

    with pytest.raises(RunFailed) as caught:
        await broken.run()
    assert again(caught.value).run == caught.value.run
    assert again(raised(lambda: caught.value.run.output)).run_id == caught.value.run.id


def test_the_last_attempt_of_a_retrying_library_comes_back():
    attempt = Future()
    attempt.set_exception(ConnectionResetError(104, "reset"))
    rebuilt = again(RuntimeError(attempt))
    assert (rebuilt.args[0].exception().errno, fate_of(rebuilt)) == (104, "unknown")


def test_groups_causes_and_notes_come_back():
    inner = Declined(detail=1)
    inner.add_note("order 7")
    live = ExceptionGroup("both", [KeyError("k"), ExceptionGroup("inner", [inner])])
    inner.__cause__, live.__cause__ = OSError(28, "full"), inner
    inner.__cause__.__context__ = inner
    try:
        raise again(live)
    except* Declined as group:
        found = group.exceptions[0].exceptions[0]
    except* KeyError:
        pass
    assert (found.detail, found.__notes__, found.__cause__.errno) == (1, ["order 7"], 28)


@pytest.mark.parametrize("use", [bool, str, len, lambda value: value == 1, lambda value: value.field])
def test_what_was_not_kept_raises_when_it_is_used(use):
    live = RuntimeError("no")
    vars(live).update(shop=ShopConfig(KEY), api_key=KEY, client={"k": KEY}, thing=object(), big="x" * 10**6)
    assert KEY not in stored(live)
    rebuilt = again(live)
    for name in vars(live):
        with pytest.raises(NotStorable, match=f"does not keep `{name}`"):
            use(getattr(rebuilt, name))


@pytest.mark.slow
def test_a_record_is_bounded_and_still_matches_every_member():
    loop = []
    loop += [loop] * 50
    members = [ValueError("x" * 50_000) for _ in range(2_000)]
    live = ExceptionGroup("many", [*members, KeyError(loop)])
    assert len(stored(live)) < 10**6 and len(stored(KeyError(loop))) < 10**6
    assert again(live).subgroup(KeyError)


def test_the_first_stored_form_is_still_read():
    data = {
        "type": "builtins.FileNotFoundError",
        "args": [2, "No", "a"],
        "attributes": {"n": 1},
        "message": "",
    }
    error = rebuild_failure(data)
    assert (type(error), error.filename, error.n) == (FileNotFoundError, "a", 1)


@pytest.mark.both_stores
async def test_a_handler_takes_the_same_branch_after_a_resume(url):
    import httpx2

    seen = []

    def reserve() -> None:
        clients.with_httpx(f"{url}/409")

    @workflow
    async def order() -> None:
        try:
            await step(reserve, effect="send")
        except httpx2.HTTPStatusError as error:
            seen.append((error.response.status_code, error.response.json()["message"]))
        await ask_person("Go on?", bool)

    await order.resume((await order.run()).id, Decision("answer", result=True))
    assert seen == [(409, "在庫なし")] * 2
