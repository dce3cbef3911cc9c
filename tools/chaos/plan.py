"""Which faults a run has, and in what order."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from celerybus.store.processes import LEASE
from chaos.options import Options

PAUSE = 2.0  # between two faults, on average

_SHORT = (0.5, 3.0)
_PAST_A_LEASE = (LEASE + 3, LEASE + 5)
_CALM_SHARE = 0.4


def _deck(**actions: str) -> list[tuple[str, str]]:
    return [(victim, action) for victim, words in actions.items() for action in words.split()]


_OF_PROCESSES = _deck(
    worker="kill freeze restart",
    parent="kill freeze",
    child="kill freeze restart",
    beat="kill freeze restart",
    emitter="kill freeze restart",
    application="deploy",
)
_OF_SERVERS = _deck(redis="kill freeze restart flush", postgres="kill freeze restart restore")
_MORE_KILLS = _deck(worker="kill kill", parent="kill", child="kill kill")


@dataclass(frozen=True)
class Fault:
    victim: str
    action: str
    lasts: float
    choice: int  # among several victims of its kind


def plan(options: Options) -> list[Fault]:
    """A long run begins with a calm part, rich in kills, in which nothing holds the servers up."""
    chance, number = random.Random(options.seed), options.faults - 1
    everything = _OF_PROCESSES + ([] if options.embedded else _OF_SERVERS)
    # On SQLite a frozen process may hold the lock, which is as good as an outage.
    calm = [kind for kind in _OF_PROCESSES + _MORE_KILLS if not (options.embedded and kind[1] == "freeze")]
    calm_ones = number if options.spare_servers else max(0, min(int(number * _CALM_SHARE), number - len(everything)))
    return [
        Fault("worker", "freeze", 20 if options.embedded else 60, 0),  # tries the fence; on SQLite no rescue may come
        *islice(_dealt(calm, chance), calm_ones),
        *islice(_dealt(everything, chance), number - calm_ones),
    ]


def _dealt(deck: list[tuple[str, str]], chance: random.Random) -> Iterator[Fault]:
    """Shuffled anew each time that it runs out, so that every kind has its turn."""
    while True:
        for victim, action in chance.sample(deck, len(deck)):
            long = action == "freeze" and chance.random() < (0.25 if victim == "postgres" else 0.5)
            yield Fault(victim, action, chance.uniform(*_PAST_A_LEASE if long else _SHORT), chance.randrange(60))
