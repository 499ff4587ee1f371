"""A stored value comes back as it was, or is refused."""

import dataclasses
import json
import math
import re
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, Flag, StrEnum
from functools import cached_property
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from kajitori import NotStorable
from kajitori.core.roundtrip import validated
from kajitori.core.typed import Codec, shown

T = TypeVar("T")
Doubled = Annotated[int, AfterValidator(lambda number: number * 2)]
HIDDEN = "hunter2-hunter2"


class Fare(BaseModel):
    cents: Doubled


class Tipped(BaseModel):
    cents: int

    @model_validator(mode="after")
    def tip(self):
        self.cents += 50
        return self


class Strayed(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def halve(cls, cents):
        return cents / 2


class Tags(BaseModel):
    names: Annotated[list[str], BeforeValidator(lambda text: text.split(","))]


@dataclasses.dataclass(frozen=True, slots=True)
class Parcel:
    grams: int
    label: str = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "grams", self.grams + 20)
        object.__setattr__(self, "label", uuid.uuid4().hex)


@pydantic.dataclasses.dataclass
class Crate:
    count: Doubled
    notes: list[str] = Field(default_factory=list)


class Aliased(BaseModel):
    first: int = Field(serialization_alias="second")
    second: int = Field(serialization_alias="first")
    third: int = Field(validation_alias=AliasPath("deep", 0), serialization_alias="3rd")
    fourth: int = Field(validation_alias=AliasChoices("four", "vier"))
    fifth: int = Field(alias="five")


class Dressed(BaseModel):
    model_config = ConfigDict(extra="allow")
    cents: int
    thoughts: str = Field("", exclude=True)
    _visits: int = PrivateAttr(0)
    _lock: Any = PrivateAttr(default_factory=threading.Lock)

    @field_serializer("cents")
    def pretty(self, cents):
        return f"${cents / 100:.2f}"

    @computed_field
    def dollars(self) -> float:
        return self.cents / 100

    @cached_property
    def cached(self):
        return object()


class Patch(BaseModel):
    name: str | None = None
    age: int | None = None


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Kitten(Cat):
    weeks: int


class Bus(BaseModel):
    kind: Literal["bus"]
    fare: Doubled


class Tram(BaseModel):
    kind: Literal["tram"]


class Box(BaseModel, Generic[T]):
    item: T


class Tree(BaseModel):
    size: Doubled
    below: list["Tree"] = []


class Pair(NamedTuple):
    left: Doubled
    right: str = ""


class Row(TypedDict):
    count: Doubled


class Colour(StrEnum):
    RED = "red"


class Access(Flag):
    READ = 1
    WRITE = 2


class Corner(Enum):
    TOP = (0, 1)


class Bag(BaseModel):
    count: Doubled = 0
    access: Access | None = None
    corner: Corner | None = None
    anything: Any = None


class Reading(BaseModel):
    level: float


class Handle:
    def __init__(self, name):
        self.name = name


Handled = Annotated[Handle, PlainValidator(Handle), PlainSerializer(lambda handle: handle.name)]
PARIS = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
ODDS = [
    *(PARIS, date(2026, 1, 2), timedelta(days=-1, microseconds=3), Decimal("1.10"), uuid.UUID(int=7)),
    *(
        Path("a/b"),
        b"bytes",
        {1, 2},
        frozenset("a"),
        (1, [2]),
        {1: "one"},
        deque([1], 3),
        re.compile("a", re.I),
    ),
    *(OrderedDict(a=1), Counter("aa"), defaultdict(list, a=[1]), IPv4Network("10.0.0.0/8"), "long " * 20),
    HttpUrl("https://example.com/a"),
]


def through(annotation, value, now=None):
    stored = json.dumps(Codec(annotation, "It").encode(value))
    return Codec(now or annotation, "It").decode(json.loads(stored))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Fare, Fare(cents=4)),
        (list[Tipped] | None, [Tipped(cents=4)]),
        (Strayed, Strayed(cents=5)),
        (Tags, Tags(names="a,b")),
        (Doubled, 4),
        (validated(Annotated[list[str], BeforeValidator(str.split)]), ["a", "b"]),
        (Parcel, Parcel(100)),
        (dict[str, Crate], {"a": Crate(2)}),
        (Aliased, Aliased(first=1, second=2, deep=[3], vier=4, five=5)),
        (Cat | Dog, Dog(name="Rex")),
        (list[Cat], [Kitten(name="Tom", weeks=3)]),
        (Annotated[Bus | Tram, Field(discriminator="kind")], Bus(kind="bus", fare=1)),
        (Box[Fare], Box[Fare](item=Fare(cents=1))),
        (Box[Fare], Box(item=Fare(cents=1))),
        (tuple[Box[Doubled], Box[str]], (Box[Doubled](item=1), Box[str](item="a"))),
        (Tree, Tree(size=1, below=[{"size": 2}])),
        (RootModel[list[Doubled]], RootModel[list[Doubled]]([1])),
        (Pair, Pair(3)),
        (Row, {"count": 3}),
        (Bag, Bag(count=1, access=Access.READ | Access.WRITE, corner=Corner.TOP, anything=ODDS)),
        (dict[str, Any], {"when": PARIS, "pair": (1, 2)}),
        (datetime, PARIS),
        (str | date, date(2026, 1, 2)),
        (str | Colour, Colour.RED),
        (Sequence[int], (1, 2)),
        (float, 2**60 + 1),
        (Any, {"$snapshot": {"value": 1}, "json": 2}),
        (dict[str, Any], {"$snapshot": {"value": 1}, "json": 2}),
    ],
)
def test_a_value_comes_back_equal_and_of_the_same_types(annotation, value):
    back = through(annotation, value)
    assert back == value and type(back) is type(value) and repr(back) == repr(value)


def test_what_a_dump_leaves_out_comes_back_and_is_not_shown():
    value = Dressed(cents=250, thoughts="hm", more=(1,))
    value._visits, _ = 3, value.cached
    back = through(Dressed, value)
    assert (back.cents, back.dollars, back.thoughts, back._visits, back.more) == (250, 2.5, "hm", 3, (1,))
    assert back._lock.acquire(blocking=False)
    assert shown(Codec(Dressed, "It").encode(value)) == {"cents": "$2.50", "more": [1]}


def test_fields_that_were_not_set_stay_unset():
    assert through(Patch, Patch(age=None)).model_dump(exclude_unset=True) == {"age": None}


def test_storing_a_value_does_not_change_it():
    value = Tipped(cents=0)
    Codec(Tipped, "It").encode(value)
    assert value.cents == 50


def test_nan_is_the_same_as_nan():
    assert math.isnan(through(Any, [math.nan])[0]) and math.isnan(through(list[float], [math.nan])[0])
    assert math.isnan(through(Reading, Reading(level=math.nan)).level)


def test_what_loses_nothing_is_taken():
    assert repr(through(float, 3)) == "3.0" and through(Path, "a/b") == Path("a/b")
    assert through(Handled, Handle("h")).name == "h"
    assert through(list[str], ["a\ud800"]) == ["a\ufffd"]
    assert through(Cat, Dog(name="Rex")) == Cat(name="Rex")
    assert list(through(Iterable[int], iter([1, 2]))) == [1, 2]
    assert through(dict[str, int], defaultdict(lambda: 0, a=1)) == {"a": 1}
    assert through(Any, [Colour.RED]) == ["red"]


def test_a_value_that_its_json_gives_back_is_stored_as_that_json_alone():
    assert Codec(list[Cat], "It").encode([Cat(name="Tom")]) == [{"name": "Tom"}]
    assert Codec(datetime, "It").encode(datetime(2026, 1, 2, tzinfo=UTC)) == "2026-01-02T00:00:00Z"
    assert Codec(Fare, "It").decode({"cents": 1}) == Fare(cents=1)


class Login(BaseModel):
    keys: list[SecretBytes] = []
    pin: SecretStr = SecretStr("from the environment")
    api_key: str = Field("", exclude=True)
    password: Annotated[str, PlainSerializer(lambda _: "***")] = ""


class Admin(Cat):
    password: str


def local_subclass():
    class Stray(Cat):
        street: str

    return Stray(name="Tom", street=HIDDEN)


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (SecretStr, SecretStr(HIDDEN), "it is a secret"),
        (Login, Login(keys=[HIDDEN.encode()]), r"its keys\[0\] is a secret"),
        (dict[str, Login], {"ann": Login(pin=HIDDEN)}, "its ann.pin is a secret"),
        (dict[str, Any], {"pin": SecretStr(HIDDEN)}, "its pin is a secret"),
        (Login, Login(api_key=HIDDEN), "its api_key is a secret"),
        (Login, Login(password=HIDDEN), "its password is a secret"),
        (Cat, Admin(name="Tom", password=HIDDEN), "its password is a secret"),
        (list[Cat], [local_subclass()], r"its \[0\] is a Stray"),
        (Bag, Bag(anything=Cat(name=HIDDEN)), "its anything is a Cat"),
        (Fare, HIDDEN, "annotation"),
        (Doubled, HIDDEN, "annotation"),
        (Iterable[int], iter([1, HIDDEN]), "annotation"),
        (Annotated[list[Fare], Field(max_length=1)], [Fare(cents=1)] * 2, "at most 1"),
        (Annotated[str, Field(max_length=3), AfterValidator(str.upper)], HIDDEN, "at most 3"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (Any, (1, 2), "Annotate"),
    ],
)
def test_a_refusal_names_the_place_and_never_the_value(annotation, value, words):
    with pytest.raises(NotStorable, match=words) as refusal:
        Codec(annotation, "It").encode(value)
    assert HIDDEN not in str(refusal.value)


def test_a_secret_that_is_a_default_is_made_again_and_not_written():
    assert "environment" not in json.dumps(Codec(Login, "It").encode(Login()))
    assert through(Login, Login()) == Login()


def test_a_stored_value_outlasts_changes_to_its_type():
    grown = create_model("Fare", cents=(Doubled, ...), currency=(str, "EUR"))
    assert through(Fare, Fare(cents=4), now=grown).model_dump() == {"cents": 8, "currency": "EUR"}
    retyped = create_model("Patch", name=(Colour | None, None))
    assert through(Patch, Patch(name="red"), now=retyped).name is Colour.RED
    renamed = create_model("Change", name=(str | None, None))
    assert through(Patch, Patch(name="a"), now=renamed) == renamed(name="a")
    for unfit in (create_model("Price", cents=(Doubled, ...)), create_model("Fare", euros=(int, ...)), int):
        with pytest.raises(ValueError):
            through(Fare, Fare(cents=4), now=unfit)


def test_input_from_outside_cannot_pass_as_a_snapshot():
    codec = Codec(Fare, "It")
    with pytest.raises(ValueError, match="cents"):
        codec.parse(codec.encode(Fare(cents=1)))
