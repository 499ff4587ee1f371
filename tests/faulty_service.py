"""A loopback HTTP service that misbehaves as its path says, and real clients to call it with."""

import asyncio
import contextlib
import http.client
import http.server
import socket
import struct
import threading
import urllib.request
from urllib.parse import urlsplit

PATIENCE = 20
KEY = "sk-do-not-store-0123456789"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length") or 0))
        self.close_connection = True
        fault = urlsplit(self.path).path.split("/")[1]
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault == "silent":
            self.server.closing.wait(PATIENCE)
        elif fault == "babble":
            self.wfile.write(b"this is no status line\r\n\r\n")
        elif fault == "cut":
            self.reply(200, b'{"ok": tr', length=500)
        elif fault == "html":
            self.reply(200, b"<html>")
        elif fault == "moved":
            self.reply(303, b"{}", Location="/404")
        elif fault.startswith("slack-"):
            self.reply(200, b'{"ok": false, "error": "%s"}' % fault[6:].encode())
        elif fault != "close":
            body = (
                '{"__type": "QueueDoesNotExist", "message": "在庫なし",'
                ' "error": {"code": "no_stock", "type": "invalid_request_error"}}'
            )
            self.reply(int(fault), body.encode(), **{"Retry-After": "7", "Set-Cookie": f"session={KEY}"})

    do_GET = do_POST

    def reply(self, status, body, length=None, **headers):
        self.send_response(status)
        headers |= {"Content-Type": "application/json; charset=utf-8", "Content-Length": length or len(body)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class Server(http.server.ThreadingHTTPServer):
    def handle_error(self, *args):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.closing = threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.closing.set()
            server.shutdown()


@contextlib.contextmanager
def refusing():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def with_requests(url, timeout=PATIENCE):
    import requests

    response = requests.post(url, data=b"x", timeout=timeout, headers={"Authorization": f"Bearer {KEY}"})
    response.raise_for_status()
    response.json()


def with_urllib3(url, timeout=PATIENCE):
    import urllib3

    retries = urllib3.Retry(total=0, status_forcelist=range(400, 600), allowed_methods=None)
    with urllib3.PoolManager() as pool:
        pool.request("POST", url, body=b"x", timeout=timeout, retries=retries).json()


def with_httpx(url, timeout=PATIENCE):
    import httpx2

    headers = {"Authorization": f"Bearer {KEY}"}
    httpx2.post(url, content=b"x", timeout=timeout, headers=headers).raise_for_status().json()


def with_async_httpx(url, timeout=PATIENCE):
    import httpx2

    async def post():
        async with httpx2.AsyncClient(timeout=timeout, follow_redirects=True) as client:
            (await client.post(url, content=b"x")).raise_for_status().json()

    asyncio.run(post())


def with_urllib(url, timeout=PATIENCE):
    request = urllib.request.Request(url, b"x", {"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request, timeout=timeout) as response:
        response.read()


def with_http_client(url, timeout=PATIENCE):
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(parts.netloc, timeout=timeout)) as connection:
        connection.request("POST", parts.path, b"x")
        connection.getresponse().read()


def with_aiohttp(url, timeout=PATIENCE):
    import aiohttp

    async def post():
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout)) as session,
            session.post(url, data=b"x", headers={"Authorization": f"Bearer {KEY}"}) as response,
        ):
            response.raise_for_status()
            await response.json()

    asyncio.run(post())


def sqs(url, timeout=PATIENCE):
    import boto3
    from botocore.config import Config

    return boto3.client(
        "sqs",
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id="dummy",
        aws_secret_access_key=KEY,
        config=Config(read_timeout=timeout, retries={"total_max_attempts": 1}),
    )


def with_boto3(url, timeout=PATIENCE):
    sqs(url, timeout).send_message(QueueUrl=url, MessageBody="x")


def with_openai(url, timeout=PATIENCE):
    import openai

    with openai.OpenAI(base_url=url, api_key=KEY, timeout=timeout, max_retries=0) as client:
        client.post("/x", cast_to=object, body={})


def with_anthropic(url, timeout=PATIENCE):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key=KEY, timeout=timeout, max_retries=0) as client:
        client.post("/x", cast_to=object, body={})


def with_slack(url, timeout=PATIENCE):
    import slack_sdk

    client = slack_sdk.WebClient(KEY, base_url=f"{url}/", timeout=timeout, retry_handlers=[])
    client.chat_postMessage(channel="C1", text="x")


CLIENTS = [
    with_requests,
    with_urllib3,
    with_httpx,
    with_async_httpx,
    with_urllib,
    with_http_client,
    with_aiohttp,
    with_boto3,
    with_openai,
    with_anthropic,
    with_slack,
]
