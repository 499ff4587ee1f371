"""Our fixes, pasted into a real nginx in front of a careless application, clear their findings."""

import os
import shutil
import socket
import subprocess

import pytest
from yarl import URL

from kajitori.apps.audit import Policy, Target, audit, scanning
from tests.helpers import until_sync

NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NGINX, reason="needs nginx")]

PAGE = "<form></form><script src=http://cdn.example/a.js></script><img src=http://cdn.example/a.png>"
BARE = {}
CARELESS = {
    "Strict-Transport-Security": "max-age=86400",
    "Content-Security-Policy": "default-src * 'unsafe-inline' 'unsafe-eval'; frame-ancestors *",
    "X-Content-Type-Options": "yes",
    "Referrer-Policy": "unsafe-url",
    "Permissions-Policy": "camera=*",
    "Cross-Origin-Opener-Policy": "unsafe-none",
    "Set-Cookie": "PHPSESSID=1; SameSite=True",
    "set-cookie": "XSRF-TOKEN=1",
    "Set-cookie": "access_token=1",
    "SET-COOKIE": "theme=dark",
    "Access-Control-Allow-Origin": scanning.STRANGER,
    "Access-Control-Allow-Credentials": "true",
    "X-Powered-By": "PHP/5.6",
    "X-XSS-Protection": "1",
    "X-Debug": "1",
}
POLICY = Policy.model_validate(
    {
        "require": {
            "hsts_max_age": 63_072_000,
            "headers": [{"name": "X-Frame-Options", "contains": "DENY"}],
            "forbidden_headers": ["X-Debug"],
        }
    }
)


@pytest.fixture
def behind_nginx(website, certificate, tmp_path, monkeypatch):
    """Audits the application through an nginx that has these lines in its server block."""
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "site.pem")
    application = website({}, tls=False)

    def audited(headers, lines):
        application.pages["/"] = (200, [("Content-Type", "text/html"), *headers.items()], PAGE)
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            secure, plain = one.getsockname()[1], other.getsockname()[1]
        folders = "".join(f"{n}_temp_path {n};" for n in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (tmp_path / "n.conf").write_text(
            f"""daemon off; master_process off; pid {secure}.pid; events {{}}
            http {{ access_log off; {folders}
              server {{ listen 127.0.0.1:{secure} ssl; listen 127.0.0.1:{plain};
                ssl_certificate site.pem; ssl_certificate_key site.pem;
                {lines}
                location / {{ proxy_pass {application.url}; }} }} }}"""
        )
        monkeypatch.setattr(scanning, "plain_url", lambda url: URL(f"http://127.0.0.1:{plain}/"))
        with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "n.conf", "-e", "stderr"]) as nginx:
            try:
                until_sync(lambda: (tmp_path / f"{secure}.pid").exists() or nginx.poll() is not None)
                assert nginx.poll() is None, lines
                targets = [Target.of(f"https://127.0.0.1:{secure}")]
                (site,) = audit.run_sync(targets, policy=POLICY, summarise=False).output.sites
            finally:
                nginx.kill()
        assert "unverified" not in site.checks.values()
        return site

    return audited


@pytest.mark.parametrize("headers", [BARE, CARELESS], ids=["bare", "careless"])
def test_the_fixes_clear_their_findings_singly_and_together(headers, behind_nginx):
    before = behind_nginx(headers, "")
    by_fix = {}
    for finding in before.findings:
        if not finding.passed:
            by_fix.setdefault(finding.fix["nginx"], set()).add(finding.id)
    assert len(by_fix) >= 12
    for fix, cleared in by_fix.items():
        assert not cleared & {finding.id for finding in behind_nginx(headers, fix).findings}, fix
    assert before.fix("nginx").count("add_header X-Frame-Options") == 1
    assert set(behind_nginx(headers, before.fix("nginx")).checks.values()) == {"pass"}
