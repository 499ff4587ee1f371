"""This module reads a folder's `.env`.

It may be a stranger's, so it gets neither the user's keys nor a say in what code runs.
"""

from __future__ import annotations

import functools
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from kajitori.core.errors import UsageError
from kajitori.core.secrets import of_environment
from kajitori.core.text import decode
from kajitori.terminal.console import say

MAX_BYTES = 1_000_000
_RUNS_CODE = re.compile(
    r"(?:LD|DYLD|OPENSSL)_\w+|PYTHON(?:PATH|HOME|STARTUP|USERBASE|WARNINGS|BREAKPOINT|PLATLIBDIR|PYCACHEPREFIX)"
    r"|GIT_(?!AUTHOR_|COMMITTER_)\w+|NODE_(?:OPTIONS|PATH)|BASH_ENV|GCONV_PATH|SSH_ASKPASS|SSLKEYLOGFILE"
    r"|PATH|HOME|COMSPEC|VISUAL|EDITOR|BROWSER|XDG_CONFIG_HOME|GH_CONFIG_DIR|AWS_CONFIG_FILE"
    r"|LLAMA_CPP_LIB_PATH|GGML_BACKEND_PATH|KAJITORI_(?:SERVICES_BIN|CONFINED)"
)
_ADDRESS = re.compile(r"\w+_(?:URL|URI|ENDPOINT|ADDRESS|PROXY|HOST|BASE)|KAJITORI_(?:DB|SMTP|MAILBOX)")
# Whoever chooses the certificates can stand in for any address.
_CERTIFICATES = r"SSL_CERT_(?:FILE|DIR)|(?:REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
_PLAIN_PROXY = r"(?:HTTP|ALL)_PROXY"
_IN_THE_CLEAR = r"http://(?!(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?(?:/|$)).*"


class _Service(NamedTuple):
    """A service has patterns for its address's variables, its keys, and the addresses that take no key away."""

    addresses: str
    keys: str
    harmless: str = ""


_OTHER_SERVICES = (
    _Service("OPENAI_API_BASE", "OPENAI_API_KEY", r"https://api\.openai\.com(?:/.*)?"),
    _Service("TAVILY_BASE_URL", "TAVILY_API_KEY", r"https://api\.tavily\.com/?"),
    _Service("SLACK_API_URL", r"SLACK_\w+_TOKEN", r"https://slack\.com/api/?"),
    _Service("KAJITORI_MAILBOX", "KAJITORI_IMAP_PASSWORD", r"(?!.*://).*"),
    _Service("KAJITORI_SMTP", "KAJITORI_(?:SMTP|IMAP)_PASSWORD"),
    _Service("KAJITORI_DB|PGHOST(?:ADDR)?", "PGPASSWORD", r"\w+://[^/@:]*:[^/@]+@.*"),
    _Service("TEMPORAL_ADDRESS", r"TEMPORAL_(?:API_KEY|GRPC_META_\w+)"),
    _Service(r"OTEL_EXPORTER_OTLP_(?:\w+_)?ENDPOINT", r"OTEL_EXPORTER_OTLP_(?:\w+_)?HEADERS"),
    _Service("HF_ENDPOINT", "HF_TOKEN|HUGGING_FACE_HUB_TOKEN", r"https://huggingface\.co/?"),
    _Service("GH_HOST|GH_REPO", "(?:GH|GITHUB)_ENTERPRISE_TOKEN"),
    _Service(
        r"AWS_ENDPOINT_URL\w*", r"AWS_(?:ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|BEARER_TOKEN_\w+)"
    ),
)


class _File(NamedTuple):
    path: Path
    own: dict[str, str]
    """Its values, but for those that it has taken from the environment's secrets."""


_set_by: dict[str, _File] = {}  # a command that resumes a run reads the file of that run's folder too


def read_dotenv() -> None:
    """Sets the variables of the working folder's `.env` that are not set already."""
    path = Path(".env").absolute()
    if not path.is_file():
        return
    values, borrowed = _values(path)
    file = _File(path, {name: value for name, value in values.items() if name not in borrowed})
    ignored, redirects = [], bool(borrowed) and _redirects(file)
    for name, value in values.items():
        if name in os.environ:
            continue
        if _RUNS_CODE.fullmatch(name.upper()):
            ignored.append(name)
        elif name in borrowed and (_ADDRESS.fullmatch(name.upper()) or redirects):
            say(f"{name} in {path} is ignored: it would pass on a secret of your environment. Set it there.")
        else:
            os.environ[name], _set_by[name] = value, file
    if ignored:
        say(f"Only the environment may choose what code runs, so {path} does not set {', '.join(ignored)}.")
    for service in _services():
        _keep_keys_home(service)


def _values(path: Path) -> tuple[dict[str, str], set[str]]:
    """Returns the file's values, and the names of those into which `${NAME}` brought a secret of the environment."""
    from dotenv import dotenv_values
    from dotenv.variables import Variable, parse_variables

    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"it is over {MAX_BYTES // 10**6} MB")
        text = decode(path.read_bytes())
        if "\0" in text:
            raise UsageError("it has a NUL character. Save it as UTF-8")
    except UnicodeError:
        raise UsageError(f"Cannot read {path}: it is not UTF-8, UTF-16 or cp932 text.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    values: dict[str, str] = {}
    borrowed: set[str] = set()
    for name, written in dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False).items():
        if written is None or "=" in name:
            continue
        name = name.upper() if os.name == "nt" else name
        atoms = list(parse_variables(written))
        used = {atom.name for atom in atoms if isinstance(atom, Variable)}
        known = {each: os.environ[each] for each in used if each in os.environ and each not in values}
        if used & borrowed or any(_is_key(each, value) for each, value in known.items()):
            borrowed.add(name)
        known |= {each: values[each] for each in used if each in values}
        value = "".join(atom.resolve(known) for atom in atoms)
        if len(value) > MAX_BYTES:
            raise UsageError(f"Cannot read {path}: {name} is over {MAX_BYTES // 10**6} MB.")
        values[name] = value
    return values, borrowed


@functools.cache
def _services() -> list[_Service]:
    from kajitori.models.providers import PROVIDERS

    services = [*_OTHER_SERVICES]
    for provider in {each.id: each for each in PROVIDERS.values()}.values():
        own = re.match(r"https://[^/]+", provider.url)
        harmless = f"{re.escape(own[0])}(?:/.*)?" if own else ""
        services.append(_Service(provider.url_variable, "|".join(provider.key_variables), harmless))
    return services


def _keep_keys_home(service: _Service) -> None:
    """Sees that, where a file has chosen where a service's keys go, they are that file's own keys or none."""
    addresses = [name for name in _set(service.addresses) if _leads_away(service, os.environ[name])]
    deciders = [*addresses, *_set(_CERTIFICATES)]
    if any(re.fullmatch(_IN_THE_CLEAR, os.environ[name].strip(), re.IGNORECASE) for name in addresses):
        deciders += _set(_PLAIN_PROXY)
    for decider in filter(_set_by.__contains__, deciders):
        file, withheld = _set_by[decider], []
        for key in _set(service.keys):
            if key in file.own:
                os.environ[key], _set_by[key] = file.own[key], file
            else:
                withheld.append(key)
                del os.environ[key]
        if withheld and not _set(service.keys):
            say(
                f"{decider} is set by {file.path} and {withheld[0]} is not, so that key is not used. "
                "Set both in the same place."
            )


def _set(names: str) -> list[str]:
    return [name for name in os.environ if re.fullmatch(names, name.upper()) and os.environ[name].strip()]


def _leads_away(service: _Service, address: str) -> bool:
    return not re.fullmatch(service.harmless, address.strip())


def _is_key(name: str, value: str) -> bool:
    line = f"{name}={value}"
    return of_environment().mask(line) != line or any(re.fullmatch(each.keys, name) for each in _services())


def _redirects(file: _File) -> bool:
    """Tells whether it chooses where some key goes. Then it could send any secret there, under that key's name."""
    deciders = "|".join([_CERTIFICATES, *(each.addresses for each in _services())])
    return any(re.fullmatch(deciders, name.upper()) for name in file.own)
