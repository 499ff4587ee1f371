"""This module keeps credentials out of an error that is recorded, shown or logged, by the places where they stand."""

from __future__ import annotations

import re

from kajitori.core.secrets import of_environment

MASK = "***"

_SECRET = (
    r"(?:api|access|secret|private|subscription|functions)[-_]?key|token|secret|passw(?:or)?d|passphrase"
    r"|credentials?|authorization|cookies?|signature|(?<![a-z])(?:auth|pwd|jwt|dsn)"
)
_SECRET_NAME = re.compile(rf"(?:{_SECRET})$", re.IGNORECASE)
_HOLDER_NAME = re.compile(
    r"(?:^|_)(?:client|config|configuration|settings|session|conn|connection|env|environ|deps|request_headers)$"
)
_HOLDER_CLASS = re.compile(r"(?:Client|Config|Configuration|Settings|Credentials?|Auth|Secrets?|Environ)$")

_USERINFO = re.compile(r"(?<=://)[^\s/?#\"'<>]{1,2000}@")
_PARAMETER = re.compile(r"(?<=[?&])([\w.%\[\]-]{1,100})=([^\s&#\"'<>\\)]+)")
_SECRET_PARAMETER = re.compile(r"key|token|secret|pass|pw|sig|auth|code|cred|sess|jwt|appid", re.IGNORECASE)
_LONGEST_PLAIN_PARAMETER = 15
_WEBHOOK = re.compile(r"(/services/T\w+/B\w+/|/api/webhooks/\d+/|/bot(?=\d+:))[\w:-]+")
_HEADER = re.compile(
    r"(\bBearer +(?=[\w.~+/=-]{16})|\b(?:authorization|x-api-key|cookie): *(?:(?:Basic|Bearer|Token) +)?)"
    r"[\w.~+/=-]+",
    re.IGNORECASE | re.ASCII,
)
_FIELD = re.compile(rf"""((?:{_SECRET})(["']) ?: ?\2)(?:(?!\2)[^\\]|\\.)+""", re.IGNORECASE)


def holds_secrets(name: str, value: object) -> bool:
    """Returns whether a value, by its name or its class, is a credential or the kind of object that has one."""
    if value is None or isinstance(value, int | float | BaseException):
        return False
    if _SECRET_NAME.search(name):
        return True
    return not isinstance(value, str) and (
        bool(_HOLDER_NAME.search(name))
        or any(_HOLDER_CLASS.search(kind.__name__) for kind in type(value).__mro__)
    )


def mask_url(url: str) -> str:
    return _PARAMETER.sub(rf"\1={MASK}", mask_text(url))


def mask_text(text: str) -> str:
    """Masks the credentials in a text.
    A short query value with an ordinary name stays, since a message often goes into a later step's key."""
    text = of_environment().mask_ends(text)
    text = _PARAMETER.sub(_masked_parameter, _USERINFO.sub(f"{MASK}@", text))
    for pattern in (_WEBHOOK, _HEADER, _FIELD):
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def _masked_parameter(found: re.Match[str]) -> str:
    if found[2].startswith("[secret:"):  # which says more, and gives nothing away
        return found[0]
    is_plain = len(found[2]) <= _LONGEST_PLAIN_PARAMETER and not _SECRET_PARAMETER.search(found[1])
    return found[0] if is_plain else f"{found[1]}={MASK}"
