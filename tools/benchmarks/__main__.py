"""Run celerybus beside its peers, on private servers, with two worker processes each."""

import argparse
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import PackageNotFoundError

from benchmarks import report
from benchmarks.lab import CLOUD, LOOPBACK, Place
from benchmarks.measures import Measure, median
from benchmarks.session import Session, add_selection, add_sizes, parser_for, run
from benchmarks.systems import SYSTEMS
from benchmarks.targets import is_targeted
from benchmarks.workloads import WORKLOADS
from harness import MissingProgram

Plan = dict[tuple[Place, str], list[str]]
"""The systems that run each workload in each place."""


def _plan(arguments: argparse.Namespace) -> Plan:
    places = [place for place in (CLOUD, LOOPBACK) if getattr(arguments, place)] or [CLOUD, LOOPBACK]
    return {
        (place, workload): [
            system
            for system in WORKLOADS[workload].systems
            if system in arguments.systems and (not arguments.targets or is_targeted(place, workload, system))
        ]
        for place in places
        for workload in arguments.workloads
    }


def _versions(plan: Plan) -> dict[str, str]:
    versions = {}
    for name in SYSTEMS:
        try:
            if any(name in systems for systems in plan.values()):
                versions[name] = SYSTEMS[name].version()
        except MissingProgram as error:
            print(f"Skipping {name}: {error}")
        except PackageNotFoundError:
            raise SystemExit(f"{name} is missing: pip install -r tools/benchmarks/requirements.txt") from None
    if not versions:
        raise SystemExit("None of those systems runs any of those workloads there.")
    return versions


def _take_turns(session: Session, place: Place, workload: str, systems: list[str]) -> None:
    """Round after round, so that a slow spell of the machine does not fall on one system alone."""
    lab, key = session.lab(place), f"{place}/{workload}"
    taken: dict[str, list[Measure]] = {name: [] for name in systems}
    with ExitStack() as stack:
        rounds = {
            name: stack.enter_context(closing(WORKLOADS[workload].rounds(lab, SYSTEMS[name]))) for name in systems
        }
        for finished in range(lab.repeats):
            for name in (name for name in systems if len(taken[name]) == finished):  # A failure ends its rounds.
                with session.attempt(f"{key}/{name}"):
                    taken[name].append(next(rounds[name]))
                    session.note(key, name, median(taken[name]), latest_only=True)


def compare(plan: Plan, session: Session) -> None:
    session.results["versions"] = versions = _versions(plan)
    for (place, workload), systems in plan.items():
        if installed := [name for name in systems if name in versions]:
            _take_turns(session, place, workload, installed)


if __name__ == "__main__":
    parser = parser_for("benchmarks", __doc__)
    parser.add_argument("--loopback", action="store_true", help="measure without them; with neither flag, both ways")
    parser.add_argument("--targets", action="store_true", help="measure only what the targets compare")
    add_selection(parser, "systems", SYSTEMS)
    add_selection(parser, "workloads", WORKLOADS)
    add_sizes(parser)
    arguments = parser.parse_args()
    run(arguments, partial(compare, _plan(arguments)), report.comparison)
