"""Random workflows under random failures, crashes and cancels: each finishes or is wholly undone, each effect once."""

import random
from collections import defaultdict

import pytest
from sqlalchemy import select

from celerybus import PermanentError, RetryLater
from celerybus.store import tables
from tests.support.scenario import write
from tests.workflows.inline import crash

RUNS = 60


class Plan:
    def __init__(self, seed, inline):
        self.random, self.inline = random.Random(seed), inline
        self.steps = [
            {
                "max_retries": self.random.randrange(3),
                "on_unknown": self.random.choice(["compensate", "hold"]),
                "is_async": self.random.random() < 0.2,
                "sleeps": self.random.random() < 0.2,
            }
            for _ in range(self.random.randint(1, 5))
        ]
        self.calls, self.keys = [], defaultdict(set)

    def maybe_cancel(self):
        if self.random.random() < 0.02:
            self.inline.cancel(self.run_id)

    def maybe_crash(self):
        if self.random.random() < 0.06:
            crash()

    def enter(self, ctx, what):
        self.calls.append(what)
        self.keys[what].add(ctx.idempotency_key)
        self.maybe_cancel()

    def leave(self):
        self.maybe_crash()
        errors = [OSError(), TimeoutError(), RetryLater(1), PermanentError(), None]
        if error := self.random.choices(errors, [8, 6, 4, 3, 79])[0]:
            raise error


@pytest.mark.slow
def test_every_run_finishes_or_is_wholly_undone(inline):
    plans = [Plan(seed, inline) for seed in range(RUNS)]

    def act(ctx, seed, what):
        plans[seed].enter(ctx, what)
        write(ctx, f"{seed} {what}")
        plans[seed].leave()
        return seed, what

    async def act_async(ctx, seed, what):
        plans[seed].enter(ctx, what)
        await write(ctx, f"{seed} {what}")
        plans[seed].leave()
        return seed, what

    def undo(ctx, result):
        act(ctx, result[0], f"undo {result[1]}")

    @inline.bus.workflow
    def flow(run, seed):
        plan = plans[seed]
        run.emit("run.succeeded", {"seed": seed})
        for place, options in enumerate(map(dict, plan.steps)):
            if options.pop("sleeps"):
                run.sleep(5)
            function = act_async if options.pop("is_async") else act
            assert run.step(function, seed, str(place), compensate=undo, **options) == (seed, str(place))
            plan.maybe_cancel()
            plan.maybe_crash()

    for seed, plan in enumerate(plans):
        plan.run_id = inline.bus.start(flow, seed)
    inline.drain()
    while inline.site.deliveries():
        inline.retry_failed()
        inline.drain()

    effects = defaultdict(list)
    for seed, _, what in (effect.partition(" ") for effect in inline.site.effects()):
        effects[int(seed)].append(what)
    emitted = [row.payload for row in inline.site.rows(select(tables.events))]
    for seed, plan in enumerate(plans):
        run, forward = inline.run(plan.run_id), [str(place) for place in range(len(plan.steps))]
        if run.status == "succeeded":
            assert effects[seed] == forward
        else:
            done = forward[: len(effects[seed]) // 2]
            assert (run.status, "AssertionError" in run.error) == ("compensated", False)
            assert effects[seed] == done + [f"undo {place}" for place in reversed(done)]
        assert emitted.count(f'{{"seed":{seed}}}') == (run.status == "succeeded")
        assert plan.calls == sorted(plan.calls, key=lambda what: what.startswith("undo"))
        assert all(len(keys) == 1 for keys in plan.keys.values())
    assert len({key for plan in plans for (key,) in plan.keys.values()}) == sum(len(plan.keys) for plan in plans)
    assert 10 < len(emitted) < RUNS - 10
