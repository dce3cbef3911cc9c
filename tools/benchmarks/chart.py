"""The comparison as an SVG chart: one panel of bars for each workload, best first."""

from html import escape

from benchmarks import report
from benchmarks.session import Results, figure
from benchmarks.systems import SYSTEMS
from benchmarks.targets import is_cost

WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW = 760, 160, 510, 20
OURS, THEIRS = "#1a7f64", "#a8b1ba"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def chart(results: Results, place: str) -> str:
    shapes, y = [], 8
    for key, row in results["measures"].items():
        if len(row) < 2 or not key.startswith(place):
            continue
        unit = next(iter(row.values()))["unit"]
        values = {name: measure["value"] for name, measure in row.items()}
        y += ROW
        workload = key.partition("/")[2]
        better = "lower" if is_cost(unit) else "higher"
        title = f"{report.title(results, workload).replace('`', '')}, {place} ({unit}; {better} is better)"
        shapes.append(_text(12, y, title, 'font-weight="bold"'))
        for name in sorted(values, key=values.__getitem__, reverse=not is_cost(unit)):
            y += ROW
            length = max(1, LONGEST_BAR * values[name] / max(values.values()))
            colour = OURS if name == "celerybus" else THEIRS
            shapes += [
                _text(LABEL_WIDTH - 8, y, SYSTEMS[name].label, 'text-anchor="end"'),
                f'<rect x="{LABEL_WIDTH}" y="{y - 12}" width="{length:.0f}" height="15" fill="{colour}"/>',
                _text(LABEL_WIDTH + length + 6, y, figure(values[name])),
            ]
        y += ROW // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 8}"'
            ' font-family="sans-serif" font-size="13" fill="#1f2328">',
            "<title>celerybus beside its peers</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
