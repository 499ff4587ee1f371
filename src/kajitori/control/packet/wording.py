"""This module holds what a person is told about a packet, in English and in Japanese."""

from __future__ import annotations

_SAID = {
    "advice": ("only shown to the model", "モデルに示すだけです"),
    "partly": ("{does}; the rest is only shown to the model", "{does}。それ以外はモデルに示すだけです"),
    "branches": (
        "the git tools refuse to commit or push to {names}",
        "gitツールは {names} へのコミットとプッシュを拒否します",
    ),
    "asks": ("every tool that sends asks first", "送信するツールは必ず承認を求めます"),
    "git_commit": ("git_commit asks first", "git_commit は必ず承認を求めます"),
    "git_push": ("git_push asks first", "git_push は必ず承認を求めます"),
    "path": ("no tool may change {names}", "どのツールも {names} を変更できません"),
    "send": (
        "read as forbidding send: a call that carries data out asks first",
        "送信の禁止と解釈し、データを外に出す呼び出しは承認を求めます",
    ),
    "write": (
        "read as forbidding write: a file write asks first",
        "書き込みの禁止と解釈し、ファイルへの書き込みは承認を求めます",
    ),
    "send+write": (
        "read as forbidding both send and write: a file write, or a call that carries data out, asks first",
        "送信と書き込みの両方の禁止と解釈し、ファイルへの書き込みと、データを外に出す呼び出しは承認を求めます",
    ),
    "rule allow": ("the gate allows a call that matches", "一致する呼び出しをゲートが許可します"),
    "rule ask": ("the gate asks before a call that matches", "一致する呼び出しの前にゲートが承認を求めます"),
    "rule deny": ("the gate denies a call that matches", "一致する呼び出しをゲートが拒否します"),
    "enforced": ("enforced", "強制"),
    "advised": ("advice", "助言のみ"),
    "secret": ("This line holds a secret ({kind}).", "この行に秘密情報({kind})があります。"),
    "secret fix": (
        "Remove it, and replace it if the file was ever shared. Give a tool its key through the environment.",
        "削除し、共有済みのファイルなら再発行してください。キーは環境変数でツールに渡します。",
    ),
    "raw-transcript": ("This is a raw conversation with a customer.", "顧客との会話がそのまま入っています。"),
    "raw-transcript fix": (
        "Replace it with a summary and a reference, or name its field under do_not_include.",
        "要約と参照番号に置き換えるか、その項目名を do_not_include に加えてください。",
    ),
    "empty-goal": ("The goal is empty.", "目標が空です。"),
    "empty-goal fix": (
        "Say in goal.outcome what this run should achieve.",
        "この実行で達成することを goal.outcome に書いてください。",
    ),
    "no-allowed-paths": (
        'The goal changes files ("{verb}"), but scope.allowed_paths is empty.',
        "ファイルを変更する目標(「{verb}」)ですが、scope.allowed_paths が空です。",
    ),
    "no-allowed-paths fix": (
        'List the folders or globs that may change. If none may, say "read-only" in the goal or a constraint.',
        "変更してよいフォルダかglobを挙げてください。変更しないなら、目標か制約に「読み取り専用」と書きます。",
    ),
    "bad-path": (
        "{name} is not a path inside the working folder.",
        "{name} は作業フォルダの中のパスではありません。",
    ),
    "bad-path fix": (
        "Write it from the folder, such as src/, with no leading / or ! and no `..`.",
        "src/ のようにフォルダからの相対パスで書いてください。先頭の / と !、`..` は使えません。",
    ),
    "joined-paths": ("{name} is read as one path.", "{name} は1つのパスとして読まれます。"),
    "joined-paths fix": (
        "If it is several, write a list: [src/, tests/].",
        "複数ならリストにしてください: [src/, tests/]",
    ),
    "unread-path": (
        "{name} is not read as paths alone, so a file that it mentions may stay readable.",
        "{name} はパスだけの項目として読めないため、書かれたファイルを読めてしまうことがあります。",
    ),
    "unread-path fix": (
        "Give each path an entry of its own, from the working folder: [customers/, notes/pay.md].",
        "パスは作業フォルダからの形で1つずつ書いてください: [customers/, notes/pay.md]",
    ),
    "maybe-cut": (
        "YAML ends this text at the `{sign}`, so it is read as {kept}.",
        "YAMLは `{sign}` で文を区切るため、{kept} と読まれます。",
    ),
    "maybe-cut fix": (
        "If more belongs to it, put it all in quotes. If not, quote each item, or put two spaces before the #.",
        "続きも含めるなら全体を引用符で囲みます。このままなら、項目ごとに囲むか、# の前に空白を2つ入れます。",
    ),
    "no-freshness": (
        "{name} comes from outside, and has no date in {field}.",
        "{name} は外部の情報ですが、{field} に日時がありません。",
    ),
    "no-freshness fix": (
        "Say when it was seen, year first: `{field}: 2026-12-01T09:00:00+09:00`.",
        "確認した日時を年から書いてください: `{field}: 2026-12-01T09:00:00+09:00`",
    ),
    "too-long": (
        "The model would be given about {tokens:,} tokens; the limit is {limit:,}.",
        "モデルに渡す量が約{tokens:,}トークンで、上限の{limit:,}を超えています。",
    ),
    "too-long fix": (
        "Cut logs down with `kajitori packet evidence`, and move background to memory.if_needed.",
        "ログは `kajitori packet evidence` で絞り、背景情報は memory.if_needed に移してください。",
    ),
    "cut": (
        "{name} is too long for memory.always: the model is given its first {limit:,} tokens.",
        "{name} は memory.always には長すぎます。モデルに渡るのは先頭の{limit:,}トークンです。",
    ),
    "many-sources": (
        "There are {count} primary sources; the limit is {limit}.",
        "一次情報が{count}件あり、上限の{limit}件を超えています。",
    ),
    "many-sources fix": (
        "Keep those that decide the job, and move the rest to memory.if_needed.",
        "判断に必要なものだけを残し、残りは memory.if_needed に移してください。",
    ),
    "unrelated-memory": (
        "The memory entry {name} shares no word with the rest of the packet.",
        "メモリの {name} には、パケットの他の部分と共通する語がありません。",
    ),
    "unrelated-memory fix": (
        "Remove it, or move it to memory.never.",
        "削除するか、memory.never に移してください。",
    ),
    "weak-constraints": (
        "Every constraint only says should or maybe.",
        "制約が「できれば」「なるべく」のような弱い表現だけです。",
    ),
    "weak-constraints fix": (
        'Say "never" or "must", and put what has to hold under constraints.rules.',
        "「しない」「必ず」と言い切り、守らせたいことは constraints.rules に書いてください。",
    ),
    "unknown-field": (
        "Unknown field {name}. The nearest known name is {nearest}.",
        "{name} は不明な項目です。最も近い名前は {nearest} です。",
    ),
    "unknown-field fix": ("Rename it to {nearest}, or remove it.", "{nearest} に直すか、削除してください。"),
    "unknown-rule": (
        "context_lint names no rule by {name}. The nearest is {nearest}.",
        "context_lint の {name} というルールはありません。最も近いのは {nearest} です。",
    ),
    "unknown-rule fix": ("Rename it to {nearest}, or remove it.", "{nearest} に直すか、削除してください。"),
}


def said(language: str, name: str, /, **values: object) -> str:
    return _SAID[name][language == "ja"].format(**values)
