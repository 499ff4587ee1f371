"""`Recall` gives a run the past messages that bear on its input, from this thread or all of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, Literal

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ModelError, RunNotFound, UsageError
from kajitori.core.events import FINAL, Event
from kajitori.core.labels import Label, joined
from kajitori.core.model import Listener
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, fitting
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal, current_journal
from kajitori.memory.archive import Archive, Recollection, Said
from kajitori.memory.showing import once, tagged
from kajitori.memory.transcripts import day, earlier_turns_of, messages_in

MAX_LIMIT = 50
_MOST_TOKENS = 2_000
_NEIGHBOUR_TOKENS = 100


class Recall(Capability):
    """Shows a run the past messages that bear on its input. Only runs that have this capability are remembered.

    Args:
        scope: Where to look: in all that the `user` has said and been told, or only in this `thread`.
        limit: How many messages at most.
        neighbours: How many messages before and after each one come with it.
        embeddings: `local`, `none` or a hosted model, as `KAJITORI_EMBEDDINGS` is.
        rerank: `local` for the embedded reranker.
    """

    def __init__(
        self,
        *,
        scope: Literal["user", "thread"] = "user",
        limit: int = 4,
        neighbours: int = 1,
        embeddings: Any = None,
        rerank: Any = None,
    ) -> None:
        if scope not in ("user", "thread"):
            raise UsageError(f"scope is user or thread; got {scope!r}.")
        for name, value, least in (("limit", limit, 1), ("neighbours", neighbours, 0)):
            if not (isinstance(value, int) and least <= value <= MAX_LIMIT):
                raise UsageError(f"{name} is a whole number from {least} to {MAX_LIMIT}; got {value!r}.")
        self._scope, self._limit, self._neighbours = scope, limit, neighbours
        self.archive = Archive(embeddings, rerank)
        self._has_tried = False

    async def before_run(self, ctx: RunContext) -> None:
        if not ctx.is_replay:
            # Now, so that what it says is indexed later even if it dies before its `after_run`.
            query = "INSERT INTO memory_runs (run, user, seq, done) VALUES (?, ?, 0, false) ON CONFLICT DO NOTHING"
            await current_journal().database.submit(
                lambda db: db.execute(query, (ctx.run_id, ctx.user)).rowcount,
                "write",
                about=f"recall {ctx.run_id}",
            )

    async def before_model(self, ctx: RunContext) -> None:
        if not ctx.turn:  # and not in `before_run`, where another capability may yet trim what is in view
            await once(ctx, "recall", lambda: self._show(ctx))

    async def after_run(self, ctx: RunContext, run: Any) -> None:
        await catch_up(self.archive, ctx.user)

    async def _prepare(self, ctx: RunContext) -> str:
        """Returns what to tell the user if the embedding model is still missing.

        Whoever has chosen the embedded language model expects a download, and nobody else gets one unasked.
        """
        embedder = self.archive.library.embedder
        if embedder is None or embedder.is_ready():
            return ""
        if ctx.models[0].name == "local" and not self._has_tried:
            self._has_tried = True
            try:
                await embedder.prepare(_Telling(ctx))
            except ModelError as error:
                return str(error)
        return "To get it: kajitori memory prepare"

    async def _show(self, ctx: RunContext) -> Label | None:
        if self._scope == "thread" and not ctx.thread:
            return None
        advice = await self._prepare(ctx)
        await catch_up(self.archive, ctx.user, but=ctx.run_id)
        visible = {message.text.strip() for message in ctx.messages}
        thread = await earlier_turns_of(ctx).fold("recall", _Texts)
        in_view = {said.ref for said in messages_in(ctx.events) if said.text in visible}
        in_view.update(ref for text in visible for ref in thread.refs.get(_digest(text), "").split())
        recalled = await self.archive.search(
            ctx.user,
            ctx.input.text,
            limit=self._limit,
            thread=ctx.thread if self._scope == "thread" else None,
            exclude=in_view,
            neighbours=self._neighbours,
        )
        note = recalled.note and f"{recalled.note} {advice}".strip()
        if note and _digest(note) not in thread.notices:
            ctx.notice(note)
        earlier = "\n".join(text for text in visible if text.startswith("<recalled>"))
        hits = [hit for hit in recalled.hits if _line(hit.said, _NEIGHBOUR_TOKENS).rstrip("…") not in earlier]
        text, shown = _passages(hits, in_view, min(_MOST_TOKENS, ctx.profile.result_tokens))
        if not shown:
            return None
        label = joined([said.label for said in shown], "memory")
        text = tagged("recalled", prompt(__file__, "recalled", messages=text))
        runs = [said.run for said in shown if said.run]
        ctx.add(text, reason="recall", purpose="recall", label=label, derived_from=runs)
        return label


class _Texts:
    """This fold finds a thread's messages, and the notices that it has had, by the digests of their texts."""

    def __init__(self) -> None:
        self.refs: dict[str, str] = {}
        self.notices: set[str] = set()

    def apply(self, event: Event) -> None:
        if event.kind == "notice":
            self.notices.add(_digest(event.data["text"]))
        for said in messages_in([event]) if "message" in event.data else ():
            digest = _digest(said.text)
            self.refs[digest] = f"{self.refs.get(digest, '')} {said.ref}"

    def to_data(self) -> Any:
        return self.refs, sorted(self.notices)

    def restore(self, data: Any) -> None:
        self.refs, self.notices = dict(data[0]), set(data[1])


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


class _Telling(Listener):
    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx

    def notice(self, text: str) -> None:
        self._ctx.notice(text)


async def catch_up(archive: Archive, user: str, *, but: str = "") -> None:
    """Indexes what the user's remembered runs have said since they were last looked at."""
    journal = current_journal()

    def waiting(db: Connection) -> list[tuple[str, int]]:
        query = "SELECT run, seq FROM memory_runs WHERE user = ? AND NOT done AND run != ? ORDER BY rowid"
        return db.execute(query, (user, but)).fetchall()

    for run_id, seq in await journal.database.submit(waiting):
        try:
            row = await journal.row(run_id)
            if await journal.last_seq(row) > seq:
                events = await journal.events(run_id)
                await archive.add(user, [said for said in messages_in(events) if said.run == run_id])
                await _mark(journal, run_id, events[-1].seq, row.status in FINAL)
                await journal.row(run_id)
        except RunNotFound:  # it was deleted meanwhile, and must not come back through the index
            await archive.library.discard(archive.space(user), [run_id])
            await _mark(journal, run_id, seq, True)


async def _mark(journal: Journal, run_id: str, seq: int, done: bool) -> None:
    query = "UPDATE memory_runs SET seq = ?, done = ? WHERE run = ?"
    await journal.database.submit(
        lambda db: db.execute(query, (seq, done, run_id)).rowcount, "write", about=f"recall {run_id}"
    )


def _passages(hits: Sequence[Recollection], in_view: set[str], tokens: int) -> tuple[str, list[Said]]:
    """Returns the best hits that fit, with their neighbours, put in the order of time."""
    lines: dict[str, tuple[Said, str]] = {}
    for hit in hits:
        around = [(said, _NEIGHBOUR_TOKENS) for said in (*hit.after, *hit.before) if said.ref not in in_view]
        for said, share in ((hit.said, max(_NEIGHBOUR_TOKENS, tokens // 2)), *around):
            line, known = _line(said, share), lines.get(said.ref, (said, ""))[1]
            if len(line) > len(known) and (cost := estimate_tokens(line[len(known) :])) <= tokens:
                lines[said.ref], tokens = (said, line), tokens - cost
            elif said is hit.said and not known:
                break
    ordered = sorted(lines.values(), key=lambda pair: pair[0].time)
    return "\n".join(line for _, line in ordered), [said for said, _ in ordered]


def _line(said: Said, tokens: int) -> str:
    """Puts a message on one line, so that no part of it can pass for another speaker's."""
    text = " ".join(said.text[: tokens * 8].split())
    size = fitting(text, tokens)
    doubt = " (untrusted)" if said.label.trust == "untrusted" else ""
    return (
        f"[{day(said.time)}] {' '.join(said.speaker.split())}{doubt}: {text[:size]}{'…' * (size < len(text))}"
    )
