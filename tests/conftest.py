import contextlib
import os
import secrets
import signal
import tempfile
from pathlib import Path

import pytest

from kajitori.runtime.sync import wait_for
from kajitori.testing import ModelServer
from tests import event_shapes, fleet_servers, tiers

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
PROVIDERS = ("OPENAI_", "ANTHROPIC_", "OPENROUTER_", "GEMINI_", "GOOGLE_API", "AZURE_OPENAI_", "OLLAMA_")
SERVICES = (
    "TAVILY_",
    "SEARXNG_",
    "SLACK_",
    "AWS_",
    "OTEL_",
    "CLAUDE_CONFIG_DIR",
    "KAJITORI_IMAP",
    "KAJITORI_SMTP",
    "KAJITORI_MAIL",
    "KAJITORI_DIGEST",
    "KAJITORI_TOKENS",
    "KAJITORI_LOG",
    "HACKER_NEWS_",
    "TEMPORAL_",
)

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def new_folder(tmp_path_factory):
    """Makes folders apart from pytest's own, each of which costs a listing of all that came before it."""
    parent = tmp_path_factory.mktemp("homes")
    return lambda name: Path(tempfile.mkdtemp(prefix=name, dir=parent))


@pytest.fixture(autouse=True)
def home(request, new_folder, monkeypatch):
    """Gives the test a journal of its own, and no way to reach the developer's accounts."""
    for name in list(os.environ):
        if name.startswith((*PROVIDERS, *SERVICES, "KAJITORI_EMBEDDINGS", "KAJITORI_CONFINED")) or name in (
            "KAJITORI_MODEL",
            "KAJITORI_MODEL_TIMEOUT",
            "KAJITORI_DB",
            "KAJITORI_SECRET",
            "KAJITORI_LEASE_SECONDS",
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("KAJITORI_LANG", "en")
    folder = new_folder("home")
    monkeypatch.setenv("KAJITORI_HOME", str(folder))
    if not request.node.get_closest_marker("local_model"):
        monkeypatch.setenv("KAJITORI_CACHE", str(new_folder("cache")))
    return folder


@pytest.fixture(autouse=True)
def store_kind(request, home):
    """Tests marked `both_stores` are the contract that each store keeps. KAJITORI_TEST_STORE moves the rest."""
    kind = _store_of(request.node, getattr(request, "param", None))
    if kind == "postgres":
        request.getfixturevalue("postgres")
        if not hasattr(request, "param"):  # a test that was written for locks waits out each kill
            request.getfixturevalue("monkeypatch").setenv("KAJITORI_LEASE_SECONDS", "2")
    return kind


def _store_of(item, given):
    if item.get_closest_marker("sqlite_only"):
        return "sqlite"
    return given or os.environ.get("KAJITORI_TEST_STORE", "sqlite")


@pytest.fixture(autouse=True)
def misshapen_events():
    """Fails a test in which the product writes an event that its type does not describe."""
    with pytest.MonkeyPatch.context() as patch:  # the test may undo its own
        yield (found := event_shapes.watch_writers(patch))
    assert not found, "Mend the writer, or describe its data in src/kajitori/events.py."


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if marked("both_stores") and not marked("sqlite_only"):
        metafunc.parametrize("store_kind", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def postgres(home, monkeypatch):
    """Yields the URL of an empty database, which is now the journal."""
    with fleet_servers.fresh_database() as url:
        monkeypatch.setenv("KAJITORI_DB", url)
        yield url


@pytest.fixture
def fleet(postgres, monkeypatch):
    """Makes both of the fleet's settings, and returns the name of a task queue of the test's own."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", fleet_servers.temporal_address())
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", queue := f"test-{secrets.token_hex(4)}")
    return queue


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return DATA


@pytest.fixture
def sandbox(tmp_path_factory):
    from kajitori import Workspace

    if doubt := wait_for(Workspace(tmp_path_factory.mktemp("probe"), confined=False).doubt()):
        pytest.skip(f"needs the sandbox: {doubt}")


@pytest.fixture
def serve(monkeypatch):
    """Starts a model server, and points every hosted model at it."""

    def start(*script):
        server = servers.enter_context(ModelServer(*script))
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return server

    with contextlib.ExitStack() as servers:
        yield start


def pytest_xdist_auto_num_workers(config):
    """The whole suite is spread over the cores. For a few chosen tests, starting workers costs more."""
    return 0 if config.option.file_or_dir or config.option.keyword else min(4, os.cpu_count() or 1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the slow tests. The model needs every core, so its tests come last and go to one worker."""
    items.sort(key=lambda item: bool(item.get_closest_marker("local_model")))
    for item in items:
        if item.get_closest_marker("local_model"):
            item.add_marker(pytest.mark.xdist_group("local_model"))
        given = item.callspec.params.get("store_kind") if hasattr(item, "callspec") else None
        if tiers.is_slow(item, _store_of(item, given)):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    tiers.begin(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With KAJITORI_TEST_NO_SKIPS set, as in CI, only missing data sets excuse a test."""
    report = yield
    if (
        report.skipped
        and os.environ.get("KAJITORI_TEST_NO_SKIPS")
        and "shared/data" not in str(report.longrepr)
    ):
        report.outcome = "failed"
        report.longrepr = f"This test may not be skipped here: {report.longrepr}"
    return report
