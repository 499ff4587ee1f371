"""A stand-in for GitHub's REST API, for the real `gh`. It listens on a Unix socket, so nothing can leave."""

import contextlib
import json
import shutil
import socketserver
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

HOST = "github.localhost"
PROJECT = "acme/site"
TOKEN = "ghp_" + "fake" * 9

needs_gh = pytest.mark.skipif(not shutil.which("gh"), reason="needs GitHub's command, gh")


@dataclass
class GitHub:
    """Put `env` in the environment. `pulls` holds each pull request's title, body, head, base and html_url."""

    bare: Path | None
    env: dict[str, str] = field(default_factory=dict)
    pulls: list[dict] = field(default_factory=list)
    requests: list[tuple[str, str]] = field(default_factory=list)
    stall: bool = False
    """Open the pull request, and never say so."""
    status: int = 201
    """Open the pull request, and answer with this."""
    closing: threading.Event = field(default_factory=threading.Event)

    def answer(self, method, target, body):
        url = urlsplit(target)
        if (method, url.path) == ("GET", f"/repos/{PROJECT}"):
            return 200, {"full_name": PROJECT, "default_branch": "main"}
        if url.path != f"/repos/{PROJECT}/pulls":
            return 404, {"message": "Not Found"}
        if method == "GET":
            head = dict(parse_qsl(url.query)).get("head")
            return 200, [pull for pull in self.pulls if head in (None, pull["head"])]
        if problem := self._problem(body):
            return 422, {"message": "Validation Failed", "errors": [{"resource": "PullRequest", **problem}]}
        number = len(self.pulls) + 1
        self.pulls.append({**body, "number": number, "html_url": f"http://{HOST}/{PROJECT}/pull/{number}"})
        self.pulls[-1]["state"] = "open"
        if self.stall:
            self.closing.wait()
        return self.status, self.pulls[-1]

    def _problem(self, pull):
        for side in ("base", "head") if self.bare else ():
            ref = f"refs/heads/{pull[side].rpartition(':')[2]}"
            if subprocess.run(["git", "--git-dir", self.bare, "show-ref", "--quiet", ref]).returncode:
                return {"field": side, "code": "invalid"}
        if any(known["head"] == pull["head"] for known in self.pulls):
            return {"code": "custom", "message": f"A pull request already exists for {pull['head']}."}
        return None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github = self.server.github
        github.requests.append((self.command, self.path))
        body = self._body()
        if TOKEN in self.headers.get("Authorization", ""):
            status, answer = github.answer(self.command, self.path, json.loads(body or "null"))
        else:
            status, answer = 401, {"message": "Bad credentials"}
        content = json.dumps(answer).encode()
        with contextlib.suppress(OSError):  # a client that gave up
            self.send_response(status)
            self.send_header("Content-Type", "application/json; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def fake_github(bare=None):
    """Given the bare repository that is pushed to, it refuses a pull request between branches not there."""
    github = GitHub(bare)
    with (
        tempfile.TemporaryDirectory(prefix="gh") as folder,  # a socket's path must be short
        socketserver.ThreadingUnixStreamServer(f"{folder}/socket", _Handler) as server,
    ):
        server.github = github
        Path(folder, "config.yml").write_text(f"http_unix_socket: {folder}/socket\n", encoding="utf-8")
        github.env = {"GH_CONFIG_DIR": folder, "GH_HOST": HOST, "GH_REPO": f"{HOST}/{PROJECT}"}
        github.env |= {"GH_TOKEN": TOKEN, "GH_ENTERPRISE_TOKEN": TOKEN, "GH_TELEMETRY": "0"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield github
        finally:
            github.closing.set()
            server.shutdown()
