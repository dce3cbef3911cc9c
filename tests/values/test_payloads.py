"""Plain values as stored text."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from itertools import count
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from pydantic import BaseModel, SecretBytes, SecretStr

from celerybus import BusError
from celerybus.model import payloads
from celerybus.model.events import Catalog
from tests.values.strategies import dicts


def arrived(data):
    return payloads.decode(Catalog().pack("thing.happened", data)[3])


@given(dicts)
def test_a_dict_comes_back_equal_and_is_stored_as_the_same_text_again(data):
    back = arrived(data)
    assert back == data
    assert [type(value) for value in back.values()] == [type(value) for value in data.values()]
    assert payloads.encode(back) == payloads.encode(data)


def test_what_equality_cannot_see_is_kept_too():
    second_half_past_two = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    back = arrived({"price": Decimal("1.10"), "zero": -0.0, "nan": math.nan, "at": second_half_past_two})
    assert [str(value) for value in back.values()] == ["1.10", "-0.0", "nan", "2026-10-25 02:30:00+01:00"]
    assert back["at"].tzinfo == ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize("data", [{"$decimal": "1"}, {"a": {"$secret": "x"}}, {"a": '{"$secret":1}'}, {"$dict": []}])
def test_data_that_looks_like_a_tag_stays_data(data):
    assert arrived(data) == data
    assert payloads.decode(payloads.masked(payloads.encode(data))) == data


class Colour(Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Ref(BaseModel):
    id: str


@pytest.mark.parametrize("value", [Colour.RED, Point(1), Ref(id="1"), Path("/a"), deque([1]), 1j, object(), count()])
def test_a_value_that_would_arrive_as_another_is_refused_by_its_type(value):
    with pytest.raises(BusError, match=f"holds a {type(value).__name__}"):
        arrived({"nested": [value]})


def test_values_that_equal_their_plain_form_are_taken():
    data = {"a": StrEnum("Size", {"BIG": "big"}).BIG, "b": IntEnum("Level", "ONE").ONE, "c": OrderedDict(x=1)}
    assert arrived(data) == data
    assert arrived(Ref(id="1")) == {"id": "1"}


def test_secrets_arrive_whole_and_can_be_masked_wherever_they_lie():
    data = {"a": [SecretStr("hunter2")], 1: {"b": SecretBytes(b"tiger")}}
    text = payloads.encode(data)
    assert payloads.decode(text) == data
    assert sorted(payloads.secrets_in(text)) == ["hunter2", "tiger"]
    assert payloads.secrets_in(payloads.masked(text)) == [payloads.MASK] * 2


@pytest.mark.parametrize("wrap", [lambda v: {"k": v}, lambda v: {1: v}, lambda v: (v,), lambda v: [v]])
def test_nesting_is_taken_up_to_the_limit_and_no_further(wrap):
    value = SecretStr("\ud800")
    for _ in range(payloads.MAX_DEPTH - 1):
        value = wrap(value)
    assert arrived({"top": value}) == {"top": value}
    with pytest.raises(BusError, match="more than 50 levels"):
        arrived({"top": wrap(value)})


def test_size_is_taken_up_to_the_limit_and_no_further():
    fits = {"a": "x" * (payloads.MAX_BYTES - len('{"a":""}'))}
    assert arrived(fits) == fits
    for data in ({"a": fits["a"] + "x"}, {"a": "é" * 600_000}, {"k" * 2_000_000: 1}):
        with pytest.raises(BusError, match="larger than the limit of 1,048,576 bytes"):
            arrived(data)


def test_a_payload_that_holds_itself_or_doubles_at_each_level_is_refused_at_once():
    circle, bomb = {}, [1]
    circle["me"] = circle
    for _ in range(45):
        bomb = [bomb, bomb]
    with pytest.raises(BusError, match="holds itself"):
        arrived(circle)
    with pytest.raises(BusError, match="larger than the limit"):
        arrived({"bomb": bomb})
