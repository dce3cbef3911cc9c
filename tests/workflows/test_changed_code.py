"""Code that changed under an unfinished run, and other mistakes in a workflow."""

from functools import partial
from types import FunctionType

from celerybus import PermanentError
from tests.support.scenario import write


def reserve(ctx, sku):
    write(ctx, f"reserved {sku}")
    return sku


def release(ctx, sku):
    write(ctx, f"released {sku}")


def pay(ctx, sku):
    write(ctx, f"paid {sku}")


def give_up(run):
    raise PermanentError("a new check")


def changing(inline, **options):
    """A workflow whose code is looked up in the dict that this returns."""
    code = {}

    @inline.bus.workflow(**options)
    def flow(run, case):
        code[case](run)
        run.sleep(60)

    return flow, code


def test_every_kind_of_change_fails_the_run_clearly_and_restoring_the_code_finishes_it(inline):
    namesake = FunctionType(reserve.__code__, {**globals(), "__name__": "tasks.seats"})
    usual = lambda run: run.step(reserve, "a", compensate=release)  # noqa: E731
    changes = {
        "was reserve, and is now pay": (usual, lambda run: run.step(pay, "a")),
        "was reserve, and is now (sleep)": (usual, lambda run: None),
        "now has other arguments": (usual, lambda run: run.step(reserve, "b")),
        "has other arguments": tuple(lambda run, sku=sku: run.step(partial(reserve, sku=sku)) for sku in "ab"),
        "has other arguments (make": tuple(
            lambda run, sku=sku: run.step(lambda ctx, sku=sku: reserve(ctx, sku), sku) for sku in "ab"
        ),
        "is now another reserve": (usual, lambda run: run.step(namesake, "a")),
        "is now another <lambda>": (
            lambda run: run.step(lambda ctx: reserve(ctx, "a")),
            lambda run: run.step(lambda ctx: pay(ctx, "a")),
        ),
        "raises PermanentError before the step reserve": (usual, give_up),
        "raises ZeroDivisionError before the step reserve": (usual, lambda run: 1 / 0),
    }
    flow, code = changing(inline, max_retries=1)
    code |= {case: before for case, (before, _) in changes.items()}
    run_ids = {case: inline.bus.start(flow, case) for case in changes}
    inline.drain(waiting=False)

    code |= {case: after for case, (_, after) in changes.items()}
    inline.drain()
    for case, run_id in run_ids.items():
        assert inline.run(run_id).status == "failed"
        assert "has changed under this unfinished run" in inline.run(run_id).error
        assert case in inline.run(run_id).error

    code |= {case: before for case, (before, _) in changes.items()}
    inline.retry_failed()
    inline.drain()
    assert {inline.run(run_id).status for run_id in run_ids.values()} == {"succeeded"}
    assert inline.site.effects() == ["reserved a"] * len(changes)


def test_a_run_does_not_succeed_without_a_step_that_it_has_taken(inline):
    steps = ["a"]

    @inline.bus.workflow
    def flow(run):
        for sku in steps:
            run.step(reserve, sku)
            run.sleep(60)

    run_id = inline.bus.start(flow)
    inline.drain(waiting=False)
    steps.clear()
    inline.drain()
    assert "no longer reaches the step reserve" in inline.run(run_id).error


def test_a_step_that_keeps_its_name_may_be_renamed_and_moved(inline):
    flow, code = changing(inline)
    code["x"] = lambda run: run.step(reserve, "a")
    run_id = inline.bus.start(flow, "x")
    inline.drain(waiting=False)
    code["x"] = lambda run: run.step(lambda ctx, sku: 1 / 0, "a", name="reserve")
    inline.drain()
    assert inline.run(run_id).status == "succeeded"


def test_a_retrying_step_keeps_its_key_when_a_deploy_puts_another_before_it(inline):
    keys = []

    def capture(ctx):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    def check_fraud(ctx):
        keys.append(ctx.idempotency_key)

    flow, code = changing(inline, retry_backoff=60, retry_backoff_max=60)
    code["x"] = lambda run: run.step(capture)
    inline.bus.start(flow, "x")
    inline.drain(waiting=False)
    code["x"] = lambda run: (run.step(check_fraud), run.step(capture))
    inline.drain()
    assert keys[0] == keys[2] != keys[1]


def test_a_mistake_fails_the_run_for_a_fix_and_undoes_nothing(inline):
    mistakes = {
        "only in a step": lambda run: inline.bus.emit("order.fulfilled"),
        "go by position": lambda run: run.step(pay, sku="a"),
        "must take (ctx)": lambda run: run.step(pay),
        "The compensation of pay": lambda run: run.step(pay, "a", compensate=lambda ctx: None),
        "on_unknown must be": lambda run: run.step(pay, "a", on_unknown="wait"),
        "A sleep": lambda run: run.sleep("soon"),
        "not a valid event name": lambda run: run.emit("no spaces please"),
    }

    @inline.bus.workflow
    def flow(run, case):
        run.step(reserve, "a", compensate=release)
        mistakes[case](run)

    run_ids = {case: inline.bus.start(flow, case) for case in mistakes}
    inline.drain()
    for case, run_id in run_ids.items():
        assert inline.run(run_id).status == "failed"
        assert case in inline.run(run_id).error
    assert (inline.site.effects(), inline.emitted()) == (["reserved a"] * len(mistakes), [])
