"""`run.spawn` and `run.map`."""

import pytest
from pydantic import BaseModel
from sqlalchemy import select

from celerybus import PermanentError, RunFailed, RunPending, Skip
from celerybus.operations import Selection
from celerybus.store import tables
from tests.support.scenario import write
from tests.workflows.inline import record


class Label(BaseModel):
    seller: str


def do(ctx, what: str) -> str:
    if what.startswith("bad"):
        raise PermanentError(what)
    write(ctx, what)
    return what


def undo(ctx, what):
    write(ctx, f"undo {what}")


def declare_ship(bus, **options):
    @bus.workflow(**options)
    def ship(run, seller: str, pause: float = 0) -> Label:
        run.step(do, f"pack {seller}", compensate=undo)
        run.emit("parcel.shipped", {"id": seller})
        if pause:
            run.sleep(pause)
        run.step(do, seller, compensate=undo)
        return Label(seller=seller)

    return ship


def statuses(inline):
    return [row.status for row in inline.site.rows(select(tables.runs).order_by(tables.runs.c.seq))]


def test_workflows_and_steps_are_branches_and_their_results_are_typed_and_in_order(inline):
    bus, ship = inline.bus, declare_ship(inline.bus)

    async def price(ctx, label: Label) -> tuple[str, int]:
        return label.seller, len(label.seller)

    @bus.workflow
    def order(run, sellers: list[str]) -> list[object]:
        slow, closure = run.spawn(ship, "slow", pause=60), object()
        same = run.spawn(lambda ctx, given: given is closure, closure)
        labels = run.map(ship, sellers)
        assert inline.emitted() == []
        return [run.map(price, labels), run.map(do, []), slow.result() == Label(seller="slow"), same.result()]

    run_id = bus.start(order, ["ccc", "a", "bb"])
    inline.drain()
    assert bus.result(order, run_id) == [[("ccc", 3), ("a", 1), ("bb", 2)], [], True, True]
    assert inline.emitted() == ["parcel.shipped"] * 4
    assert len(inline.site.effects()) == 8


def test_a_run_never_ends_before_a_branch_whose_result_it_does_not_ask_for(inline):
    bus, ship = inline.bus, declare_ship(inline.bus)

    @bus.workflow
    def order(run):
        run.spawn(ship, "a", 60)

    bus.start(order)
    inline.drain(waiting=False)
    assert statuses(inline) == ["running", "running"]
    inline.drain()
    assert statuses(inline) == ["succeeded", "succeeded"]


def test_a_map_keeps_its_concurrency_forwards_and_backwards(inline):
    bus, under_way = inline.bus, []

    def count(ctx, _):
        under_way.append(len(inline.site.deliveries("one")))

    @bus.workflow
    def one(run, item):
        run.step(count, item, compensate=count)
        run.sleep(10 - item)

    @bus.workflow
    def order(run):
        run.map(one, range(10), concurrency=3)
        run.step(do, "bad")

    bus.start(order)
    inline.drain(waiting=False)
    assert statuses(inline) == ["running"] * 4 + ["queued"] * 7
    inline.drain()
    assert (len(under_way), max(under_way)) == (20, 3)
    assert set(statuses(inline)) == {"compensated"}


def test_a_failed_branch_stops_the_rest_and_all_is_undone_before_the_parents_earlier_steps(inline):
    bus, ship, failures = inline.bus, declare_ship(inline.bus), []
    bus.on_failure(failures.append)

    @bus.workflow
    def order(run):
        run.step(do, "charge", compensate=undo)
        run.spawn(ship, "asleep", 600)
        run.spawn(do, "step", compensate=undo).result()
        run.map(ship, ["first", "bad", "never"], concurrency=1)

    run_id = bus.start(order)
    inline.drain(waiting=False)
    effects = inline.site.effects()
    done = ["charge", "pack asleep", "step", "pack first", "first", "pack bad"]
    assert sorted(effects) == sorted(done + [f"undo {each}" for each in done])
    assert effects[-2:] == ["undo step", "undo charge"]
    assert effects.index("undo first") < effects.index("undo pack first")
    assert (set(statuses(inline)), inline.emitted()) == ({"compensated"}, [])
    assert [each.name for each in failures] == ["ship", "order"]
    with pytest.raises(RunFailed, match=r"do failed: PermanentError: bad \(in the branch run_") as raised:
        bus.result(order, run_id)
    assert (repr(raised.value.__cause__), raised.value.cancelled) == ("PermanentError('bad')", False)


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_finished_branches_at_any_depth_are_undone_with_their_parent_however_much_later(inline, how):
    bus, ship = inline.bus, declare_ship(inline.bus)

    @bus.workflow
    def region(run, name):
        run.map(ship, [name])

    @bus.workflow
    def order(run):
        run.step(do, "charge", compensate=undo)
        run.map(region, ["a"])
        run.step(do, "confirm", compensate=undo)
        run.sleep(10**6)
        run.step(do, "bad")

    run_id = bus.start(order)
    inline.drain(waiting=False)
    inline.prune()
    if how == "is cancelled":
        assert bus.cancel(run_id)
    inline.drain()
    done = ["charge", "pack a", "a", "confirm"]
    assert inline.site.effects() == done + [f"undo {each}" for each in reversed(done)]
    assert statuses(inline) == ["compensated"] * 3
    inline.prune()
    assert statuses(inline) == []


@pytest.fixture
def held(inline):
    """A run whose branch's branch is held, beside one that is asleep. The provider then answers again."""
    bus, ship, is_down = inline.bus, declare_ship(inline.bus), [True]

    def pay(ctx, seller) -> str:
        if is_down:
            raise TimeoutError
        return do(ctx, seller)

    @bus.workflow
    def pay_all(run):
        run.map(pay, ["paid"], compensate=undo, max_retries=0)

    @bus.workflow
    def order(run):
        run.step(do, "charge", compensate=undo)
        run.spawn(ship, "a", 600)
        run.spawn(pay_all).result()

    inline.run_id, inline.order = bus.start(order), order
    inline.drain(waiting=False)
    is_down.clear()
    assert statuses(inline) == ["held", "running", "held", "held"]
    inline.branch_id = inline.site.rows(select(tables.runs.c.id).where(tables.runs.c.step_name == "pay"))[0].id
    return inline


@pytest.mark.parametrize("which", ["run_id", "branch_id"])
def test_a_held_branch_holds_its_parents_until_either_is_retried(held, which):
    with pytest.raises(RunPending, match=f"is held, and waits for a person.*{held.branch_id}"):
        held.bus.result(held.order, held.run_id)
    assert held.operations.retry(Selection(ids=[getattr(held, which)])) == 1
    assert statuses(held) == ["running"] * 4
    held.drain()
    assert statuses(held) == ["succeeded"] * 4


def test_code_cannot_cancel_past_a_held_branch(held):
    assert held.bus.cancel(held.run_id)
    held.drain()
    assert statuses(held) == ["held", "compensated", "held", "held"]
    assert "undo charge" not in held.site.effects()
    held.retry_failed()
    held.drain()
    assert held.site.effects()[-3:] == ["paid", "undo paid", "undo charge"]


@pytest.mark.parametrize("which", ["run_id", "branch_id"])
def test_an_operator_can_and_the_run_names_the_step_in_doubt(held, which):
    held.cancel(getattr(held, which))
    held.drain()
    assert statuses(held) == ["compensated"] * 4
    assert held.site.effects()[-1] == "undo charge"
    assert "pay was not undone, and its outcome is unknown" in held.run(held.run_id).error


def test_discarding_a_run_discards_its_branches(held):
    assert held.operations.discard(Selection(ids=[held.run_id])) == 1
    assert (statuses(held), held.site.deliveries()) == (["discarded"] * 4, [])


def test_discarding_a_branch_undoes_the_rest(held):
    assert held.operations.discard(Selection(ids=[held.branch_id])) == 1
    held.drain()
    assert statuses(held) == ["compensated"] * 3 + ["discarded"]


def test_the_branches_of_a_run_that_is_locked_are_stopped_only_with_it(inline):
    if inline.site.is_sqlite:
        pytest.skip("SQLite has one writer")
    bus, ship = inline.bus, declare_ship(inline.bus)
    middle = bus.workflow(name="middle")(lambda run: run.spawn(ship, "a", 600).result() and None)
    run_id = bus.start(bus.workflow(name="top")(lambda run: run.spawn(middle).result()))
    inline.drain(waiting=False)
    with inline.site.engine.begin() as locking:
        locking.execute(select(tables.deliveries).where(tables.deliveries.c.subject == 2).with_for_update())
        bus.cancel(run_id)
    assert statuses(inline) == ["compensating", "running", "running"]
    inline.drain()
    assert statuses(inline) == ["compensated"] * 3


@pytest.mark.parametrize(("pause", "status"), [(8, "succeeded"), (12, "compensated")])
def test_a_branchs_deadline_counts_from_when_it_leaves_the_queue(inline, pause, status):
    ship = declare_ship(inline.bus, deadline=10)
    order = inline.bus.workflow(name="order")(lambda run: run.map(ship, ["a", "b"], concurrency=1, pause=pause) and 1)
    inline.bus.start(order)
    inline.drain()
    assert statuses(inline) == [status] * 3


def test_a_branch_that_skips_skips_the_run(inline):
    def skip(ctx, _):
        raise Skip("sold out")

    @inline.bus.workflow
    def order(run):
        run.step(do, "charge", compensate=undo)
        run.map(skip, [1])

    inline.bus.start(order)
    inline.drain()
    assert (statuses(inline), inline.site.effects()) == (["skipped"] * 2, ["charge", "undo charge"])


def test_branches_that_are_alike_have_their_own_keys_and_notifications(inline):
    bus = inline.bus
    bus.channel("sms")(lambda notification: None)

    def tell(ctx, _) -> str:
        ctx.notify(to="ada", channel="sms", template="shipped")
        return ctx.idempotency_key

    @bus.workflow
    def order(run) -> int:
        return len({*run.map(tell, [1, 1]), *run.map(tell, [1, 1])})

    run_id = bus.start(order)
    inline.drain()
    assert (bus.result(order, run_id), len(bus.notifications())) == (4, 4)


def test_branches_share_events_since_the_roots_start_but_not_those_taken_before_they_began(inline):
    bus = inline.bus

    @bus.workflow
    def approve(run, _) -> int:
        return run.wait_for("a.approved").data["n"]

    @bus.workflow
    def order(run) -> list[int]:
        return [*run.map(approve, [1, 2], concurrency=1), approve(run, 1), *run.map(approve, [1])]

    run_id = bus.start(order)
    bus.emit_many([("a.approved", {"n": n}) for n in (1, 2, 3)])
    inline.drain()
    assert bus.result(order, run_id) == [1, 1, 2, 3]


def test_the_parent_is_replayed_a_few_times_however_large_its_map(inline):
    replays = []

    @inline.bus.workflow
    def order(run):
        replays.append(1)
        run.map(record, range(60), concurrency=4)

    inline.bus.start(order)
    inline.drain()
    assert (len(inline.site.effects()), len(replays)) == (60, 3)


def part(run, item): ...


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda run: run.map(do, "abc"), "takes a list of items, not a str"),
        (lambda run: run.map(do, {"a", "b"}), "Pass sorted"),
        (lambda run: run.map(do, range(10**12)), "at most 100,000 items"),
        (lambda run: run.map(do, ["a"], concurrency=0), "whole number from 1"),
        (lambda run: run.map(part, ["a"]), "needs @bus.workflow"),
        (lambda run: run.spawn(do), "must take (ctx)"),
        (lambda run: run.spawn(lambda ctx: Label(seller="a")).result(), "needs an annotation"),
    ],
)
def test_a_mistaken_fork_fails_the_run_clearly(inline, call, complaint):
    run_id = inline.bus.start(inline.bus.workflow(name="mistaken")(call))
    inline.drain()
    assert inline.run(run_id).status == "failed"
    assert complaint in inline.run(run_id).error


@pytest.mark.parametrize("last", ["good", "bad"])
def test_many_spawns_are_run_and_undone_in_a_few_replays_of_their_parent(inline, last):
    replays = []

    @inline.bus.workflow
    def flow(run):
        replays.append(run.id)
        spawned = [run.spawn(do, str(number), compensate=undo) for number in range(40)]
        results = [each.result() for each in reversed(spawned)]
        return [*results, run.step(do, last)]

    run_id = inline.bus.start(flow)
    inline.drain()
    done = [str(number) for number in range(40)]
    assert sorted(inline.site.effects()) == sorted(done + ([last] if last == "good" else [f"undo {n}" for n in done]))
    assert inline.run(run_id).status == ("succeeded" if last == "good" else "compensated")
    assert len(replays) < 20


def do_all(ctx, items):
    write(ctx, " ".join(items))


def test_each_of_many_spawns_has_its_closure_and_its_arguments_as_they_were_at_the_call(inline):
    @inline.bus.workflow
    def flow(run):
        for _ in range(12):
            run.spawn(do, "first")
        items = []
        for what in "ab":
            items.append(what)
            run.spawn(do_all, items)
            run.spawn(lambda ctx: do(ctx, f"closure {what}"))  # noqa: B023

    inline.bus.start(flow)
    inline.drain()
    assert sorted(inline.site.effects()) == ["a", "a b", "closure a", "closure b", *["first"] * 12]


def test_a_branch_is_undone_before_one_whose_result_came_before_it(inline):
    @inline.bus.workflow
    def slow_to_undo(run):
        run.step(do, "b", compensate=undo)
        run.spawn(do, "c", compensate=undo)

    @inline.bus.workflow
    def flow(run):
        run.spawn(do, "a", compensate=undo).result()
        run.spawn(slow_to_undo).result()
        run.step(do, "bad")

    inline.bus.start(flow)
    inline.drain()
    assert inline.site.effects() == ["a", "b", "c", "undo c", "undo b", "undo a"]
