"""The API and command references say what the code does."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import kajitori
from kajitori.cli.parser import build
from scripts import reference
from scripts.reference import api, commands
from scripts.reference.signatures import signature

SOURCE = Path(kajitori.__file__).parent
VARIABLE = re.compile(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+")
# These spell out the variables that they set for other programs, so only what they read by name counts.
SETTERS = ("sandbox/", "tools/git/")
NOT_READ = {"CREATE_NEW_PROCESS_GROUP", "TEMPORAL_VERSION_CHECK_DISABLED"} | {
    *("DATA_TYPES", "NOT_IN_STEP_KEYS", "TYPE_CHECKING"),  # names in the code
    *("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "STORE_DEREF", "RAISE_VARARGS"),  # opcodes
    *("FIN_WAIT1", "FIN_WAIT2", "O_BINARY"),
    "OPENAI_API_BASE",  # only kept from taking a key elsewhere
}


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_page_is_what_the_code_gives_at_any_width(page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    written = (reference.DOCS / page).read_text(encoding="utf-8")
    assert written.splitlines() == reference.fresh(page).splitlines(), f"Run: {reference.COMMAND}"


def test_every_public_name_has_a_summary():
    names = [(module, *each) for module in api.public_modules() for each in api.public_names(module)]
    assert ("kajitori", "Agent", kajitori.Agent) in names
    assert [f"{module}.{name}" for module, name, value in names if not api.summary(module, name, value)] == []


def test_a_made_up_or_inherited_docstring_is_no_summary():
    @dataclasses.dataclass
    class Bare(kajitori.Capability):
        size: int

    assert Bare.__doc__ and not api.summary("kajitori", "Bare", Bare)


def test_a_signature_has_every_field_and_no_self():
    budget = signature("Budget", kajitori.Budget)
    assert all(f"{limit}: " in budget for limit in ("steps", "tool_calls", "tokens", "usd", "seconds"))
    assert signature("Reminders", kajitori.Reminders).startswith("class Reminders(every: int=15")
    assert signature("step", kajitori.step).startswith("async step(")


def test_every_flag_of_every_command_has_a_line_of_help():
    found = dict(commands.walk(build(), "kajitori"))
    assert {"kajitori run", "kajitori runs fork", "kajitori digest", "kajitori mail login"} <= set(found)
    assert [(name, flag) for name in found for flag, text in commands.rows(found[name]) if not text] == []


def test_the_settings_name_every_variable_that_the_source_reads():
    page = (reference.DOCS / "cli.md").read_text(encoding="utf-8")
    settings = page.partition("## Settings")[2].partition(reference.MARK)[0]
    listed = set(re.findall(r"`([A-Z][A-Z0-9_]+)`", settings))
    read = {name for file in SOURCE.rglob("*.py") for name in variables_in(file)} - NOT_READ

    assert {"KAJITORI_TOKENS", "EDITOR", "GH_REPO"} <= read
    assert read - listed == set()
    assert {name for name in listed if name.startswith("KAJITORI_")} - read == set()


def variables_in(file):
    """Each name that is looked up in `os.environ`, and each string that looks like one, for tables of them."""
    sets_them = file.relative_to(SOURCE).as_posix().startswith(SETTERS)
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        match node:
            case ast.Constant(str(name)) if VARIABLE.fullmatch(name) and not sets_them:
                yield name
            case (
                ast.Call(ast.Attribute(ast.Attribute(_, "environ"), "get"), [ast.Constant(str(name)), *_])
                | ast.Call(ast.Attribute(_, "getenv"), [ast.Constant(str(name)), *_])
                | ast.Subscript(ast.Attribute(_, "environ"), ast.Constant(str(name)), ast.Load())
            ):
                yield name
