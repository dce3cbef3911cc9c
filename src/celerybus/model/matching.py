"""Pairs what a replay emits, sends or starts with what the earlier passes did, in whatever order it comes."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

# What an item can be known by, the most telling first: such as all its text, and then only the ids in it.
Likenesses = Sequence[Hashable]

_MOST_AT_ONCE = 500


class Match(NamedTuple):
    item: Any
    turn: int  # among the items of its kind
    is_repeat: bool
    is_exact: bool


class Matcher:
    """For one kind of item. What is like no earlier one takes the first turn that is left over.

    Items come one at a time, so a turn that was given on a guess is taken back when a better match for it comes.
    """

    def __init__(self, look_up: Callable[[range], Mapping[int, Iterable[Likenesses]]]) -> None:
        """`look_up` finds what the earlier passes did in these turns."""
        self._turns: defaultdict[tuple[int, Hashable], deque[int]] = defaultdict(deque)
        self._earlier = 0
        while True:
            wanted = range(self._earlier, self._earlier + min(self._earlier + 1, _MOST_AT_ONCE))
            found = look_up(wanted)
            while self._earlier in found:
                for known_by in {each for likenesses in found[self._earlier] for each in _ranked(likenesses)}:
                    self._turns[known_by].append(self._earlier)
                self._earlier += 1
            if self._earlier < wanted.stop:
                break
        self._next_new = self._earlier
        self._ranks: dict[int, int] = {}  # of the match that holds each earlier turn
        self._guesses: dict[int, tuple[Any, Likenesses]] = {}  # the only items that are kept, since they may be large

    @property
    def is_first_pass(self) -> bool:
        return not self._earlier

    def add(self, item: Any, likenesses: Callable[[], Likenesses]) -> list[Match]:
        """The item's match, and then a new one for each item that has had to give way."""
        matches = []
        waiting: tuple[Any, Likenesses] | None = (item, () if self.is_first_pass else likenesses())
        while waiting:
            placed = waiting
            rank, turn = self._best(placed[1])
            waiting, is_repeat = self._guesses.pop(turn, None), turn < self._earlier
            if is_repeat:
                self._ranks[turn] = rank
            if is_repeat and rank:
                self._guesses[turn] = placed
            matches.append(Match(placed[0], turn, is_repeat, rank == 0))
        return matches

    def _best(self, likenesses: Likenesses) -> tuple[int, int]:
        for rank, likeness in _ranked(likenesses):
            turns = self._turns[rank, likeness]
            while turns:
                turn = turns.popleft()
                if self._ranks.get(turn, rank + 1) > rank:
                    return rank, turn
        self._next_new += 1
        return len(likenesses) + 1, self._next_new - 1


def _ranked(likenesses: Likenesses) -> Iterable[tuple[int, Hashable]]:
    return enumerate([*likenesses, None])  # in the last resort all are alike
