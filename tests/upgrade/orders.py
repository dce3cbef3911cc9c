"""A model with the values whose stored form, or hash, a release could change by accident."""

from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

from pydantic import BaseModel, SecretStr


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Line(BaseModel):
    sku: str
    quantity: int = 1


class Order(BaseModel):
    id: int
    total: Decimal
    card: SecretStr
    placed_at: datetime
    customer: UUID
    speed: Speed
    lines: list[Line]
    label: bytes
    currency: str = "EUR"
    phone: str | None = None


class WiderOrder(Order):
    """The same model, after a deploy has added a field."""

    note: str | None = None


def order(number, model=Order):
    return model(
        id=number,
        total=Decimal("19.90"),
        card=SecretStr("4242"),
        placed_at=datetime(2026, 3, 1, 12, tzinfo=UTC),
        customer=UUID(int=7),
        speed=Speed.FAST,
        lines=[Line(sku="crème"), Line(sku="B", quantity=2)],
        label=b"\x00\xff",
    )


def number_of(arrived):
    """Its id, if it is as it was sent. Otherwise all of it, for an assertion to show."""
    return arrived.id if arrived == order(arrived.id, type(arrived)) else repr(arrived)
