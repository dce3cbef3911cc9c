"""The command line and the report of the measurements that compare celerybus with itself."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from benchmarks import report
from benchmarks.lab import CLOUD, LOOPBACK, Lab
from benchmarks.measures import Measure
from benchmarks.session import Results, Session, add_selection, figure, parser_for, run
from benchmarks.targets import is_cost

Measures = Iterator[tuple[str, Measure]]


@dataclass(frozen=True)
class Against:
    """A measure's baseline, as "case/name", and the worst ratio allowed (with none, the worst value)."""

    baseline: str | None
    factor: float | None = None


@dataclass(frozen=True)
class Case:
    run: Callable[[Lab], Measures]
    targets: Mapping[str, Against]


def _rows(cases: Mapping[str, Case], results: Results) -> Iterator[list[str]]:
    found = {f"{case}/{name}": each for case, row in results["measures"].items() for name, each in row.items()}
    for path, measure in found.items():
        case, _, name = path.partition("/")
        cells = ["", "", "", ""]
        against = cases[case].targets.get(name)
        if against and (against.baseline is None or against.baseline in found):
            base = found[against.baseline]["value"] if against.baseline else 1
            ratio = measure["value"] / base if base else math.inf
            cells = [
                against.baseline or "",
                *report.verdict(ratio, against.factor, is_cost(measure["unit"])),
            ]
        yield [path, f"{figure(measure['value'])} {measure['unit']}", *cells]


def main(module: str, description: str | None, cases: Mapping[str, Case]) -> None:
    parser = parser_for(module, description)
    add_selection(parser, "cases", cases)
    arguments = parser.parse_args()
    targets = [against for name in arguments.cases for against in cases[name].targets.values()]
    wanted = {*arguments.cases, *(each.baseline.partition("/")[0] for each in targets if each.baseline)}

    def measure(session: Session) -> None:
        for case in filter(wanted.__contains__, cases):
            with session.attempt(case):
                for name, result in cases[case].run(session.lab(CLOUD if arguments.cloud else LOOPBACK)):
                    session.note(case, name, result)

    def render(results: Results) -> str:
        header = ["Case", "Measured", "Against", "Ratio", "Target", "Met"]
        return f"{report.table(header, list(_rows(cases, results)))}\n{report.conditions(results)}"

    run(arguments, measure, render)
