"""The ready agents use nothing that a user's own agent could not."""

import ast
import importlib
import re
import string
import tomllib
from pathlib import Path

import pytest

import kajitori

PACKAGE = Path(kajitori.__file__).parent
# A command is written with the terminal toolkit. It uses the app, and the app never uses it.
SOURCES = sorted(path for path in (PACKAGE / "apps").rglob("*.py") if not path.name.startswith("command"))
PUBLIC = {
    "kajitori",
    *(
        f"kajitori.{name}"
        for name in ["evals", "events", "memory", "models", "patterns", "runs", "sandbox", "text", "web"]
    ),
}
# How our packages put off their imports and read their own phrases, which gives an agent nothing.
PACKAGING = {"kajitori.core.lazy", "kajitori.language"}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (a.name for a in node.names if a.name.startswith("kajitori.") and a.name not in PUBLIC)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "kajitori":
            is_of_an_app = node.module.startswith("kajitori.apps") and ".command" not in node.module
            if not is_of_an_app and node.module not in PACKAGING:
                offered = importlib.import_module(node.module).__all__ if node.module in PUBLIC else []
                yield from (f"{node.module}.{a.name}" for a in node.names if a.name not in offered)
        elif isinstance(node, ast.Attribute) and re.fullmatch(
            r"(?!(self|cls)\._\w+$).*\._[^_]\w*", ast.unparse(node)
        ):
            yield ast.unparse(node)


def test_a_private_use_is_noticed():
    source = "from kajitori.core.text import dump\nfrom kajitori import Agent\nAgent('a')._gate"
    assert list(private_uses(source)) == ["kajitori.core.text.dump", "Agent('a')._gate"]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_an_app_uses_the_public_api_only(path):
    assert not list(private_uses(path.read_text(encoding="utf-8")))


def test_every_phrase_is_in_both_languages_with_the_same_places():
    def places(text):
        return {name for _, name, _, _ in string.Formatter().parse(text) if name}

    for path in PACKAGE.rglob("words.toml"):
        for name, phrase in tomllib.loads(path.read_text(encoding="utf-8")).items():
            assert phrase.keys() == {"en", "ja"}, (path, name)
            assert places(phrase["en"]) == places(phrase["ja"]), (path, name)
