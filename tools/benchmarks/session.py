"""What the three commands share: flags, servers, progress, and the JSON file."""

import argparse
import json
import shlex
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from benchmarks import hardware
from benchmarks.lab import Lab, Place, Sizes, open_lab
from benchmarks.measures import Measure
from benchmarks.rig import ROOT
from benchmarks.tally import WorkNotDone
from harness import MissingProgram

Results = dict[str, Any]


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("-r", "--repeats", type=_positive(int), default=1, help="report the median of this many")
    parser.add_argument("--scale", type=_positive(float), default=1, help="multiplies every duration and size")
    parser.add_argument("--json", type=Path, default=ROOT / "build" / f"{module}.json", help="where to write")
    parser.add_argument("--cloud", action="store_true", help="measure with a 0.5 ms round trip and a 1 ms fsync")
    return parser


def add_sizes(parser: argparse.ArgumentParser) -> None:
    for size in fields(Sizes):
        default = getattr(Sizes(), size.name)
        flag, meaning = f"--{size.name.replace('_', '-')}", f"{size.metadata['help']} (default: {default:g})"
        parser.add_argument(flag, type=_positive(type(default)), default=default, help=meaning)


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
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"


class Session:
    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self._stack, self._began = stack, time.monotonic()
        self._labs: dict[Place, Lab] = {}
        self._sizes = Sizes(**{name: getattr(arguments, name, size) for name, size in asdict(Sizes()).items()})
        self.results: Results = {
            "flags": shlex.join(sys.argv[1:]),
            "date": time.strftime("%Y-%m-%d"),
            "scale": arguments.scale,
            "repeats": arguments.repeats,
            "sizes": asdict(self._sizes),
            "places": {},
            "measures": {},
            "failures": {},
        }

    def lab(self, place: Place) -> Lab:
        if place not in self._labs:
            opening = open_lab(place, self.results["scale"], self.results["repeats"], self._sizes)
            lab = self._labs[place] = self._stack.enter_context(opening)
            self.results["hardware"] = hardware.describe(lab)
            self.results["places"][place] = hardware.distances(lab)
        return self._labs[place]

    def note(self, group: str, name: str, measure: Measure, *, latest_only: bool = False) -> None:
        """Keep a measure, and print it or its latest round."""
        self.results["measures"].setdefault(group, {})[name] = asdict(measure)
        latest = measure.rounds[-1] if latest_only else measure
        details = ", ".join(f"{key} {figure(value)}" for key, value in latest.details.items())
        print(f"{group:<22} {name:<18} {figure(latest.value):>9} {latest.unit:<9} {details}", flush=True)

    def save(self, path: Path) -> None:
        if self.results["measures"] or self.results["failures"]:
            self.results["seconds"] = round(time.monotonic() - self._began)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self.results, indent=2) + "\n")

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A void measurement gives no figure and fails the command, but lets the others run."""
        try:
            yield
        except (WorkNotDone, RuntimeError, OSError) as error:
            self.results["failures"][name] = str(error).partition("\n")[0]
            print(f"{name} FAILED: {error}", file=sys.stderr, flush=True)


def run(arguments: argparse.Namespace, measure: Callable[[Session], None], report: Callable[[Results], str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that no server is left.
    try:
        with ExitStack() as stack:
            session = Session(arguments, stack)
            stack.callback(session.save, arguments.json)  # Also what an interrupted run has measured.
            measure(session)
    except MissingProgram as error:
        sys.exit(f"The benchmarks cannot run: {error}")
    print(f"\n{report(session.results)}\nWritten to {arguments.json}, after {session.results['seconds']} s")
    if session.results["failures"]:
        sys.exit(f"Failed: {', '.join(session.results['failures'])}")
