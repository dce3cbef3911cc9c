"""Print the Markdown tables of a saved comparison, and draw its chart."""

import argparse
import json
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.report import comparison
from benchmarks.rig import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.render", description=__doc__)
    parser.add_argument("json", type=Path, nargs="?", default=ROOT / "build" / "benchmarks.json")
    parser.add_argument("--svg", type=Path, help="where to write the chart")
    arguments = parser.parse_args()
    results = json.loads(arguments.json.read_text())
    print(comparison(results), end="")
    if arguments.svg:
        arguments.svg.write_text(chart(results))


if __name__ == "__main__":
    main()
