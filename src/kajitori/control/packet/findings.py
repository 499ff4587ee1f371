"""This module picks out of a raw log the few lines that say what went wrong, in time linear in its size."""

from __future__ import annotations

import re

MAX_LINE_CHARS = 300

_ESCAPES = re.compile(r"(?:\x1b|\^\[)\[[0-9;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff]")
# GitHub Actions starts each line with the time; `gh run view --log` puts the job and the step before that.
_STAMP = re.compile(r"(?:[^\t]{0,200}\t[^\t]{0,200}\t)?\d{4}-\d\d-\d\dT[\d:.]{8,18}Z ?")
_VARYING = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d[.,\d]{0,10}|0x[0-9a-f]{4,16}")
_NUMBERS = re.compile(r"\d+")
_CAUSE = re.compile(
    r"""^E\ {2,}\S | ^(FAILED|ERROR)\ \S+(::|\.py) | ^(FAIL|ERROR):\ \w+\ \( | ^\s*+---\ FAIL: | ^\s*+●\ (?!Console)
    | ^\s*+(Expected|Received)(\ \w+)?: | ^\s*+(left|right): | ^assertion\ .*failed | panicked\ at | ^panic:
    | ^\s*+(Caused\ by:\ )?([\w.]{0,80}(Error|Exception)|KeyboardInterrupt)(\ \[\w+\])?(:|$)
    | (^|[:-]\ )(fatal\ )?(error|エラー)(\[\w+\]|\ [A-Z]{1,4}\d+)?: | ^fatal: | undefined\ reference
    | ^\s*+\S{1,200}\.go:\d+(:\d+)?:\  | ^\s*+\d+:\d+\s+error\  | Segmentation\ fault | command\ not\ found
    """,
    re.VERBOSE,
)
_PLACE = re.compile(r"^\S{1,200}:\d+: \w{0,60}(Error|Exception|Failed)$|^\s*+--> \S+:\d+|^>\s+(\d+ \||\w)")
_FRAME = re.compile(r'\s*File "[^"]+", line \d+')
_STACK = re.compile(r"\s+at .*:\d+(:\d+)?\)?$|\t\S+\.go:\d+")
_LIBRARY = re.compile(r"node_modules|node:internal|/rustc/|site-packages|/lib/python|/src/(runtime|testing)/")
_TOTAL = re.compile(r"(?<![\d.])[1-9]\d{0,6} (failed|failing|errors?)(?![a-z])|^FAIL\s|^##\[error\]|\*\*\* ")
_TROUBLE = re.compile(
    r"(?<![\w/.-])(errors?|err!|fail(ed|ures?|s)?|fatal|critical|exception|denied|refused|timed out|not found"
    r"|cannot|could not|unable to|killed|out of memory|no such file)(?![\w/-]|\.\w)"
    r"|エラー|失敗|例外|異常|致命的|見つかりません|できません|タイムアウト|拒否",
    re.IGNORECASE | re.ASCII,
)
_WARNING = re.compile(r"(?<![\w/.-])warn(ing)?(?![\w/-])|警告", re.IGNORECASE | re.ASCII)
_FINE = re.compile(
    r"(?<![\d.])(0|no|without) (errors?|fail(ed|ures?)|warnings?)|(errors?|fail(ed|ures?))[:=] ?0(?!\d)"
    r"|(エラー|失敗|警告)[:：は]? ?(0 ?件|なし|ありません)",
    re.IGNORECASE,
)
_PASSED = re.compile(r"^\s*+(✓|✔|√|ok\s|PASS|--- PASS|=== RUN|##\[group\])| PASSED| \.\.\. ok$")
_SIMILAR = 3  # of lines that differ only in their numbers

_CAUSES, _PLACES, _TOTALS, _TROUBLES, _WARNINGS = range(5)


def findings(log: str, max_lines: int = 12) -> list[str]:
    """Returns at most `max_lines` lines, in the log's order, with repeats folded. Its end if nothing stands out."""
    lines = clean_lines(log)
    groups: dict[str, list[int]] = {}
    ranks = _ranks(lines)
    similar: dict[str, list[str]] = {}
    for index in ranks or range(max(len(lines) - 1000, 0), len(lines)):
        key = _VARYING.sub("", lines[index].strip())
        kin = similar.setdefault(_NUMBERS.sub("", key), [])
        if ranks and key not in kin:
            if len(kin) < _SIMILAR:
                kin.append(key)
            else:
                key = kin[-1]
        groups.setdefault(key, []).append(index)
    if max_lines <= 0:
        return []
    if ranks:
        chosen = _choose(list(groups.values()), ranks, max_lines)
    else:
        chosen = sorted([group[-1], *group[:-1]] for group in groups.values())[-max_lines:]
    return [
        _clipped(lines[group[0]].strip()) + (f" (×{len(group)})" if len(group) > 1 else "")
        for group in sorted(chosen)
    ]


def clean_lines(log: str) -> list[str]:
    """Returns the lines that are not blank, as a terminal would leave them, without a CI service's timestamps."""
    lines = []
    for raw in _ESCAPES.sub("", log).split("\n" if "\n" in log else "\r"):
        line = _CONTROLS.sub("", raw.rstrip("\r").rpartition("\r")[2][: MAX_LINE_CHARS * 3])
        if stamp := _STAMP.match(line):
            line = line[stamp.end() :]
        if line := line.rstrip():
            lines.append(line)
    return lines


def _ranks(lines: list[str]) -> dict[int, int]:
    ranks: dict[int, int] = {}
    frame, wants_stack = None, False
    for index, line in enumerate(lines):
        if _FRAME.match(line):
            if frame is None or not _LIBRARY.search(line):
                frame = index
        elif _PASSED.search(line):
            continue
        elif _CAUSE.search(line) and not _FINE.fullmatch(line.strip()):
            ranks[index], wants_stack = _CAUSES, True
            if frame is not None:
                ranks[frame], frame = _PLACES, None
        elif _PLACE.search(line):
            if (
                line[0] != ">"
                or "|" in line
                or any(each.startswith("E ") for each in lines[index : index + 3])
            ):
                ranks[index] = _PLACES if ranks.get(index - 1) != _WARNINGS else _WARNINGS
        elif _STACK.match(line):
            if wants_stack and not _LIBRARY.search(line):
                ranks[index], wants_stack = _PLACES, False
        elif frame is not None and not line[0].isspace():  # an exception with a name of any kind
            ranks[index], ranks[frame], frame = _CAUSES, _PLACES, None
        elif index and "panicked at" in lines[index - 1]:
            ranks[index] = _CAUSES
        elif _TOTAL.search(line):
            ranks[index] = _TOTALS
        elif frame is None and (_TROUBLE.search(line) or _WARNING.search(line)):
            rest = _FINE.sub("", line)
            if _WARNING.search(rest):
                ranks[index] = _WARNINGS
            elif _TROUBLE.search(rest) and not line.startswith(("===", "___")):
                ranks[index] = _TROUBLES
    if all(rank == _WARNINGS for rank in ranks.values()) and ranks:
        ranks[len(lines) - 1] = _TOTALS  # how it ended matters more than what it warned of
    return dict(sorted(ranks.items()))


def _choose(groups: list[list[int]], ranks: dict[int, int], room: int) -> list[list[int]]:
    """Returns the first causes with their places, since later ones often follow from them, and the last totals."""
    causes, totals, troubles, warnings = (
        [group for group in groups if ranks[group[0]] in wanted]
        for wanted in ((_CAUSES, _PLACES), (_TOTALS,), (_TROUBLES,), (_WARNINGS,))
    )
    ending = [*causes[-1:], *totals[-2:]] if room >= 6 else []
    troubles = [*troubles[: room // 2], *reversed(troubles[room // 2 :])]
    ordered = [*ending, *causes, *totals, *troubles, *([] if causes or troubles else warnings)]
    return list({group[0]: group for group in ordered}.values())[:room]


def _clipped(line: str) -> str:
    """Cuts between words where there are any: half of a key would no longer be recognised and masked."""
    if len(line) <= MAX_LINE_CHARS:
        return line
    kept = line[:MAX_LINE_CHARS]
    return (re.sub(r"(?<![!-~])[!-~]++$", "", kept).rstrip() or kept[:12]) + "…"
