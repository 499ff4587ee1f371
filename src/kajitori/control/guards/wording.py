"""This module holds what the guards tell the user, in English and Japanese."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kajitori.core.text import Language

if TYPE_CHECKING:
    from kajitori.control.guards.guard import Passage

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


def tell(sentence: str, passage: Passage, *, where: str = "", **values: str) -> str:
    side = passage.language == "ja"
    place = _WORDS[where or passage.stage][side].format(tool=passage.tool or ("a tool", "")[side])
    return _SENTENCES[sentence][side].format(where=place.replace("  ", ""), tool=passage.tool, **values)


def listed(kinds: Iterable[str], language: Language) -> str:
    side = language == "ja"
    return (", ", "、")[side].join(
        _WORDS[kind][side] + (f" ×{count}" if count > 1 else "") for kind, count in Counter(kinds).items()
    )
