"""This module runs guards, in order, at each place where text enters or leaves a run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import takewhile
from typing import Any, cast
from weakref import WeakKeyDictionary

from kajitori.control.gate import Action, Verdict
from kajitori.control.guards import placeholders, replies
from kajitori.control.guards.guard import (
    STAGES,
    Answer,
    FunctionGuard,
    Guard,
    GuardVerdict,
    Passage,
    Stage,
    chosen,
    listed,
    scan,
    tell,
    verdict_of,
)
from kajitori.control.guards.injection import Injection
from kajitori.control.guards.redaction import DataGuard, PersonalData, Secrets, mark_of
from kajitori.core.capability import (
    FLAGGED,
    GuardedContext,
    Guarding,
    Notice,
    RunContext,
    Screened,
    TextFilter,
    foreign_parts,
)
from kajitori.core.errors import Blocked, ToolError, UsageError
from kajitori.core.messages import Message, Part, Text, ToolCall, ToolResult
from kajitori.core.model import Reply
from kajitori.core.prompts import prompt
from kajitori.core.text import Language, dump, language_of, mend
from kajitori.core.tools import Tool
from kajitori.durable import redaction
from kajitori.journal.vault import Vault

Processor = Guard | Callable[[str], Answer | Awaitable[Answer]]
_SCREENED = "guards.screened."
_MOST_NAMED = 5


class Guards(Guarding):
    """This capability runs its processors, by default `Secrets()`, `PersonalData()` and `Injection()`.

    Each is shown the text as the one before it left it. One that raises, or takes longer than `timeout` seconds
    (by default 30, or 300 with a model), blocks the text. They also guard the sub-agents of a run, at any depth.
    """

    def __init__(self, *processors: Processor, timeout: float | None = None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout= is a number of seconds above 0; got {timeout!r:.80}.")
        self.timeout = timeout
        self.guards = tuple(map(_to_guard, processors or (Secrets(), PersonalData(), Injection())))
        self._on = {stage: [guard for guard in self.guards if stage in guard.stages] for stage in STAGES}
        self._swappers = [g for g in self.guards if isinstance(g, DataGuard) and g.action == "placeholder"]
        self.placeholder_kinds = {kind for guard in self._swappers for kind in guard.kinds}
        redacting = [g for g in self.guards if isinstance(g, DataGuard) and g.action == "redact"]
        self.redaction_marks = sorted({mark_of(kind) for guard in redacting for kind in guard.kinds})
        self._look_back = [g for g in self.guards if isinstance(g, Injection) and not g.last_message_only]
        # A verdict on a whole stream serves for the reply too: a model asked twice may answer differently.
        self._streamed: WeakKeyDictionary[RunContext, dict[str, list[GuardVerdict]]] = WeakKeyDictionary()

    async def check(self, text: str, *, stage: Stage = "input", user: str = "default") -> list[GuardVerdict]:
        """Returns the verdict of each guard of this stage, up to the first that blocks. The last has the final text."""
        (stage,) = chosen("stage", [stage], STAGES)
        if not isinstance(text, str):
            raise UsageError(f"check() takes a string; got {type(text).__name__}.")
        return await self._verdicts(self._on[stage], Passage(mend(text), stage, user, _language(text)))

    def instructions(self, ctx: RunContext) -> str | None:
        return prompt(__file__, "placeholders") if self.placeholder_kinds else None

    async def on_input(self, message: Message, user: str) -> Screened:
        screened = await self.screen_message(message, user, foreign_parts.get())
        if typed := placeholders.named_in(message.text, self.placeholder_kinds):
            notice = tell("typed", _input(message.text, user), names=_first_few(typed))
            return replace(screened, notices=[*screened.notices, notice])
        return screened

    async def screen_message(self, message: Message, user: str, foreign: Collection[int] = ()) -> Screened:
        """Screens a message as input. `foreign` holds the places of the parts that a stranger wrote."""
        passage = _input(message.text, user)
        verdicts: list[GuardVerdict] = []
        parts: list[Part] = []
        for place, part in enumerate(message.parts):
            if isinstance(part, Text):
                shown = replace(passage, text=part.text, is_quoted=place in foreign)
                text = await self._through(self._on["input"], shown, verdicts)
                parts.append(Text(text if text.strip() else prompt(__file__, "emptied")))
            else:
                parts.append(part)
        notices: list[str | Notice] = [
            each if each["warning"] else each["text"] for each in _notices(verdicts)
        ]
        labels = [FLAGGED] if any(verdict.untrusted for verdict in verdicts) else []
        return Screened(Message(message.role, tuple(parts)), notices, labels)

    async def screen_values(
        self, words: dict[str, Any], user: str, choice: str | None = None
    ) -> tuple[dict[str, Any], list[Notice]]:
        """Screens each string and number in what a person has given, by name. Raises `Blocked`."""
        passage = _input(dump(words).decode(), user)
        verdicts: list[GuardVerdict] = []
        # What a person says that a tool has returned is their input and its result at once.
        stages = {"input", "result"} if choice == "happened" else {"input"}
        guards = [guard for guard in self.guards if stages.intersection(guard.stages)]
        screened = {
            name: await self._each_value(guards, passage, each, verdicts) for name, each in words.items()
        }
        return screened, _notices(verdicts)

    async def screen_addition(
        self, ctx: RunContext, added: Any, reason: str, *, is_trusted: bool
    ) -> tuple[Any, bool]:
        """Screens an addition, such as a memory, as a result, and says whether it is flagged. Raises `Blocked`."""
        guards, passage, verdicts = self._on["result"], _passage(ctx, "result", reason), list[GuardVerdict]()
        if is_trusted:  # such as a skill, which is there to give orders
            guards = [guard for guard in guards if not isinstance(guard, Injection)]
        screened = await self._each_value(guards, passage, added, verdicts)
        _record(ctx, verdicts)
        is_emptied = isinstance(screened, str) and not screened.strip()
        is_flagged = any(each.untrusted for each in verdicts)
        return prompt(__file__, "emptied") if is_emptied else screened, is_flagged

    async def mask_text(self, text: str, user: str) -> str:
        """Masks the values in words of the harness that may quote them, such as why an edit was refused."""
        guards = [guard.masking() for guard in self.guards if isinstance(guard, DataGuard)]
        verdicts = await self._verdicts(guards, Passage(mend(text), "result", user))
        return (verdicts[-1].text or verdicts[-1].notice) if verdicts else text

    async def mask_record(self, data: dict[str, Any]) -> dict[str, Any]:
        """Masks what a step records, with marks and no placeholders, since no model is shown it."""
        guards = [guard for guard in self.guards if isinstance(guard, DataGuard)]

        async def value(text: str, before: str) -> str:
            text = redaction.with_placeholders(text)
            for guard in guards:
                text = await scan(partial(guard.marked, before=before), text)
            return text

        return {name: await replies.map_values(each, f"{name}: ", value) for name, each in data.items()}

    def describe(self) -> list[dict[str, Any]]:
        """Returns the input guards as plain data, from which another process can build them again."""
        return _described(self._on["input"])

    @classmethod
    def from_description(cls, description: Sequence[dict[str, Any]]) -> Guards:
        """Builds what `describe` returned, so that a process without a run's code can say what it would block."""
        return cls(*map(_from_description, description))

    async def before_run(self, ctx: RunContext) -> None:
        # Noted now, so that they can still be restored once this message has been summarised away.
        placeholders.issue(ctx, self.stand_ins_in(ctx.input.text))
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
            return replies.Whole(screen_whole)
        filters = [replies.BySentence(guard.find, partial(screen, guard)) for guard in local]
        return replies.Chain(filters) if filters else None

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

    def call_verdict(self, ctx: GuardedContext, action: Action) -> Verdict | None:
        """Keeps a call that acts from taking a placeholder or a mark for the value that it stands for."""
        tool = action.tool
        if tool is None or tool.effect == "read" or _is_for_a_model(tool):
            return None
        names = self._withheld(ctx, tool, action.arguments)
        marks = self._marks_in(dump(action.arguments).decode())
        known = set(placeholders.issued(ctx, self.placeholder_kinds)) if names or marks else set()
        if marks := [mark for mark in marks if mark in known]:
            return Verdict("deny", prompt(__file__, "copied a mark", marks=_first_few(marks)))
        if names := [name for name in names if name in known]:
            return Verdict("ask", f"it would be given the real value of {_first_few(names)}")
        return None

    def kinds_restored_in(self, tool: Tool[..., Any]) -> set[str]:
        """Returns the kinds that a tool gets with no approval. Even a read may pass them to another company."""
        return {kind for guard in self._swappers if tool.name in guard.restore_in for kind in guard.kinds}

    def _withheld(self, ctx: GuardedContext, tool: Tool[..., Any], arguments: dict[str, Any]) -> list[str]:
        """Returns the placeholders in a call that no guard restores without an approval."""
        restored = (cast(Guards, each).kinds_restored_in(tool) for each in ctx.guards)
        return placeholders.named_in(arguments, self.placeholder_kinds.difference(*restored))

    def stand_ins_in(self, value: Any) -> list[str]:
        """Returns the placeholders and marks in a text, or in data, that these guards could have put there."""
        text = value if isinstance(value, str) else dump(value).decode()
        return [*placeholders.named_in(text, self.placeholder_kinds), *self._marks_in(text)]

    def _marks_in(self, text: str) -> list[str]:
        return [mark for mark in self.redaction_marks if mark in text]

    async def restore(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        is_approved = ctx.is_approved(call)
        tool = cast(GuardedContext, ctx).tool_of(call)
        kinds = self.placeholder_kinds if is_approved else self.kinds_restored_in(tool) if tool else set()
        typed = await cast(GuardedContext, ctx).edits(call) if is_approved else {}
        if cast(GuardedContext, ctx).guards[0] is self:
            redaction.forget_placeholders()
        if typed:
            redaction.remember_placeholders(typed, call.arguments)
            call = replace(call, arguments={**call.arguments, **typed})
        if not kinds or not (names := placeholders.named_in(call.arguments, kinds)):
            return call if typed else None
        values = await Vault().values(ctx.user, set(names).intersection(placeholders.issued(ctx, kinds)))
        if unknown := [name for name in names if name not in values]:
            raise ToolError(prompt(__file__, "unknown placeholder", names=_first_few(unknown)))
        ctx.notice(tell("restored", _passage(ctx, "result", call.name), names=_first_few(names)))
        redaction.remember_placeholders(list(values.values()), list(values))
        return replace(call, arguments=placeholders.filled(call.arguments, values))

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult:
        passage, text = _passage(ctx, "result", call.name), mend(result.text)
        if self.placeholder_kinds:
            if planted := await self._planted(cast(GuardedContext, ctx), call, text):
                text = placeholders.quoted(text, planted)
                ctx.notice(tell("planted", passage, names=_first_few(planted)))
            text = await placeholders.without_echoes(ctx, call, text, self.placeholder_kinds)
            self._tell_of_withheld(cast(GuardedContext, ctx), call, passage)
        if marks := self._marks_in(text):  # which a sub-agent's guards may have put there
            placeholders.issue(ctx, sorted(await cast(GuardedContext, ctx).issued_below(marks)))
        verdicts: list[GuardVerdict] = []
        try:
            text = await self._through(self._on["result"], replace(passage, text=text), verdicts)
        except Blocked as blocked:
            ctx.notice(str(blocked), warning=verdicts[-1].untrusted)
            raise ToolError(str(blocked)) from None
        _record(ctx, verdicts)
        if any(verdict.untrusted for verdict in verdicts):
            ctx.add(
                prompt(__file__, "flagged result", tool=call.name),
                reason="guard",
                purpose="guard",
                label=FLAGGED,
            )
        if self._look_back and ctx.thread and self._on["result"]:
            ctx.note(_SCREENED + call.id, [call.id])
        return replace(result, text=text)

    def _tell_of_withheld(self, ctx: GuardedContext, call: ToolCall, passage: Passage) -> None:
        """Says that a value was withheld, or the model would take an empty search for `<EMAIL_1>` for the answer."""
        tool = ctx.tool_of(call)
        if tool is None or tool.effect != "read" or _is_for_a_model(tool) or ctx.is_approved(call):
            return
        names = self._withheld(ctx, tool, call.arguments)
        known = set(placeholders.issued(ctx, self.placeholder_kinds)) if names else set()
        if listing := _first_few([name for name in names if name in known]):
            ctx.notice(tell("withheld", passage, names=listing))
            ctx.add(
                prompt(__file__, "withheld", tool=call.name, names=listing), reason="guard", purpose="guard"
            )

    async def _planted(self, ctx: GuardedContext, call: ToolCall, text: str) -> list[str]:
        """Returns the placeholders in a result that neither its call nor a sub-agent's guards have put there."""
        kinds = set(self.placeholder_kinds)
        for earlier in takewhile(lambda each: each is not self, ctx.guards):
            kinds -= cast(Guards, earlier).placeholder_kinds  # it has quoted those, and the rest are its own
        own = set(placeholders.named_in(call.arguments, kinds))
        if not (names := [name for name in placeholders.named_in(text, kinds) if name not in own]):
            return []
        placeholders.issue(ctx, sorted(below := await ctx.issued_below(names)))
        return [name for name in names if name not in below]

    async def _check_earlier(self, ctx: RunContext) -> None:
        """Screens earlier messages. The journal is never rewritten, so a finding here blocks or is flagged."""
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
                ctx.add(prompt(__file__, "flagged earlier"), reason="guard", purpose="guard", label=FLAGGED)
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

    async def _each_value(
        self, guards: Sequence[Guard], passage: Passage, data: Any, kept: list[GuardVerdict]
    ) -> Any:
        async def value(text: str, before: str) -> str:
            return await self._through(guards, replace(passage, text=mend(text), before=before), kept)

        return await replies.map_values(data, "", value)

    async def _through(self, guards: Sequence[Guard], passage: Passage, kept: list[GuardVerdict]) -> str:
        """Returns the text that goes on. Raises `Blocked`."""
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


def _is_for_a_model(tool: Tool[..., Any]) -> bool:
    return tool.width is not None or tool.keeps_placeholders


def _input(text: str, user: str) -> Passage:
    return Passage("", "input", user, _language(text))


def _passage(ctx: RunContext, stage: Stage, tool: str = "") -> Passage:
    charge = partial(ctx.charge, reason="guard")
    return Passage("", stage, ctx.user, _language(ctx.input.text), tool, charge=charge)


def _notices(verdicts: Sequence[GuardVerdict]) -> list[Notice]:
    """Returns each notice once. One about text that is not to be trusted is a warning."""
    told = {verdict.notice: verdict.untrusted for verdict in verdicts if verdict.notice}
    return [Notice(text=text, warning=warning) for text, warning in told.items()]


def _record(ctx: RunContext, verdicts: Sequence[GuardVerdict]) -> None:
    for notice in _notices(verdicts):
        ctx.notice(**notice)
    names = [name for verdict in verdicts for name in verdict.placeholders]
    for verdict in verdicts:
        names += [mark for mark in map(mark_of, dict.fromkeys(verdict.found)) if mark in verdict.text]
    if names:
        placeholders.issue(ctx, names)


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", …" if len(names) > _MOST_NAMED else "")


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _language(text: str) -> Language:
    """Judges the language by the start alone, since this is asked again for every passage of a run."""
    return language_of(text[:2_000])


def _described(guards: Sequence[Guard]) -> list[dict[str, Any]]:
    """Describes the guards before the first that is code or asks a model (it may change the text), if one blocks."""
    found: list[dict[str, Any]] = []
    for guard in guards:
        if type(guard) is Injection and not guard.judge:
            found.append({"action": guard.action, "types": list(guard.types), "threshold": guard.threshold})
        elif isinstance(guard, DataGuard) and _is_plain(guard):
            found.append({"action": guard.action, "kinds": list(guard.kinds), "allow": list(guard.allow)})
        else:
            break
    return found if any(each["action"] == "block" for each in found) else []


def _is_plain(guard: DataGuard) -> bool:
    has_only_strings = all(isinstance(each, str) for each in guard.allow)
    return type(guard) in (Secrets, PersonalData) and guard.judge is None and has_only_strings


def _from_description(data: dict[str, Any]) -> Guard:
    if "types" in data:
        return Injection(data["action"], types=data["types"], threshold=data["threshold"])
    return PersonalData(data["action"], kinds=data["kinds"], allow=data["allow"])  # which knows secrets too
