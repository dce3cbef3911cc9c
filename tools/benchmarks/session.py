"""What the three commands share: flags, servers, progress, and the JSON file."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import hardware
from benchmarks.measures import Measure
from benchmarks.rig import ROOT, Lab
from benchmarks.tally import WorkNotDone
from harness import MissingProgram, Postgres, Redis

Results = dict[str, Any]


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("-r", "--repeats", type=_positive(int), default=1, help="report the median of this many")
    parser.add_argument("--scale", type=_positive(float), default=1, help="multiplies every duration and size")
    parser.add_argument("--json", type=Path, default=ROOT / "build" / f"{module}.json", help="where to write")
    return parser


def add_selection(parser: argparse.ArgumentParser, name: str, choices: Collection[str]) -> None:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not one of {', '.join(choices)}")
        return text.split(",")

    parser.add_argument(
        f"-{name[0]}", f"--{name}", type=parse, default=list(choices), help=f"some of {','.join(choices)}"
    )


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if (value := kind(text)) <= 0:
            raise ValueError(text)
        return value

    return positive_number


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


class Session:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.results: Results = {
            "date": time.strftime("%Y-%m-%d"),
            "hardware": hardware.describe(lab),
            "scale": lab.scale,
            "repeats": lab.repeats,
            "measures": {},
            "failures": {},
        }

    def note(self, group: str, name: str, measure: Measure) -> None:
        self.results["measures"].setdefault(group, {})[name] = asdict(measure)
        details = ", ".join(f"{key} {figure(value)}" for key, value in measure.details.items())
        print(f"{group:<12} {name:<24} {figure(measure.value):>9} {measure.unit:<9} {details}", flush=True)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A void measurement gives no figure and fails the command, but lets the others run."""
        try:
            yield
        except (WorkNotDone, RuntimeError, TimeoutError) as error:
            self.results["failures"][name] = str(error).partition("\n")[0]
            print(f"{name} FAILED: {error}", file=sys.stderr, flush=True)


def run(arguments: argparse.Namespace, measure: Callable[[Session], None], report: Callable[[Results], str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that no server is left.
    try:
        with Redis() as redis, Postgres() as postgres:
            session = Session(Lab(redis, postgres, arguments.scale, arguments.repeats))
            measure(session)
    except MissingProgram as error:
        sys.exit(f"The benchmarks need Redis and PostgreSQL: {error}")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(session.results, indent=2) + "\n")
    print(f"\n{report(session.results)}\nWritten to {arguments.json}")
    if session.results["failures"]:
        sys.exit(f"Failed: {', '.join(session.results['failures'])}")
