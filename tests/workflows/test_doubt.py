"""A run says what it knows of a step whose provider may have acted."""

import asyncio

import pytest
from sqlalchemy import Column, Integer, text
from sqlalchemy.orm import declarative_base

from celerybus import PermanentError, Skip
from tests.workflows.inline import crash


def paying(inline, *errors, **options):
    """The charge ends in each of these ways in turn. Returns the run, its steps, and what was undone."""
    errors, undone = list(errors), []

    def reserve(ctx): ...

    async def charge(ctx):
        async def ask(error):
            error()

        async with asyncio.TaskGroup() as group:
            group.create_task(ask(errors.pop(0)))

    @inline.bus.workflow(max_retries=1)
    def pay(run):
        run.step(reserve, compensate=lambda ctx, result: undone.append("reserve"))
        run.step(charge, **options)

    run_id = inline.bus.start(pay)
    inline.drain()
    assert not errors
    return inline.run(run_id), dict(inline.steps(run_id)), undone


def raising(kind):
    def fail():
        raise kind("from the gateway")

    return fail


def refund(ctx, result):
    raise AssertionError("there is no result to refund")


TIMES_OUT, IS_DOWN, DECLINES = raising(TimeoutError), raising(ConnectionRefusedError), raising(PermanentError)


@pytest.mark.parametrize(
    "errors",
    [(IS_DOWN, TIMES_OUT), (TIMES_OUT, IS_DOWN), (TIMES_OUT, raising(Skip))],
    ids=["last", "earlier", "skipped"],
)
def test_a_step_with_a_compensation_holds_the_run_if_any_attempt_may_have_acted(inline, errors):
    run, steps, undone = paying(inline, *errors, compensate=refund)
    assert (run.status, steps["charge"], undone) == ("held", "unknown", [])
    assert run.error.startswith("charge failed: ")


def test_so_does_one_that_was_cut_short_by_a_crash(inline):
    calls = []

    def charge(ctx):
        calls.append(ctx.attempt)
        crash() if len(calls) == 1 else IS_DOWN()

    @inline.bus.workflow(max_retries=0)
    def pay(run):
        run.step(charge, compensate=refund)

    run_id = inline.bus.start(pay)
    inline.drain()
    assert inline.run(run_id).status == "held"


@pytest.mark.parametrize(
    ("errors", "options"),
    [((TIMES_OUT, IS_DOWN), {"compensate": refund, "on_unknown": "compensate"}), ((IS_DOWN, TIMES_OUT), {})],
    ids=["asked to", "nothing to undo"],
)
def test_a_run_that_is_undone_all_the_same_names_the_doubt(inline, errors, options):
    run, steps, undone = paying(inline, *errors, **options)
    assert (run.status, steps["charge"], undone) == ("compensated", "unknown", ["reserve"])
    assert run.error.endswith("; charge was not undone, and its outcome is unknown")


@pytest.mark.parametrize("errors", [(DECLINES,), (TIMES_OUT, DECLINES), (IS_DOWN, IS_DOWN)], ids=range(3))
def test_a_step_that_is_known_not_to_have_acted_is_only_said_to_have_failed(inline, errors):
    run, steps, undone = paying(inline, *errors, compensate=refund)
    assert (run.status, steps["charge"], undone) == ("compensated", "failed", ["reserve"])
    assert run.error.endswith("Error: from the gateway")


class Payment(declarative_base()):
    __tablename__ = "missing"
    id = Column(Integer, primary_key=True)


def returns_and_cannot_flush(ctx):
    ctx.session.add(Payment(id=1))


def loses_its_connection(ctx):
    ctx.session.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))


@pytest.mark.parametrize("site", ["production"], indirect=True)
@pytest.mark.parametrize("charge", [returns_and_cannot_flush, loses_its_connection])
def test_a_step_that_could_not_commit_may_have_acted(inline, charge):
    @inline.bus.workflow(max_retries=1)
    def pay(run):
        run.step(charge, compensate=refund)

    run_id = inline.bus.start(pay)
    inline.drain()
    assert inline.run(run_id).status == "held"
