"""Each value goes as a payload, an argument and a result, and arrives as it was sent or is refused."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
)
from typing_extensions import TypedDict

from celerybus import BusError
from celerybus.model import payloads
from celerybus.model.events import Catalog
from celerybus.model.payloads.parts import within
from celerybus.store import tables
from celerybus.workflows import typed
from tests.workflows.inline import inline

__all__ = ["inline"]

T = TypeVar("T")
Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


class Colour(Enum):
    RED = "red"


class Edit(BaseModel, extra="forbid"):
    id: UUID = Field(default_factory=uuid4)
    city: str | None = Field(None, alias="town")
    phone: str | None = None
    tags: list[str] = []


class LongerEdit(Edit):
    floor: int = 0


class Box(BaseModel, Generic[T]):
    item: T


class Payment(BaseModel):
    cents: Cents


class Excluding(BaseModel):
    receipt: str | None = Field(None, exclude=True)


class Rounding(BaseModel):
    price: Annotated[float, PlainSerializer(round)]


class Revealing(BaseModel):
    token: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)]


class Narrow(TypedDict):
    a: int


@dataclass(frozen=True)
class Folder:
    edit: Edit
    seen: set[str] = field(default_factory=set)


@dataclass
class Doubling:
    n: int

    def __post_init__(self):
        self.n *= 2


def as_a_payload(kind, value):
    catalog, model = Catalog(), create_model("Thing", x=kind)
    catalog.declare("thing.happened", model, 100)
    packed = catalog.pack(model.model_construct(x=value), None)
    return catalog.by_name["thing.happened"].read(payloads.decode(packed.text), packed.unset).x


def in_a_run(kind, value):
    def step(ctx): ...

    step.__annotations__ = {"return": kind}
    stored, first = typed.round_trip(step, typed.RETURN, value)
    resumed = typed.restore(step, typed.RETURN, payloads.decode(stored.text), stored.unset)
    assert (first, fields_set(first)) == (resumed, fields_set(resumed))
    return resumed


def fields_set(value):
    return [part.model_fields_set for part in within(value) if isinstance(part, BaseModel)]


def changed_in_place():
    edit = Edit()
    edit.tags.append("new")
    return edit


every_way = pytest.mark.parametrize("arrived", [as_a_payload, in_a_run])


@every_way
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Edit, Edit(town="Lyon")),
        (Edit, Edit(phone=None)),
        (Edit, changed_in_place()),
        (list[Edit], [Edit(), Edit(phone="1")]),
        (dict[Colour, tuple[Edit, int]], {Colour.RED: (Edit(town="Lyon"), 1)}),
        (dict[str, Edit], {"": Edit(phone="1"), "0": Edit(), "\n": Edit(tags=[])}),
        (RootModel[list[Edit]], RootModel[list[Edit]]([Edit()])),
        (Folder, Folder(Edit(town="Lyon"), {"a", "b"})),
        (Box[Edit], Box(item=Edit())),
        (Excluding, Excluding()),
    ],
)
def test_a_value_arrives_equal_and_knows_which_fields_were_set(arrived, kind, value):
    back = arrived(kind, value)
    assert (back, fields_set(back)) == (value, fields_set(value))


@every_way
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Payment, Payment(cents=5)),
        (list[Payment], [Payment(cents=5)]),
        (dict[UUID, Payment], {UUID(int=1): Payment(cents=5)}),
        (Payment, {"cents": 5}),
        (Cents, 500),
        (Doubling, Doubling(1)),
        (Excluding, Excluding(receipt="r_1")),
        (Rounding, Rounding(price=1.5)),
        (Revealing, Revealing(token="hunter2")),
        (Edit, LongerEdit(floor=2)),
        (Narrow, {"a": 1, "b": 2}),
        (dict[str, Any], {"file": Path("/a")}),
        (set[Any], {Colour.RED}),
    ],
)
def test_a_value_that_would_change_is_refused(arrived, kind, value):
    with pytest.raises(BusError, match=r"would not arrive as it was sent|another type|secret unmarked|does not fit"):
        arrived(kind, value)


def test_what_an_annotation_converts_is_converted_once():
    assert in_a_run(UUID, str(UUID(int=1))) == UUID(int=1)
    assert in_a_run(Annotated[str, AfterValidator(str.lower)], "ADA") == "ada"
    assert in_a_run(Edit, {"city": "Lyon"}).model_dump(exclude_unset=True) == {"city": "Lyon"}


def test_handlers_see_which_fields_were_set(inline):
    bus, seen = inline.bus, []
    bus.event("customer.edited")(Edit)

    def echo(ctx, edit: Edit) -> Edit:
        return edit

    @bus.workflow
    def flow(run, edit: Edit, *more: Edit):
        result = run.step(echo, edit)
        run.sleep(60)
        seen.extend([edit, *more, result])

    @bus.subscriber(Edit)
    def update(event, ctx):
        seen.append(event.data)
        ctx.start(flow, event.data, event.data)

    bus.batch_subscriber(Edit, name="index")(lambda events, ctx: seen.extend(event.data for event in events))
    inline.deploy()
    bus.emit(Edit(town="Lyon"))
    bus.emit("customer.edited", {"town": "Lyon"})
    bus.emit("customer.edited", create_model("Other", __base__=Edit)(town="Lyon"))
    inline.drain()
    assert [each.model_dump(exclude_unset=True) for each in seen] == [{"city": "Lyon"}] * 15
    assert len({each.id for each in seen}) == 3


def test_a_notification_has_its_models_dump_and_refuses_what_would_change(inline):
    class Reset(BaseModel):
        cents: Cents
        token: SecretStr
        password: SecretStr = Field(exclude=True)

        @computed_field
        def euros(self) -> int:
            return self.cents // 100

        @computed_field
        def link(self) -> str:
            return f"/reset/{self.token.get_secret_value()}"

    sent, reset = [], Reset(cents=5, token="hunter2", password="tiger")
    inline.bus.add_channel("push", sent.append)

    def notify(data):
        inline.bus.notify(to="ada", channel="push", template="reset", data=data)

    notify(reset)
    notify({"all": [reset]})
    for data in ({"colour": Colour.RED}, {"files": [Path("/a")]}, Revealing(token="hunter2")):
        with pytest.raises(BusError, match=r"The notification's data .*(another type|secret unmarked)"):
            notify(data)
    inline.drain()
    dump = {"cents": 500, "token": SecretStr("hunter2"), "euros": 5, "link": SecretStr("/reset/hunter2")}
    assert [each.data for each in sent] == [dump, {"all": [dump]}]
    assert "hunter2" not in repr(inline.site.rows(tables.notifications.select()))
