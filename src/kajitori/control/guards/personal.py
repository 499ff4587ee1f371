"""This module finds personal data by rule: mail and street addresses, numbers, and names that the text calls names.

Phone, card and My Number digits are told from others by their form, their checksum and the words nearby.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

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
_BEFORE, _AFTER = 40, 16
_RUN = re.compile(
    r"(?:(?<![\w+])|(?<=tel)|(?<=fax)|(?<=phone))"
    r"(?:\+|\(\+?(?=\d{1,5}\)))?\d++(?:(?:[-. ー]| ?\(|\)[- ]?)\d++)*+"
    r"(?P<extension> ?(?:x|ext\.? ?)\d{1,6})?",
    re.A | re.I,
)
_LABELS = re.compile(
    r"(?P<my_number>マイナンバー|個人番号|my ?number(?= ?(?:card|[:(]))|(?-i:My ?Number)|individual number)"
    r"|(?P<other>(?:注文|受付|伝票|追跡|予約|会員|管理|請求書?|口座|製造|整理|法人|問い?合わ?せ|お客様)(?:番号|ID|No)"
    r"|型番|品番|(?:バー|商品|jan)コード|(?<![a-z])(?:(?-i:JAN)|ean|gtin|upc|barcode)(?![a-z])"
    r"|(?<![a-z])(?:order|invoice|tracking|ticket|serial|account|reference|isbn|issn|timestamp|"
    r"version|licen[cs]e|ssn|id)(?: (?:number|no\.?|id))?(?: is)?(?=[\W_]{0,6}$))"
    r"|(?P<phone>電話|携帯|連絡先|ファ[ッ]?クス|☎|(?<![a-z])(?:(?:tele|cell)?phone|tel|fax|mobile|cell|whatsapp|"
    r"sms|(?:call|text|reach|contact|ring|message) (?:me|us|him|her|them)|my number)(?![a-z])"
    r"|(?<![a-z])(?:call|dial)(?=(?:(?: [a-z]+){0,3} (?:at|on))?\W{0,3}$))",
    re.I,
)
_PHONE_AFTER = re.compile(
    r" ?(?:まで|に|へ)お?電話|[ (-]{1,2}(?:mobile|cell|fax|office|home|work)(?![a-z])", re.I
)
_UNIT_AFTER = re.compile(r"[A-Za-z_%]|:\d")
_COUNTER_AFTER = re.compile("[円年人個件]")
_LABEL_ENDS = re.compile(r"[。!?]|(?:忘れ|不明|[分わ]から|[分わ]かりま)")
_NOT_A_PHONE = re.compile(
    r"(?:19|20)\d\d[-.]\d\d?[-.]\d\d?(?: \d+)?|\d\d?[-.]\d\d?[-.](?:19|20)\d\d|\d{1,3}(?:\.\d{1,3}){3}"
    r"|[-+]?\d+\.\d+|1\d{9}(?:\d{3})?|(?:1\d|20)\d\d ?- ?(?:1\d|20)\d\d"  # fractions, Unix times, years
)
_JAPANESE = re.compile(r"0[5789]0[- .]?\d{4}[- .]?\d{4}|(?:0120|0570|0800)-\d{2,3}-\d{3,4}")
_JAPANESE_GROUPS = re.compile(r"\(?0\d{1,4}(?:[- (]|\) ?)\d{1,4}[- )]\d{3,4}")
_AMERICAN = re.compile(r"(?:(?:\+|00)?1[-. ]?)?(?:\(\d{3}\) ?\d{3}[-. ]|\d{3}-\d{3}-|\d{3}\.\d{3}\.)\d{4}")
_DAY = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
_WORDS = re.compile(r"(?:[A-Za-z]+[^A-Za-z]+){4}|[一-鿿]数")
_CARD = re.compile(r"\d{12,19}|\d{4}([- ])(?:\d{4}\1\d{4}\1\d{1,4}(?:\1\d{3})?|\d{6}\1\d{4,5})")
_ISSUER = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}|3[47]\d{13}"
    r"|3(?:0[0-5]|[689]\d)\d{11,16}|35\d{14,17}|(?:2131|1800)\d{11}|6(?:011|[245]\d\d)\d{12,15}"
)
_CARD_WORD = re.compile(r"カード|クレカ|(?<![a-z])(?:card|cc|visa|maestro|mastercard|amex)(?![a-z])", re.I)
_MY_NUMBER = re.compile(r"\d{4}[- ]?\d{4}[- ]?\d{4}")
_JAN = re.compile(r"4[59]\d{11}")
_MOST_GROUPS = 6


def find_personal(text: str) -> list[Span]:
    """Returns the personal data in a text, in order and without overlaps. The kinds are those of `PERSONAL_KINDS`."""
    return merged(span for span, is_sure in candidates(text) if is_sure)


def candidates(text: str) -> Iterator[tuple[Span, bool]]:
    """Yields everything that may be personal, and whether the rules are sure of it. These may overlap."""
    folded = Folded(text)
    for span in _in_words(folded.text):
        yield folded.unfold(span), True
    for span, is_sure in _find_numbers(folded.text):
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


def _find_numbers(text: str) -> Iterator[tuple[Span, bool]]:
    """Yields each number that may be personal in a folded text, and whether the rules are sure of it."""
    for run in _RUN.finditer(text):
        if len(run[0]) < 7:
            continue
        start, end = run.span()
        if run["extension"] and _kind(text, start, run.start("extension"), end) == ("phone", True):
            yield Span("phone", start, end), True
        else:
            yield from _in_run(text, start, run.start("extension") if run["extension"] else end)


def _in_run(text: str, start: int, end: int) -> Iterator[tuple[Span, bool]]:
    """Yields the numbers in a run of digits. A space may part groups or numbers: the longest sure reading wins."""
    words = [word.span() for word in re.compile(r"[^ ]+").finditer(text, start, end)]
    first, is_found = 0, False
    while first < len(words):
        for last in range(min(len(words), first + _MOST_GROUPS) - 1, first - 1, -1):
            place = words[first][0], words[last][1]
            is_whole = place == (start, end)
            if not is_whole and not _may_stand_alone(text[place[0] : place[1]]):
                continue
            kind, is_sure = _kind(text, *place, place[1])
            if is_sure:
                yield Span(kind, *place), True
                first, is_found = last, True
                break
        first += 1
    if not is_found and (kind := _kind(text, start, end, end)[0]):
        yield Span(kind, start, end), False


def _may_stand_alone(number: str) -> bool:
    return len(number) >= 10 and (
        number[0] in "+0" or " " not in number or bool(_CARD.fullmatch(number) or _AMERICAN.fullmatch(number))
    )


def _kind(text: str, start: int, end: int, after: int) -> tuple[str, bool]:
    if end - start > 30:
        return "", False
    number = text[start:end].replace("ー", "-")
    digits = re.sub(r"\D", "", number)
    if not 7 <= len(digits) <= 19 or _UNIT_AFTER.match(text, after):
        return "", False
    if _COUNTER_AFTER.match(text, after) and number[0] not in "0(+":  # no amount starts so: 090-…個人用
        return "", False
    before = text[max(0, start - _BEFORE) : start]
    is_in_an_id = bool(
        re.search(r"[A-Za-z0-9][-/]$|[$¥€£]$", before) or re.match(r"-[A-Za-z]", text[after : after + 2])
    )
    labels = list(_LABELS.finditer(before))
    label = labels[-1].lastgroup if labels else None
    between = before[labels[-1].end() :] if labels else ""
    if label == "other" and (re.search(r"\d", between) or _LABEL_ENDS.search(between)):
        label = None  # it belongs to an earlier number, or to none: 注文番号を忘れました
    is_bare = number.isdigit() and number[0] != "0" and len(number) < 10
    if label == "phone" and is_bare and (_WORDS.search(between) or (_DAY.fullmatch(number) and between[3:])):
        label = None  # a count or a date in a sentence about phones
    if _MY_NUMBER.fullmatch(number) and _has_check_digit(digits) and label != "other":
        if label == "my_number":
            return "my_number", True
        if not (label or _CARD_WORD.search(before) or is_in_an_id):
            return "my_number", False
    is_issued = _ISSUER.fullmatch(digits) and label != "other" and not is_in_an_id
    is_card = bool(is_issued or _CARD_WORD.search(before))
    # One barcode in ten passes the Luhn check, and a product may well be a ポストカード.
    if _is_barcode(number) and (label == "other" or _JAN.fullmatch(number)):
        is_card = False
    if is_card and _CARD.fullmatch(number) and _passes_luhn(digits):
        return "card", True
    if label == "other" or len(digits) > 15 or _NOT_A_PHONE.fullmatch(number):
        return "", False
    is_called_one = label in ("phone", "my_number") or bool(_PHONE_AFTER.match(text, after, after + _AFTER))
    if is_called_one and label != "my_number" and not (is_in_an_id and number.isdigit()):
        return "phone", True
    if (not is_in_an_id or not number.isdigit()) and _is_dialled(number, digits):
        return "phone", True
    return ("phone" if len(digits) >= 9 and not is_in_an_id else ""), False


def _is_dialled(number: str, digits: str) -> bool:
    """Tells whether its form alone says that it is a phone number."""
    if _JAPANESE.fullmatch(number) or _AMERICAN.fullmatch(number):
        return True
    is_international = "+" in number[:2]
    if not (is_international or _JAPANESE_GROUPS.fullmatch(number)):
        return False
    import phonenumbers

    try:
        parsed = phonenumbers.parse(number, "JP")
    except phonenumbers.NumberParseException:
        return False
    if is_international:
        return len(digits) >= 9 and phonenumbers.is_possible_number(parsed)
    return phonenumbers.is_valid_number(parsed) or (
        len(digits) == 10 and number[-5] in "-)" and number[1] != "0"
    )


def _passes_luhn(digits: str) -> bool:
    doubled = sum(sum(divmod(int(digit) * 2, 10)) for digit in digits[-2::-2])
    return len(set(digits)) > 1 and (doubled + sum(map(int, digits[::-2]))) % 10 == 0


def _is_barcode(number: str) -> bool:
    """Tells whether it has the length and the check digit of a GTIN."""
    if not (number.isdigit() and 12 <= len(number) <= 14):
        return False
    return (sum(map(int, number[::-2])) + 3 * sum(map(int, number[-2::-2]))) % 10 == 0


def _has_check_digit(digits: str) -> bool:
    weights = (6, 5, 4, 3, 2, 7, 6, 5, 4, 3, 2)
    rest = sum(int(digit) * weight for digit, weight in zip(digits, weights, strict=False)) % 11
    return int(digits[-1]) == (0 if rest <= 1 else 11 - rest)
