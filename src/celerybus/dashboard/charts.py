"""The geometry of a chart. `chart.html` draws it as SVG, in a box that stretches to its card."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

WIDTH, HEIGHT = 600, 100
_BAR = 0.72  # of its slot's width
_THINNEST = 1.5  # one failure among a million must still show

Series = Mapping[str, Sequence[float | None]]  # a value for each slot; None where nothing was measured
Format = Callable[[float], str]


@dataclass(frozen=True, slots=True)
class Chart:
    kind: str  # bars or line
    paths: dict[str, str]
    y_labels: list[str]  # from the top
    tips: list[str]  # for each slot


def bars(series: Series, slots: Sequence[str], show: Format) -> Chart:
    """Stacked, with the first series at the bottom."""
    top = ceiling(max(2.0, *(sum(values[slot] or 0 for values in series.values()) for slot in range(len(slots)))))
    step = WIDTH / len(slots)
    floors = [float(HEIGHT)] * len(slots)
    paths = dict.fromkeys(series, "")
    for name, values in series.items():
        for slot, value in enumerate(values):
            if value:
                height, width = max(_THINNEST, value / top * HEIGHT), step * _BAR
                left = slot * step + (step - width) / 2
                paths[name] += f"M{left:.1f} {floors[slot]:.1f}v{-height:.1f}h{width:.1f}v{height:.1f}z"
                floors[slot] -= height
    return Chart("bars", paths, [show(top), show(top / 2), "0"], _tips(series, slots, show))


def lines(series: Series, slots: Sequence[str], show: Format) -> Chart:
    """A line breaks where nothing was measured, and a lone value is a dot."""
    top = ceiling(max((value or 0 for values in series.values() for value in values), default=0) or 1)
    step = WIDTH / len(slots)
    paths = dict.fromkeys(series, "")
    for name, values in series.items():
        for measured, stretch in groupby(enumerate(values), lambda point: point[1] is not None):
            if measured:
                points = [
                    f"{(slot + 0.5) * step:.1f} {(1 - (value or 0) / top) * HEIGHT:.1f}" for slot, value in stretch
                ]
                paths[name] += "M" + "L".join(points) + "h0.1"
    return Chart("line", paths, [show(top), show(top / 2), "0"], _tips(series, slots, show))


def ceiling(value: float) -> float:
    """The next round number, whose half is round too."""
    magnitude: float = 10.0 ** math.floor(math.log10(value))
    return next(factor * magnitude for factor in (1, 2, 4, 6, 8, 10, 20) if factor * magnitude >= value)


def _tips(series: Series, slots: Sequence[str], show: Format) -> list[str]:
    return [
        "\n".join([label, *(f"{name}: {show(value)}" for name, values in series.items() if (value := values[slot]))])
        for slot, label in enumerate(slots)
    ]
