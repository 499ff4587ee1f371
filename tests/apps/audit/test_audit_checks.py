"""Values are judged as a browser would act on them."""

import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest

from kajitori import UsageError
from kajitori.apps.audit import Policy, Target, judging
from kajitori.apps.audit.observation import read_page
from kajitori.apps.audit.rules import RULES, SERVERS, fix_for
from kajitori.apps.audit.urls import listed
from kajitori.language import Words

HSTS, CSP = "Strict-Transport-Security: ", "Content-Security-Policy: "
STRICT = "default-src 'none'; "
META_CSP = f'http-equiv=Content-Security-Policy content="{STRICT}"'
URL = "https://shop.example/"


def judged(text, url=URL, policy=None):
    return judging.judge(Target.of(url, text).pasted, "en", policy or Policy(), date(2030, 1, 15))


def found(site, check):
    return {
        each.id: each.severity for each in site.findings if each.check == check and each.severity != "Info"
    }


@pytest.mark.parametrize(
    ("check", "headers", "expected"),
    [
        ("hsts", f"{HSTS}max-age=86400", {"hsts-short": "Medium"}),
        ("hsts", f"{HSTS}max-age=0", {"hsts-short": "High"}),
        ("hsts", 'STRICT-transport-security: MAX-AGE="31536000"', {}),
        ("hsts", f"{HSTS}max-age=5\n{HSTS}max-age=31536000", {"hsts-short": "Medium"}),
        ("hsts", f"{HSTS}max-age=31536000; max-age=31536000", {"hsts-invalid": "High"}),
        ("hsts", f"{HSTS}max-age={'9' * 5000}", {}),
        ("csp", f"{CSP}{STRICT}script-src 'unsafe-inline'", {"csp-unsafe-inline": "High"}),
        ("csp", f"{CSP}{STRICT}script-src 'unsafe-inline' 'nonce-aB3='", {}),
        ("csp", f"{CSP}{STRICT}script-src 'unsafe-inline' 'nonce-'", {"csp-unsafe-inline": "High"}),
        ("csp", f"{CSP}{STRICT}script-src 'strict-dynamic' 'sha256-aB3=' https: 'unsafe-inline'", {}),
        ("csp", f"{CSP}{STRICT}script-src 'nonce-aB3=' https:", {"csp-wildcard": "High"}),
        ("csp", f"{CSP}{STRICT}script-src *.shop.example", {}),
        ("csp", f"{CSP}{STRICT}script-src 'self'; script-src-elem *", {"csp-wildcard": "High"}),
        ("csp", f"{CSP}{STRICT}script-src-attr 'unsafe-inline'", {"csp-unsafe-inline": "High"}),
        ("csp", f"{CSP}{STRICT}script-src 'unsafe-eval'", {"csp-unsafe-eval": "Medium"}),
        ("csp", f"{CSP}default-src self", {"csp-invalid": "Low"}),
        ("csp", f"{CSP}default-src * 'unsafe-inline'\n{CSP}default-src 'self'", {}),
        ("csp", f"{CSP}default-src * 'unsafe-inline', default-src 'self'", {}),
        ("csp", f"{CSP}frame-ancestors 'none'", {"csp-scripts-unrestricted": "High"}),
        ("csp", f"Content-Security-Policy-Report-Only: {STRICT}", {"csp-report-only": "Critical"}),
        ("framing", f"{CSP}frame-ancestors *\nX-Frame-Options: DENY", {"framing-wildcard": "Medium"}),
        ("framing", "X-Frame-Options: deny\nx-frame-options: DENY", {}),
        ("nosniff", "X-Content-Type-Options: NoSniff\nX-Content-Type-Options: nosniff", {}),
        ("referrer", "Referrer-Policy: no-referrer, unsafe-url, new", {"referrer-unsafe": "Medium"}),
        ("permissions", "Permissions-Policy: camera 'none'", {"permissions-invalid": "Low"}),
        ("permissions", "Permissions-Policy: usb=(), camera=*", {"permissions-wildcard": "Low"}),
        ("permissions", 'Permissions-Policy: camera=(self "https://a.example"), fullscreen=*', {}),
        ("permissions", "Permissions-Policy: camera=(), usb=(),", {"permissions-invalid": "Low"}),
        ("framing", "x-amz-meta-build.id: 7\nX-Frame-Options: DENY", {}),
        ("isolation", "Cross-Origin-Opener-Policy: unsafe-none", {"coop-missing": "Low"}),
        ("isolation", 'Cross-Origin-Opener-Policy: same-origin; report-to="a"', {}),
        ("cookies", "Set-Cookie: sid=Secure; HttpOnly", {"cookie-session-no-secure": "High"}),
        ("cookies", "Set-Cookie: XSRF-TOKEN=1; secure; samesite=LAX\nSet-Cookie: author=1; Secure", {}),
        ("cookies", "Set-Cookie: sid=1; Secure=true; HttpOnly = True", {}),
        ("cookies", "Set-Cookie: sid=1; Secure; HttpOnlyish", {"cookie-session-no-httponly": "High"}),
        ("cookies", "Set-Cookie: access_token=1; Secure", {"cookie-session-no-httponly": "High"}),
        (
            "cookies",
            "Set-Cookie: sid=; Max-Age=0\nSet-Cookie: jwt=; expires=Thu, 01-Jan-1970 00:00:01 GMT",
            {},
        ),
        ("cookies", "Set-Cookie: a=1; Max-Age=60; Expires=1 Jan 1970", {"cookie-no-secure": "Low"}),
        ("csp", f"{CSP}default-src 'self' frame-ancestors 'none'", {"csp-invalid": "Low"}),
        ("csp", f"{CSP}{STRICT}object-src data:", {"csp-objects": "Low"}),
        ("csp", f"A: b\n\n<noscript><img src=p></noscript><meta {META_CSP}>", {}),
        ("csp", f"A: b\n\n<noscript><meta {META_CSP}></noscript><form>", {"csp-missing": "Critical"}),
        (
            "referrer",
            "Referrer-Policy: no-referrer\n\n<meta name=referrer content=always>",
            {"referrer-unsafe": "Medium"},
        ),
        ("cors", "Access-Control-Allow-Origin: null", {"cors-null-origin": "Medium"}),
        ("versions", "Server: AmazonS3", {}),
        (
            "versions",
            "Server: Apache/2\nX-Powered-By: PHP",
            {"version-server": "Low", "version-framework": "Low"},
        ),
        ("deprecated", "X-XSS-Protection: 0", {}),
        ("deprecated", "X-XSS-Protection: 1; mode=block", {"deprecated-headers": "Low"}),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_value_is_judged(check, headers, expected):
    site = judged(headers)
    assert (found(site, check), site.checks[check]) == (expected, "fail" if expected else "pass")


@pytest.mark.parametrize(
    ("kind", "body", "severity"),
    [
        ("text/html", "", "Critical"),
        ("text/html", "<form></form>", "Critical"),
        ("text/html", "<SCRIPT SRC=/a.js></SCRIPT>", "Critical"),
        ("text/html", "<p title='>' onclick=go()>", "Critical"),
        ("text/html", "<p>Hi</p><!-- <form> --><script type='application/ld+json'>{}</script>", "Medium"),
        ("text/html", "<body><meta http-equiv=content-security-policy content='default-src x'>", "Medium"),
        ("text/html", "<a href='JavaScript:go()'>", "Critical"),
        ("application/json", "{}", "Low"),
    ],
)
def test_no_csp_is_as_severe_as_the_page_makes_it(kind, body, severity):
    assert found(judged(f"HTTP/2 200\ncontent-type: {kind}\n\n{body}"), "csp") == {"csp-missing": severity}


def test_a_right_hsts_is_listed_with_a_word_on_preload():
    (finding,) = (each for each in judged(f"{HSTS}max-age=31536000").findings if each.id == "hsts-ok")
    assert (finding.severity, finding.passed) == ("Info", True) and "preload" in finding.title


def test_what_pasted_headers_cannot_show_is_unverified():
    site = judged("Access-Control-Allow-Origin: https://a.example\nAccess-Control-Allow-Credentials: true")
    assert {name for name, outcome in site.checks.items() if outcome == "unverified"} == set(site.unverified)
    assert set(site.unverified) == {"https", "cors", "mixed_content"}


def test_only_a_strangers_origin_shows_that_origins_are_echoed():
    echo = "> Origin: {0}\n< HTTP/2 200\n< access-control-allow-origin: {0}\n< access-control-allow-credentials: true"
    assert judged(echo.format("https://stranger.example")).checks["cors"] == "fail"
    assert judged(echo.format("https://shop.example")).checks["cors"] == "unverified"


def test_a_policy_cannot_require_a_value_that_is_never_read(tmp_path):
    (tmp_path / "p.yaml").write_text("require:\n  headers:\n    - name: X-Auth-Mode\n      contains: sso\n")
    with pytest.raises(UsageError, match="X-Auth-Mode may hold a secret"):
        Policy.read(tmp_path / "p.yaml")


def test_headers_past_the_limit_are_not_judged():
    assert "over the limit" in judged(CSP + "a b," * 100_000).problem


def test_mixed_content_is_told_from_links():
    body = "<a href=http://a.example><img src='HTTP://b.example/i?key=1'><form action=http://c.example>"
    evidence = {each.id: each.evidence for each in judged(f"Server: x\n\n{body}").findings}
    assert (evidence["mixed-passive"], evidence["mixed-active"]) == (
        "<img> HTTP://b.example/i",
        "<form> http://c.example",
    )


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["<div>", "<a b='", "<!--", "<a ", "<script>", "<a b= ", "&#99"])
def test_hostile_markup_is_read_in_one_pass(piece):
    assert read_page("<form>" + piece * 100_000).forms == 1


def test_every_rule_has_its_words_and_its_fixes():
    say = Words(judging.__file__, "ja")
    for name, rule in RULES.items():
        assert say(name) and say(f"risk.{rule.risk}") and say(f"advice.{rule.fix}")
        assert rule.fix == "policy" or fix_for(rule.fix).keys() == SERVERS.keys()


PAIRS = [("content-type", "text/html"), ("x-frame-options", "DENY"), ("server", "nginx/1.2")]
LINES = "".join(f"{name}: {value}\n" for name, value in PAIRS)
FORMS = {
    "curl -I": f"$ curl -I {URL}\r\nHTTP/2 200 \r\n{LINES}\r\n",
    "curl -iL by a proxy": "HTTP/1.1 200 Connection established\n\nHTTP/1.1 301 Moved\nLocation: /a\nExpect-CT: 1\n\n"
    f"HTTP/2 103\nlink: </a>\n\nHTTP/2 200\n{LINES}\n<html>\nHTTP/1.1 500 in the body\nExpect-CT: 1",
    "curl -v": "*   Trying\n> GET / HTTP/2\n> cookie: a=1\n>\n{ [5 bytes data]\n  0 --:--:-- 0< HTTP/2 200\n"
    + "".join(f"< {name}: {value}\n" for name, value in PAIRS)
    + "< \n* Connection left intact",
    "no status": "\ufeff\n" + LINES.replace("\n", "\n\n"),
    "pseudo-headers": f":status: 200\n{LINES}",
    "wget": "  HTTP/1.1 200 OK\n" + "".join(f"  {name}: {value}\n" for name, value in PAIRS),
    "full-width colons": LINES.replace(": ", "："),
    "Chrome": f"Request URL\n{URL}\nStatus Code\n200 OK\nReferrer Policy\norigin\n"
    + LINES.replace(": ", "\n")
    + ":authority\nshop.example\ncookie\na=1",
    "Chrome with colons": f"Request URL:\n{URL}\n" + LINES.replace(": ", ":\n"),
    "Firefox": json.dumps({"応答ヘッダー (1 kB)": {"headers": [{"name": n, "value": v} for n, v in PAIRS]}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_pasted_headers_read_the_same_in_every_form(form):
    assert Target.of(URL, FORMS[form]).pasted.response.headers == PAIRS


@pytest.mark.parametrize("text", ["", "<html>", "Server: x\nsome words", '{"a": 1}', "a: b\n" * 1_001])
def test_what_is_not_headers_is_refused(text):
    with pytest.raises(UsageError):
        Target.of(URL, text)


@pytest.mark.parametrize(
    "text", ["HTTP/2 403\nserver: x", "Status Code\n503\nserver\nx", "HTTP/2 301\nlocation: /"]
)
def test_a_pasted_block_page_or_redirect_is_not_graded(text):
    site = judged(text)
    assert not site.findings and set(site.checks.values()) == {"unverified"}


def test_a_list_of_urls_reads_as_people_write_it():
    text = "URL\n# ours\n\nShop.Example  # main\nｓｈｏｐ．ｅｘａｍｐｌｅ\nlocalhost:8000\nhttps://例え.example/a#top\n"
    assert [Target.of(each).url for each in listed(text, "urls.txt")] == [
        URL,
        URL,
        "http://localhost:8000/",
        "https://xn--r8jz45g.example/a",
    ]
    with pytest.raises(UsageError, match=r"urls\.txt:2") as error:
        listed("a.example\nftp://me:hunter2@b.example", "urls.txt")
    assert "hunter2" not in str(error.value)


def test_a_policy_adds_requirements_and_its_waivers_stay_visible(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(
        """
require:
  hsts_max_age: 63072000
  headers: [{name: Cache-Control, contains: no-store, severity: high}, {name: Server}]
  forbidden_headers: [X-Debug]
waivers:
  - {finding: csp-missing, url: "shop.example/*", reason: Being rebuilt, expires: 2030/1/15}
  - {finding: framing-missing, reason: A widget, expires: 2030-01-14}
  - {finding: nosniff-missing, url: other.example, reason: Not ours, expires: 2031-01-01}
"""
    )
    site = judged(f"{HSTS}max-age=31536000\nx-debug: 1\nserver: x", policy=Policy.read(path))
    assert found(site, "policy") == {
        "policy-required:cache-control": "High",
        "policy-hsts": "Medium",
        "policy-forbidden:x-debug": "Medium",
    }
    assert {each.id: each.counts for each in site.findings if each.waiver} == {
        "csp-missing": False,
        "framing-missing": True,
    }


@pytest.mark.parametrize(
    "text",
    [
        "waivers:\n  - {finding: csp-misssing, reason: x, expires: 2030-01-01}",
        "waivers:\n  - {finding: csp-missing, reason: x}",
        "require:\n  headers: [{name: A, contains: '\"; return 200;'}]",
    ],
)
def test_a_mistake_in_a_policy_names_its_line(text, tmp_path):
    (path := tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"policy\.yaml:2"):
        Policy.read(path)


def test_the_observatory_is_agreed_with_or_the_docs_say_why_not(data):
    root = Path(__file__).parents[3]
    command = [sys.executable, "-m", "benchmarks.audit", "--data", data]
    lines = subprocess.run(command, cwd=root, capture_output=True, check=True, text=True).stdout.splitlines()
    different = [line.split()[0] for line in lines if ", against " in line]
    docs = (root / "docs" / "audit-checks.md").read_text(encoding="utf-8")
    assert lines[1].split() == ["verdicts", "721"] and f"{721 - len(different)} of 721" in docs
    assert [case for case in different if f"`{case}`" not in docs] == []
