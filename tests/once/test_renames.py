"""Handlers that are renamed, and names that are used again."""

from itertools import count

import pytest

from celerybus.store import tables
from tests.support.scenario import write
from tests.workflows.inline import record

WELCOME = {"to": "ada@example.com", "template": "welcome", "resource_id": 1}


def subscribers(inline, **aliases):
    """Deploy one subscriber for each keyword. Returns their ids."""
    bus = inline.redeploy()
    for name in aliases:
        bus.subscriber("order.placed", name=name, aliases=aliases[name])(lambda event, ctx, name=name: write(ctx, name))
    inline.deploy()
    return {handler.name: handler.id for handler in bus.runtime.handlers}


@pytest.mark.parametrize("names", [("notify", "notify_customer"), ("notify_customer", "notify")])
def test_a_former_alias_may_name_a_new_subscriber_while_releases_take_turns(inline, names):
    first = subscribers(inline, notify=[])["notify"]
    for _ in range(2):
        assert subscribers(inline, notify_customer=["notify"]) == {"notify_customer": first}
        assert subscribers(inline, notify=[]) == {"notify": first}
    ids = subscribers(inline, **dict.fromkeys(names, ()))
    assert ids["notify_customer"] == first != ids["notify"]
    assert subscribers(inline, notify_customer=["notify"]) == {"notify_customer": first}
    assert subscribers(inline, **dict.fromkeys(names, ())) == ids
    inline.bus.emit("order.placed")
    inline.drain()
    assert sorted(inline.site.effects()) == sorted(names)


def test_a_dropped_alias_is_free_for_a_worker_with_other_code(inline):
    subscribers(inline, a=[])
    subscribers(inline, b=["a"])
    assert subscribers(inline, b=[])["b"] != subscribers(inline, a=[])["a"]


def test_aliases_that_are_swapped_or_moved_take_nothing_from_a_living_handler(inline):
    subscribers(inline, a=[], b=[])
    ids = subscribers(inline, x=["a"], y=["b"])
    assert subscribers(inline, x=["b"], y=["a"]) == subscribers(inline, x=["a"], y=["b"]) == ids
    assert subscribers(inline, x=["b"]) == {"x": ids["x"]}
    moved = subscribers(inline, z=["a"], x=[], y=[])
    assert (moved.items() > ids.items(), len(set(moved.values()))) == (True, 3)


def test_two_subscribers_swap_names_in_three_releases(inline):
    a, b = subscribers(inline, a=[], b=[]).values()
    for _ in range(2):
        assert subscribers(inline, spare=["a"], b=[]) == {"spare": a, "b": b}
        assert subscribers(inline, spare=[], a=["b"]) == {"spare": a, "a": b}
    assert subscribers(inline, b=["spare"], a=[]) == {"b": a, "a": b}


def test_an_alias_that_comes_late_repeats_nothing_that_the_new_name_has_done(inline):
    sent = []

    def release(name, **options):
        bus = inline.redeploy()
        bus.add_channel("email", sent.append)

        @bus.workflow
        def pay(run): ...

        @bus.subscriber("order.placed", name=name, key="id", **options)
        def confirm(event, ctx):
            write(ctx, f"confirmed {event.data['n']}")
            ctx.notify(**WELCOME, channel="email")
            ctx.start(pay)

        inline.deploy()

    release("old")
    inline.bus.emit("order.placed", {"id": 1, "n": 0})
    inline.operations.pause("old")
    inline.drain()
    release("new")
    inline.bus.emit("order.placed", {"id": 1, "n": 1})
    inline.drain()
    release("new", aliases=["old"])
    inline.operations.resume("new")
    inline.drain()
    assert inline.site.effects() == ["confirmed 1", "confirmed 0"]
    inline.replay("new")
    assert (len(sent), inline.site.count(tables.runs)) == (2, 2)


def test_a_channels_keys_follow_it_through_renames_and_are_not_its_namesakes(inline):
    sent = []

    def release(**aliases):
        bus = inline.redeploy()
        for name in aliases:
            bus.add_channel(name, lambda notification, name=name: sent.append(name), aliases=aliases[name])
        for name in aliases:  # before any worker has recorded this release
            bus.notify(**WELCOME, channel=name, once=True)
            bus.notify(**WELCOME, channel=name, idempotency_key="k")
        channel = next(iter(aliases))
        bus.subscriber("order.placed", name="confirm")(lambda event, ctx: ctx.notify(**WELCOME, channel=channel))
        inline.deploy()
        bus.emit("order.placed", idempotency_key="only")
        inline.drain()
        inline.replay("confirm")

    release(email=[])
    release(mail=["email"])
    release(email=[])
    release(mail=["email"])
    release(mail=[])
    assert sent == ["email"] * 3
    for _ in range(2):
        release(mail=[], email=[])
    assert sent == ["email"] * 5


def test_the_keys_of_two_channels_hold_when_one_takes_the_other_over(inline):
    sent = []
    for name, aliases, resources in (("email", [], [1]), ("mail", [], [2]), ("mail", ["email"], [1, 2])):
        bus = inline.redeploy()
        bus.add_channel(name, sent.append, aliases=aliases)
        inline.deploy()
        for resource in resources:
            bus.notify(**WELCOME | {"resource_id": resource}, channel=name, once=True)
        inline.drain()
    assert len(sent) == 2


def workflows(inline, key=None, **aliases):
    bus = inline.redeploy()
    declare = lambda name: lambda run, order_id: run.step(record, f"{name} {order_id}")  # noqa: E731
    return [bus.workflow(name=name, aliases=aliases[name], once=True, key=key)(declare(name)) for name in aliases]


@pytest.mark.parametrize("key", [None, "order_id"])
def test_a_workflows_keys_follow_it_through_a_late_alias_and_are_not_its_namesakes(inline, key):
    for aliases, orders in (({"pay": []}, [1, 2]), ({"charge": []}, [2, 3]), ({"charge": ["pay"]}, [1, 2, 3])):
        (flow,) = workflows(inline, key, **aliases)
        inline.deploy()
        for order in orders:
            inline.bus.start(flow, order)
        inline.drain()
    for flow in workflows(inline, key, pay=[], charge=[]):  # before any worker has recorded this release
        inline.bus.start(flow, 3)
    inline.drain()
    assert inline.site.effects() == ["pay 1", "pay 2", "charge 2", "charge 3", "pay 3"]


def test_a_replay_starts_nothing_after_its_subscriber_and_workflow_are_renamed(inline):
    def release(suffix, aliases):
        bus = inline.redeploy()
        pay = bus.workflow(name=f"pay{suffix}", aliases=aliases and ["pay"])(lambda run: run.step(record, "paid"))
        bus.subscriber("order.placed", name=f"collect{suffix}", aliases=aliases)(lambda event, ctx: ctx.start(pay))
        inline.deploy()

    release("", [])
    inline.bus.emit("order.placed")
    inline.drain()
    release("_now", ["collect"])
    inline.replay("collect_now")
    assert inline.site.effects() == ["paid"]


def test_a_late_alias_keeps_the_provider_keys_and_the_chains_of_both_names(inline):
    sent, keys, varying = [], {}, count()

    def release(name, **options):
        bus = inline.redeploy()
        bus.add_channel("email", sent.append)
        pay = bus.workflow(name="pay")(lambda run: None)
        bus.subscriber("cart.closed", name="order")(lambda event, ctx: ctx.emit("order.placed"))

        @bus.subscriber("order.placed", name=name, **options)
        def invoice(event, ctx):
            keys.setdefault(event.id, set()).add(ctx.idempotency_key)
            ctx.emit("invoice.issued", {"number": next(varying)})

        @bus.subscriber("invoice.issued")
        def collect(event, ctx):
            ctx.notify(**WELCOME, channel="email")
            ctx.start(pay)

        inline.deploy()

    for name in ("old", "new"):
        release(name)
        inline.bus.emit("cart.closed")
        inline.drain()
    release("new", aliases=["old"])
    for subscriber in ("new", "order"):
        inline.replay(subscriber)
    assert [len(each) for each in keys.values()] == [1] * 4
    assert (len(sent), inline.site.count(tables.runs)) == (2, 2)
