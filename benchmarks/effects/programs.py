"""Generates a workflow as a tree, changes it as a deploy would, and writes it out as Python source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

CHANGES = ("reword", "rename", "add_read", "add_effect", "remove", "regenerate")
CONTAINERS = ("nested", "flow", "agent")
EFFECTS = ("effect", "call", "question", "approval")
_WORDS = ("invoice", "refund", "order", "parcel", "ticket", "reminder", "welcome", "notice", "請求", "領収")
_LEAVES = {"effect": 12, "timeout": 2, "read": 1, "sleep": 1, "question": 2, "approval": 1, "agent": 2}
_BRANCHES = {"sequence": 2, "gather": 3, "group": 2, "parallel": 2, "try": 3, "nested": 3, "flow": 2}


@dataclass(eq=False)
class Node:
    """`ref` is in its name or its arguments, as an order number would be, and no change alters it."""

    kind: str
    ref: str
    children: list[Node] = field(default_factory=list)
    text: str = ""
    style: str = "async"
    variant: bool = False
    """A nested step is idempotent, a sleep pauses, a model calls its tools at once, a question is declined."""
    retries: int = 0
    reconciles: bool = False
    has_timeout: bool = False
    has_key: bool = False
    renamed: int = 0
    around: frozenset[str] = frozenset()
    """The kinds of the nodes that it is in."""
    is_added: bool = False

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def draft(self) -> str:
        return f"A draft on {self.text}"


class Program:
    def __init__(self, name: str, chance: Random) -> None:
        self.name, self._chance, self._numbers = name, chance, itertools.count(1)
        self.nodes: dict[str, Node] = {}
        self.is_changed = False
        self.is_compatible = True
        """No change so far is one at which the manual lets a waiting run diverge."""
        self.root = self._node("sequence")
        self.root.children = [self._grow(2, False) for _ in range(chance.randint(1, 3))]

        self._note_places()

    def change(self) -> str | None:
        """Makes one change and returns its kind, or None if there is no place for the one that was drawn."""
        chance, nodes = self._chance, list(self.root.walk())
        kind = chance.choice(CHANGES)
        fitting = {
            "reword": ("effect", "agent"),
            "rename": ("effect", *CONTAINERS),
            "regenerate": ("question", "approval"),
        }.get(kind, ("sequence",))
        if not (places := [node for node in nodes if node.kind in fitting]):
            return None
        node = chance.choice(places)
        if kind == "rename":
            node.renamed += 1
        elif kind in ("reword", "regenerate"):
            node.text = chance.choice([f"{node.text}!", self._words()])
        elif kind == "remove":
            if not node.children:
                return None
            node.children.pop(chance.randrange(len(node.children)))
        else:
            added = self._effect() if kind == "add_effect" else self._node("read")
            added.is_added = True
            node.children.insert(chance.randint(0, max(0, len(node.children) - 1)), added)
        self._note_places()
        self.is_changed = True
        self.is_compatible &= kind == "add_read" or (
            kind == "add_effect" and not (added.variant or "nested" in added.around)
        )
        return kind

    def source(self) -> str:
        writer = _Writer()
        writer.define(self.name, self.root, "@workflow(use=[GATE])")
        return "\n".join(writer.lines)

    def _note_places(self) -> None:
        for node in self.root.walk():
            for child in node.children:
                child.around = node.around | {node.kind}

    def _grow(self, depth: int, is_handled: bool) -> Node:
        """A fallback handles no timeout around a sub-agent, since the code must make the same choices on a resume."""
        chance = self._chance
        weights = _BRANCHES if depth and chance.random() < 0.3 * depth else _LEAVES
        (kind,) = chance.choices(list(weights), list(weights.values()))
        return self._make(kind, depth, is_handled)

    def _make(self, kind: str, depth: int, is_handled: bool) -> Node:
        chance = self._chance
        if kind == "effect":
            return self._effect()
        node = self._node(kind)
        if kind == "timeout":
            inner = "effect" if is_handled else chance.choice(["effect", "effect", "agent", "flow"])
            node.children = [self._make(inner, 1, is_handled)]
        elif kind == "agent":
            node.children = [self._node("call") for _ in range(chance.randint(1, 2))]
        elif kind == "try":
            node.children = [self._grow(depth - 1, True), self._grow(depth - 1, is_handled)]
        elif kind in ("nested", "flow"):
            node.children = [body := self._node("sequence")]
            body.children = [self._grow(depth - 1, is_handled) for _ in range(chance.randint(1, 2))]
            node.retries = chance.choice([0, 2]) if kind == "nested" else 0
        elif kind in _BRANCHES:
            node.children = [self._grow(depth - 1, is_handled) for _ in range(chance.randint(2, 3))]
        elif kind == "question":
            node.variant = chance.random() < 0.15
        return node

    def _effect(self) -> Node:
        node, chance = self._node("effect"), self._chance
        node.style = chance.choice(["async", "async", "async", "sync", "lambda"])
        node.retries, node.has_key = (
            chance.choice([0, 0, 2]),
            chance.random() < 0.1 and node.style != "lambda",
        )
        return node

    def _node(self, kind: str) -> Node:
        chance = self._chance
        node = Node(kind, f"n{next(self._numbers)}", text=self._words(), variant=chance.random() < 0.5)
        node.reconciles = kind in EFFECTS and chance.random() < 0.4
        node.has_timeout = node.reconciles or chance.random() < 0.3
        self.nodes[node.ref] = node
        return node

    def _words(self) -> str:
        return " ".join(self._chance.sample(_WORDS, 3))


class _Writer:
    """The names that the source uses and does not define are those of `application`."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def define(self, name: str, body: Node, decorator: str = "") -> str:
        lines = _indented(self._statements(body))
        self.lines += [*filter(None, [decorator]), f"async def {name}() -> None:", *lines, ""]
        return name

    def _statements(self, node: Node) -> list[str]:
        ref, text, name = node.ref, node.text, f"{node.kind}_{node.ref}{'_new' * node.renamed}"
        match node.kind:
            case "sequence":
                return [line for child in node.children for line in self._statements(child)] or ["pass"]
            case "effect":
                return _effect(node)
            case "read":
                return [f"await step(compose, {text!r}, effect='read', key={ref!r})"]
            case "sleep":
                return [
                    f"await sleep({600 + int(ref[1:])}, pause=True)" if node.variant else "await sleep(0.005)"
                ]
            case "question" | "approval":
                return _draft_and_send(node)
            case "gather":
                return [f"await asyncio.gather({', '.join(f'{each}()' for each in self._branches(node))})"]
            case "group":
                tasks = [f"group.create_task({each}())" for each in self._branches(node)]
                return ["async with asyncio.TaskGroup() as group:", *_indented(tasks)]
            case "parallel":
                return [
                    f"await parallel(lambda branch: branch(), [{', '.join(self._branches(node))}], limit=2)"
                ]
            case "try":
                body, fallback = (_indented(self._statements(child)) for child in node.children)
                return ["try:", *body, "except HANDLED:", *fallback]
            case "timeout":
                limited = [
                    "async with asyncio.timeout(patience()):",
                    *_indented(self._statements(node.children[0])),
                ]
                if not node.variant:
                    return limited
                again = ["with contextlib.suppress(TimeoutError):", *_indented([*limited, "break"])]
                return ["while True:", *_indented(again)]
            case "nested":
                options = f"idempotent={node.variant}, retries={node.retries}, retry_wait=0.002"
                return [f"await step({self.define(name, node.children[0])}, {options})"]
            case "flow":
                return [f"await {self.define(name, node.children[0], '@workflow')}()"]
        calls = {call.ref: "pay_checked" if call.reconciles else "pay" for call in node.children}
        self.lines += [f"{name} = clerk({name!r}, {calls}, at_once={node.variant})", ""]
        return [f"(await {name}.run({text!r})).output"]

    def _branches(self, node: Node) -> list[str]:
        return [self.define(f"branch_{child.ref}", child) for child in node.children]


def _effect(node: Node) -> list[str]:
    ref, options = node.ref, _options(node)
    function = ("send", "deliver")[node.renamed % 2] + ("" if node.style == "async" else "_sync")
    if node.style == "lambda":
        options += f", reconcile=lambda: find_sync(ref_{ref}, text_{ref})" * node.reconciles
        call = f"await step(lambda: {function}(ref_{ref}, text_{ref}), returns=str, {options})"
        return [f"ref_{ref}, text_{ref} = {ref!r}, {node.text!r}", call]
    options += ", reconcile=find" * node.reconciles + f", key={ref!r}" * node.has_key
    call = f"await step({function}, {ref!r}, {node.text!r}, {options})"
    return [f"assert {call} == 'receipt {ref}'" if node.variant and not node.has_key else call]


def _draft_and_send(node: Node) -> list[str]:
    """The question does not quote the draft, so only the engine binds the answer to it."""
    ref, options = node.ref, _options(node) + ", reconcile=find" * node.reconciles
    draft = f"draft_{ref} = await step(compose, {node.text!r}, effect='read', key={f'{ref} {node.text}'!r})"
    if node.kind == "approval":
        return [draft, f"await step(publish, {ref!r}, draft_{ref}, {options})"]
    send = f"await step(send, {ref!r}, draft_{ref}, {options})"
    return [draft, f"if await ask_person('Send {ref}?', bool):", *_indented([send])]


def _options(node: Node) -> str:
    retries = f", retries={node.retries}, retry_wait=0.002" * bool(node.retries)
    return "effect='send'" + ", timeout=patience()" * node.has_timeout + retries


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
