"""A truthful person, who answers a pause from what it shows and from the service's ledger."""

from __future__ import annotations

import asyncio
import re
from random import Random

from benchmarks.effects.programs import CONTAINERS, Node, Program
from benchmarks.effects.service import Account
from kajitori import Decision, Pause

_REF = re.compile(r"(?<![a-z0-9])n\d+")


class Person:
    def __init__(self, program: Program, account: Account, chance: Random) -> None:
        self._program, self._account, self._chance = program, account, chance
        self.approved: set[tuple[str, str]] = set()
        self.refused: set[str] = set()
        self.may_refuse = True

    def subject(self, name: str, arguments: object) -> Node:
        return self._program.nodes[_REF.findall(f"{name} {arguments}")[0]]

    async def answer(self, pause: Pause) -> Decision:
        await asyncio.gather(*self._account.late)
        if pause.kind in ("sleep", "hold"):
            return Decision("wake" if pause.kind == "sleep" else "approve", pause.id)
        if pause.kind == "input":
            node = self.subject("", pause.reason)
            if not node.variant:
                self.approved.add((node.ref, node.draft))
            return Decision("answer", pause.id, result=not node.variant)
        node = self.subject(pause.name, pause.arguments)
        if pause.kind == "diverged":
            is_same = pause.replacement is not None and self.subject(**pause.replacement) is node
            return Decision("same" if is_same else "happened", pause.id)
        if pause.kind == "approval":
            return self._approval(pause, node)
        if node.kind in CONTAINERS:
            is_look_alike = "before the code changed" in pause.reason
            is_done = is_look_alike and any(self._account.applied[each.ref] for each in node.walk())
            return Decision("happened" if is_done else "retry", pause.id)
        if self._account.applied[node.ref]:
            return Decision("happened", pause.id, result=f"receipt {node.ref}")
        return Decision("failed" if self._refuses(node) else "retry", pause.id)

    def _approval(self, pause: Pause, node: Node) -> Decision:
        """They look in the ledger only if the pause gives them a reason to."""
        if "may have happened" in pause.reason and self._account.applied[node.ref]:
            return Decision("reject", pause.id, "It is done.")
        if self._refuses(node):
            return Decision("reject", pause.id, "Not now.")
        self.approved.add((node.ref, pause.arguments["text"]))
        return Decision("approve", pause.id)

    def _refuses(self, node: Node) -> bool:
        if refuses := self.may_refuse and self._chance.random() < 0.2:
            self.refused.add(node.ref)
        return refuses
