"""The values of `match=` and `cancel_on=` go through the types of a declared event's fields."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated
from uuid import UUID

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, HttpUrl, SecretStr, field_serializer

ID = UUID("abcdef01-2345-6789-abcd-ef0123456789")


@dataclass
class Fee:
    amount: Decimal


class Card(BaseModel):
    model_config = ConfigDict(str_to_upper=True)
    brand: str


class Paid(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)
    id: UUID = ID
    order_id: int = 7
    user_id: str = "12"
    amount: Decimal = Field(Decimal("10.5"), alias="total")
    as_text: Decimal = Decimal("1.50")
    rate: float = 0.5
    day: date = date(2030, 1, 2)
    at: datetime = datetime(2030, 1, 2, 3, tzinfo=UTC)
    is_final: bool = True
    email: Annotated[str, AfterValidator(str.lower)] = "ada@example.com"
    token: SecretStr = SecretStr("hush")
    page: HttpUrl = HttpUrl("https://example.com/")
    card: Card | None = Card(brand="VISA")
    fee: Fee = Fee(Decimal(2))
    taxes: dict[str, Decimal] = {"vat": Decimal("0.2")}

    @field_serializer("as_text")
    def _text(self, value):
        return str(value)


AS_TYPED = [
    ("id", str(ID).upper()),
    ("id", ID.hex),
    ("order_id", "007"),
    ("user_id", 12),
    ("amount", "10.50"),
    ("as_text", "1.50"),
    ("rate", "0.50"),
    ("day", "2030-01-02"),
    ("at", "2030-01-02T04:00:00+01:00"),
    ("is_final", "true"),
    ("email", "Ada@Example.com"),
    ("token", "hush"),
    ("page", "https://EXAMPLE.com"),
    ("card.brand", "visa"),
    ("fee.amount", "2.00"),
    ("taxes.vat", "0.20"),
]


def test_a_value_matches_as_its_field_would_read_it(inline):
    inline.bus.event("order.paid")(Paid)

    @inline.bus.workflow
    def flow(run, field, value):
        run.wait_for(Paid, match={field: value})

    @inline.bus.workflow(key="order", cancel_on={Paid: "id"})
    def remind(run, order):
        run.sleep(100)

    run_ids = {case: inline.bus.start(flow, *case) for case in AS_TYPED}
    other, unfit = (inline.bus.start(flow, "amount", each) for each in ("10.51", "ten"))
    cancelled, spared = (inline.bus.start(remind, each) for each in (str(ID).upper(), "no uuid"))
    inline.drain(waiting=False)
    inline.bus.emit(Paid())
    inline.drain(waiting=False)
    assert [case for case, run_id in run_ids.items() if inline.run(run_id).status != "succeeded"] == []
    assert [inline.run(each).status for each in (other, cancelled, spared)] == ["running", "compensated", "running"]
    assert "the value for 'amount' of 'order.paid' does not fit" in inline.run(unfit).error
