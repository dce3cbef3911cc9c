"""Compensation, holding for a person, and cancelling."""

import pytest

from celerybus import BusError, PermanentError, Skip
from celerybus.store.sql import clock
from tests.support.scenario import write
from tests.workflows.inline import crash


def do(ctx, name):
    write(ctx, name)
    return name


def undo(ctx, name):
    write(ctx, f"undo {name}")


def fail(ctx, error=None):
    write(ctx, "never kept")
    raise error or PermanentError("declined")


def in_turn(*behaviours):
    """A step or compensation that raises or calls each of these in turn, and then succeeds."""
    left = list(behaviours)

    def act(ctx, *_):
        act.keys.append(ctx.idempotency_key)
        if left:
            behaviour = left.pop(0)
            if isinstance(behaviour, BaseException):
                raise behaviour
            behaviour()
        write(ctx, "acted")

    act.keys = []
    return act


def test_finished_steps_are_undone_in_reverse_and_those_of_a_nested_workflow_too(inline):
    @inline.bus.workflow(key="name")
    def part(run, name):
        run.emit("part.done")
        return run.step(do, name, compensate=undo)

    @inline.bus.workflow
    def whole(run, succeeds):
        run.step(do, part(run, "a") + part(run, "b"), compensate=undo)
        run.step(do, "c")
        if not succeeds:
            run.step(fail, compensate=undo)

    run_id = inline.bus.start(whole, False)
    inline.drain()
    assert inline.site.effects() == ["a", "b", "ab", "c", "undo ab", "undo b", "undo a"]
    assert (inline.run(run_id).status, inline.emitted()) == ("compensated", [])
    assert inline.run(run_id).error == "fail failed: PermanentError: declined"
    assert "in fail" in inline.site.attempts()[-1].traceback

    inline.bus.start(whole, True)
    inline.drain()
    assert inline.emitted() == ["part.done"] * 2


@pytest.mark.parametrize(("error", "status"), [(PermanentError, "compensated"), (Skip, "skipped")])
def test_the_workflow_itself_may_give_up_and_compensations_get_the_stored_result(inline, error, status):
    @inline.bus.workflow
    def flow(run):
        run.step(do, "a", compensate=undo)
        run.step(lambda ctx: ["b"], compensate=undo).clear()
        run.step(do, "c", compensate=lambda ctx, name: fail(ctx, Skip()))
        raise error("not wanted")

    run_id = inline.bus.start(flow)
    inline.drain()
    assert (inline.run(run_id).status, inline.site.effects()) == (status, ["a", "c", "undo ['b']", "undo a"])


def test_a_compensation_that_fails_for_good_is_retried_by_a_person_and_no_forward_step_runs_again(inline):
    refund, ship = in_turn(*[OSError("down")] * 3), in_turn(OSError(), OSError())

    @inline.bus.workflow(max_retries=1, key="order")
    def flow(run, order):
        run.step(do, "a", compensate=undo)
        run.step(do, "b", compensate=refund)
        run.step(do, "c", compensate=undo)
        run.step(ship)

    run_id = inline.bus.start(flow, 1)
    inline.drain()
    assert (inline.run(run_id).status, inline.run(run_id).error) == ("failed", "undoing do failed: OSError: down")
    assert [status for _, status in inline.steps(run_id)] == ["done", "done", "compensated", "failed"]
    assert inline.bus.start(flow, 1) == run_id

    inline.retry_failed()
    inline.drain()
    assert inline.site.effects() == ["a", "b", "c", "undo c", "acted", "undo a"]
    assert (inline.run(run_id).status, len(ship.keys), len(refund.keys)) == ("compensated", 2, 4)
    assert len({*refund.keys, *ship.keys}) == 2


def paying(inline, pay):
    @inline.bus.workflow(max_retries=1)
    def flow(run):
        run.step(do, "a", compensate=undo)
        run.step(pay, compensate=undo, on_unknown="hold")

    run_id = inline.bus.start(flow)
    inline.drain()
    return run_id


@pytest.mark.parametrize(
    "troubles", [[TimeoutError(), OSError()], [crash, OSError(), OSError()]], ids=["timeout", "crash"]
)
def test_a_step_whose_outcome_is_unknown_holds_the_run_until_it_is_retried(inline, troubles):
    pay = in_turn(*troubles)
    run_id = paying(inline, pay)
    assert (inline.run(run_id).status, inline.steps(run_id)) == ("held", [("do", "done"), ("act", "unknown")])
    inline.retry_failed()
    inline.drain()
    assert (inline.run(run_id).status, inline.site.effects(), len(set(pay.keys))) == ("succeeded", ["a", "acted"], 1)


def test_cancelling_a_held_run_undoes_the_earlier_steps_and_says_what_is_unknown(inline):
    run_id = paying(inline, in_turn(TimeoutError(), TimeoutError()))
    inline.cancel(run_id)
    inline.drain()
    assert (inline.run(run_id).status, inline.site.effects()) == ("compensated", ["a", "undo a"])
    assert inline.run(run_id).error == "cancelled; act was not undone, and its outcome is unknown"
    with pytest.raises(BusError):
        inline.cancel(run_id)


@pytest.mark.parametrize("troubles", [[OSError(), OSError()], [TimeoutError(), PermanentError("declined")]])
def test_a_holding_step_that_surely_did_not_act_is_an_ordinary_failure(inline, troubles):
    run_id = paying(inline, in_turn(*troubles))
    assert (inline.run(run_id).status, inline.site.effects()) == ("compensated", ["a", "undo a"])


@pytest.mark.parametrize(
    ("when", "effects"),
    [
        ("before the start", []),
        ("in a step", ["a", "b", "undo b", "undo a"]),
        ("in a step that fails", ["a", "undo a"]),
        ("just before a sleep", ["a", "b", "undo b", "undo a"]),
        ("in a sleep", ["a", "b", "undo b", "undo a"]),
        ("just before the last commit", ["a", "b", "c", "undo c", "undo b", "undo a"]),
    ],
)
def test_a_cancelled_run_is_undone_at_once_and_emits_nothing(inline, when, effects):
    def reach(point):
        if point == when and inline.run(run_id).undo_reason is None:
            inline.cancel(run_id)
            return True
        return False

    def second(ctx):
        reach("in a step")
        if reach("in a step that fails"):
            raise ConnectionError
        return do(ctx, "b")

    @inline.bus.workflow(retry_backoff=3600, retry_backoff_max=3600)
    def flow(run):
        run.emit("order.fulfilled")
        run.step(do, "a", compensate=undo)
        run.step(second, compensate=undo)
        reach("just before a sleep")
        run.sleep(0 if "last" in when else 3600)
        run.step(do, "c", compensate=undo)
        reach("just before the last commit")

    run_id = inline.bus.start(flow)
    reach("before the start")
    inline.drain(waiting=False)
    reach("in a sleep")
    inline.drain()
    assert (inline.run(run_id).status, inline.run(run_id).error) == ("compensated", "cancelled")
    assert (inline.site.effects(), inline.emitted(), clock.offset) == (effects, [], 0)
