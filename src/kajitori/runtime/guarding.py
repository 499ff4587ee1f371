"""This module says which guards bind a run, and how they reach across its edge: into its sub-agents, and to other
processes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from kajitori.core.capability import Guarding
from kajitori.core.errors import Blocked, RunNotFound
from kajitori.core.events import EventKind
from kajitori.core.messages import Message, Text
from kajitori.durable.step_index import StepRecord
from kajitori.journal.journal import Journal
from kajitori.journal.vault import keeping_nothing

if TYPE_CHECKING:
    from kajitori.control.guards.capability import Guards
    from kajitori.control.guards.guard import GuardVerdict, Stage
    from kajitori.runtime.attempt import Attempt
    from kajitori.runtime.program import Program

_ISSUING: tuple[EventKind, ...] = ("run.created", "note", "message")


def guards_of(program: Program[Any], parent: Attempt | None = None) -> list[Guards]:
    """Returns its own guards, and then those of the runs above it, each once. A stand-in on a worker lends them too."""
    programs = [program, *(above.program for above in (parent.line if parent else ()))]
    found = [each for above in programs for each in above.use if isinstance(each, Guarding)]
    return cast("list[Guards]", list(dict.fromkeys(found)))


def inherited(program: Program[Any], parent: Attempt | None) -> list[Guards]:
    return [each for each in guards_of(program, parent) if each not in program.use] if parent else []


async def masked(guards: Iterable[Guards], text: str, user: str) -> str:
    """Masks words of ours that may quote a real value, such as why an edit was refused."""
    for each in guards:
        text = await each.mask_text(text, user)
    return text


async def hidden(guards: Iterable[Guards], data: dict[str, Any]) -> dict[str, Any]:
    """Masks what a step records. It has marks and no placeholders, since no model is shown it."""
    for each in guards:
        data = await each.mask_record(data)
    return data


async def screen_input(
    guards: Sequence[Guards], created: dict[str, Any], given: Any, parent: Attempt
) -> dict[str, Any]:
    """Returns the data of a sub-agent's `run.created`, as the guards above leave it. `given` is what it was handed."""
    from kajitori.control.guards import placeholders

    user = created["user"]
    if "arguments" in created:
        return await screen_arguments(guards, created, user, is_inside=True)
    kinds = {kind for each in guards_of(parent.program, parent.parent) for kind in each.placeholder_kinds}
    made_up = await never_issued(placeholders.named_in(given, kinds), user, parent)
    notices, labels = list(created.get("notices", ())), list(created.get("labels", ()))

    # Which part is a stranger's is no longer known, so if one is, all are read as theirs.
    is_mixed = any(label["trust"] == "untrusted" for label in labels)

    async def screen(message: Message, foreign: Collection[int] = ()) -> Message:
        parts = [
            Text(placeholders.quoted(part.text, made_up)) if isinstance(part, Text) else part
            for part in message.parts
        ]
        message = replace(message, parts=tuple(parts))
        for each in guards:
            screened = await each.screen_message(message, user, foreign)
            message = screened.message
            notices.extend(notice for notice in screened.notices if notice not in notices)
            labels.extend(label.to_data() for label in screened.labels)
        return message

    async def words(text: str) -> str:
        return (await screen(Message("user", (Text(text),)))).text

    changed = dict(created)
    if "message" in created:
        message = Message.from_data(created["message"])
        changed["message"] = (await screen(message, range(len(message.parts) * is_mixed))).to_data()
    if "said" in created:
        changed["said"] = [await words(text) for text in created["said"]]
    if "say" in created:
        changed["say"] = await words(created["say"])
    return changed | {"labels": labels} | ({"notices": notices} if notices else {})


async def screen_arguments(
    guards: Sequence[Guards], created: dict[str, Any], user: str, *, is_inside: bool
) -> dict[str, Any]:
    """Returns the data of a workflow's `run.created`, as these guards leave it."""
    arguments = created["arguments"]
    for each in guards:
        arguments, _ = await each.screen_values(arguments, user)
    if exact := [
        name for name in created.get("snapshots", ()) if arguments[name] != created["arguments"][name]
    ]:
        raise Blocked(
            f"A guard has found something in the argument {exact[0]}, whose type is stored in a form that cannot "
            "be rewritten. Pass it as a string, or as a model of plain fields."
        )
    # Inside another run, a model may have written the arguments, and made up the placeholders that they had.
    had = placeholders_in(guards, created["arguments"]) if is_inside else []
    names = {*created.get("placeholders", ()), *set(placeholders_in(guards, arguments)).difference(had)}
    return {**created, "arguments": arguments, **({"placeholders": sorted(names)} if names else {})}


def placeholders_in(guards: Sequence[Guards], value: Any) -> list[str]:
    """Returns them, with marks such as `[API_KEY]` too."""
    return list(dict.fromkeys(name for each in guards for name in each.stand_ins_in(value)))


async def issued_below(
    journal: Journal, user: str, steps: Iterable[StepRecord], names: Collection[str]
) -> set[str]:
    """Returns those of these placeholders that stand for a value which a sub-agent among the steps has met."""
    from kajitori.control.guards import placeholders

    missing = set(names)
    children = [step.first.data["run"] for step in steps if step.first.kind == "child.started"]
    for child in reversed(children):
        if not missing:
            break
        try:
            rows = [await journal.row(child), *await journal.descendants(child)]
        except RunNotFound:  # it has only just begun, or its input was blocked
            continue
        for row in rows:
            if missing and row.user == user:  # another user's <EMAIL_1> is another address
                missing -= placeholders.issued_in(await journal.events(row.id, only=_ISSUING))
    return set(names) - missing


async def never_issued(names: Sequence[str], user: str, parent: Attempt) -> set[str]:
    """A model writes its sub-agent's input, and must not get a value of another thread by guessing its name."""
    from kajitori.control.guards import placeholders

    missing = set(names)
    for above in parent.line:
        if missing and above.user == user:
            missing -= placeholders.issued_in(above.log.events)
        if missing and above.user == user:
            missing -= (await above.earlier.fold("placeholders", placeholders.Issued)).names
    for above in parent.line if missing else ():
        missing -= await issued_below(parent.journal, user, above.execution.recorded.steps.values(), missing)
    return missing


async def try_guards(chosen: Sequence[Guards], text: str, stage: Stage) -> list[GuardVerdict]:
    """Returns each verdict up to the first that blocks. The last has the final text. Nothing is stored."""
    verdicts: list[GuardVerdict] = []
    with keeping_nothing():
        for guards in chosen:
            verdicts += await guards.check(verdicts[-1].text if verdicts else text, stage=stage)
            if verdicts and verdicts[-1].then == "block":
                break
    return verdicts
