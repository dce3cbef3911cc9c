"""Run celerybus beside its peers, on private servers, with two worker processes each."""

from functools import partial
from importlib.metadata import PackageNotFoundError

from benchmarks import report
from benchmarks.bare_loop import bare_loop
from benchmarks.measures import median_of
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
            raise SystemExit(f"{name} is missing: pip install -r benchmarks/requirements.txt") from None
    return versions


def compare(systems: list[str], workloads: list[str], session: Session) -> None:
    lab = session.lab
    session.results["versions"] = versions = _versions(systems)
    for name in workloads:
        workload = WORKLOADS[name]
        for system in (system for system in workload.systems if system in systems):
            with session.attempt(f"{name}/{system}"):
                if system == BARE_LOOP:
                    session.note(name, system, median_of(lab.repeats, partial(bare_loop, lab)))
                elif system in versions:
                    session.note(name, system, workload.run(lab, SYSTEMS[system]))


if __name__ == "__main__":
    parser = parser_for("benchmarks", __doc__)
    add_selection(parser, "systems", [*SYSTEMS, BARE_LOOP])
    add_selection(parser, "workloads", WORKLOADS)
    arguments = parser.parse_args()
    run(arguments, partial(compare, arguments.systems, arguments.workloads), report.comparison)
