"""An MCP server on stdio, written without the SDK so that it can misbehave: `puppet.py FOLDER [HABIT...]`.

It lists the tools in FOLDER/tools.json, two to a page, and logs its starts, calls and cancels there.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

FOLDER, HABITS = Path(sys.argv[1]), sys.argv[2:]
SENDING = threading.Lock()


def log(name, line):
    with open(FOLDER / name, "a", encoding="utf-8") as file:
        print(line, file=file)


def send(**message):
    with SENDING:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(said, **more):
    return {"content": [{"type": "text", "text": said}], **more}


def call(name, arguments):
    log("calls", name)
    if name == "die":
        print(f"fatal: the disk is full (token {os.environ.get('SHOP_TOKEN')})", file=sys.stderr, flush=True)
        os._exit(3)
    if name == "hang":
        print("waiting for the database", file=sys.stderr, flush=True)
        time.sleep(100)
    while name == "wait" and not (FOLDER / "go").exists():
        time.sleep(0.01)
    if name == "announce":
        send(method="notifications/tools/list_changed")
    if name == "environment":
        return text(json.dumps(dict(os.environ)))
    return (
        arguments["result"]
        if name == "returns"
        else text(f"{name} {json.dumps(arguments, ensure_ascii=False)}")
    )


def answer(method, params):
    if method == "initialize":
        said = FOLDER / "instructions"
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "puppet", "version": "1"},
            "instructions": said.read_text(encoding="utf-8") if said.exists() else "",
        }
    if method == "tools/list":
        tools, at = json.loads((FOLDER / "tools.json").read_bytes()), int(params.get("cursor", 0))
        if "endless" in HABITS:
            return {"tools": [], "nextCursor": "2"}
        return {"tools": tools[at : at + 2], **({"nextCursor": str(at + 2)} if tools[at + 2 :] else {})}
    return call(params["name"], params.get("arguments", {})) if method == "tools/call" else None


def handle(request):
    if code := (request.get("params") or {}).get("arguments", {}).get("error_code"):
        send(id=request["id"], error={"code": code, "message": "No luck"})
    elif (result := answer(request["method"], request.get("params") or {})) is None:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
    else:
        send(id=request["id"], result=result)


log("pids", os.getpid())
if "stubborn" in HABITS:  # it outlives its input, ignores SIGTERM, and has a child that holds its pipes
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log("pids", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid)
if "banner" in HABITS:
    print("Puppet 1.0 へようこそ\n{not json\n", flush=True)
if "noisy" in HABITS:
    print("debug " * 1_000_000, file=sys.stderr, flush=True)
if "broken" in HABITS or (FOLDER / "broken").exists():
    sys.exit(f"Error: the token {os.environ.get('SHOP_TOKEN')} was refused")
if "mute" in HABITS:
    print("still loading", file=sys.stderr, flush=True)
    time.sleep(100)
for line in sys.stdin.buffer:
    if "id" in (request := json.loads(line)):
        threading.Thread(target=handle, args=(request,), daemon=True).start()
    elif request["method"] == "notifications/cancelled":
        log("cancels", request["params"]["requestId"])
if "stubborn" in HABITS:
    time.sleep(100)
