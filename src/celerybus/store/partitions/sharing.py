"""How the deliveries of one claim are shared among the partitions whose turns have come."""

from collections.abc import Sequence


def shares(wanted: Sequence[int], size: int, least: int) -> list[int]:
    """What each gets, in their order: `least` while the size lasts, and then equal parts of what is left."""
    if sum(wanted) <= size and min(wanted, default=0) >= 0:
        return list(wanted)
    given, each = [0] * len(wanted), least
    wanting = [index for index, number in enumerate(wanted) if number > 0]
    while size and wanting:
        for index in wanting:
            more = min(each, wanted[index] - given[index], size)
            given[index] += more
            size -= more
        wanting = [index for index in wanting if given[index] < wanted[index]]
        each = max(1, size // max(len(wanting), 1))
    return given
