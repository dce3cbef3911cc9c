"""`check_wheel.py WHEEL` fails unless the wheel holds every file of `celerybus`, and nothing else."""

import sys
from fnmatch import filter as matching
from pathlib import Path
from zipfile import ZipFile

SOURCE = Path(__file__).parents[2] / "src"
NEEDED = [
    "celerybus/py.typed",
    "celerybus/store/migrations/versions/*.py",
    "celerybus/dashboard/templates/*.html",
    "celerybus/dashboard/static/*.css",
    "celerybus/cli/project/.gitignore.tmpl",
]


def problems(wheel):
    with ZipFile(wheel) as archive:
        names = archive.namelist()
    packed = set(names) - set(matching(names, "celerybus-*.dist-info/*"))
    files = [path for path in (SOURCE / "celerybus").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    expected = {path.relative_to(SOURCE).as_posix() for path in files}
    yield from (f"It lacks {name}." for name in sorted(expected - packed))
    yield from (f"It lacks {pattern}." for pattern in NEEDED if not matching(packed, pattern))
    yield from (f"It should not hold {name}." for name in sorted(packed - expected))


if __name__ == "__main__":
    if found := list(problems(sys.argv[1])):
        sys.exit("\n".join(["The wheel is wrong.", *found]))
    print("The wheel holds all of celerybus, and nothing else.")
