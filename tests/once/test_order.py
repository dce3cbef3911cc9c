"""A replay that does things in another order, or does more, repeats nothing and loses nothing."""

import random
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from celerybus.model.matching import Matcher
from tests.workflows.inline import record

EXTRAS = {"nothing": lambda: None, "a time": lambda: datetime.now(UTC), "a nonce": uuid4}


@pytest.mark.parametrize("extra", EXTRAS)
def test_each_seller_is_paid_and_reported_once(inline, extra):
    bus, sent, sellers = inline.bus, [], ["ann"]
    bus.add_channel("email", sent.append)

    @bus.workflow
    def pay(run, order_id, way, seller, extra):
        run.step(record, f"{way} {seller}")

    def settle(ctx, way, seller, extra):
        ctx.start(pay, 1, way, seller, extra)
        ctx.notify(to="ops@example.com", channel="email", template=way, data={"seller": seller, "extra": extra})

    @bus.subscriber("order.placed")
    def split(event, ctx):
        for seller in sellers:
            ctx.emit("seller.due", {"order_id": 1, "seller_id": seller, "extra": EXTRAS[extra]()})
            settle(ctx, "direct", seller, None if extra == "a nonce" else EXTRAS[extra]())

    bus.subscriber("seller.due", name="due")(lambda event, ctx: ctx.emit("seller.cleared", event.data))
    bus.subscriber("seller.cleared", name="cleared")(
        lambda event, ctx: settle(ctx, "later", event.data["seller_id"], event.data["extra"])
    )
    inline.deploy()
    bus.emit("order.placed")
    inline.drain()
    for sellers[:] in (["bob", "ann"], ["ann", "bob"], ["bob", "cy", "ann"], ["cy", "ann", "bob"]):
        inline.replay("split")
        expected = [f"{way} {seller}" for way in ("direct", "later") for seller in sorted(sellers)]
        assert sorted(inline.site.effects()) == expected
        assert sorted(f"{each.template} {each.data['seller']}" for each in sent) == expected


def test_every_exact_repeat_gets_its_own_turn_and_only_the_surplus_is_new():
    chance = random.Random(1)
    for _ in range(300):
        before, now = (chance.choices("abcdef", k=chance.randrange(8)) for _ in range(2))
        matcher = Matcher(lambda turns, before=before: {turn: [[before[turn]]] for turn in turns if turn < len(before)})
        final = {
            match.item: match for at, each in enumerate(now) for match in matcher.add(at, lambda each=each: [each])
        }
        assert len({match.turn for match in final.values()}) == len(now)
        exact = [match for match in final.values() if match.is_exact]
        assert all(before[match.turn] == now[match.item] for match in exact)
        assert len(exact) == sum(min(before.count(each), now.count(each)) for each in set(now))
        assert sum(not match.is_repeat for match in final.values()) == max(0, len(now) - len(before))
