"""Results and arguments come back as what they were, or the run says that they would not."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Literal, NamedTuple
from uuid import UUID

from pydantic import BaseModel, SecretStr


class Colour(Enum):
    RED = "red"


@dataclass
class Line:
    sku: UUID
    colour: Colour


class Receipt(BaseModel):
    total: Decimal
    at: datetime
    lines: list[Line]
    token: SecretStr


class Point(NamedTuple):
    x: int


class Approved(BaseModel):
    id: str


class Declined(BaseModel):
    id: str


class Refused(BaseModel):
    kind: Literal["refused"] = "refused"


RECEIPT = Receipt(total="1.10", at=datetime(2030, 1, 2, tzinfo=UTC), lines=[Line(UUID(int=7), Colour.RED)], token="t")


def returning(value, annotation=None):
    def answer(ctx):
        return value

    answer.__annotations__ = {} if annotation is None else {"return": annotation}
    return answer


def test_results_and_arguments_keep_their_types_after_a_resume(inline):
    typed = [
        (RECEIPT, Receipt),
        ({Colour.RED: [Point(1)]}, dict[Colour, list[Point]]),
        (Refused(), Refused | Approved | None),
        ({"a": (Decimal("1.0"), b"\xff", 2**80, {1})}, None),
    ]
    seen = []

    @inline.bus.workflow
    def flow(run, receipt: Receipt, *colours: Colour):
        seen.append([receipt, colours, *(run.step(returning(*each)) for each in typed)])
        run.sleep(60)

    inline.bus.start(flow, RECEIPT, Colour.RED)
    inline.drain()
    assert repr(seen) == repr([[RECEIPT, (Colour.RED,), *(value for value, _ in typed)]] * 2)
    assert seen[1][2].token.get_secret_value() == "t"


def test_a_result_that_would_come_back_as_something_else_fails_the_run(inline):
    wrong = [
        (Declined(id="1"), Approved | Declined),
        ([Declined(id="1")], list[Approved | Declined]),
        ({"a": RECEIPT}, None),
        (Point(1), None),
        (Colour.RED, None),
        ({Colour.RED: 1}, None),
        ({Colour.RED}, None),
        ("many", int),
        (object(), None),
    ]

    @inline.bus.workflow
    def flow(run, which):
        run.step(returning(*wrong[which]))

    run_ids = [inline.bus.start(flow, which) for which in range(len(wrong))]
    inline.drain()
    for run_id in run_ids:
        assert (inline.run(run_id).status, inline.steps(run_id)) == ("failed", [])
        assert "The result of answer" in inline.run(run_id).error
