"""This module finds keys, tokens and passwords: by the issuer's format, or by the name that they are assigned to."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kajitori.control.guards.spans import Folded, Span, merged

SECRET_KINDS = ("api_key", "private_key", "token", "password")

_ISSUED = re.compile(
    r"""(?<![\w-])(?:
      (?P<api_key>
          sk-[\w-]{20,} | [sr]k_(?:live|test)_[A-Za-z0-9]{16,} | whsec_[A-Za-z0-9]{24,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9]) | AIza[\w-]{35} | GOCSPX-[\w-]{24,}
        | SG\.[\w-]{16,40}\.[\w-]{16,} | gsk_[A-Za-z0-9]{40,} | xai-[A-Za-z0-9]{40,} )
    | (?P<token>
          gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{22,} | glpat-[\w-]{20,} | (?:xox[abeprs]|xapp)-[\w-]{10,}
        | npm_[A-Za-z0-9]{36,} | pypi-[\w-]{50,} | hf_[A-Za-z0-9]{30,} | ya29\.[\w-]{20,}
        | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]* | https://hooks\.slack\.com/services/[\w/]{20,} )
    )""",
    re.X | re.A,
)
# One that is cut short is still a key, so the closing line is optional.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:\s{0,64}+(?:(?:Proc-Type|DEK-Info|Version|Comment): [^\n]{0,100}|[A-Za-z0-9+/=]{16,}+))++"
    r"(?:[\sA-Za-z0-9+/=]{0,40}-----END [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----)?"
)
_IN_URL = re.compile(r"://[^\s:/@]{0,100}:(?P<value>[^\s/@]{3,200})@[\w\[]", re.A)
_IN_HEADER = re.compile(
    r"(?:Bearer|Authorization[\"']?: ?[\"']?(?:Basic|Token)) +(?P<value>[\w.~+/-]{16,}=*)", re.A | re.I
)
_IN_COMMAND = re.compile(
    r"(?:--password +|\bcurl [^\n]{0,200}?(?<= )(?:-u|--user) +[\"']?[\w.@-]{1,100}:"
    r"|\bmysql(?:dump)? [^\n]{0,200}?(?<= )-p)[\"']?(?P<value>(?!-)(?:(?![\"'`<>])[!-~]){6,200}+)",
    re.A,
)
_ASSIGNED = re.compile(
    r"(?:(?P<password>pass(?:word|wd|phrase)|パスワード|暗証番号|(?<![a-z])pwd?|(?<=[a-z]_)(?-i:PASS))"
    r"|(?:api|access|secret|private|account|signing|encryption|master)[ _-]?key(?:_base)?|(?-i:_KEY)"
    r"|(?<=[?&])key|secret|(?<!page_)(?<!page)token|APIキー|トークン|シークレット)"
    r"\\?[\"']?(?: {0,24}(?:=>|:=|[:=]|は)| is:?|>(?=[^\s<]{4,200}</)) {0,24}\\?(?P<quote>[\"'`「])?"
    r"(?P<value>(?:(?![\"'`\\,;<>])[!-~]){4,}+)",
    re.A | re.I,
)
_STAND_IN = re.compile(
    r"example|your|changeme|placeholder|redacted|dummy|x{4}|\*{3}|\.{3}|^[$%{\[(/]|^(?:sha|aes|utf)-?\d+$|^(?:argon2|pbkdf2|base64)|^\d+-[a-z]+$"
    r"|^pass(?:word)?$|^secret$",
    re.I,
)
_CODE = re.compile(
    r"[A-Za-z_][\w.:>-]*[(\[].*|[A-Za-z_]+(?:\.[A-Za-z_]\w*)+\)*|[A-Z]+(?:_[A-Z0-9]+)+|\w+://.*"
)
_COUNTERS = ("年", "文字", "桁", "件", "回")


def find_secrets(text: str) -> list[Span]:
    """Returns the secrets in a text, in order and without overlaps. The kinds are those of `SECRET_KINDS`."""
    folded = Folded(text)
    return merged(map(folded.unfold, _secrets(folded.text)))


def _secrets(text: str) -> Iterator[Span]:
    for match in _ISSUED.finditer(text):
        if not re.search(
            r"(?i)^sk-[a-z]+(?:-[a-z]+){2,}$|[x*]{12}$", match[0]
        ):  # words, or a blank to fill in
            yield Span(match.lastgroup or "token", *match.span())
    for match in _PRIVATE_KEY.finditer(text):
        yield Span("private_key", *match.span())
    for kind, pattern in (("password", _IN_URL), ("token", _IN_HEADER)):
        for match in pattern.finditer(text):
            if not _STAND_IN.search(match["value"]) and (kind == "password" or _is_mixed(match["value"])):
                yield Span(kind, *match.span("value"))
    for match in _IN_COMMAND.finditer(text):
        if _is_mixed(match["value"]) and not _STAND_IN.search(match["value"]):
            yield Span("password", *match.span("value"))
    for match in _ASSIGNED.finditer(text):
        value = match["value"] if match["quote"] else match["value"].rstrip(".)]}")
        if _STAND_IN.search(value) or _CODE.fullmatch(value):
            continue
        start = match.start("value")
        if match["password"]:
            if value.isdigit() and text.startswith(_COUNTERS, match.end()):
                continue
            # In capitals it is a variable of a .env or Compose file, whose value needs no quotes.
            is_literal = match["quote"] or match[0].startswith(("PASSWORD=", "PASS=", "PASSWORD: "))
            if any(map(str.isdigit, value)) or (len(value) >= 8 and (is_literal or _is_mixed(value))):
                yield Span("password", start, start + len(value))
        elif len(value) >= 16 and _is_mixed(value):
            yield Span("token" if "token" in match[0][:5].lower() else "api_key", start, start + len(value))


def _is_mixed(value: str) -> bool:
    """Tells whether it looks made by a machine, where a name in a program is made of words."""
    has_digits = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return has_digits or len(re.findall(r"[a-z][A-Z]", value)) * 5 > len(value)
