"""Results as Markdown, aligned so that it also reads in a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.session import Results, figure
from benchmarks.systems import SYSTEMS
from benchmarks.targets import Outcome, is_cost, outcomes, value_of
from benchmarks.workloads import WORKLOADS


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows)
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def verdict(ratio: float, factor: float | None, lower_is_better: bool) -> list[str]:
    """The cells for a ratio, its target, and whether that is met."""
    if factor is None:
        return [f"{ratio:.2f}", "", ""]
    met = ratio <= factor if lower_is_better else ratio >= factor
    return [f"{ratio:.2f}", f"at {'most' if lower_is_better else 'least'} {factor:,g}", "yes" if met else "**no**"]


def title(results: Results, workload: str) -> str:
    return WORKLOADS[workload].title.format(**results["sizes"])


def conditions(results: Results) -> str:
    repeats = results["repeats"]
    sentences = [
        "{cores} cores ({architecture}), {memory_gb} GB, {system}; "
        "Python {python}, PostgreSQL {postgresql}, Redis {redis}.".format(**results["hardware"]),
        (f"Medians of {repeats} rounds" if repeats > 1 else "Single runs")
        + f" at scale {results['scale']:g}, on {results['date']}.",
        *(
            "{place}: a round trip took {postgresql_round_trip_us:,} µs to PostgreSQL and {redis_round_trip_us:,} µs "
            "to Redis, and an fsync {fsync_us:,} µs.".format(place=place.title(), **measured)
            for place, measured in results["places"].items()
        ),
    ]
    return "\n".join(sentences) + "\n"


def versions(results: Results) -> str:
    """A variant, such as "dramatiq-one-job", has the version of its system."""
    found = {SYSTEMS[name.partition("-")[0]].label: version for name, version in results["versions"].items()}
    return ", ".join(f"{label} {version}" for label, version in found.items()) + ".\n"


def work(results: Results, outcome: Outcome) -> str:
    target = outcome.target
    variant = SYSTEMS[target.ours].label.removeprefix("celerybus")
    percentile = f", {target.detail or 'p50'}" if outcome.unit == "ms" else ""
    return f"{title(results, target.workload)}{variant}{percentile}"


def _target_row(results: Results, outcome: Outcome) -> list[str]:
    ratio, *aim = verdict(outcome.ratio, outcome.target.factor, is_cost(outcome.unit))
    against = [f"{SYSTEMS[outcome.peer].label}: {figure(outcome.theirs)}", ratio] if outcome.peer else ["", ""]
    return [work(results, outcome), f"{figure(outcome.ours)} {outcome.unit}", *against, *aim]


def targets(results: Results, place: str) -> str:
    rows = (_target_row(results, each) for each in outcomes(results) if each.target.place == place)
    return table([f"Work, {place}", "celerybus", "Against", "Ratio", "Target", "Met"], rows)


def _rounds(measure: dict[str, Any], detail: str | None = None) -> str:
    return " / ".join(figure(value_of(each, detail)) for each in measure["rounds"])


def _every_round(results: Results) -> Iterator[list[str]]:
    for key, row in results["measures"].items():
        place, _, workload = key.partition("/")
        heading = [f"{title(results, workload)}, {next(iter(row.values()))['unit']}", place]
        for name, measure in row.items():
            p99 = f" (p99: {_rounds(measure, 'p99')})" if "p99" in measure["details"] else ""
            yield [*heading, SYSTEMS[name].label, figure(measure["value"]), _rounds(measure) + p99]
            heading = ["", ""]


def every_round(results: Results) -> str:
    return table(["Work", "Where", "System", "Median", "Rounds"], _every_round(results))


def comparison(results: Results) -> str:
    parts = [every_round(results), *(targets(results, place) for place in results["places"])]
    return "\n".join([*filter(None, parts), conditions(results) + versions(results)])
