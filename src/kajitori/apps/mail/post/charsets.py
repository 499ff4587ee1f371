"""This module decodes bytes to text as a mail program does it, which is seldom quite what the charset's label says."""

from __future__ import annotations

import codecs
import re

import webencodings

# Each label stands for the larger set that Windows sends under it.
_WIDER = {"shift_jis": "cp932", "euc_kr": "cp949", "gbk": "gb18030", "gb2312": "gb18030", "big5": "cp950"}
_OTHER_LABELS = {
    "cp932": "cp932",
    "cp51932": "euc_jp",
    "cp949": "cp949",
    "utf-7": "utf-7",
    "unicode-1-1-utf-7": "utf-7",
    "iso-2022-kr": "iso2022_kr",
    "hz-gb-2312": "hz",
}
_SHIFT = re.compile(rb"(\x1b\$[@B]|\x1b\$\([DOQ]|\x1b\([BHIJ]|\x0e|\x0f)")
_INTO_JAPANESE = re.compile(rb"\x1b\$[@B]|\x1b\$\([DOQ]|\x1b\(I")
_HIGH_BIT = bytes(byte | 0x80 if 0x21 <= byte <= 0x7E else byte for byte in range(256))
_JAPANESE_WORD = re.compile("[\u3041-\u30ff\u4e00-\u9fff]{2}")
_CARRIER_EMOJI = re.compile("[\ue000-\ue757]")


def decode(content: bytes, label: str | None = None) -> str:
    """Decodes text, and never fails: what cannot be read becomes U+FFFD."""
    if content.startswith(codecs.BOM_UTF8):
        return content.decode("utf-8-sig", "replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    codec = _codec(label)
    if codec and codec.startswith(("utf-16", "utf-7", "iso2022_kr", "hz")):
        return content.decode(codec, "replace")
    if _INTO_JAPANESE.search(content) or (b"\x0e" in content and "2022" in (label or "")):
        return _iso_2022_jp(content)
    # Other encodings are hardly ever valid UTF-8 by chance, except for a letter or two of an Asian one.
    utf8 = _strictly(content, "utf-8")
    is_asian = codec in ("euc_jp", *_WIDER.values())
    if utf8 is not None and (not is_asian or max(utf8, default="") >= "\u0800"):
        return utf8
    if codec == "cp932" and _has_kana(text := _strictly(content, "euc_jp")):
        return text or ""  # most of EUC-JP would pass for half-width kana
    if codec and (text := _strictly(content, codec)) is not None:
        # Phones put their own emoji in the private area, where they mean nothing to anyone else.
        return _CARRIER_EMOJI.sub("〓", text) if codec == "cp932" else text
    damaged = content.decode(codec or "utf-8", "replace")
    if damaged.count("\ufffd") * 5 < len(damaged) - len(damaged.encode("ascii", "ignore")):
        return damaged
    for guess in ("euc_jp", "cp932"):
        if (text := _strictly(content, guess)) and _JAPANESE_WORD.search(text):
            return text
    return damaged if codec and codec != "utf-8" else content.decode("cp1252", "replace")


def _codec(label: str | None) -> str | None:
    """Returns Python's name for a charset, or None for a label that says nothing about 8-bit bytes."""
    label = (label or "").strip("\"' ").lower()
    if label in _OTHER_LABELS:
        return _OTHER_LABELS[label]
    if (
        not label.isascii()
        or "ascii" in label
        or "2022" in label
        or not (known := webencodings.lookup(label))
    ):
        return None
    if known.name in ("replacement", "x-user-defined"):
        return None
    name = str(known.codec_info.name)
    return _WIDER.get(name, name)


def _has_kana(text: str | None) -> bool:
    return bool(text and re.search("[\u3041-\u30f6]{2}", text))


def _strictly(content: bytes, codec: str) -> str | None:
    try:
        return content.decode(codec, "kajitori-windows-jis" if codec == "euc_jp" else "strict")
    except UnicodeError:
        return None


def _iso_2022_jp(content: bytes) -> str:
    """Decodes ISO-2022-JP with what Windows and phones add to it: ①, ㈱, 髙, and half-width kana in three notations."""
    pieces, shift, is_shifted_out = [], b"\x1b(B", False
    for index, piece in enumerate(_SHIFT.split(content)):
        if index % 2:
            is_shifted_out = piece == b"\x0e"
            shift = piece if piece.startswith(b"\x1b") else shift
        elif is_shifted_out or shift == b"\x1b(I":
            pieces.append(piece.translate(_HIGH_BIT).decode("cp932", "replace"))
        elif shift in (b"\x1b$B", b"\x1b$@"):
            pieces.append(piece.translate(_HIGH_BIT).decode("euc_jp", "kajitori-windows-jis-replace"))
        elif shift.startswith(b"\x1b$"):
            pieces.append(
                (shift + piece).decode("iso2022_jp_2" if b"D" in shift else "iso2022_jp_3", "replace")
            )
        elif (footer := _strictly(piece, "utf-8")) is not None:  # a mailing list may add one in UTF-8
            pieces.append(footer)
        else:
            pieces.append(piece.decode("cp932", "replace"))
    return "".join(pieces)


def _windows_letter(error: UnicodeError) -> tuple[str, int]:
    """Looks up a pair that EUC-JP lacks at the same row and cell of cp932."""
    assert isinstance(error, UnicodeDecodeError)
    pair = error.object[error.start : error.start + 2]
    if len(pair) < 2 or not all(0xA1 <= byte <= 0xFE for byte in pair):
        raise error
    lead, trail = divmod((pair[0] - 0xA1) * 94 + pair[1] - 0xA1, 188)
    shifted = bytes([lead + (0x81 if lead < 0x1F else 0xC1), trail + (0x40 if trail < 0x3F else 0x41)])
    return shifted.decode("cp932"), error.start + 2


def _windows_letter_or_mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    try:
        return _windows_letter(error)
    except UnicodeError:
        is_pair = error.object[error.start + 1 : error.start + 2] >= b"\xa1"
        return ("〓", error.start + 2) if is_pair else ("\ufffd", error.start + 1)


codecs.register_error("kajitori-windows-jis", _windows_letter)
codecs.register_error("kajitori-windows-jis-replace", _windows_letter_or_mark)
