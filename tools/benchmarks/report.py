"""Results as Markdown, aligned so that it also reads in a terminal."""

from collections.abc import Iterator, Sequence

from benchmarks.session import Results, figure
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import BARE_LOOP, WORKLOADS

LABELS = {**{name: system.label for name, system in SYSTEMS.items()}, BARE_LOOP: "Bare loop"}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def verdict(ratio: float, factor: float | None, lower_is_better: bool) -> list[str]:
    """The cells for a ratio, its target, and whether that is met."""
    if factor is None:
        return [f"{ratio:.2f}", "", ""]
    met = ratio <= factor if lower_is_better else ratio >= factor
    return [
        f"{ratio:.2f}",
        f"at {'most' if lower_is_better else 'least'} {factor:g}",
        "yes" if met else "**no**",
    ]


def conditions(results: Results) -> str:
    repeats = results["repeats"]
    return (
        "{cores} cores ({architecture}), {memory_gb} GB, {system}, fsync {fsync_us} µs; "
        "Python {python}, PostgreSQL {postgresql}, Redis {redis}. ".format(**results["hardware"])
        + (f"Medians of {repeats}" if repeats > 1 else "Single runs")
        + f" at scale {results['scale']:g}, on {results['date']}.\n"
    )


def comparison(results: Results) -> str:
    measures = results["measures"]
    systems = [name for name in LABELS if any(name in row for row in measures.values())]
    figures = [
        [
            f"{WORKLOADS[workload].title}, {next(iter(row.values()))['unit']}",
            *(figure(row[name]["value"]) if name in row else "" for name in systems),
        ]
        for workload, row in measures.items()
    ]
    parts = [table(["Workload", *(LABELS[name] for name in systems)], figures)]
    if targets := list(_targets(results)):
        parts.append(table(["Workload", "Against", "Ratio", "Target", "Met"], targets))
    versions = ", ".join(f"{LABELS[name]} {version}" for name, version in results["versions"].items())
    return "\n".join([*parts, f"{conditions(results)}{versions}.\n"])


def _targets(results: Results) -> Iterator[list[str]]:
    measures = results["measures"]
    for name, row in measures.items():
        for target in WORKLOADS[name].targets if "celerybus" in row else ():
            theirs = measures.get(target.workload or name, {})
            if not all(peer in theirs for peer in target.peers):
                continue
            value, best = max((theirs[peer]["value"], peer) for peer in target.peers)
            against = LABELS[best] + (" (the best Python peer)" if len(target.peers) > 1 else "")
            against += f", {target.workload}" if target.workload else ""
            ours = row["celerybus"]
            yield [
                WORKLOADS[name].title,
                against,
                *verdict(ours["value"] / value, target.factor, ours["unit"] == "ms"),
            ]
