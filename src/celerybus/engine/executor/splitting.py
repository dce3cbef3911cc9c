"""Finds the events that make a batch fail, and tells them from a failure that every event would meet."""

import random
from typing import TypeVar

T = TypeVar("T")

# A single bad event never fails more calls in a row than this, since halves are tried level by level.
_EXPLAINED_BY_ONE = 2
_SAMPLES = 3
_SAMPLES_BEFORE_FAILING = 16  # when a good event that shared the others' fate would not be tried again

_random = random.Random()  # an application may seed the shared generator


class Search:
    """Counts the calls that have failed since the last one that did not."""

    def __init__(self) -> None:
        self._failed = self._failed_alone = 0

    def reset(self) -> None:
        self._failed = self._failed_alone = 0

    def note_failure(self, size: int) -> None:
        self._failed += 1
        self._failed_alone += size == 1

    @property
    def wants_a_sample(self) -> bool:
        """Whether to try one event alone: halving would take as many calls as there are events to fail them all."""
        return self._failed > _EXPLAINED_BY_ONE

    def blames_all(self, *, is_last_attempt: bool) -> bool:
        return self._failed_alone >= (_SAMPLES_BEFORE_FAILING if is_last_attempt else _SAMPLES)


def halves(batch: list[T]) -> list[list[T]]:
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def with_a_sample_first(batches: list[list[T]]) -> list[list[T]]:
    """At random, so that a retry does not meet the same few bad events."""
    (chosen,) = _random.choices(batches, [len(batch) for batch in batches])
    sample = chosen.pop(_random.randrange(len(chosen)))
    return [[sample], *filter(None, batches)]
