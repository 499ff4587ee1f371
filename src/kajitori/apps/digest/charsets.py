"""This module decodes a feed or a page to text, when the server and the document may disagree about the charset."""

from __future__ import annotations

import codecs
import re

import webencodings

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (b"<\x00", "utf-16-le"),
    (b"\x00<", "utf-16-be"),
)
_IN_HEADER = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE | re.ASCII)
_IN_DOCUMENT = re.compile(
    r"""<(?:\?xml\s[^<>]*?encoding|meta\s[^<>]*?charset)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE | re.ASCII
)
# What publishers mean by these names has more letters than the standard: ① and 髙, for example.
_SUPERSETS = {
    "shift_jis": "cp932",
    "cp932": "cp932",
    "euc-jp": "euc_jis_2004",
    "iso-2022-jp": "iso2022_jp_ext",
    "gbk": "gb18030",
    "gb18030": "gb18030",
    "big5": "big5hkscs",
    "euc-kr": "cp949",
}
_MISREAD = re.compile("[\ufffd\x80-\x9f\ue000-\uf8ff｡-ﾟ]")
_KANA = re.compile("[ぁ-ゖァ-ヺ]")


def decode_document(body: bytes, content_type: str = "") -> str:
    """Decodes in the order of RFC 7303 (byte-order mark, header, declaration), unless the bytes prove that wrong."""
    for bom, encoding in _BOMS:
        if body.startswith(bom):
            return body.decode(encoding, "replace")
    if body.isascii() and b"\x1b$B" in body:
        return body.decode("iso2022_jp_ext", "replace")
    as_utf8 = body.decode("utf-8", "replace")
    if _is_mostly_whole(as_utf8):  # no other encoding passes for UTF-8 by chance
        return as_utf8
    header = _named(_IN_HEADER, content_type[:500])
    named = [name for name in (header, _named(_IN_DOCUMENT, body[:4_096].decode("latin-1"))) if name]
    readings = [body.decode(name, "replace") for name in named if name in _SUPERSETS.values()]
    guesses = [body.decode(name, "replace") for name in ("cp932", "euc_jis_2004")]
    readings += [text for text in guesses if len(_KANA.findall(text)) > 5 * _count_misread(text)]
    # Any bytes pass for a one-byte charset, which servers often claim by default. So it comes last.
    if readings and _is_mostly_whole(best := min(readings, key=_count_misread)):
        return best
    one_byte = [name for name in named if name not in _SUPERSETS.values()]
    return body.decode([*one_byte, *named, "cp1252"][0], "replace")


def _named(pattern: re.Pattern[str], text: str) -> str | None:
    """Python's name for the charset that the text names. Unicode ones have been ruled out by now."""
    label = found[1].lower() if (found := pattern.search(text)) else ""
    if label in _SUPERSETS:
        return _SUPERSETS[label]
    encoding = webencodings.lookup(label)
    if encoding is None or encoding.name.startswith(("utf-", "x-user", "replacement")):
        return None
    return _SUPERSETS.get(encoding.name, str(encoding.codec_info.name))


def _count_misread(text: str) -> int:
    return len(_MISREAD.findall(text))


def _is_mostly_whole(text: str) -> bool:
    """Tells whether few letters are broken.

    A site that cuts its excerpts by bytes leaves a few broken letters among many good ones.
    """
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return text.count("\ufffd") * 8 <= beyond_ascii
