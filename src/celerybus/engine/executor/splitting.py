"""Finds the events that make a batch fail, and tells them from a failure that every event would meet."""

import random
from typing import NamedTuple

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt

Batch = list[Attempt]

# A single bad event never fails more calls in a row than this, since halves are tried level by level.
_EXPLAINED_BY_ONE = 2
_SAMPLES = 3
_SAMPLES_BEFORE_FAILING = 16  # when a good event that shared the others' fate would not be tried again

_random = random.Random()  # an application may seed the shared generator


class Split(NamedTuple):
    ended: Batch  # these have their verdicts
    to_try: list[Batch]  # in this order, at no cost in attempts


class BatchSearch:
    """Counts the calls that have failed since the last one that did not."""

    def __init__(self) -> None:
        self._failed = self._failed_alone = 0
        self.blames_all = False  # so the next batch that fails need not be split

    def reset(self) -> None:
        self._failed = self._failed_alone = 0
        self.blames_all = False

    @property
    def is_under_way(self) -> bool:
        return self._failed > 0

    @property
    def wants_a_sample(self) -> bool:
        """Whether to try one event alone: if the provider is down, halving takes two calls for each event."""
        return self._failed > _EXPLAINED_BY_ONE

    def after_failure(self, failed: Attempt, untried: list[Batch]) -> Split:
        """`failed` is the first of the batch that has just failed, and has its verdict."""
        batch = failed.batch or [failed]
        if verdicts.may_pass(failed):
            self._failed += 1
            self._failed_alone += len(batch) == 1
        else:
            self.reset()  # the handler has said that it is an event's own fault
        ended = batch if len(batch) == 1 else []
        to_try = untried if ended else [*untried, *_halves([failed.again(), *batch[1:]])]
        rest = [each for part in to_try for each in part]

        is_last = any(each.retry.delay_after(each.failures + 1) is None for each in rest or batch)
        self.blames_all = self._failed_alone >= (_SAMPLES_BEFORE_FAILING if is_last else _SAMPLES)
        if not self.blames_all:
            return Split(ended, _with_a_sample_first(to_try) if rest and self.wants_a_sample else to_try)
        if rest:
            verdicts.judge_alike(rest, failed)
            self.reset()
        return Split([*ended, *rest], [])


def _halves(batch: Batch) -> list[Batch]:
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def _with_a_sample_first(batches: list[Batch]) -> list[Batch]:
    """At random, so that a retry does not meet the same few bad events."""
    (chosen,) = _random.choices(batches, [len(batch) for batch in batches])
    sample = chosen.pop(_random.randrange(len(chosen)))
    return [[sample], *filter(None, batches)]
