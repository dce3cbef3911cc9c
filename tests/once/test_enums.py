"""A union that holds an enum and its plain type gives back whichever was sent."""

from enum import IntEnum, StrEnum

from pydantic import BaseModel

Status = StrEnum("Status", "PAID")
Level = IntEnum("Level", "LOW")


class Changed(BaseModel, frozen=True):
    status: str | Status
    levels: dict[str, list[Level | int]]


def test_in_a_payload_and_in_a_runs_arguments(inline):
    bus, arrived = inline.bus, []
    bus.event("order.changed")(Changed)

    @bus.workflow
    def follow(run, changed: Changed):
        arrived.append(repr(changed))

    @bus.subscriber(Changed)
    def begin(event, ctx):
        arrived.append(repr(event.data))
        ctx.start(follow, event.data)

    inline.deploy()
    sent = [Changed(status=Status.PAID, levels={"a": [Level.LOW, 7]}), Changed(status="paid", levels={"a": [1]})]
    bus.emit_many(sent)
    inline.drain()
    assert sorted(arrived) == sorted(map(repr, sent * 2))
