"""A real service on loopback that keeps a ledger of what it has done, and can be made to misbehave."""

import contextlib
import http.server
import json
import socket
import struct
import threading
import time
import urllib.request


class Service(http.server.ThreadingHTTPServer):
    """`faults` are met by the next requests in turn. A number is a status, and those of `REFUSALS` do no work."""

    REFUSALS = (400, 429, 503)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.faults, self.ledger, self.keys = [], [], []

    def handle_error(self, *_): ...

    def post(self, what, key=""):
        body = json.dumps({"what": what, "key": key}).encode()
        with urllib.request.urlopen(self.url, body, timeout=5) as response:
            return response.read().decode()

    def find(self, what):
        return f"did {what}" if what in self.ledger else None


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_): ...

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        service = self.server
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        fault = service.faults.pop(0) if service.faults else 200
        service.keys.append(asked["key"])
        if fault == "late":  # the connection breaks while the request is still on its way
            threading.Timer(0.3, service.ledger.append, [asked["what"]]).start()
        elif fault not in ("drop", *service.REFUSALS):
            service.ledger.append(asked["what"])
        if fault == "slow":
            time.sleep(0.3)
            fault = 200
        if isinstance(fault, int):
            body = f"did {asked['what']}".encode()
            self.send_response(fault)
            self.send_header("content-length", str(len(body)))
            self.send_header("location", "/receipt")
            self.end_headers()
            self.wfile.write(body)
        elif fault != "close":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


@contextlib.contextmanager
def serving():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
