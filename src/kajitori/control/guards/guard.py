"""This module defines a guard, what it is shown, answers and tells the user, and runs one so that it fails closed."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, get_args

from kajitori.core import threads
from kajitori.core.errors import Blocked, JournalError, ModelError, UsageError
from kajitori.core.text import Language, mend, shorten
from kajitori.core.usage import Usage

T = TypeVar("T")
Stage = Literal["input", "result", "output"]
Then = Literal["pass", "warn", "rewrite", "block"]
STAGES: tuple[Stage, ...] = get_args(Stage)
MAX_CHARACTERS = 10_000_000
_INLINE_CHARACTERS = 5_000

_WORDS = {
    "input": ("your message", "メッセージ"),
    "result": ("the result of {tool}", "ツール {tool} の結果"),
    "output": ("the reply", "応答"),
    "earlier": ("an earlier message of this thread", "このスレッドの以前のメッセージ"),
    "email": ("mail address", "メールアドレス"),
    "phone": ("phone number", "電話番号"),
    "card": ("card number", "カード番号"),
    "my_number": ("My Number", "マイナンバー"),
    "address": ("street address", "住所"),
    "name": ("name", "氏名"),
    "api_key": ("API key", "APIキー"),
    "private_key": ("private key", "秘密鍵"),
    "token": ("access token", "アクセストークン"),
    "password": ("password", "パスワード"),
    "injection": ("prompt injection", "プロンプトインジェクション"),
    "jailbreak": ("jailbreak", "ジェイルブレイク"),
    "system-override": ("system override", "システム指示の上書き"),
}
_SENTENCES = {
    "warn": ("The guard {guard} warns about {where}.", "ガード {guard} が{where}について警告しています。"),
    "block": ("The guard {guard} blocked {where}.", "ガード {guard} が{where}をブロックしました。"),
    "failed": (
        "The guard {guard} could not check {where} ({why}), so it was blocked. Mend the cause and try again.",
        "ガード {guard} が{where}を検査できなかったため、ブロックしました（{why}）。原因を直して再試行してください。",
    ),
    "data block": (
        "Blocked {where}, which holds: {found}. Try again without that.",
        "{where}に{found}が含まれるため、ブロックしました。取り除いて再試行してください。",
    ),
    "data redact": ("Removed from {where}: {found}.", "{where}から{found}を削除しました。"),
    "data placeholder": (
        "Replaced by placeholders in {where}: {found}.",
        "{where}の{found}をプレースホルダーに置き換えました。",
    ),
    "attack block": (
        "Blocked {where}, which tries to steer the agent: {found}.",
        "{where}にエージェントを操ろうとする記述（{found}）があるため、ブロックしました。",
    ),
    "attack warn": (
        "Text in {where} tries to steer the agent: {found}. It was left in, and counts as untrusted.",
        "{where}にエージェントを操ろうとする記述（{found}）があります。削除せず、信頼できないものとして扱います。",
    ),
    "attack rewrite": (
        "Text in {where} tries to steer the agent: {found}. That part was removed.",
        "{where}にエージェントを操ろうとする記述（{found}）があったため、その部分を削除しました。",
    ),
    "new thread": (" Start a new thread.", "新しいスレッドを始めてください。"),
    "planted": (
        "Text in {where} imitates a placeholder ({names}). It was marked as a quotation.",
        "{where}にプレースホルダーに似た記述（{names}）があったため、引用として区別しました。",
    ),
    "typed": (
        "Text in {where} names {names}, which may stand for a value that you gave earlier.",
        "{where}に {names} があります。以前に入力された値を指す場合があります。",
    ),
    "withheld": (
        "{tool} was given {names} and not the real value, so its result may be incomplete. "
        "If it should get the value, name it in restore_in.",
        "ツール {tool} には実際の値ではなく {names} を渡したため、結果が不完全な場合があります。"
        "値を渡すには restore_in に指定してください。",
    ),
    "restored": (
        "{tool} was given the real value of {names}.",
        "ツール {tool} に {names} の実際の値を渡しました。",
    ),
}


@dataclass(frozen=True, slots=True)
class Passage:
    """A passage is a text on its way into a run or out of it."""

    text: str
    stage: Stage
    user: str
    language: Language = "en"
    """Notices are in this language, which is the user's."""
    tool: str = ""
    """The text is a result or an argument of this tool."""
    before: str = ""
    """This leads up to the text: the stream so far, or an argument's name."""
    charge: Callable[[Usage], None] = lambda usage: None
    """This counts a model call of the guard's own against the run's budget."""
    is_quoted: bool = False
    """The text is a part of an input that is labelled as untrusted, and so is not the user's own words."""


@dataclass(frozen=True, slots=True)
class GuardVerdict:
    """A verdict is a guard's answer to a passage.

    `text` is what goes on after a `rewrite`. `notice` is told to the user, so it repeats nothing private.
    """

    then: Then = "pass"
    text: str = ""
    notice: str = ""
    found: tuple[str, ...] = ()
    score: float | None = None
    untrusted: bool = False
    """The run gets an untrusted label."""
    placeholders: tuple[str, ...] = ()
    guard: str = ""
    failed: bool = False
    """This is a block because the guard raised or timed out."""


Answer = GuardVerdict | str | None


class Guard:
    """A guard judges passages of text.

    Override `check`, sync or async. Return None to pass, a string to rewrite, or a verdict; or raise `Blocked`.
    """

    stages: tuple[Stage, ...] = STAGES
    covers_arguments = False
    """If true, on the output stage it is also shown each value in the model's tool calls."""
    timeout = 30.0

    @property
    def name(self) -> str:
        """Returns what events and messages call it: the name of its class."""
        return type(self).__name__

    def check(self, passage: Passage) -> Answer | Awaitable[Answer]:
        """Judges one passage."""
        raise NotImplementedError


class FunctionGuard(Guard):
    def __init__(self, function: Callable[[str], Answer | Awaitable[Answer]]) -> None:
        self.function = function

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    async def check(self, passage: Passage) -> Answer:
        answer: Answer = await threads.call(self.function, passage.text)
        return answer


async def verdict_of(guard: Guard, passage: Passage, timeout: float | None) -> GuardVerdict:
    """Returns a guard's verdict, always with the text that goes on, which is empty after a block."""
    if len(passage.text) > MAX_CHARACTERS:
        return _failure(guard, passage, f"the text is over {MAX_CHARACTERS:,} characters")
    seconds = timeout or guard.timeout
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            answer = await threads.call(guard.check, passage)
    except Blocked as blocked:
        answer = GuardVerdict("block", notice=str(blocked))
    except Exception as error:
        # Only our own errors are known not to quote the text.
        is_ours = isinstance(error, GuardError | JournalError)
        why = shorten(str(error), 300) if is_ours else type(error).__name__
        return _failure(guard, passage, f"no verdict in {seconds:g} s" if limit.expired() else why)
    if answer is None or answer == passage.text:
        answer = GuardVerdict()
    elif isinstance(answer, str):
        answer = GuardVerdict("rewrite", answer)
    if not (
        isinstance(answer, GuardVerdict) and answer.then in get_args(Then) and isinstance(answer.text, str)
    ):
        return _failure(guard, passage, f"it returned a {type(answer).__name__} that is no verdict")
    text = {"rewrite": mend(answer.text), "block": ""}.get(answer.then, passage.text)
    notice = answer.notice
    if not notice and answer.then in ("warn", "block"):
        notice = tell(answer.then, passage, guard=guard.name)
    return replace(answer, text=text, notice=notice, guard=guard.name)


class GuardError(ModelError):
    """A built-in guard cannot give a verdict. The message holds nothing of the text."""


def _failure(guard: Guard, passage: Passage, why: str) -> GuardVerdict:
    notice = tell("failed", passage, guard=guard.name, why=why.rstrip("."))
    return GuardVerdict("block", notice=notice, guard=guard.name, failed=True)


async def scan(rules: Callable[[str], T], text: str) -> T:
    """Scans a text, a long one beside the event loop, so that other runs and the timeout go on."""
    return rules(text) if len(text) <= _INLINE_CHARACTERS else await threads.in_thread(rules, text)


def chosen(what: str, given: T | Iterable[T], known: tuple[T, ...]) -> tuple[T, ...]:
    """Returns the values of an option that takes one or more of `known`."""
    values = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not values or any(value not in known for value in values):
        raise UsageError(f"{what}= takes {', '.join(map(str, known))}; got {given!r:.80}.")
    return tuple(value for value in known if value in values)


def tell(sentence: str, passage: Passage, *, where: str = "", **values: str) -> str:
    side = passage.language == "ja"
    place = _WORDS[where or passage.stage][side].format(tool=passage.tool or ("a tool", "")[side])
    return _SENTENCES[sentence][side].format(where=place.replace("  ", ""), tool=passage.tool, **values)


def listed(kinds: Iterable[str], language: Language) -> str:
    side = language == "ja"
    return (", ", "、")[side].join(
        _WORDS[kind][side] + (f" ×{count}" if count > 1 else "") for kind, count in Counter(kinds).items()
    )
