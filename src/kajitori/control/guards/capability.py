"""`Guards`: the capability that runs guards, in order, at each place where text enters or leaves a run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from weakref import WeakKeyDictionary

from kajitori.control.guards import placeholders, replies, streaming
from kajitori.control.guards.guard import (
    STAGES,
    Answer,
    FunctionGuard,
    Guard,
    GuardVerdict,
    Passage,
    Stage,
    chosen,
    verdict_of,
)
from kajitori.control.guards.injection import Injection
from kajitori.control.guards.redaction import DataGuard, PersonalData, Secrets
from kajitori.control.guards.wording import listed, tell
from kajitori.core.capability import Capability, Notice, RunContext, Screened, TextFilter
from kajitori.core.errors import Blocked, ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.language import Language, language_of
from kajitori.core.messages import Message, Part, Text, ToolCall, ToolResult
from kajitori.core.model import Reply
from kajitori.core.prompts import prompt
from kajitori.core.text import mend
from kajitori.journal.vault import Vault

Processor = Guard | Callable[[str], Answer | Awaitable[Answer]]
_FLAGGED = Label("guard", trust="untrusted")
_SCREENED = "guards.screened."
_MOST_NAMED = 5


class Guards(Capability):
    """With no processors: `Secrets()`, `PersonalData()` and `Injection()`.

    Each is shown the text as the one before it left it. One that raises, or takes longer than `timeout` seconds
    (by default 30, or 300 with a model), blocks the text.
    """

    def __init__(self, *processors: Processor, timeout: float | None = None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout= is a number of seconds above 0; got {timeout!r:.80}.")
        self.timeout = timeout
        self.guards = tuple(map(_to_guard, processors or (Secrets(), PersonalData(), Injection())))
        self._on = {stage: [guard for guard in self.guards if stage in guard.stages] for stage in STAGES}
        self._swappers = [g for g in self.guards if isinstance(g, DataGuard) and g.action == "placeholder"]
        self._swapped = {kind for guard in self._swappers for kind in guard.kinds}
        self._look_back = [g for g in self.guards if isinstance(g, Injection) and not g.last_message_only]
        # A verdict on a whole stream serves for the reply too: a model asked twice may answer differently.
        self._streamed: WeakKeyDictionary[RunContext, dict[str, list[GuardVerdict]]] = WeakKeyDictionary()

    async def check(self, text: str, *, stage: Stage = "input", user: str = "default") -> list[GuardVerdict]:
        """The verdict of each guard of this stage, up to the first that blocks. The last has the final text."""
        (stage,) = chosen("stage", [stage], STAGES)
        if not isinstance(text, str):
            raise UsageError(f"check() takes a string; got {type(text).__name__}.")
        return await self._verdicts(self._on[stage], Passage(mend(text), stage, user, _language(text)))

    def instructions(self, ctx: RunContext) -> str | None:
        return prompt(__file__, "placeholders") if self._swapped else None

    async def on_input(self, message: Message, user: str) -> Screened:
        passage = Passage("", "input", user, _language(message.text))
        verdicts: list[GuardVerdict] = []
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, Text):
                text = await self._through(self._on["input"], replace(passage, text=part.text), verdicts)
                parts.append(Text(text if text.strip() else prompt(__file__, "emptied")))
            else:
                parts.append(part)
        notices: list[str | Notice] = [
            each if each["warning"] else each["text"] for each in _notices(verdicts)
        ]
        if typed := placeholders.named_in(message.text, self._swapped):
            notices.append(tell("typed", passage, names=_first_few(typed)))
        labels = [_FLAGGED] if any(verdict.untrusted for verdict in verdicts) else []
        return Screened(Message(message.role, tuple(parts)), notices, labels)

    async def before_run(self, ctx: RunContext) -> None:
        # Noted now, so that they can still be restored once this message has been summarised away.
        placeholders.issue(ctx, placeholders.named_in(ctx.input.text, self._swapped))
        if self._look_back and ctx.thread and not ctx.turn:
            await self._check_earlier(ctx)

    def text_filter(self, ctx: RunContext) -> TextFilter | None:
        guards, passage = self._on["output"], _passage(ctx, "output")

        async def screen(guard: Guard, text: str, before: str) -> str:
            return await self._through([guard], replace(passage, text=text, before=before), [])

        async def screen_whole(text: str, before: str) -> str:
            verdicts: list[GuardVerdict] = []
            shown = await self._through(guards, replace(passage, text=text), verdicts)
            self._streamed.setdefault(ctx, {})[text] = verdicts
            return shown

        # A subclass may have a `check` of its own, which looks further than the rules do.
        local = [g for g in guards if isinstance(g, DataGuard) and type(g) in (Secrets, PersonalData)]
        if len(local) < len(guards) or any(guard.judge for guard in local):
            return streaming.Whole(screen_whole)
        filters = [streaming.BySentence(guard.find, partial(screen, guard)) for guard in local]
        return streaming.Chain(filters) if filters else None

    async def after_model(self, ctx: RunContext, reply: Reply) -> Reply | None:
        if not (guards := self._on["output"]):
            return None
        passage, streamed = _passage(ctx, "output"), self._streamed.pop(ctx, {})
        on_arguments = [guard for guard in guards if guard.covers_arguments]
        verdicts: list[GuardVerdict] = []

        async def words(text: str) -> str:
            if text not in streamed:
                return await self._through(guards, replace(passage, text=text), verdicts)
            verdicts.extend(streamed[text])
            return streamed[text][-1].text

        async def value(text: str, before: str) -> str:
            return await self._through(on_arguments, replace(passage, text=text, before=before), verdicts)

        message = await replies.rewritten(reply.message, words, value)
        _record(ctx, verdicts)
        return replace(reply, message=message)

    async def restore(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        is_approved = ctx.is_approved(call)
        kinds = {kind for g in self._swappers if is_approved or call.name in g.restore_in for kind in g.kinds}
        if not kinds or not (names := placeholders.named_in(call.arguments, kinds)):
            return None
        values = await Vault().values(ctx.user, set(names).intersection(placeholders.issued(ctx, kinds)))
        if unknown := [name for name in names if name not in values]:
            raise ToolError(prompt(__file__, "unknown placeholder", names=_first_few(unknown)))
        ctx.notice(tell("restored", _passage(ctx, "result", call.name), names=_first_few(names)))
        return replace(call, arguments=placeholders.filled(call.arguments, values))

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult:
        passage, text = _passage(ctx, "result", call.name), mend(result.text)
        if self._swapped:
            own = set(placeholders.named_in(call.arguments, self._swapped))
            if planted := [name for name in placeholders.named_in(text, self._swapped) if name not in own]:
                text = placeholders.quoted(text, planted)
                ctx.notice(tell("planted", passage, names=_first_few(planted)))
            text = await placeholders.without_echoes(ctx, call, text, self._swapped)
        verdicts: list[GuardVerdict] = []
        try:
            text = await self._through(self._on["result"], replace(passage, text=text), verdicts)
        except Blocked as blocked:
            ctx.notice(str(blocked), warning=verdicts[-1].untrusted)
            raise ToolError(str(blocked)) from None
        _record(ctx, verdicts)
        if any(verdict.untrusted for verdict in verdicts):
            ctx.add(prompt(__file__, "flagged result", tool=call.name), reason="guard", label=_FLAGGED)
        if self._look_back and ctx.thread and self._on["result"]:
            ctx.note(_SCREENED + call.id, [call.id])
        return replace(result, text=text)

    async def _check_earlier(self, ctx: RunContext) -> None:
        """The journal is never rewritten, so a finding here cannot be removed: it blocks, or it is flagged."""
        seen = {name for note, names in ctx.notes.items() if note.startswith(_SCREENED) for name in names}
        texts = {
            part.call_id if isinstance(part, ToolResult) else _digest(part.text): part.text
            for message in ctx.messages
            for part in message.parts
            if message.role != "assistant" and isinstance(part, Text | ToolResult)
        }
        own = {_digest(part.text) for part in ctx.input.parts if isinstance(part, Text)}
        passage, new = _passage(ctx, "input"), [name for name in texts if name not in seen]
        for name in new:
            for guard in () if name in own else self._look_back:
                asked = Injection(threshold=guard.threshold, types=guard.types) if ctx.is_replay else guard
                verdict = await verdict_of(asked, replace(passage, text=texts[name]), self.timeout)
                if verdict.failed:
                    raise Blocked(verdict.notice)
                if verdict.then == "pass":
                    continue
                say = partial(
                    tell, passage=passage, where="earlier", found=listed(verdict.found, passage.language)
                )
                if guard.action == "block":
                    raise Blocked(say("attack block") + say("new thread"))
                ctx.notice(say("attack warn"), warning=True)
                ctx.add(prompt(__file__, "flagged earlier"), reason="guard", label=_FLAGGED)
        if new:
            ctx.note(_SCREENED + new[0], new)

    async def _verdicts(self, guards: Sequence[Guard], passage: Passage) -> list[GuardVerdict]:
        verdicts = []
        for guard in guards:
            verdicts.append(verdict := await verdict_of(guard, passage, self.timeout))
            if verdict.then == "block":
                break
            passage = replace(passage, text=verdict.text)
        return verdicts

    async def _through(self, guards: Sequence[Guard], passage: Passage, kept: list[GuardVerdict]) -> str:
        """The text that goes on. Raises `Blocked`."""
        if not (verdicts := await self._verdicts(guards, passage)):
            return passage.text
        kept += verdicts
        if verdicts[-1].then == "block":
            raise Blocked(verdicts[-1].notice)
        return verdicts[-1].text


def _to_guard(processor: Processor) -> Guard:
    if isinstance(processor, Guard):
        processor.stages = chosen("stages", processor.stages, STAGES)
        return processor
    if isinstance(processor, type):
        raise UsageError(f"Guards takes a guard, not its class. Write {processor.__name__}().")
    if not callable(processor):
        raise UsageError(f"Guards takes guards and functions, one by one; got {type(processor).__name__}.")
    return FunctionGuard(processor)


def _passage(ctx: RunContext, stage: Stage, tool: str = "") -> Passage:
    charge = partial(ctx.charge, reason="guard")
    return Passage("", stage, ctx.user, _language(ctx.input.text), tool, charge=charge)


def _notices(verdicts: Sequence[GuardVerdict]) -> list[Notice]:
    """Each once. One about text that is not to be trusted is a warning."""
    told = {verdict.notice: verdict.untrusted for verdict in verdicts if verdict.notice}
    return [Notice(text=text, warning=warning) for text, warning in told.items()]


def _record(ctx: RunContext, verdicts: Sequence[GuardVerdict]) -> None:
    for notice in _notices(verdicts):
        ctx.notice(**notice)
    if names := [name for verdict in verdicts for name in verdict.placeholders]:
        placeholders.issue(ctx, names)


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", …" if len(names) > _MOST_NAMED else "")


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _language(text: str) -> Language:
    """Judged by the start alone, since this is asked again for every passage of a run."""
    return language_of(text[:2_000])
