"""A Slack workspace on loopback: the Web API, Socket Mode and signed HTTP events, for the real Bolt client.

    with FakeSlack() as slack:              # give `slack.env` to the bot's process
        slack.dm("Hello")                   # waits for the bot to connect, and for its acknowledgement
        card = slack.wait_for("Approve")    # a message of the bot's, by its text or a button's label
        slack.click(card, "Edit")
        slack.submit(body="New text")       # fields by their labels
        slack.messages()                    # the bot's messages as they now stand

Every method blocks, so call it through `asyncio.to_thread` if the bot shares the test's event loop.
"""

import asyncio
import copy
import hashlib
import hmac
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import urlencode

import aiohttp
from aiohttp import web

TEAM, BOT = "T1", "UBOT"
BOT_TOKEN, APP_TOKEN, SIGNING_SECRET = "xoxb" + "-fake-1", "xapp" + "-fake-1", "signing" + "-fake-1"
PATIENCE = 60


class Refused(Exception):
    """Becomes `{"ok": false, "error": ...}`."""


@dataclass
class Message:
    channel: str
    ts: str
    user: str
    text: str
    thread_ts: str | None = None
    blocks: list = field(default_factory=list)
    extra: dict = field(default_factory=dict)
    """Of a person's message, more fields for its event; of the bot's, the arguments of its last call."""
    edits: list = field(default_factory=list)
    """What it showed before each edit."""

    @property
    def shown(self):
        """What a reader sees, without the buttons."""
        return "\n".join(map(_shown, self.blocks)).strip() if self.blocks else self.text

    @property
    def buttons(self):
        return {each["text"]["text"]: each for each in nodes(self.blocks) if each.get("type") == "button"}

    @property
    def pings(self):
        """Whom Slack would notify."""
        found = [
            each["type"]
            for each in nodes(self.blocks)
            if each.get("type") in ("broadcast", "user", "usergroup")
        ]
        marked = [each for each in nodes(self.blocks) if each.get("type") == "mrkdwn"]
        is_parsed = self.extra.get("link_names") or self.extra.get("parse") in ("full", "client")
        for text, parses in [
            (self.text, is_parsed),
            *((each["text"], not each.get("verbatim")) for each in marked),
        ]:
            found += re.findall(r"<(@\w+|!(?:here|channel|everyone|subteam))", text)
            found += re.findall(r"@(?:here|channel|everyone)\b", text) if parses else []
        return sorted(set(found))

    @property
    def unfurls(self):
        """The addresses that Slack might fetch. An edit has no way to forbid that."""
        if self.extra.get("unfurl_links") is False and self.extra.get("unfurl_media") is False:
            return []
        marked = [each["text"] for each in nodes(self.blocks) if each.get("type") == "mrkdwn"]
        links = [each["url"] for each in nodes(self.blocks) if each.get("type") == "link"]
        return links + re.findall(r"https?://[^\s|>]+", " ".join([self.text, *marked]))

    def wire(self):
        data = {"type": "message", "ts": self.ts, "user": self.user, "text": self.text, "team": TEAM}
        data |= {"thread_ts": self.thread_ts} if self.thread_ts else {}
        return data | ({"bot_id": "B1", "blocks": self.blocks} if self.user == BOT else self.extra)


class FakeSlack:
    def __init__(self):
        self.events_url = None
        """Set it to send signed HTTP requests there, in place of Socket Mode."""
        self.page_size = 15  # the least that Slack gives any app
        self.burst = 30  # posts to one channel, after which Slack takes one a second
        self._allowance = {}
        self.calls = []  # (method, arguments)
        self.refused = []  # (method, error)
        self.ephemeral = []  # Messages, whose `user` is who sees them
        self.views = []
        self._late = []
        self._all, self._sockets, self._acks, self._faults, self._triggers = [], [], {}, {}, {}
        self._numbers = itertools.count(1)
        self._epoch = int(time.time())

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._do(self._start())
        return self

    def __exit__(self, *exception):
        self._do(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def env(self):
        return {
            "SLACK_API_URL": f"{self.url}/api/",
            "SLACK_BOT_TOKEN": BOT_TOKEN,
            "SLACK_APP_TOKEN": APP_TOKEN,
            "SLACK_SIGNING_SECRET": SIGNING_SECRET,
        }

    # What people do.

    def write(self, text, *, user="U1", channel="C1", thread_ts=None, **extra):
        """A post that the bot is sent no event for."""
        self._all.append(message := Message(channel, self._ts(), user, text, thread_ts, extra=extra))
        return message

    def dm(self, text, *, user="U1", thread_ts=None, **extra):
        message = self.write(text, user=user, channel=self.dm_of(user), thread_ts=thread_ts, **extra)
        self.deliver(message, "message")
        return message

    def mention(self, text, *, user="U1", channel="C1", thread_ts=None, **extra):
        """Sent as both kinds of event, as it is to an app that subscribes to both."""
        message = self.write(f"<@{BOT}> {text}", user=user, channel=channel, thread_ts=thread_ts, **extra)
        self.deliver(message, "app_mention")
        self.deliver(message, "message")
        return message

    def deliver(self, message, kind, /, *, retry=0, **changes):
        event = {**message.wire(), "type": kind, "channel": message.channel, "event_ts": message.ts}
        if kind == "message":
            event["channel_type"] = "im" if message.channel.startswith("D") else "channel"
        payload = {
            "type": "event_callback",
            "team_id": TEAM,
            "event_id": f"Ev{kind}{message.ts}",
            "event": event | changes,
            "is_ext_shared_channel": "user_team" in event,
            "authorizations": [{"team_id": TEAM, "user_id": BOT, "is_bot": True}],
        }
        return self.send("events_api", payload, retry)

    def click(self, message, label, *, user="U1"):
        """`message` may be an old copy, as on a screen that has not caught up."""
        trigger = f"trigger-{next(self._numbers)}"
        self._triggers[trigger] = user
        payload = {
            "type": "block_actions",
            "team": {"id": TEAM},
            "user": {"id": user, "team_id": TEAM},
            "channel": {"id": message.channel},
            "container": {"type": "message", "message_ts": message.ts, "channel_id": message.channel},
            "message": message.wire(),
            "trigger_id": trigger,
            "actions": [{**message.buttons[label], "block_id": "b", "action_ts": self._ts()}],
        }
        self.send("interactive", payload)

    def dialog(self):
        """The dialog that is open, once there is one."""
        return self.until(lambda: self.views and self.views[-1])

    def submit(self, fields=None, *, user="U1", view=None, **more):
        """Fill in a dialog by its labels. Returns the errors that it then shows, also by label."""
        view, given = view or self.dialog(), {**(fields or {}), **more}
        inputs = {block["label"]["text"]: block for block in view["blocks"] if block["type"] == "input"}
        assert given.keys() <= inputs.keys(), f"the dialog has {list(inputs)}"
        values = {}
        for label, block in inputs.items():
            text = given.get(label, block["element"].get("initial_value"))
            assert len(text or "") <= 3_000, "Slack would not let that be typed"
            values[block["block_id"]] = {
                block["element"]["action_id"]: {"type": "plain_text_input", "value": text or None}
            }
        payload = {
            "type": "view_submission",
            "team": {"id": TEAM},
            "user": {"id": user, "team_id": TEAM},
            "view": {**view, "state": {"values": values}},
        }
        errors = (self.send("interactive", payload) or {}).get("errors", {})
        if not errors and view in self.views:
            self.views.remove(view)
        return {
            label: errors[block["block_id"]] for label, block in inputs.items() if block["block_id"] in errors
        }

    def send(self, kind, payload, retry=0):
        """Returns what the bot acknowledged it with."""
        return self._do(
            self._post(kind, payload, retry) if self.events_url else self._push(kind, payload, retry)
        )

    # What they see.

    @staticmethod
    def dm_of(user):
        return f"D{user}"

    def messages(self, channel=None):
        """Copies of the bot's messages, oldest first."""
        own = [each for each in list(self._all) if each.user == BOT and channel in (None, each.channel)]
        return copy.deepcopy(own)

    def wait_for(self, text, channel=None):
        """The bot's latest message that shows this text or has this button."""
        return self.until(
            lambda: [each for each in self.messages(channel) if text in each.shown or text in each.buttons]
        )[-1]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            seen = [each.shown[:200] for each in (*self.messages(), *self.ephemeral)]
            assert time.monotonic() < deadline, (
                f"it never happened; Slack has {seen} and refused {self.refused}"
            )
            time.sleep(0.01)
        return result

    # What goes wrong.

    def fail(self, method, *faults):
        """The next calls meet these: 429, 500, an error's name, "lost" (done, but never answered), "hang"
        (done, and kept waiting), "late" (never answered, and done after the history was read), or None (no fault)."""
        self._faults.setdefault(method, []).extend(faults)

    def disconnect(self):
        """As Slack does every few hours."""
        old = self._sockets.pop()
        self._do(old.send_json({"type": "disconnect", "reason": "refresh_requested"}))

    # The server.

    def _do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE + 10)

    def _ts(self):
        return f"{self._epoch}.{next(self._numbers):06d}"

    async def _start(self):
        app = web.Application(client_max_size=10**7)
        app.router.add_route("*", "/api/{method}", self._api)
        app.router.add_get("/socket", self._socket)
        self._runner = web.AppRunner(app, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _stop(self):
        await self._runner.cleanup()

    async def _socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "hello", "num_connections": 1})
        self._sockets.append(socket)
        try:
            async for frame in socket:
                ack = json.loads(frame.data)
                self._acks[ack["envelope_id"]] = ack.get("payload")
        finally:
            if socket in self._sockets:
                self._sockets.remove(socket)
        return socket

    async def _push(self, kind, payload, retry):
        """If the connection dies before the acknowledgement, the next one gets the envelope."""
        envelope, sent_on = f"envelope-{next(self._numbers)}", None
        frame = {"type": kind, "envelope_id": envelope, "payload": payload, "retry_attempt": retry}
        async with asyncio.timeout(PATIENCE):
            while envelope not in self._acks:
                if self._sockets and self._sockets[-1] is not sent_on:
                    sent_on = self._sockets[-1]
                    try:
                        await sent_on.send_json({**frame, "accepts_response_payload": kind == "interactive"})
                    except ConnectionError:
                        continue
                await asyncio.sleep(0.002)
        return self._acks[envelope]

    async def _post(self, kind, payload, retry):
        body, form = json.dumps(payload), "application/json"
        if kind == "interactive":
            body, form = urlencode({"payload": body}), "application/x-www-form-urlencoded"
        headers = {
            "Content-Type": form,
            **signed(body),
            **({"X-Slack-Retry-Num": str(retry)} if retry else {}),
        }
        async with asyncio.timeout(PATIENCE), aiohttp.ClientSession() as session:
            while True:
                try:
                    async with session.post(self.events_url, data=body, headers=headers) as response:
                        text = await response.text()
                        assert response.status == 200, (response.status, text)
                        return json.loads(text) if text else None
                except aiohttp.ClientConnectorError:  # it is still starting
                    await asyncio.sleep(0.05)

    async def _api(self, request):
        method = request.match_info["method"]
        is_json = request.content_type == "application/json"
        arguments = {**request.query, **(await request.json() if is_json else await request.post())}
        self.calls.append((method, arguments))
        fault = self._faults[method].pop(0) if self._faults.get(method) else None
        if fault == 429 or (method == "chat.postMessage" and self._is_too_fast(arguments["channel"])):
            self.refused.append((method, "ratelimited"))
            return web.json_response(
                {"ok": False, "error": "ratelimited"}, status=429, headers={"Retry-After": "1"}
            )
        if fault == "late":
            request.transport.close()
            self._late.append(arguments)
            return web.Response()
        if fault == 500:
            return web.Response(status=500, text="<html>Server error</html>", content_type="text/html")
        try:
            token = APP_TOKEN if method == "apps.connections.open" else BOT_TOKEN
            _require(request.headers.get("Authorization") == f"Bearer {token}", "invalid_auth")
            _require(fault in (None, "lost", "hang"), fault)
            handler = getattr(self, "_" + method.replace(".", "_").lower(), None)
            _require(handler and "." in method, "unknown_method")
            answer = {"ok": True, **handler(arguments)}
        except Refused as error:
            self.refused.append((method, str(error)))
            answer = {"ok": False, "error": str(error)}
        while self._late and method in ("conversations.history", "conversations.replies"):
            self._chat_postmessage(self._late.pop())
        if fault == "lost":
            request.transport.close()
        if fault == "hang":
            await asyncio.sleep(PATIENCE)
        return web.json_response(answer)

    def _is_too_fast(self, channel):
        now = time.monotonic()
        left, then = self._allowance.get(channel, (self.burst, now))
        left = min(self.burst, left + now - then)
        self._allowance[channel] = (left - 1 if left >= 1 else left, now)
        return left < 1

    def _auth_test(self, arguments):
        return {"team": "Fake", "team_id": TEAM, "user": "kajitori", "user_id": BOT, "bot_id": "B1"}

    def _apps_connections_open(self, arguments):
        return {"url": self.url.replace("http", "ws") + "/socket"}

    def _conversations_open(self, arguments):
        return {"channel": {"id": self.dm_of(arguments["users"])}}

    def _chat_postmessage(self, arguments):
        _check_message(arguments)
        channel = arguments["channel"]
        channel = self.dm_of(channel) if channel.startswith("U") else channel
        text, blocks = arguments.get("text", "")[:40_000], arguments.get("blocks", [])
        message = Message(channel, self._ts(), BOT, text, arguments.get("thread_ts"), blocks, arguments)
        self._all.append(message)
        return {"channel": channel, "ts": message.ts, "message": message.wire()}

    def _chat_postephemeral(self, arguments):
        _check_message(arguments)
        where = (arguments["channel"], self._ts(), arguments["user"])
        self.ephemeral.append(Message(*where, arguments["text"], arguments.get("thread_ts")))
        return {"message_ts": where[1]}

    def _chat_update(self, arguments):
        _check_message(arguments)
        _require(len(arguments.get("text", "").encode()) <= 4_000, "msg_too_long")
        message = self._own(arguments)
        message.edits.append(message.shown)
        message.text, message.blocks = arguments.get("text", ""), arguments.get("blocks", message.blocks)
        message.extra = {"parse": "client"} | arguments
        return {"channel": message.channel, "ts": message.ts}

    def _chat_delete(self, arguments):
        self._all.remove(self._own(arguments))
        return {}

    def _own(self, arguments):
        found = [
            each for each in self._all if (each.channel, each.ts) == (arguments["channel"], arguments["ts"])
        ]
        _require(found, "message_not_found")
        _require(found[0].user == BOT, "cant_update_message")
        return found[0]

    def _conversations_replies(self, arguments):
        here = [each for each in self._all if each.channel == arguments["channel"]]
        root = [each for each in here if each.ts == arguments["ts"]]
        _require(root, "thread_not_found")
        page = self._page([each for each in here if each.thread_ts == arguments["ts"]], arguments)
        return {**page, "messages": [root[0].wire(), *page["messages"]]}

    def _conversations_history(self, arguments):
        top = [each for each in self._all if each.channel == arguments["channel"] and not each.thread_ts]
        return self._page(top[::-1], arguments)

    def _page(self, messages, arguments):
        oldest, latest = float(arguments.get("oldest", 0)), float(arguments.get("latest", "inf"))
        ends = (oldest, latest) if arguments.get("inclusive") in ("1", "true", True) else ()
        within = [each for each in messages if oldest < float(each.ts) < latest or float(each.ts) in ends]
        start = int(arguments.get("cursor") or 0)
        end = start + min(int(arguments.get("limit", 100)), self.page_size)
        more = {"response_metadata": {"next_cursor": str(end)}} if end < len(within) else {}
        return {"messages": [each.wire() for each in within[start:end]], "has_more": bool(more), **more}

    def _views_open(self, arguments):
        view = arguments["view"]
        _require(self._triggers.pop(arguments["trigger_id"], None), "invalid_trigger_id")
        _check_blocks(view["blocks"], 100, "invalid_arguments")
        labels = [view[name]["text"] for name in ("title", "submit", "close") if name in view]
        _require(all(len(label) <= 24 for label in labels), "invalid_arguments")
        _require(len(view.get("private_metadata", "")) <= 3_000, "invalid_arguments")
        _require(len(json.dumps(view, ensure_ascii=False).encode()) <= 250_000, "view_too_large")
        self.views.append(view := {**view, "id": f"V{next(self._numbers)}"})
        return {"view": view}


def signed(body, *, at=None, secret=SIGNING_SECRET):
    at = str(int(at or time.time()))
    digest = hmac.new(secret.encode(), f"v0:{at}:{body}".encode(), hashlib.sha256).hexdigest()
    return {"X-Slack-Request-Timestamp": at, "X-Slack-Signature": f"v0={digest}"}


def nodes(tree):
    """Every object in some blocks, at any depth."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from nodes(child)


def _shown(node):
    kind = node["type"]
    if kind == "actions":
        return ""
    if "elements" in node:
        return ("" if kind.startswith("rich_text_") else "\n").join(map(_shown, node["elements"]))
    text = node.get("text") or node.get("url", "")
    return text if isinstance(text, str) else _shown(text)


def _require(condition, error):
    if not condition:
        raise Refused(error)


def _check_message(arguments):
    blocks = arguments.get("blocks", [])
    _require(arguments.get("text") or blocks, "no_text")
    _check_blocks(blocks, 50, "invalid_blocks")
    # Slack documents no figure for this one. Its users meet it at about 13,000 characters.
    _require(sum(len(_shown(block)) for block in blocks) <= 13_000, "msg_blocks_too_long")


def _check_blocks(blocks, most, error):
    ids = [block["block_id"] for block in blocks if "block_id" in block]
    _require(len(blocks) <= most and len(ids) == len(set(ids)), error)
    for node in nodes(blocks):
        kind = node.get("type")
        _require(len(node.get("block_id", "")) <= 255 and len(node.get("action_id", "")) <= 255, error)
        _require(node.get("elements", True), error)
        if kind in ("mrkdwn", "plain_text", "text"):
            _require(len(node["text"]) > 0 and (kind == "text" or len(node["text"]) <= 3_000), error)
        elif kind == "button":
            _require(len(node["text"]["text"]) <= 75 and len(node.get("value", "")) <= 2_000, error)
        elif kind in ("actions", "context"):
            _require(len(node["elements"]) <= (25 if kind == "actions" else 10), error)
        elif kind == "input":
            _require(len(node["label"]["text"]) <= 2_000, error)
            _require(len(node["element"].get("initial_value", "")) <= 3_000, error)
