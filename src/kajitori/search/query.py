"""This module reads what a query asks for: its terms, the words among them that say what it is about, and its dates."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from datetime import date

from kajitori.search.dates import ASKS_WHEN, PartialDate, find_dates, recent_days, without_recent_days
from kajitori.search.words import key_terms, normalise, query_terms, terms, topic_terms

_SMALL_TALK = re.compile(
    r"(?<![a-z])(?:good (?:morning|afternoon|evening|night|job)|how(?: are|'re) (?:you|things)(?: doing)?(?: today)?"
    r"|how(?:'s| is) it going|nice to (?:meet|see) you|see you(?: later| soon| tomorrow)?|sounds (?:good|great)"
    r"|that help(?:s|ed)|got it|go (?:on|ahead)|a lot|never mind|hello|hi|hey|thanks?|ok(?:ay)?"
    r"|yes|yeah|yep|nope|sure|great|cool|nice|perfect|(?:good)?bye|sorry|cheers|continue|lol)(?![a-z])"
    r"|こんにち[はわ]|こんばん[はわ]|おはよう|おやすみ(?:なさい)?|(?:ありがと|有り?難)う?|ございま(?:す|した)|どうも"
    r"|(?:よろ|宜)しく|お(?:願|ねが)い(?:いた|致)?します|お(?:疲|つか)れ(?:様|さま)?|お世話になって(?:おり|い)ます"
    r"|助かりま(?:す|した)|了解|承知|(?:わ|分)かりました|なるほど|(?:はじ|初)めまして|さようなら|またね"
    r"|すみません|お?元気ですか|続けて|はい|いいえ|うん|そうですね|(?:いた)?しました|でした|です",
    re.IGNORECASE,
)
# How one asks to be reminded, which says nothing about what of.
_REMINDING = re.compile(
    r"(?<![a-z])(?:(?:do|can) you (?:remember|recall)|remind me|by the way"
    r"|did (?:i|we|you) (?:say|mention|discuss|talk))(?![a-z])"
    r"|覚えて(?:い?る|い?ます)|(?<![電会世])話し(?:た|ました|てい?た)|言っ(?:た|てい?た)|(?:だった|でした)?っけ",
    re.IGNORECASE,
)
# Forms that a stemmer does not bring together. A question has `buy` where its answer has `bought`.
_IRREGULAR = """
    begin/began/begun break/broke/broken bring/brought build/built buy/bought catch/caught child/children
    choose/chose/chosen come/came draw/drew/drawn drink/drank drive/drove/driven eat/ate/eaten feel/felt
    find/found fly/flew/flown forget/forgot/forgotten get/got/gotten give/gave/given go/went/gone grow/grew/grown
    hear/heard hold/held keep/kept know/knew/known lose/lost make/made meet/met pay/paid ride/rode run/ran
    say/said see/saw/seen sell/sold send/sent sing/sang/sung sleep/slept speak/spoke/spoken spend/spent swim/swam
    take/took/taken teach/taught think/thought wear/wore/worn write/wrote/written
"""


@dataclass(frozen=True, slots=True)
class Query:
    """`forms` has each term with its other forms. `topic` has each term's share of a word of substance.

    `of_dates` are the terms that only spell out one of `dates`.
    """

    text: str
    forms: dict[str, tuple[str, ...]] = field(default_factory=dict)
    topic: dict[str, float] = field(default_factory=dict)
    dates: tuple[PartialDate, ...] = ()
    of_dates: frozenset[str] = frozenset()
    recent: tuple[date, date] | None = None
    asks_when: bool = False

    @classmethod
    def plain(cls, text: str) -> Query:
        """Returns a query with the text's terms and no more."""
        return cls(text, {term: (term,) for term in query_terms(text)})

    @classmethod
    def of(cls, text: str) -> Query:
        normal = normalise(text)
        dates, undated = find_dates(normal)
        wanted = query_terms(text)
        of_dates = frozenset(key_terms(text)).difference(key_terms(undated)) if dates else frozenset()
        about = _REMINDING.sub(" ", without_recent_days(undated).replace("’", "'"))
        topic = topic_terms(_SMALL_TALK.sub(" ", about))
        forms = {
            term: _irregular().get(term, (term,)) for term in (*wanted, *topic, *(d.term for d in dates))
        }
        recent = recent_days(normal, date.today())
        return cls(text, forms, topic, tuple(dates), of_dates, recent, bool(ASKS_WHEN.search(normal)))

    @property
    def terms(self) -> list[str]:
        return list(dict.fromkeys(form for forms in self.forms.values() for form in forms))

    @property
    def is_small_talk(self) -> bool:
        return not (self.topic or self.dates or self.recent)


@functools.cache
def _irregular() -> dict[str, tuple[str, ...]]:
    groups = [tuple(dict.fromkeys(terms(group))) for group in _IRREGULAR.split()]
    return {form: group for group in groups for form in group}
