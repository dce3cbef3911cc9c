"""Whatever a payload may hold."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, Literal
from uuid import UUID

from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretBytes, SecretStr

texts = st.text(st.characters(), max_size=8) | st.sampled_from(["\0", "\ud800", "$int", '"\\', "%s :a ?", "\\u0000"])
keys = texts | st.integers() | st.uuids() | st.binary(max_size=4) | st.dates()
zones = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=45))])
scalars = st.one_of(
    keys,
    st.none(),
    st.booleans(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=zones | st.timezones()),
    st.times(timezones=zones),
    st.timedeltas(),
    texts.map(SecretStr),
    st.binary(max_size=4).map(SecretBytes),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(keys, inner, max_size=3),
        st.sets(keys, max_size=3),
        st.frozensets(keys, max_size=3),
    ),
    max_leaves=8,
)
dicts = st.dictionaries(texts | st.sampled_from(["id", "order_id", "userId"]), values, max_size=4)


class Status(Enum):
    OPEN = 1
    PAID = "paid"


class Card(BaseModel):
    kind: Literal["card"] = "card"
    token: SecretStr


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"
    amount: Decimal


class Order(BaseModel):
    model_config = ConfigDict(strict=True, validate_by_name=True)

    order_id: UUID = Field(alias="orderId")
    status: Status
    either: int | str | bytes | float | Decimal | date | datetime | None
    payment: Card | Cash = Field(discriminator="kind")
    lines: dict[int, list[Cash]]
    anything: Any


_cash = st.builds(Cash, amount=st.decimals(allow_nan=False, allow_infinity=False))
orders = st.builds(
    Order,
    orderId=st.uuids(),
    either=st.one_of(st.integers(), st.text(), st.binary(), st.floats(allow_nan=False), st.dates(), st.datetimes()),
    payment=_cash | st.builds(Card, token=st.text().map(SecretStr)),
    lines=st.dictionaries(st.integers(), st.lists(_cash, max_size=2), max_size=2),
    anything=values,
)
