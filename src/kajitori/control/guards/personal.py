"""This module finds personal data by rule: mail and street addresses, numbers, and names that the text calls names."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kajitori.control.guards.numbers import find_numbers
from kajitori.control.guards.spans import Folded, Span, merged

PERSONAL_KINDS = ("email", "phone", "card", "my_number", "address", "name")

# What follows a label, also where that is a key in JSON or in a `repr`.
_COLON = r"""(?:\\{0,3}["'])? ?: {0,2}(?:\\{0,3}["'])?"""

_EMAIL = re.compile(
    r"(?<![\w.%+-])[\w.%+-]++(?:'[\w.+-]{1,64}+)?@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}(?![A-Za-z])",
    re.A,
)
_NOT_A_MAILBOX = re.compile(r"^git@|\.(?:png|jpe?g|gif|svg|webp|js|css|json|service)$", re.I)

_PREFECTURES = (
    "北海道|東京都|京都府|大阪府|(?:青森|岩手|宮城|秋田|山形|福島|茨城|栃木|群馬|埼玉|千葉|神奈川|新潟|富山|石川|福井|"
    "山梨|長野|岐阜|静岡|愛知|三重|滋賀|兵庫|奈良|和歌山|鳥取|島根|岡山|広島|山口|徳島|香川|愛媛|高知|福岡|佐賀|長崎|"
    "熊本|大分|宮崎|鹿児島|沖縄)県"
)
_KANJI = "一-鿿々﨑"
_PLACE = f"[{_KANJI}ァ-ヶー]"
_COUNT = r"(?:\d{1,4}|[一二三四五六七八九十]{1,3})"
_LOT = (
    rf"(?:{_COUNT}丁目 ?{_COUNT}番地?(?:{_COUNT}号|\d{{1,4}})?|{_COUNT}丁目 ?\d{{1,4}}|(?<=条[東西南北]){_COUNT}丁目"
    rf"|\d{{1,4}}番地(?:の?\d{{1,4}})?|\d{{1,4}}番\d{{1,4}}号"
    rf"|\d{{1,4}}[-ー]\d{{1,4}})(?:[-ー]\d{{1,4}}){{0,2}}(?![\d年月日%人])"
    rf"(?: ?[{_KANJI}ァ-ヶーA-Za-z]{{2,20}} ?\d{{1,4}}(?:号室?|階|F))?"
)
_JAPANESE_ADDRESS = re.compile(
    rf"(?:〒 ?\d{{3}}-?\d{{4}}\s{{0,3}})?"
    rf"(?:(?:{_PREFECTURES}) ?[{_KANJI}ぁ-んァ-ヶ]{{1,7}}?[市区町村郡]"
    rf"|(?:さいたま|つくば|いわき|ひたちなか)市|(?<!{_PLACE}){_PLACE}{{1,6}}?[市区郡])"
    rf" ?(?:[ぁ-ん]{{3,6}}|{_PLACE}|[がのつ](?={_PLACE})|(?<=[上下入西東])る|\d{{1,2}}条){{1,20}}? ?{_LOT}"
    rf"|(?:〒 ?|郵便番号(?:{_COLON}|[は ]{{0,3}})(?P<code>))\d{{3}}-?\d{{4}}(?!\d)"
)
_HAS_LOT = re.compile(r"丁目|番地|\d番\d|\d[-ー]\d|〒|郵便番号")

_WORD = r"[A-ZÀ-Þ][A-Za-zÀ-ɏ'-]{1,20}"
_STREET_TYPES = (
    "Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Lane|Ln|Drive|Dr|Court|Ct|Place|Pl|Square|Sq|Terrace|Way|"
    "Parkway|Pkwy|Highway|Hwy|Circle|Crescent|Close|Trail|Alley|Plaza|Gardens|Row"
)
_UNIT = r"(?:(?:Apt|Apartment|Suite|Ste|Unit|Flat|Floor)\.? ?|#)\d{1,5}[A-Z]?"
_POSTCODE = (
    r"(?:[A-Z]{2},? \d{5}(?:-\d{4})?|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]{2} [A-Z]\d[A-Z] ?\d[A-Z]\d)"
)
_BREAK = r"(?:,? {1,2}|,? ?\r?\n {0,4})"
_HOUSE = r"\d{1,5}[A-Za-z]?(?![A-Za-z0-9]|[.,:/-]\d)"
_STREETS = (
    rf"(?:{_UNIT},? )?\d{{1,6}}[A-Za-z]? (?:[NSEW]{{1,2}}\.? )?(?:(?:{_WORD}|\d{{1,3}}(?:st|nd|rd|th)) ){{1,4}}"
    rf"(?:{_STREET_TYPES})(?![A-Za-z])(?: [NS][EW](?![A-Za-z]))?",
    r"P\.? ?O\.? Box \d{1,6}",
    r"(?:PSC|Unit) \d{1,5},? Box \d{1,5}\s{1,3}[ADF]PO,? A[AEP] \d{5}",  # military mail
    rf"\d{{1,6}} (?:{_WORD} ){{0,3}}{_WORD}(?: {_HOUSE})?(?={_BREAK}(?:Apt|Apartment|Suite)\.? \d)",
    # On the European continent the number follows the street, and in France it leads.
    rf"(?:[A-ZÀ-Þ][a-zà-ɏ]{{2,24}}(?:stra(?:ss|ß)e|gasse|weg|platz|straat|laan|gatan?|vägen|veien|vej|katu)"
    rf"|(?:Via|Viale|Piazza|Calle|Avenida|Rua)(?: d[a-z]{{1,4}})?(?: {_WORD}){{1,3}},?) {_HOUSE}",
    rf"\d{{1,4}},? (?:[Rr]ue|avenue|boulevard|chemin)(?: (?:d[eu]s?|la)){{0,2}}(?: {_WORD}){{1,3}}",
)
_REST = rf"(?:\.?{_BREAK}{_UNIT})?(?:\.?{_BREAK}(?:{_WORD},? ){{1,3}}{_POSTCODE})?"
_ENGLISH_ADDRESSES = (
    re.compile(rf"(?<![A-Za-z0-9.,-])(?P<address>(?:{'|'.join(_STREETS)}){_REST})"),
    re.compile(  # any street, where the text says that it is one
        rf"(?:(?<!IP )(?<!mail )[Aa]ddress(?:(?: is)?:?\s{{1,3}}|{_COLON})|liv(?:es?|ing) at\s{{1,3}})"
        rf"(?P<address>\d{{1,6}}(?: {_WORD}){{1,4}}(?: {_HOUSE})?{_REST})"
    ),
)

_FULL_NAME = rf"{_WORD}(?: [A-Z]\.)?(?: {_WORD}){{0,2}}"
_JAPANESE_NAME = rf"(?:[{_KANJI}]{{1,4}} ?[{_KANJI}]{{1,3}}|[ァ-ヶー]{{2,10}}(?:[ ・][ァ-ヶー]{{2,10}})?)"
_NAMES = tuple(
    re.compile(pattern)
    for pattern in (
        rf"(?<![A-Za-z])(?:(?:Mrs?|Ms|Mx)\.?|Dr\.|Prof\.|[Mm]y (?:full |first |last )?name is) (?P<name>{_FULL_NAME})",
        rf"(?i:(?:full|first|last|customer|patient)[ _]?name|surname){_COLON}(?P<name>{_FULL_NAME})",
        rf"(?:(?:氏名|お名前|姓名|宛名|担当者名?){_COLON}|(?:氏名|私の名前)は ?)"
        rf"(?P<name>{_JAPANESE_NAME}|{_FULL_NAME})",
        rf"(?<!{_PLACE})(?P<name>{_JAPANESE_NAME})と申します",
        rf"(?<![{_KANJI}おご御])(?P<name>[{_KANJI}]{{2,5}}|[{_KANJI}]{{1,3}} [{_KANJI}]{{1,3}})"
        rf" ?(?:さん|様(?![{_KANJI}]))",
    )
)
# 仕様 and 同様 are words, and 患者さん and 店長さん are roles.
_NOT_A_NAME = re.compile(
    r"[仕同模多異文紋態一各客皆神王奥殿者員長屋家主社師生様父母兄姉娘手官士]$|^(?:息子|旦那|子供|担当)$|沢山$"
)


def find_personal(text: str) -> list[Span]:
    """Returns the personal data in a text, in order and without overlaps. The kinds are those of `PERSONAL_KINDS`."""
    return merged(span for span, is_sure in candidates(text) if is_sure)


def candidates(text: str) -> Iterator[tuple[Span, bool]]:
    """Yields everything that may be personal, and whether the rules are sure of it. These may overlap."""
    folded = Folded(text)
    for span in _in_words(folded.text):
        yield folded.unfold(span), True
    for span, is_sure in find_numbers(folded.text):
        yield folded.unfold(span), is_sure


def _in_words(text: str) -> Iterator[Span]:
    for match in _EMAIL.finditer(text) if "@" in text else ():
        if not _NOT_A_MAILBOX.search(match[0]):
            yield Span("email", *match.span())
    for pattern in _ENGLISH_ADDRESSES if re.search(r"\d", text) else ():
        for match in pattern.finditer(text):
            yield Span("address", *match.span("address"))
    for match in _JAPANESE_ADDRESS.finditer(text) if not text.isascii() and _HAS_LOT.search(text) else ():
        yield Span("address", max(match.start(), match.start("code")), match.end())
    for pattern in _NAMES[:2] if text.isascii() else _NAMES:
        for match in pattern.finditer(text):
            if pattern is not _NAMES[-1] or not _NOT_A_NAME.search(match["name"]):
                yield Span("name", match.start("name"), match.end("name") - 2 * match["name"].endswith("'s"))
