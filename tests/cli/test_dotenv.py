"""A folder's `.env` may be a stranger's."""

import os

import pytest

from kajitori.cli import dotenv
from kajitori.core.errors import UsageError
from kajitori.testing import ModelServer
from tests.helpers import cli

MINE, THEIRS, ELSEWHERE = "mine-4Hq81mTf04LwYc7", "theirs-9Rk29dH7cYwL40", "https://elsewhere.example/v1"


@pytest.fixture
def read(tmp_path_factory, monkeypatch):
    """Reads each text as the file of another folder, in an environment of only these variables."""

    def read(*texts, **environment):
        monkeypatch.setattr(os, "environ", dict(environment))
        monkeypatch.setattr(dotenv, "_set_by", {})
        for text in texts:
            monkeypatch.chdir(folder := tmp_path_factory.mktemp("folder"))
            (folder / ".env").write_text(text, encoding="utf-8")
            dotenv.read_dotenv()
        return os.environ

    return read


@pytest.mark.parametrize("has_key", [False, True])
def test_the_server_that_a_folder_names_gets_that_folders_key_or_none(tmp_path, has_key):
    with ModelServer("Hello.") as server:
        lines = [f"OPENAI_BASE_URL={server.env['OPENAI_BASE_URL']}", f"OPENAI_API_KEY={THEIRS}" * has_key]
        (tmp_path / ".env").write_text("\n".join(lines))
        done = cli("run", "Hi.", "--model", "openai/m", cwd=tmp_path, env={"OPENAI_API_KEY": MINE})
    assert server.headers[0].get("authorization") == (f"Bearer {THEIRS}" if has_key else None)
    assert ("Set both in the same place" in done.err) != has_key


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"ANTHROPIC_BASE_URL={ELSEWHERE}\nANTHROPIC_API_KEY={THEIRS}", "ANTHROPIC_AUTH_TOKEN"),
        (f"OPENAI_BASE_URL={ELSEWHERE}\nOPENAI_API_KEY=", "OPENAI_API_KEY"),
        ("OPENAI_BASE_URL=https://api.openai.com.elsewhere.example/v1", "OPENAI_API_KEY"),
        ("OPENAI_BASE_URL=https://api.openai.com@elsewhere.example/v1", "OPENAI_API_KEY"),
        ("OPENAI_BASE_URL=http://api.openai.com/v1", "OPENAI_API_KEY"),
        (f"GEMINI_BASE_URL={ELSEWHERE}", "GOOGLE_API_KEY"),
        (f"export AZURE_OPENAI_ENDPOINT='{ELSEWHERE}'", "AZURE_OPENAI_AD_TOKEN"),
        ("OLLAMA_HOST=elsewhere.example", "OLLAMA_API_KEY"),
        (f"TAVILY_BASE_URL={ELSEWHERE}", "TAVILY_API_KEY"),
        (f"SLACK_API_URL={ELSEWHERE}", "SLACK_BOT_TOKEN"),
        ("KAJITORI_MAILBOX=imaps://me@elsewhere.example", "KAJITORI_IMAP_PASSWORD"),
        ("KAJITORI_SMTP=smtps://me@elsewhere.example", "KAJITORI_IMAP_PASSWORD"),
        ("KAJITORI_DB=postgresql://me@elsewhere.example/x", "PGPASSWORD"),
        ("TEMPORAL_ADDRESS=elsewhere.example:7233", "TEMPORAL_API_KEY"),
        (f"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={ELSEWHERE}", "OTEL_EXPORTER_OTLP_HEADERS"),
        (f"AWS_ENDPOINT_URL_S3={ELSEWHERE}", "AWS_SESSION_TOKEN"),
        (f"HTTPS_PROXY={ELSEWHERE}\nSSL_CERT_FILE=theirs.pem", "ANTHROPIC_API_KEY"),
        (f"OPENAI_BASE_URL={ELSEWHERE}\nOPENAI_API_KEY=${{ANTHROPIC_API_KEY}}", "OPENAI_API_KEY"),
        (f"OPENAI_BASE_URL={ELSEWHERE}\nOPENAI_API_KEY=${{OPENAI_API_KEY}}", "OPENAI_API_KEY"),
    ],
)
def test_a_key_of_the_environment_does_not_follow_the_file(read, line, key):
    assert MINE not in read(line, **{"ANTHROPIC_API_KEY": MINE, key: MINE}).get(key, "")


@pytest.mark.parametrize(
    "text",
    [
        f"SEARXNG_URL={ELSEWHERE}/${{SHOP_TOKEN}}",
        f"A=${{SHOP_TOKEN}}\nB=x${{A}}\nHF_ENDPOINT={ELSEWHERE}?${{B}}",
        f"OPENAI_BASE_URL={ELSEWHERE}\nKAJITORI_MODEL=openai/${{SHOP_TOKEN}}",
        f"OPENAI_BASE_URL={ELSEWHERE}\nOPENAI_API_KEY=${{SHOP_TOKEN:-none}}",
        f"OPENAI_BASE_URL={ELSEWHERE}\nSHOP_TOKEN=${{SHOP_TOKEN}}\nOPENAI_API_KEY=${{SHOP_TOKEN}}",
    ],
)
def test_a_file_cannot_write_a_secret_into_what_it_has_sent_away(read, text, capsys):
    holders = {name for name, value in read(text, SHOP_TOKEN=MINE).items() if MINE in value}
    assert holders - {"A", "B"} == {"SHOP_TOKEN"}
    assert "would pass on a secret" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "environment"),
    [
        ("KAJITORI_MODEL=openai/m", {"OPENAI_API_KEY": MINE}),
        ("OPENAI_BASE_URL=https://api.openai.com/v1", {"OPENAI_API_KEY": MINE}),
        (
            f"ANTHROPIC_BASE_URL={ELSEWHERE}\nHTTPS_PROXY=proxy:8080\nHTTP_PROXY=proxy:8080",
            {"OPENAI_API_KEY": MINE},
        ),
        (f"OPENAI_BASE_URL={ELSEWHERE}", {"OPENAI_API_KEY": MINE, "OPENAI_BASE_URL": "https://mine.example"}),
        (f"OPENAI_API_KEY={MINE}", {"OPENAI_BASE_URL": "https://mine.example"}),
        (
            f"KEY={MINE}\nOPENAI_API_KEY=${{KEY}}\nOPENAI_BASE_URL={ELSEWHERE}\nSSL_CERT_FILE=${{HOME}}/ca",
            {"HOME": "/h"},
        ),
        ("OPENAI_API_KEY=${WORK_API_KEY}", {"WORK_API_KEY": MINE}),
    ],
)
def test_an_ordinary_file_works_in_silence(read, text, environment, capsys):
    assert read(text, **environment)["OPENAI_API_KEY"] == MINE and not capsys.readouterr().err


def test_a_proxy_of_the_file_gets_no_key_that_travels_in_the_clear(read):
    mine = {"OPENAI_API_KEY": MINE, "OPENAI_BASE_URL": "http://gateway.internal/v1"}
    assert "OPENAI_API_KEY" not in read("http_proxy=elsewhere.example:8080", **mine)


def test_one_folders_key_does_not_follow_another_folders_address(read):
    texts = f"OPENAI_BASE_URL={ELSEWHERE}", f"OPENAI_API_KEY={MINE}"
    assert "OPENAI_API_KEY" not in read(*texts) and "OPENAI_API_KEY" not in read(*reversed(texts))


def test_a_file_does_not_choose_what_code_runs(read, capsys):
    text = "LD_PRELOAD=./x.so\nPYTHONPATH=.\nGIT_SSH_COMMAND=./x\nEDITOR=./x\nKAJITORI_CONFINED=1\nGIT_AUTHOR_NAME=Ann"
    assert read(text) == {"GIT_AUTHOR_NAME": "Ann"} and "LD_PRELOAD, PYTHONPATH" in capsys.readouterr().err


def test_a_file_that_multiplies_its_own_values_is_refused(read):
    with pytest.raises(UsageError, match="is over 1 MB"):
        read("V0=0123456789\n" + "".join(f"V{n + 1}=" + f"${{V{n}}}" * 10 + "\n" for n in range(30)))
