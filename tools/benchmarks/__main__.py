"""Run celerybus beside its peers, on private servers, with two worker processes each."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError
from itertools import product

from benchmarks import report
from benchmarks.bare_loop import bare_loop
from benchmarks.measures import Measure, median, undisturbed
from benchmarks.session import Session, add_selection, parser_for, run
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import BARE_LOOP, WORKLOADS
from harness import MissingProgram


def _versions(systems: list[str]) -> dict[str, str]:
    versions = {}
    for name in systems:
        try:
            if name in SYSTEMS:
                versions[name] = SYSTEMS[name].version()
        except MissingProgram as error:
            print(f"Skipping {name}: {error}")
        except PackageNotFoundError:
            raise SystemExit(f"{name} is missing: pip install -r tools/benchmarks/requirements.txt") from None
    return versions


def compare(systems: list[str], workloads: list[str], session: Session) -> None:
    """The systems take turns, round after round, so that a slow spell of the machine does not fall on one alone."""
    lab = replace(session.lab, repeats=1)
    session.results["versions"] = versions = _versions(systems)
    samples: defaultdict[tuple[str, str], list[Measure]] = defaultdict(list)
    for _, name in product(range(session.lab.repeats), workloads):
        workload = WORKLOADS[name]
        for system in workload.systems:
            if system in versions or (system == BARE_LOOP and system in systems):
                with session.attempt(f"{name}/{system}"):
                    measure = (
                        partial(workload.run, lab, SYSTEMS[system]) if system in SYSTEMS else partial(bare_loop, lab)
                    )
                    latest, stolen = undisturbed(measure)
                    samples[name, system].append(latest.noting_stolen(stolen))
                    session.note(name, system, median(samples[name, system]))


if __name__ == "__main__":
    parser = parser_for("benchmarks", __doc__)
    add_selection(parser, "systems", [*SYSTEMS, BARE_LOOP])
    add_selection(parser, "workloads", WORKLOADS)
    arguments = parser.parse_args()
    run(arguments, partial(compare, arguments.systems, arguments.workloads), report.comparison)
