"""Trees of branches and waits, under random failures and cancels, and under a kill at every commit.

Each run finishes, or is wholly undone in the right order, with each effect once.
"""

import random
from collections import defaultdict
from itertools import count

import pytest
from sqlalchemy import select

from celerybus import PermanentError, RetryLater
from celerybus.engine.attempt import GiveWay
from celerybus.store import tables
from celerybus.transactions.session_transaction import OnSession
from tests.support.scenario import write
from tests.workflows.inline import crash

RUNS = 30


def random_plan(chance, path="", depth=0):
    """A list of [verb, name, *more]. Names are unique, and those of a branch's parts begin with its own."""
    plan = []
    for place in range(chance.randint(1, 3)):
        verb, name = chance.choice(["step", "step", "wait", "map", *["spawn", "join"] * (depth < 2)]), f"{path}{place}"
        if verb == "map":
            plan.append([verb, name, chance.randint(0, 4), chance.choice([None, 1, 2])])
        elif verb in ("spawn", "join"):
            plan.append([verb, name, random_plan(chance, f"{name}.", depth + 1)])
        else:
            plan.append([verb, name])
    return plan


def parts(plan):
    for verb, name, *more in plan:
        if verb == "map":
            yield from (("step", f"{name}.{index}") for index in range(more[0]))
        else:
            yield from parts(more[0]) if more else [(verb, name)]


class Family:
    """Declares the workflows that carry out a plan. `trouble(seed, what, ctx)` is called in each step."""

    def __init__(self, inline, trouble):
        self.inline, self.plans, self.ids, self.keys = inline, {}, {}, defaultdict(set)
        bus = inline.bus

        def act(ctx, which):
            seed, what = which
            self.keys[seed, what].add(ctx.idempotency_key)
            write(ctx, f"{seed} {what}")
            trouble(seed, what, ctx)
            return which

        def undo(ctx, which):
            act(ctx, (which[0], f"undo {which[1]}"))

        def carry_out(run, seed, plan):
            run.emit("part.succeeded", {"seed": seed})
            for verb, name, *more in plan:
                if verb == "step":
                    assert run.step(act, (seed, name), compensate=undo) == (seed, name)
                elif verb == "wait":
                    assert run.wait_for("answer.came", match={"id": f"{seed} {name}"}).data["id"] == f"{seed} {name}"
                elif verb == "map":
                    items = [(seed, f"{name}.{index}") for index in range(more[0])]
                    assert run.map(act, items, concurrency=more[1], compensate=undo) == items
                else:
                    spawned = run.spawn(branch, seed, more[0])
                    assert verb == "spawn" or spawned.result() == seed
            return seed

        branch = bus.workflow(name="branch", max_retries=2)(lambda run, seed, plan: carry_out(run, seed, plan))

        @bus.workflow(key="seed", cancel_on={"root.withdrawn": "id"}, max_retries=2)
        def root(run, seed, plan):
            run.step(act, (seed, "first"), compensate=undo)
            return carry_out(run, seed, plan)

        self.root = root

    def start(self, seed, plan):
        self.plans[seed], self.ids[seed] = plan, self.inline.bus.start(self.root, seed, plan)

    def answers(self, seed):
        return [("answer.came", {"id": f"{seed} {name}"}) for verb, name in parts(self.plans[seed]) if verb == "wait"]

    def settle(self):
        self.inline.drain()
        while any(each.state == "failed" for each in self.inline.site.deliveries()):
            self.inline.retry_failed()
            self.inline.drain()

    def audit(self):
        """Returns each run's status."""
        site, effects = self.inline.site, defaultdict(list)
        for seed, _, what in (effect.partition(" ") for effect in site.effects()):
            effects[int(seed)].append(what)
        runs = site.rows(select(tables.runs))
        emitted = [row.payload for row in site.rows(select(tables.events)) if row.name == "part.succeeded"]
        assert (site.deliveries(), site.count(tables.waits)) == ([], 0)
        assert all(len(keys) == 1 for keys in self.keys.values())
        assert len({key for (key,) in self.keys.values()}) == len(self.keys)
        statuses = {}
        for seed, plan in self.plans.items():
            [run] = [row for row in runs if row.id == self.ids[seed]]
            family, found = [row for row in runs if run.seq in (row.seq, row.root_seq)], effects[seed]
            statuses[seed], done = run.status, [what for what in found if not what.startswith("undo ")]
            assert {row.status for row in family} == {run.status}
            assert max(row.finished_at for row in family) == run.finished_at
            if run.status == "succeeded":
                assert sorted(found) == sorted(["first", *(name for verb, name in parts(plan) if verb == "step")])
                assert emitted.count(f'{{"seed":{seed}}}') == sum(row.step_name is None for row in family)
                continue
            assert (run.status, "AssertionError" in run.error) == ("compensated", False)
            assert (len(set(done)), f'{{"seed":{seed}}}' in emitted) == (len(done), False)
            assert sorted(found) == sorted(done + [f"undo {what}" for what in done])
            assert found[-1:] == ["undo first"] * bool(done)
            _assert_undone_in_reverse(plan, found)
        return statuses


def _assert_undone_in_reverse(plan, found):
    """A run's own step is undone only after all that came later in that run."""
    for place, (verb, name, *more) in enumerate(plan):
        if verb == "step" and name in found:
            later = [f"undo {each}" for _, each in parts(plan[place + 1 :]) if each in found]
            assert all(found.index(each) < found.index(f"undo {name}") for each in later)
        elif verb in ("spawn", "join"):
            _assert_undone_in_reverse(more[0], found)


@pytest.mark.slow
def test_every_family_finishes_or_is_wholly_undone(inline):
    chances = [random.Random(seed) for seed in range(RUNS)]

    def trouble(seed, what, ctx):
        chance = chances[seed]
        if chance.random() < 0.02:
            ctx.cancel(family.ids[seed])
        if chance.random() < 0.06:
            crash()
        errors = [OSError(), TimeoutError(), RetryLater(1), PermanentError(), None]
        if error := chance.choices(errors, [6, 8, 3, 3, 80])[0]:
            raise error

    family, chance = Family(inline, trouble), random.Random(0)
    for seed in range(RUNS):
        family.start(seed, random_plan(chances[seed]))
    events = [each for seed in range(RUNS) for each in family.answers(seed)]
    events += [("root.withdrawn", {"id": seed}) for seed in range(0, RUNS, 7)]
    chance.shuffle(events)
    for third in range(3):
        inline.bus.emit_many(events[third::3])
        inline.advance(0.5)
        inline.bus.cancel(family.ids[chance.randrange(RUNS)])
    family.settle()
    assert 5 < list(family.audit().values()).count("succeeded") < RUNS - 5


EVERYTHING = [["spawn", "0", [["step", "0.0"], ["wait", "0.1"]]], ["map", "1", 2, 1], ["wait", "2"], ["step", "3"]]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("fate", ["succeeds", "fails in a branch", "is cancelled"])
def test_a_kill_before_or_after_any_commit_changes_nothing(inline, monkeypatch, fate):
    def trouble(seed, what, ctx):
        if (fate, what) == ("fails in a branch", "1.1"):
            raise PermanentError

    family, commit, moments = Family(inline, trouble), OnSession.commit, count()

    def commit_or_die(transaction, mark):
        if next(moments) == seed:
            raise GiveWay  # which records nothing, and frees the claim as a rescue would
        result = commit(transaction, mark)
        if next(moments) == seed:
            raise GiveWay
        return result

    monkeypatch.setattr(OnSession, "commit", commit_or_die)
    for seed in count():
        moments = count()
        family.start(seed, EVERYTHING)
        inline.drain()
        inline.bus.emit_many([("root.withdrawn", {"id": seed})] if fate == "is cancelled" else family.answers(seed))
        inline.drain()
        if next(moments) <= seed:
            break
    assert seed > 40
    assert set(family.audit().values()) == {"succeeded" if fate == "succeeds" else "compensated"}
