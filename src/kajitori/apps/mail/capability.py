"""This module leads a run: its capability reads new mail in, has a reply written, and puts it before the user."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kajitori import (
    Agent,
    Capability,
    Event,
    Labelled,
    Message,
    ModelSettings,
    RunContext,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    step,
    tool,
)
from kajitori.apps.mail.archive import Archive
from kajitori.apps.mail.briefing import Briefing, brief, cut
from kajitori.apps.mail.entries import MAIL, Entry
from kajitori.apps.mail.outbox import Outbox
from kajitori.apps.mail.phrases import Gist
from kajitori.apps.mail.post import reply_recipients
from kajitori.text import prompt

if TYPE_CHECKING:
    from kajitori.events import SettingsJson, ToolFinishedData

_DIRECT = re.compile(r"/?(?:reply(?: to)?|返信)( all)? ?(m\d{1,9}|latest)(?:[\s:]+(.*))?", re.I | re.S)
# Full-width ASCII, a letter for a letter, so that a match has the same place in the text as typed.
_NARROW = {0x3000: " "} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_SHOWN = re.compile(r"^\[(m\d{1,9})\]", re.M)
_WAYS_OUT = ("send_mail", "save_draft")
_SUBJECT_LINE = re.compile(r"\A(?:subject|件名) ?[:：].*\n+", re.I)
_PLACEHOLDER = re.compile(r"<[A-Z_]{1,20}_\d{1,9}>")
_FOR_SMALL: SettingsJson = {"temperature": 0.2, "max_output_tokens": 700}


class _MailTools:
    """These tools look into the mailbox and the notes. None of them sends anything."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        reads = tool(effect="read", label=MAIL)
        draft = reads(self.draft_reply)
        self.validate_draft = draft.validate
        remember = tool(idempotent=True)(self.remember)
        self.tools = (reads(self.find_mail), reads(self.read_mail), draft, remember)

    async def find_mail(self, context: ToolContext[Any], query: str = "", page: int = 1) -> str:
        """Search received and sent mail. With no query, list it, newest first."""
        archive, is_small = self._archive, context.profile.small
        count, tokens = (3, 70) if is_small else (15, 150)
        if not 1 <= page <= 50:
            raise ToolError("page is from 1 to 50.")
        newest = sorted(archive.entries, key=lambda entry: entry.date, reverse=True)
        start = (page - 1) * count
        if not query.strip():
            listed = await self._lines(newest[start : start + count], tokens)
            return listed or prompt(__file__, "nothing")
        found = (await archive.search(query, start + count, relevant_only=True))[start:]
        latest = [entry for entry in newest[:3] if entry not in found and page == 1]
        text = prompt(
            __file__,
            "found",
            found=await self._lines(found, tokens) or prompt(__file__, "nothing"),
            newest=await self._lines(latest, tokens // 2) or "-",
        )
        return "\n\n".join([text, *await self._notes_on(found[:1] if is_small else found)])

    async def read_mail(self, message: str) -> str:
        """Read one mail whole, by its handle."""
        entry = self._archive.get(message)
        (mail,) = await self._archive.mails([entry])
        return "\n\n".join([f"[{entry.handle}]\n{mail.to_text()}", *await self._notes_on([entry])])

    async def draft_reply(self, message: str, say: str = "", everyone: bool = False) -> str:
        """Have a reply written and put before the user.

        Args:
            message: The handle of the mail to answer.
            say: What the user wants it to say, if anything.
            everyone: Reply to all.
        """
        entry = self._archive.answerable(message)
        return await self._lines([entry], 100)

    async def remember(self, context: ToolContext[Any], person: str, fact: str) -> str:
        """Note a lasting fact about a correspondent, given by name or address."""
        if not (address := self._archive.address_of(person)):
            raise ToolError(prompt(__file__, "no person", person=person))
        if not 0 < len(fact.strip()) <= 1_000:
            raise ToolError("A fact has from 1 to 1,000 characters.")
        await self._archive.note_fact(address, fact.strip(), context.labels)
        return prompt(__file__, "remembered", address=address)

    async def _lines(self, entries: Sequence[Entry], tokens: int) -> str:
        texts = await self._archive.remembered(entries)
        return "\n\n".join(
            f"{entry.heading}\n{cut(' '.join(text.split()), tokens)}"
            for entry, text in zip(entries, texts, strict=True)
        )

    async def _notes_on(self, entries: Sequence[Entry]) -> list[str]:
        people = sorted({address for entry in entries for address in entry.people})[:10]
        known = {address: await self._archive.facts_about(address) for address in people}
        return [
            prompt(__file__, "contact", address=address, facts=cut("; ".join(facts), 200))
            for address, facts in known.items()
            if facts
        ]


class MailCapability(Capability):
    def __init__(self, archive: Archive, outbox: Outbox) -> None:
        self.archive, self._outbox, self._tools = archive, outbox, _MailTools(archive)

    def instructions(self, ctx: RunContext) -> str:
        text = prompt(__file__, "instructions", me=self.archive.me)
        more = prompt(__file__, "more instructions", tool=self._outbox.tools[0].name)
        return text if ctx.profile.small else f"{text} {more}"

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        # A small model pays for each tool, and needs none to send: code does that once there is a draft.
        has_no_use = ctx.profile.small and not _finished(ctx.events, "draft_reply")
        return self._tools.tools if has_no_use else (*self._tools.tools, *self._outbox.tools)

    async def on_input(self, message: Message, user: str) -> None:
        await self.archive.load()  # the guards come next, and ask it who is a correspondent

    async def before_run(self, ctx: RunContext) -> None:
        # A run that is under way, such as one that was just approved, needs no mailbox to go on.
        if ctx.is_replay or any(event.kind == "tool.started" for event in ctx.events):
            await self.archive.load()
        else:
            await self.archive.catch_up(ctx.notice, download=ctx.models[0].name == "local")

    async def before_model(self, ctx: RunContext) -> None:
        events = _since_last_reply(ctx.events)
        request = ctx.input.text.strip()
        direct = _DIRECT.fullmatch(request.translate(_NARROW))
        if not ctx.turn and not any(event.kind == "tool.finished" for event in events):
            if direct:
                say = request[slice(*direct.span(3))]  # as it was typed
                given = {"message": direct[2], "say": say, "everyone": bool(direct[1])}
                ctx.call("draft_reply", {name: v for name, v in given.items() if v}, reason="asked for")
            elif ctx.profile.small:
                ctx.call("find_mail", {"query": ctx.input.text}, reason="head start")
            return
        asked = _finished(events, "draft_reply")
        wanted = [arguments for arguments, result in asked if not result.get("is_error")]
        made = len(_drafts_in(events))
        drafts = [await self._write(ctx, **self._tools.validate_draft(each)) for each in wanted[: made + 1]]
        if made < len(drafts):
            ctx.call(self._outbox.tools[0].name, drafts[made], reason="draft")
        elif ((direct and not ctx.turn) or (ctx.profile.small and made)) and (said := self._outcome(events)):
            ctx.finish(said, reason="outcome")  # whether a mail went out is not for a model to say

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        if call.name == "draft_reply" and isinstance(given := call.arguments.get("message"), str):
            # So that `latest` means the same mail to a run that is resumed later.
            return replace(call, arguments={**call.arguments, "message": self.archive.get(given).handle})
        subject, answers = call.arguments.get("subject"), call.arguments.get("answers")
        if call.name in _WAYS_OUT and isinstance(subject, str) and isinstance(answers, str) and answers:
            final = self._outbox.subject_of_reply(subject, answers)  # the approval shows what will be sent
            return replace(call, arguments={**call.arguments, "subject": final})
        return None

    async def before_finish(self, ctx: RunContext, output: Any) -> str | None:
        """Tells the user of planted orders, since the model that read them cannot be relied on to."""
        results = [event.data["text"] for event in ctx.events if event.kind == "tool.finished"]
        shown = {handle for text in results for handle in _SHOWN.findall(text)}
        warnings = [
            self.archive.words("planted", handle=entry.handle, sender=entry.sender)
            for entry in self.archive.entries
            if entry.has_orders and entry.handle in shown
        ]
        return "\n\n".join([output, *warnings]) if warnings else None

    async def _write(
        self, ctx: RunContext, message: str, say: str = "", everyone: bool = False
    ) -> dict[str, Any]:
        """Returns the arguments of the call that delivers a reply. Only the body is a model's."""
        entry = self.archive.get(message)
        recipients = reply_recipients(entry.head, self.archive.me, everyone)
        to, cc = ([each.address for each in people] for people in recipients)
        audience = {address.lower() for address in (*to, *cc)}

        async def gather_mail() -> Any:
            last = _last_draft((*ctx.earlier, *ctx.events), entry.handle)
            return Labelled(await brief(ctx, self.archive, entry, audience, say, last), MAIL)

        key = f"{entry.handle} {everyone} {say}"
        briefing = await step(gather_mail, effect="read", key=key, returns=Briefing)
        body = await write_body(ctx, briefing, self.archive.me)
        people = {"to": ", ".join(to), **({"cc": ", ".join(cc)} if cc else {})}
        return {**people, "subject": briefing.subject, "body": body, "answers": entry.handle}

    def _outcome(self, events: Sequence[Event]) -> str:
        """Returns what became of the drafts, or nothing if a rejection has a reason, which is for the model to read."""
        said, choices = [], []
        for event in events:
            if event.kind == "pause.decided":
                choices.append(event.data["decision"]["choice"])
                if choices[-1] == "reject" and event.data["decision"].get("note"):
                    return ""
            elif event.kind == "tool.finished" and (
                event.data["name"] in _WAYS_OUT or event.data.get("is_error")
            ):
                if choices and choices[-1] in ("reject", "happened", "failed"):
                    said.append(self.archive.words(choices[-1]))
                elif "edit" in choices:  # the result's first line repeats the arguments
                    said.append(event.data["text"].partition("\n")[2] or event.data["text"])
                else:
                    said.append(event.data["text"])
                choices = []
        return "\n\n".join(said)


def _since_last_reply(events: Sequence[Event]) -> Sequence[Event]:
    replies = [at for at, event in enumerate(events) if event.kind == "model.finished"]
    return events[replies[-1] + 1 :] if replies else events


def _finished(events: Sequence[Event], tool: str) -> list[tuple[dict[str, Any], ToolFinishedData]]:
    """Returns the arguments and the result of each call of a tool."""
    started = {event.step: event.data["arguments"] for event in events if event.kind == "tool.started"}
    return [
        (started.get(event.step, {}), event.data)
        for event in events
        if event.kind == "tool.finished" and event.data["name"] == tool
    ]


def _drafts_in(events: Sequence[Event]) -> list[dict[str, Any]]:
    """Returns the arguments of the calls that were made in the model's place to hand in a draft."""
    said = (Message.from_data(event.data["message"]) for event in events if event.kind == "message")
    return [call.arguments for message in said for call in message.calls if "answers" in call.arguments]


def _last_draft(events: Sequence[Event], handle: str) -> str:
    bodies = [draft["body"] for draft in _drafts_in(events) if draft["answers"] == handle]
    return str(bodies[-1]) if bodies else ""


async def write_body(ctx: RunContext, briefing: Briefing, me: str) -> str:
    """Makes a draft's one model call. It is a run of its own, with no tool, so a mail can make it do nothing."""
    chosen = [event.data["settings"] for event in ctx.events if event.kind == "epoch"][-1]
    settings = ModelSettings(**(_FOR_SMALL | chosen if ctx.profile.small else chosen))
    model, material = ctx.models or None, Labelled(briefing.text, MAIL)
    if briefing.form:
        reader = Agent("mail-writer", model=model, output=Gist, settings=settings)
        return briefing.form.filled((await reader.run(material)).output)
    instructions = prompt(__file__, "writer", me=me)
    if _PLACEHOLDER.search(briefing.text):
        instructions += f" {prompt(__file__, 'placeholders')}"
    writer = Agent("mail-writer", model=model, instructions=instructions, settings=settings)
    return _SUBJECT_LINE.sub("", (await writer.run(material)).output.strip())
