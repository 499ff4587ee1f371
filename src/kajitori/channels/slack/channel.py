"""This module defines `Slack`, which puts the channel's parts together and is all that a program touches."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from kajitori.channels.slack.api import Api, SlackError, log
from kajitori.channels.slack.inputs import InputReader
from kajitori.channels.slack.ledger import Ledger, Turn
from kajitori.channels.slack.listener import Listener
from kajitori.channels.slack.markdown import paragraphs_of
from kajitori.channels.slack.messages import MESSAGE_SIZE, pack
from kajitori.channels.slack.outbox import Outbox
from kajitori.channels.slack.progress import Progress
from kajitori.channels.slack.replies import Replies
from kajitori.channels.slack.scheduler import Scheduler, exclusively
from kajitori.channels.slack.setup import AccessList, member_id, member_ids, secret
from kajitori.channels.slack.turns import TurnRunner
from kajitori.core.errors import UsageError
from kajitori.core.model import ModelSettings
from kajitori.core.usage import Budget
from kajitori.defaults import HostRuntime, current_runtime, in_own_runtime
from kajitori.journal.journal import current_journal
from kajitori.language import Language, Words, language_of, system_language
from kajitori.runtime.program import Models, Program, ResumeOptions
from kajitori.runtime.run import Run
from kajitori.runtime.runtime import Runtime

if TYPE_CHECKING:
    from slack_bolt.async_app import AsyncApp
    from starlette.types import Receive, Scope, Send


@dataclass
class _Connection:
    listener: Listener
    app: AsyncApp
    stack: contextlib.AsyncExitStack
    has_recovered: bool = False


class Slack:
    """This channel serves an agent or a workflow in Slack.

    Enter it with `async with`, and then `serve` it or mount it as an ASGI app.

    Args:
        users: The member IDs that may talk to it. By default, everyone in the workspace.
        approvers: Those who may answer its pauses. By default, the person whose run it is.
        private: Answer only in DMs, wherever it was asked. It needs `users`.
        language: Of its own phrases. By default, that of each message.
        also: Other agents and workflows, whose runs are given to `bring`.
        model: With `budget`, `settings` and `deps`, as for `Agent.run`.
        runtime: Where its runs are stored and execute. By default, the current one.
    """

    def __init__(
        self,
        agent: Program[Any],
        *,
        users: Iterable[str] | None = None,
        approvers: Iterable[str] | None = None,
        private: bool = False,
        language: Language | None = None,
        also: Iterable[Program[Any]] = (),
        model: Models | None = None,
        budget: Budget | None = None,
        settings: ModelSettings | None = None,
        deps: Any = None,
        runtime: Runtime | None = None,
    ) -> None:
        self.runtime = HostRuntime(runtime)
        programs = [*also, agent]
        for program in programs:
            if not isinstance(program, Program):
                raise UsageError(f"Slack serves an agent or a workflow; got {program!r:.80}.")
        if private and users is None:
            raise UsageError(
                "A private agent needs the list of who may reach it: users=, or --slack-user ID."
            )
        if language not in (None, "en", "ja"):
            raise UsageError(f"language= is 'en' or 'ja'; got {language!r:.80}.")
        self._agent, self._programs = agent, {program.name: program for program in programs}
        self._access = AccessList(member_ids("users", users), member_ids("approvers", approvers))
        self._private, self._language = private, language
        self._options: ResumeOptions = {"model": model, "budget": budget, "settings": settings, "deps": deps}
        self._connection: _Connection | None = None

    @in_own_runtime
    async def __aenter__(self) -> Self:
        if self._connection:
            raise UsageError("This Slack channel is open already.")
        current_runtime().check_start(self._agent, self._options)
        async with contextlib.AsyncExitStack() as stack:
            api = Api(secret("SLACK_BOT_TOKEN"))
            stack.push_async_callback(api.close)
            team, bot = await _identity(api)
            ledger = Ledger(f"{team}-{bot}")
            stack.callback(ledger.close)
            outbox = Outbox(api, ledger)
            replies = Replies(outbox, ledger, self._access, self._private)
            reader, progress = InputReader(api, ledger, bot), Progress(outbox)
            turns = TurnRunner(
                self._agent, self._programs, self._options, self._access, ledger, reader, replies, progress
            )
            scheduler = Scheduler(turns, ledger)
            listener = Listener(api, ledger, outbox, scheduler, self._access, team, bot, self._language)

            from kajitori.channels.slack.transport import bolt_app

            self._connection = _Connection(listener, bolt_app(listener), stack.pop_all())
        return self

    @in_own_runtime
    async def __aexit__(self, *exception: object) -> None:
        connection, self._connection = self._open, None
        await connection.listener.scheduler.stop()  # before the lock is let go
        await connection.stack.aclose()

    @in_own_runtime
    async def serve(self, port: int | None = None, host: str = "127.0.0.1") -> None:
        """Answers until cancelled: over Socket Mode or, given a port, to signed requests at /slack/events."""
        connection = self._open

        from kajitori.channels.slack import transport

        credential = secret("SLACK_APP_TOKEN" if port is None else "SLACK_SIGNING_SECRET")
        await self.recover()
        if port is None:
            await transport.serve_socket(connection.app, connection.listener.api, credential)
        else:
            await transport.serve_http(self, host, port)

    @in_own_runtime
    async def recover(self) -> None:
        """Takes up, in the background, what an earlier process left unfinished. `serve` does this itself."""
        connection = self._open
        if connection.has_recovered:
            return
        database, name = current_journal().database, f"slack server {connection.listener.bot}"
        deadline = time.monotonic() + database.lease_seconds * 1.2  # a dead process holds it for a lease
        while not await database.take(name):
            if connection.has_recovered:  # by another request, meanwhile
                return
            if time.monotonic() >= deadline:
                raise UsageError(
                    "Another process is serving this Slack app. Stop it, or give each agent an app of its own."
                )
            await asyncio.sleep(0.1)
        connection.stack.callback(database.release, name)
        connection.has_recovered, scheduler = True, connection.listener.scheduler
        scheduler.spawn(scheduler.keep_sweeping())
        await scheduler.sweep()

    @in_own_runtime
    async def bring(self, run: Run[Any], *, user: str | None = None, intro: str = "") -> None:
        """Posts a run's outcome or its pauses to a DM, once. Replies there continue the run's thread.

        Args:
            user: Whose DM. By default the run's own user, if that is `slack:<id>`.
            intro: A few lines of Markdown, which head the Slack thread.
        """
        listener, member = self._open.listener, member_id(user or run.user)
        if self._access.users is not None and member not in self._access.users:
            raise UsageError(f"{member} is not among the users of this Slack channel. Add them to users=.")
        if run.status != "completed" and run.name not in self._programs:
            raise UsageError(
                f"Run {run.id} is a run of {run.name!r}, which could not be resumed. Add it to also=."
            )
        language = self._language or (language_of(intro) if intro.strip() else system_language())
        heading = intro.strip()[:MESSAGE_SIZE] or Words(__file__, language)("brought", name=run.name)
        async with exclusively(f"slack intro {run.id}"):
            if (turn := await listener.ledger.turn(run.id)) is None:
                direct = await listener.outbox.direct(member)
                root = await listener.outbox.post(
                    f"{run.id} intro", run.id, direct, pack(paragraphs_of(heading))[0]
                )
                turn = Turn(run.id, member, run.user, run.thread or "", language, direct.channel, root, None)
                await listener.ledger.add(turn)
            elif turn.member != member:
                raise UsageError(f"Run {run.id} is with {turn.member} already, and goes to one person only.")
        async with listener.scheduler.before_advancing(turn):
            log.info("run %s is brought to %s", run.id, member)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not decorated: uvicorn takes an app that can be called with no arguments for a factory.
        await self._answer(scope, receive, send)

    @in_own_runtime
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "http":
            connection = self._open

            from starlette.requests import Request

            from kajitori.channels.slack.transport import respond

            await self.recover()
            response = await respond(connection.app, secret("SLACK_SIGNING_SECRET"), Request(scope, receive))
            await response(scope, receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        """As the whole app of an ASGI server, it opens and closes with that server."""
        await receive()
        async with contextlib.AsyncExitStack() as stack:
            try:
                secret("SLACK_SIGNING_SECRET")
                if self._connection is None:
                    await stack.enter_async_context(self)
                await self.recover()
            except (UsageError, SlackError) as error:
                return await send({"type": "lifespan.startup.failed", "message": str(error)})
            await send({"type": "lifespan.startup.complete"})
            await receive()
        return await send({"type": "lifespan.shutdown.complete"})

    @property
    def _open(self) -> _Connection:
        if self._connection is None:
            raise UsageError("This Slack channel is not open. Use it inside `async with`.")
        return self._connection


async def _identity(api: Api) -> tuple[str, str]:
    try:
        identity = await api.call("auth.test")
    except SlackError as error:
        if error.is_passing:
            raise
        raise UsageError(
            f"Slack refused SLACK_BOT_TOKEN ({error.code}). Install the app, and copy it again."
        ) from None
    if not identity.get("bot_id"):
        raise UsageError("SLACK_BOT_TOKEN is not a bot's token. Use the one that starts with xoxb-.")
    return identity["team_id"], identity["user_id"]
