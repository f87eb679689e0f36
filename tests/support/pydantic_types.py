"""Pydantic's common types, each as the one field of a model."""

import datetime
import enum
import ipaddress
import pathlib
import uuid
from collections import deque
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict


class Colour(enum.StrEnum):
    RED = "red"
    ROSE = "rose"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    barks: bool


class Fish(BaseModel):
    kind: Literal["fish"]


class Tag(BaseModel, frozen=True):
    colour: Colour
    bright: bool


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Sum | Number", Field(discriminator="op")]]


class Number(BaseModel):
    op: Literal["number"] = "number"
    amount: int


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    first_name: str = Field(alias="first-name")


class Point(NamedTuple):
    x: int
    y: int


class Options(TypedDict, total=False):
    verbose: bool
    depth: int


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]

TYPES = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "bytes": bytes,
    "Any": Any,
    "optional": str | None,
    "union": int | str | list[int],
    "Literal": Literal["a", 1, None],
    "enum": Colour,
    "int enum": Level,
    "bounded int": Annotated[int, Field(ge=-5, lt=500, multiple_of=5)],
    "64-bit int": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "bounded float": Annotated[float, Field(gt=0, le=1)],
    "bounded str": Annotated[str, StringConstraints(min_length=2, max_length=8)],
    "pattern": Annotated[str, StringConstraints(pattern=r"^[A-Z]{2}-\d{3}$")],
    "Decimal": Decimal,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "AwareDatetime": pydantic.AwareDatetime,
    "timedelta": datetime.timedelta,
    "UUID": uuid.UUID,
    "UUID4": pydantic.UUID4,
    "AnyUrl": pydantic.AnyUrl,
    "HttpUrl": pydantic.HttpUrl,
    "IPv4Address": ipaddress.IPv4Address,
    "IPv6Address": ipaddress.IPv6Address,
    "IPvAnyAddress": pydantic.IPvAnyAddress,
    "Path": pathlib.Path,
    "SecretStr": pydantic.SecretStr,
    "list": Annotated[list[int], Field(min_length=1, max_length=3)],
    "deque": deque[bool],
    "tuple": tuple[int, str],
    "open tuple": tuple[Colour, ...],
    "NamedTuple": Point,
    "set of enum": set[Colour],
    "full set of enum": Annotated[set[Colour], Field(min_length=3)],
    "set of str": Annotated[set[str], Field(min_length=3, max_length=5)],
    "set of digits": Annotated[set[Annotated[int, Field(ge=0, le=9)]], Field(min_length=6)],
    "set of dates": Annotated[frozenset[datetime.date], Field(min_length=2, max_length=3)],
    "set of models": Annotated[set[Tag], Field(min_length=4)],
    "set of tuples": Annotated[set[tuple[bool, Level]], Field(min_length=3)],
    "dict": dict[str, int],
    "dict of sets": dict[Colour, set[Level]],
    "dict with enum keys": dict[Colour, bool],
    "dict with Literal keys": dict[Literal["a", "b"], int],
    "dict with UUID keys": dict[uuid.UUID, bool],
    "dict with date keys": dict[datetime.date, bool],
    "dict with pattern keys": dict[Annotated[str, StringConstraints(pattern="^x_")], int],
    "dict with short keys": dict[Annotated[str, StringConstraints(max_length=3)], bool],
    "bounded dict": Annotated[dict[str, bool], Field(min_length=2, max_length=3)],
    "bounded dict with enum keys": Annotated[dict[Colour, bool], Field(min_length=2)],
    "TypedDict": Options,
    "closed model": Closed,
    "recursive model": Tree,
    "union of models": Cat | Dog | None,
    "tagged union": Pet,
    "list of a tagged union": list[Pet],
    "nested tagged union": Annotated[Pet | Fish, Field(discriminator="kind")],
    "recursive tagged union": Sum,
}


class _WithDecimalPattern(GenerateJsonSchema):
    """Pydantic 2.12 writes this pattern unasked. Without one, a `Decimal` looks like `float | str`."""

    def get_decimal_pattern(self, schema):
        return self.build_decimal_pattern(schema)


def model_and_schema(annotation):
    model = pydantic.create_model("Record", value=(annotation, ...))
    return model, model.model_json_schema(schema_generator=_WithDecimalPattern)
