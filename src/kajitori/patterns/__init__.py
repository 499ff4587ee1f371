"""This package holds ways to reason and to work in teams.

Each is a short workflow or capability, written to be read and copied.
"""

from kajitori.patterns.blackboard import Board, Entry, Posted, blackboard
from kajitori.patterns.group_chat import Chat, Turn, group_chat
from kajitori.patterns.orchestrator import Orchestrated, Work, orchestrator
from kajitori.patterns.parts import report
from kajitori.patterns.plan_execute import Executed, StepResult, plan_and_execute
from kajitori.patterns.plans import Condition, PlanStep
from kajitori.patterns.react import ReAct
from kajitori.patterns.reflexion import Evaluation, Reflected, Trial, reflexion
from kajitori.patterns.review import Brief, Finding, Reviewed, SelfReview, plan_generate_evaluate
from kajitori.patterns.swarm import Swarmed, Transfer, swarm
from kajitori.patterns.tree_search import Explored, Score, Searched, tree_search

__all__ = [
    "Board",
    "Brief",
    "Chat",
    "Condition",
    "Entry",
    "Evaluation",
    "Executed",
    "Explored",
    "Finding",
    "Orchestrated",
    "PlanStep",
    "Posted",
    "ReAct",
    "Reflected",
    "Reviewed",
    "Score",
    "Searched",
    "SelfReview",
    "StepResult",
    "Swarmed",
    "Transfer",
    "Trial",
    "Turn",
    "Work",
    "blackboard",
    "group_chat",
    "orchestrator",
    "plan_and_execute",
    "plan_generate_evaluate",
    "reflexion",
    "report",
    "swarm",
    "tree_search",
]
