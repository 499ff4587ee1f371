"""What the release's own apps and commands were given, which today's are given again."""

from datetime import UTC, datetime

from kajitori.apps.audit import Target
from kajitori.apps.digest import Config
from kajitori.apps.mail import mail_agent
from kajitori.testing import ScriptedModel, call
from tests.released.stores import HERE

ME = "yamada@studio.example"
SLOT = datetime(2026, 4, 27, 6, 30, tzinfo=UTC)
FEED = """<rss version="2.0"><channel><title>News</title><item><title>A Python queue drops Redis</title>
<link>https://news.example/queue</link><description>It needs half the memory.</description></item></channel></rss>"""
PICK = {"id": "1", "summary": "A queue drops Redis.", "category": "Programming", "score": 9}
FACT = "Sencha is steeped at 70 degrees."
LINE = {"text": "Use water at 70 degrees.", "claims": [1]}
RESEARCH = [
    call("final_answer", sub_questions=[{"question": f"{tea}?"} for tea in ("Sencha", "Matcha", "Hojicha")]),
    call("final_answer", claims=[{"passage": 1, "quote": FACT, "claim": FACT}], confidence="medium"),
    call("final_answer", summary=[LINE], conclusions=[LINE]),
]


def digest_config(archive):
    return Config(
        interests=["Python"],
        categories=["Programming", "Other"],
        sources=[f"{HERE}/feed.xml"],
        slack=["webhook"],
        archive=f"{HERE}/{archive}",
    )


def site(max_age):
    return Target.of("https://shop.example", f"HTTP/2 200\nstrict-transport-security: max-age={max_age}")


def secretary():
    return mail_agent(f"{HERE}/box", me=ME, model=ScriptedModel(lambda request: "Thank you."), language="en")
