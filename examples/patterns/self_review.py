"""An agent that checks its answer against a rubric before it gives it.

uv run python examples/patterns/self_review.py
uv run kajitori run --agent examples/patterns/self_review.py:support \
    "Tell a customer in one sentence that order 1042 is late."
"""

from kajitori import Agent, ModelSettings
from kajitori.patterns import SelfReview

TASK = "Tell a customer in one sentence that order 1042 is late."
SHORT = ModelSettings(max_output_tokens=150)

review = SelfReview(["It apologises.", "It names the order."], max_rounds=2, settings=SHORT)
support = Agent("support", use=[review], settings=SHORT)

if __name__ == "__main__":
    run = support.run_sync(TASK)
    print(run.output, run.notes["self_review"], sep="\n")
