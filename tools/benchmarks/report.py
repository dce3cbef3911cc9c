"""Results as Markdown, aligned so that it also reads in a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.session import Results, figure
from benchmarks.systems import SYSTEMS
from benchmarks.targets import Outcome, Target, is_cost, outcome, outcomes, value_of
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
        *(f"**{name} failed:** {reason}" for name, reason in results["failures"].items()),
    ]
    return "\n".join(sentences) + "\n"


def versions(results: Results) -> str:
    """A variant, such as "dramatiq-one-job", has the version of its system."""
    found = {SYSTEMS[name.partition("-")[0]].label: version for name, version in results["versions"].items()}
    return ", ".join(f"{label} {version}" for label, version in found.items()) + ".\n"


def work(results: Results, found: Outcome) -> str:
    target = found.target
    variant = SYSTEMS[target.ours].label.removeprefix("celerybus")
    percentile = f", {target.detail or 'p50'}" if found.unit == "ms" else ""
    return f"{title(results, target.workload)}{variant}{percentile}"


def _target_row(results: Results, found: Outcome) -> list[str]:
    ratio, *aim = verdict(found.ratio, found.target.factor, is_cost(found.unit))
    against = [f"{SYSTEMS[found.peer].label}: {figure(found.theirs)}", ratio] if found.peer else ["", ""]
    if found.target.their_workload:
        against[0] += ", a row each"
    return [work(results, found), f"{figure(found.ours)} {found.unit}", *against, *aim]


def targets(results: Results, place: str) -> str:
    rows = (_target_row(results, each) for each in outcomes(results) if each.target.place == place)
    return table([f"Work, {place}", "celerybus", "Against", "Ratio", "Target", "Met"], rows)


def _losses(results: Results) -> Iterator[Outcome]:
    for key, row in results["measures"].items():
        place, _, workload = key.partition("/")
        peers = tuple(name for name in row if not name.startswith("celerybus"))
        for detail in (None, "p99") if "p99" in next(iter(row.values()))["details"] else (None,):
            found = outcome(Target(place, workload, peers, detail=detail), results) if peers else None
            if found and (found.ratio > 1 if is_cost(found.unit) else found.ratio < 1):
                yield found


def losses(results: Results) -> str:
    """Wherever any peer's median is better than ours, whatever the target."""
    rows = []
    for loss in _losses(results):
        name, ours, theirs, ratio, *_ = _target_row(results, loss)
        rows.append([name, loss.target.place, ours, theirs, ratio])
    return table(["Work", "Where", "celerybus", "Best peer", "Ratio"], rows) or "No peer was ahead in this run.\n"


def processor_time(results: Results) -> str:
    rows = []
    for key, row in results["measures"].items():
        place, _, workload = key.partition("/")
        if workload in ("wait", "rows", "workflows", "noop", "batch") and "celerybus" in row:
            times = (row["celerybus"]["details"][f"{side}_cpu_us_a_run"] for side in ("postgres", "worker"))
            rows.append([title(results, workload), place, *map(figure, times)])
    return table(["Work", "Where", "PostgreSQL, µs a run", "Workers, µs a run"], rows)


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
