"""This module finds what a message adds to its conversation: the body without quoted history or signature."""

from __future__ import annotations

import re

_LONGEST_MARKER = 400
_SIGNATURE_LINES = 12
MAX_LINES = 20_000  # a longer body is a listing, and is left as it is

_QUOTED = re.compile(r"\s{0,4}[>＞]")
_DATE = r"\d{1,4}[年/.-]\s?\d{1,2}[月/.-]\s?\d{1,4}"
_OPENING = re.compile(rf"(On|Am|Le|El) |.{{0,3}}{_DATE}")
_WROTE = re.compile(r"(wrote|writes|a écrit|escribió|書きました)\s?[:：]$")
_ORIGINAL = re.compile(
    r"[-_=─ ]{2,}(original message|reply message|元のメッセージ|オリジナル ?メッセージ)[-_=─ ]{2,}", re.I
)
_FORWARDED = re.compile(r"[- ]*(begin )?(forwarded message|転送されたメッセージ|転送メッセージ)[-: ]*", re.I)
_FIELD = re.compile(
    r"\*?(from|差出人|送信者|sent|date|送信日時|日時|日付|to|宛先|cc|subject|件名)\s?[:：]", re.I
)
_RULE = re.compile(r"[-_=*~+#.・─━＝＊－―ー☆★◆◇■□/ ]{8,}")
_DEVICE = re.compile(
    r"Sent from (my|Yahoo|Outlook|Mail) .{1,30}|Get Outlook for .{1,80}|.{1,20}から送信|Outlook for .{1,10}を取得.*"
)
_CONTACT = re.compile(r"\b(tel|fax|phone|mobile|e-?mail)\s?[:：.]|電話\s?[:：]|〒|ＴＥＬ", re.I)


def fresh(body: str, is_forward: bool = False) -> str:
    """Returns what is new. That includes answers between quoted lines, and forwarded text."""
    lines = body.split("\n")
    if len(lines) > MAX_LINES:
        return body
    kept: list[str] = []
    index = 0
    while index < len(lines):
        line = _marker(lines[index])
        if _FORWARDED.fullmatch(line) or (is_forward and _starts_history(lines, index)):
            return "\n".join([*kept, *lines[index:]]).strip()
        if _starts_history(lines, index):
            break
        if length := _attribution(lines, index):
            following = (lines[n] for n in range(index + length, len(lines)) if lines[n].strip())
            if not _QUOTED.match(next(following, "")):
                break  # the history is not marked line by line, so it runs to the end
            index += length
            continue
        if not _QUOTED.match(lines[index]):
            kept.append(lines[index])
        index += 1
    return re.sub(r"\n{3,}", "\n\n", "\n".join(_without_signature(kept))).strip() or body


def _marker(line: str) -> str:
    return line.strip() if len(line) <= _LONGEST_MARKER else "a long line"


def _attribution(lines: list[str], index: int) -> int:
    """Returns how many lines `On Monday, Ann wrote:` takes here, if it is here. It is often wrapped."""
    first, second = [*map(_marker, lines[index : index + 2]), ""][:2]
    if _is_attribution(first):
        return 1
    is_wrapped = _OPENING.match(first) and not _OPENING.match(second) and not _QUOTED.match(second)
    return 2 if is_wrapped and _is_attribution(f"{first} {second}") else 0


def _is_attribution(line: str) -> bool:
    """Tells whether a line ends in a colon, and has two of: a date at its start, an address, and a word for "wrote"."""
    if not line.endswith((":", "：")) or _QUOTED.match(line):
        return False
    is_dated = bool(_OPENING.match(line) and re.search(r"\d", line))
    wrote = bool(_WROTE.search(line) or re.search(r"\d:\d\d.*(のメッセージ|のメール).$", line))
    has_address = bool(re.search(r"@[\w.-]++[>＞\"]", line))
    return is_dated + wrote + has_address >= 2 or line[:-1].rstrip().endswith("さんは書きました")


def _starts_history(lines: list[str], index: int) -> bool:
    """Tells whether history starts here in Outlook's way: a divider, or a block of From, Sent, To and Subject."""
    line = _marker(lines[index])
    if _ORIGINAL.fullmatch(line):
        return True
    if not _FIELD.match(line):
        return False
    names = {match[1].lower() for each in lines[index : index + 6] if (match := _FIELD.match(_marker(each)))}
    return (
        len(names) >= 3
        and bool(names & {"from", "差出人", "送信者"})
        and bool(names & {"subject", "件名", "sent", "送信日時"})
    )


def _without_signature(lines: list[str]) -> list[str]:
    for index, line in enumerate(lines):
        if line == "-- " or (line == "--" and len(lines) - index <= _SIGNATURE_LINES):
            lines = lines[:index]
            break
    end = len(lines)
    while end and (not (last := _marker(lines[end - 1])) or _RULE.fullmatch(last) or _DEVICE.fullmatch(last)):
        end -= 1
    # A Japanese signature is a ruled box with a phone number or an address in it.
    for index in range(end - 1, max(end - _SIGNATURE_LINES, 0), -1):
        if _RULE.fullmatch(_marker(lines[index])):
            box = "\n".join(map(_marker, lines[index:end]))
            if _CONTACT.search(box) and not re.search(r"[。？?]$", box, re.MULTILINE):
                return lines[:index]
            break
    return lines[:end]
