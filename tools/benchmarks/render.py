"""Write a saved comparison into docs/performance.md, between its marks, and draw that page's chart."""

import argparse
import json
import re
from pathlib import Path

from benchmarks import report
from benchmarks.chart import chart
from benchmarks.lab import CLOUD, LOOPBACK
from benchmarks.rig import ROOT
from benchmarks.session import Results

MARKED = re.compile(r"(?P<opening><!-- generated: (?P<name>[\w ]+) -->\n).*?(?P<closing><!-- end -->)", re.DOTALL)


def filled(page: str, results: Results) -> str:
    command = f'`make bench ARGS="{results["flags"]}"`' if results["flags"] else "`make bench`"
    parts = {
        "conditions": f"From one run of {command}.\n{report.conditions(results)}{report.versions(results)}",
        "cloud": report.targets(results, CLOUD),
        "loopback": report.targets(results, LOOPBACK),
        "losses": report.losses(results),
        "processor time": report.processor_time(results),
        "every round": report.every_round(results),
    }
    left_out = "This run did not measure these.\n"
    return MARKED.sub(lambda mark: f"{mark['opening']}\n{parts[mark['name']] or left_out}\n{mark['closing']}", page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.render", description=__doc__)
    parser.add_argument("json", type=Path, nargs="?", default=ROOT / "build" / "benchmarks.json")
    results = json.loads(parser.parse_args().json.read_text())
    page, image = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "performance.svg"
    page.write_text(filled(page.read_text(), results))
    image.write_text(chart(results, CLOUD if CLOUD in results["places"] else LOOPBACK))
    print(f"Wrote {page} and {image}")


if __name__ == "__main__":
    main()
