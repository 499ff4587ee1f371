import json
import re
from typing import get_args

from kajitori.context.explanation import KINDS
from kajitori.control.guards.guard import Stage, Then
from kajitori.core.events import Choice, PauseKind, Status
from kajitori.core.labels import Sensitivity, Trust
from kajitori.core.tools import Effect
from kajitori.studio.app import PAGE

EN, JA = (json.loads((PAGE / "words" / f"{name}.json").read_bytes()) for name in ("en", "ja"))
SOURCE = "".join(path.read_text(encoding="utf-8") for path in PAGE.rglob("*.js"))


def test_both_languages_have_every_phrase_with_the_same_blanks():
    def blanks(phrases):
        return {key: sorted(re.findall(r"\{\w+\}", text)) for key, text in phrases.items()}

    assert blanks(EN) == blanks(JA)
    assert {key for key in EN if EN[key] == JA[key]} == {"unit.ms", "evals.points"}


def test_every_phrase_that_the_page_names_exists():
    named = set(re.findall(r'\bt\("([^"]+)"', SOURCE))
    assert len(named) > 100 and not named - EN.keys()


def test_every_value_that_the_server_can_send_has_a_phrase():
    types = {"status": Status, "pause": PauseKind, "choice": Choice, "decided": Choice, "effect": Effect}
    types |= {"stage": Stage, "verdict": Then, "trust": Trust, "sensitivity": Sensitivity}
    wanted = {f"{family}.{value}" for family, kind in types.items() for value in get_args(kind)}
    assert not (wanted | {f"part.{kind}" for kind in KINDS}) - EN.keys()
