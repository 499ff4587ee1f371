"""This module builds step keys and takes them apart. No other code knows their grammar.

A key is a path: the key of the step or hook that something ran in, a slash, and its own part. Keys are stored, so the
grammar cannot change. docs/journal.md describes it.

A name is stripped of the separators `/`, `:`, `@` and `~`, and the part of a user's step always has a digest after a
colon. So nothing that a user chooses can pass for a separator, or for one of the parts that the harness makes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from hashlib import blake2b

QUESTION = "ask_person"  # the name of the step that puts a question to a person
BEFORE_RUN = "start"  # the key of an agent's `before_run` hooks

_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^\w.-]")
_AGAIN = "~again"
_FIT, _TYPED, _SEEN, _NAMESAKES = ".fit", ".typed", "/seen", "@"


def join_key(parent: str, part: str) -> str:
    return f"{parent}/{part}" if parent else part


def parent_of(key: str) -> str:
    """Returns the key of the step or hook that this one ran in, which is empty at the top level."""
    return key.rpartition("/")[0]


def ancestors_of(key: str) -> Iterator[str]:
    """Yields the keys that this one ran inside, the nearest first."""
    while key := parent_of(key):
        yield key


def outermost(key: str) -> str:
    """Returns the top-level key that this one is, or ran inside."""
    return key.partition("/")[0]


def is_top_level(key: str) -> bool:
    return "/" not in key


def is_inside(key: str, outer: str) -> bool:
    """Tells whether `key` ran inside `outer`, at any depth. No key is inside itself."""
    return key.startswith(f"{outer}/")


def step_part(name: str, identity: bytes, seed: bytes) -> str:
    """Builds the part of a step. Keys cannot be erased, so `identity` is only hashed, with a seed that can be."""
    part = _UNSAFE.sub("_", name[:_LONGEST_NAME])
    return f"{part}:{blake2b(identity, digest_size=8, key=seed).hexdigest()}" if identity else part


def with_origin(part: str, origin: str) -> str:
    """Builds the part of a function that another of the same name and identity came before."""
    return f"{part}@{origin}"


def with_count(part: str, count: int) -> str:
    """Builds the part of the same call, made for the `count`th time."""
    return part if count == 1 else f"{part}~{count}"


def part_and_count(key: str) -> tuple[str, int]:
    """Undoes `with_count`. The count is 0 for a later version of a question, or a separate try."""
    part, _, count = key.rpartition("/")[2].partition("~")
    return part, int(count) if count.isdecimal() else 0 if count else 1


def step_name(key: str) -> str:
    """Returns the name of the user's step or sub-agent that has this key, or nothing for any other key."""
    name, colon, _ = key.rpartition("/")[2].partition(":")
    return name if colon else ""


def separate_try_key(first: str, number: int) -> str:
    """Builds the key of a retry in a journal that has each try as a step of its own."""
    return f"{first}~retry{number}"


def question_version(first: str, number: int) -> str:
    """Builds the key of a question that changed code has had to put `number` more times."""
    return f"{first}{_AGAIN}{number}" if number else first


def first_version(key: str) -> str:
    return key.partition(_AGAIN)[0]


def is_asked_again(key: str) -> bool:
    return _AGAIN in key


def model_call_key(number: int) -> str:
    return f"m{number}"


def model_call_number(key: str) -> int:
    return int(key[1:])


def model_call_around(key: str) -> str:
    """Returns the model call that this key is inside or fits the context for, or nothing."""
    call = re.fullmatch(r"(m\d+)(\.fit|/.*)", key)
    return call[1] if call else ""


def before_model_key(model_call: str) -> str:
    return f"{model_call}.before"


def fitting_key(model_call: str) -> str:
    """Builds the key of what is done to fit the context to a model call."""
    return model_call + _FIT


def is_fitting(key: str) -> bool:
    return key.endswith(_FIT)


def tool_call_key(turn: int, index: int) -> str:
    return f"t{turn}.{index}"


def answer_key(turn: int) -> str:
    return f"t{turn}.answer"


def before_finish_key(turn: int) -> str:
    return f"t{turn}.finish"


def is_before_finish(key: str) -> bool:
    """Tells whether a `before_finish` hook called this step."""
    return bool(re.fullmatch(r"t\d+\.finish", parent_of(key)))


def is_memory_step(key: str) -> bool:
    """Tells whether this is the step by which a hook shows the model what is remembered."""
    return step_name(key) == "memory" and bool(re.fullmatch(rf"{BEFORE_RUN}|m\d+\.before", parent_of(key)))


def namesakes_key(key: str) -> str:
    """Builds the key of the value which records that two functions have asked for this step key."""
    return key + _NAMESAKES


def is_namesakes(key: str) -> bool:
    return key.endswith(_NAMESAKES)


def typed_key(pause_id: str | None) -> str:
    """Builds the key of the value that holds an answer as it was typed, before a guard changed it."""
    return f"{pause_id}{_TYPED}"


def is_typed(key: str) -> bool:
    return key.endswith(_TYPED)


def refusal_key(pause_id: str) -> str:
    """Builds the key of the value that says why an answer was refused."""
    return f"{pause_id}.refused"


def sightings_key(key: str) -> str:
    """Builds the key of the value that holds the versions of files that a step has seen."""
    return key + _SEEN


def is_sightings(key: str) -> bool:
    return key.endswith(_SEEN)
