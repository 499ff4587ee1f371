"""Takes each generated case to its end through faults and deploys, and judges it by the ledger."""

from __future__ import annotations

import asyncio
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from random import Random

from benchmarks.effects.application import Job
from benchmarks.effects.person import Person
from benchmarks.effects.programs import CHANGES, CONTAINERS, EFFECTS, Node, Program
from benchmarks.effects.service import FAULTS, Account, Service, serving
from benchmarks.effects.worker import Report, Worker
from kajitori import Decision, Pause

VIOLATIONS = (
    "repeats",
    "lost",
    "stuck",
    "unapproved",
    "needless_questions",
    "needless_divergences",
    "missed_by_check",
    "foreign_errors",
    "both_branches",
)
PATIENCE = 0.25
"""Seconds, for every timeout in a case. It grows once the faults are over, so that a busy machine can finish."""
STORMY_JOBS = 6
MOST_JOBS = 40
_JOB_FAULTS = {"": 14, "kill": 2, "cancel": 2, "cancel_twice": 1, "freeze": 1, "model_error": 2}
COUNTS = (
    *("cases", "resumes", "effects", "questions", "checks", "clean_checks", *VIOLATIONS),
    *(f"fault_{fault}" for fault in (*FAULTS, *_JOB_FAULTS) if fault),
    *(f"change_{change}" for change in CHANGES),
)


@dataclass
class Result:
    seed: int
    counts: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)
    story: list[str] = field(default_factory=list)
    """The code, and all that happened to the run."""


async def run_cases(seeds: Iterable[int], workers: int, on_result: Callable[[Result], object]) -> None:
    """On the journal in `KAJITORI_DB` if that is set, and otherwise on a temporary one for each worker."""

    async def work(home: str, waiting: Iterator[int]) -> None:
        worker = Worker({**os.environ, "KAJITORI_HOME": home, "AWS_EC2_METADATA_DISABLED": "true"})
        try:
            for seed in waiting:
                on_result(await _Case(seed, service, worker).run())
        finally:
            await worker.close()

    with tempfile.TemporaryDirectory() as folder:
        async with serving() as service, asyncio.TaskGroup() as group:
            waiting = iter(seeds)
            for number in range(workers):
                group.create_task(work(os.path.join(folder, str(number)), waiting))


class _Case:
    """The seed fixes the program and its faults. How concurrent steps interleave is up to the machine."""

    def __init__(self, seed: int, service: Service, worker: Worker) -> None:
        self._service, self._worker, self._chance = service, worker, Random(seed)
        self._program = Program(f"case_{seed}", self._chance)
        self._account = Account(worker.kill, PATIENCE)
        self._person = Person(self._program, self._account, Random(seed))
        self._result = Result(seed, Counter(cases=1), story=[self._program.source()])
        self._deploys = self._chance.choice([0, 0, 1, 1, 2])
        self._divergences: set[str] = set()

    async def run(self) -> Result:
        name, account = self._program.name, self._account
        self._service.accounts[name] = account
        report = Report("queued")
        for number in range(1, MOST_JOBS + 1):
            report = await self._advance(number, report)
            if report.status in ("completed", "hung", "raised"):
                break
        await asyncio.gather(*account.late)
        del self._service.accounts[name]
        self._judge(report)
        return self._result

    async def _advance(self, number: int, last: Report) -> Report:
        chance, account, counts = self._chance, self._account, self._result.counts
        is_stormy = self._person.may_refuse = number <= STORMY_JOBS
        decisions = await self._answers(last)
        is_deployed = is_stormy and number > 1 and self._deploy()
        self._plan_faults()
        (fault,) = chance.choices(list(_JOB_FAULTS), list(_JOB_FAULTS.values())) if is_stormy else [""]
        job = Job(
            self._program.name,
            self._program.source(),
            self._service.port,
            number,
            PATIENCE * max(1, number - STORMY_JOBS),
            decisions,
            is_deployed,
            fault,
            chance.randint(1, 9),
        )
        account.job = number
        report = await self._worker.do(job)
        account.job = 0
        has_struck = {"kill": report.status == "killed", "model_error": "answered 400" in report.reason}
        counts[f"fault_{fault}"] += has_struck.get(fault, report.has_struck)
        counts.update(resumes=int(number > 1), worker_cpu_seconds=report.cpu_seconds)
        self._tell(job, report)
        self._judge_divergences(report)
        for error in report.foreign_errors:
            self._violate("foreign_errors", error)
        return report

    async def _answers(self, report: Report) -> tuple[Decision, ...]:
        decisions = []
        for pause in report.pauses:
            if self._is_asked_again_for_nothing(pause):
                self._violate("needless_questions", pause.reason)
            if self._is_for_reconcile(pause):
                if report.status == "paused":
                    self._violate("needless_questions", pause.reason)
            elif not (decisions and self._person.may_refuse and self._chance.random() < 0.2):
                decisions.append(await self._person.answer(pause))
        self._result.counts["questions"] += len(decisions)
        return tuple(decisions)

    def _is_asked_again_for_nothing(self, pause: Pause) -> bool:
        """A call that the code makes again after a timeout may well rest on newer results."""
        if self._program.is_changed or not (pause.kind == "hold" or "done anew" in pause.reason):
            return False
        return "timeout" not in self._person.subject(pause.name, pause.reason + str(pause.arguments)).around

    def _is_for_reconcile(self, pause: Pause) -> bool:
        """The manual leaves two kinds to a person: a look-alike of a dropped effect, and a fourth loss in a row."""
        if (
            pause.kind != "unknown_outcome"
            or not self._person.subject(pause.name, pause.arguments).reconciles
        ):
            return False
        return not any(words in pause.reason for words in ("before the code changed", "none of its last"))

    def _deploy(self) -> bool:
        if not self._deploys or self._chance.random() < 0.3:
            return False
        self._deploys -= 1
        changes = [change for _ in range(self._chance.randint(1, 3)) if (change := self._program.change())]
        self._result.counts.update(f"change_{change}" for change in changes)
        self._result.story.append(f"Deployed {changes}:\n{self._program.source()}")
        return bool(changes)

    def _plan_faults(self) -> None:
        for node in self._program.nodes.values():
            if node.kind in EFFECTS and node.ref not in self._account.planned:
                # `retries=` repeats an effect after a doubtful error, as the manual says.
                faults = [fault for fault in FAULTS if not (fault == "garbled" and node.retries)]
                weights = [4 if fault == "503" else 0.5 if "kill" in fault else 1 for fault in faults]
                count = self._chance.choice([0, 0, 0, 1, 1, 2])
                self._account.planned[node.ref] = self._chance.choices(faults, weights, k=count)

    def _judge_divergences(self, report: Report) -> None:
        """The manual says that a check does not see inside an unfinished step, and takes a new effect to succeed."""
        diverged = [pause for pause in report.pauses if pause.kind == "diverged"]
        added = (node for node in self._program.nodes.values() if node.is_added and "try" in node.around)
        if any(map(self._may_have_failed, added)):
            diverged = []
        if report.conflicts is not None:
            self._result.counts.update(checks=1, clean_checks=int(not report.conflicts))
        for pause in diverged if report.conflicts == [] else ():
            is_seen = "nested" not in self._person.subject(pause.name, pause.arguments).around
            if is_seen and pause.step not in self._divergences:
                self._violate("missed_by_check", pause.reason)
        for pause in diverged if self._program.is_compatible else ():
            self._violate("needless_divergences", pause.reason)
        self._divergences.update(pause.step for pause in diverged)

    def _judge(self, report: Report) -> None:
        account, nodes, counts = self._account, self._program.nodes, self._result.counts
        counts["effects"] = len(account.applied)
        counts.update(f"fault_{fault}" for faults in account.met.values() for fault in faults)
        for ref, times in account.applied.items():
            if times > 1:
                self._violate("repeats", f"{ref} happened {times} times")
        for ref, text in account.texts:
            if nodes[ref].kind in ("question", "approval") and (ref, text) not in self._person.approved:
                self._violate("unapproved", f"{ref} sent {text!r}")
        if report.status != "completed":
            self._violate("stuck", f"{report.status}: {report.reason}")
            return
        for ref in self._missing(self._program.root):
            self._violate("lost", f"{ref} never happened")
        for node in self._program.root.walk():
            if node.kind == "try" and self._has_taken_both(*node.children):
                self._violate("both_branches", f"{node.children[0].ref} and its fallback both happened")

    def _missing(self, node: Node) -> list[str]:
        if node.kind in EFFECTS:
            # A step or sub-workflow that had finished is not entered again for an effect that is added to it.
            is_too_late = node.is_added and not node.around.isdisjoint(CONTAINERS)
            is_excused = is_too_late or (node.kind == "question" and node.variant)
            return [] if is_excused or self._account.applied[node.ref] else [node.ref]
        missing = [self._missing(child) for child in node.children]
        if node.kind == "try" and (
            not missing[0] or (not missing[1] and self._may_have_failed(node.children[0]))
        ):
            return []
        return [ref for refs in missing for ref in refs]

    def _may_have_failed(self, body: Node) -> bool:
        return any(
            each.kind in ("agent", "timeout")
            or each.ref in self._person.refused
            or self._account.met[each.ref]
            for each in body.walk()
        )

    def _has_taken_both(self, body: Node, fallback: Node) -> bool:
        """Only a doubtful error, or a deploy, excuses a fallback for an effect that has happened."""
        applied, body = self._account.applied, body.children[0] if body.kind == "timeout" else body
        if body.kind != "effect" or "garbled" in self._account.met[body.ref] or self._program.is_changed:
            return False
        return bool(applied[body.ref]) and any(applied[each.ref] for each in fallback.walk())

    def _violate(self, kind: str, what: str) -> None:
        self._result.counts[kind] += 1
        self._result.violations.append(f"{kind}: {what}")

    def _tell(self, job: Job, report: Report) -> None:
        answers = [f"{decision.choice} {decision.pause}" for decision in job.decisions]
        fault = f"{job.fault} at event {job.fault_at}" if job.fault else "no fault"
        self._result.story += [
            f"Job {job.number}: {fault}, answers {answers}, check {report.conflicts}",
            *(f"    {event}" for event in report.events),
            f"  {report.status} {report.reason if report.status != 'paused' else ''}",
            *(
                f"  {each.id} {each.kind} {each.arguments} {each.replacement or ''} {each.reason}"
                for each in report.pauses
            ),
            f"  ledger {dict(self._account.applied)}, faults { {k: v for k, v in self._account.met.items() if v} }",
        ]
