"""`celerybus init`: a minimal working project."""

import json
import os
import re
import shlex
from importlib.metadata import distribution
from pathlib import Path
from string import Template

import click

from celerybus.model.errors import BusError

_TEMPLATE = Path(__file__).with_name("project")
_OPTIONAL = {Path(".gitignore")}  # a new repository often has its own

_NEXT = """\
Wrote a project in {shown}. Next:

  cd {shown}
  pytest
  celerybus -A app dev

and in another terminal:

  python -c "from app import emit; emit('user.signed_up', {{'id': '1', 'email': 'ada@example.com'}})"\
"""


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a minimal working project in DIR. Nothing is overwritten."""
    files = {path.relative_to(_TEMPLATE).with_suffix(""): path for path in sorted(_TEMPLATE.rglob("*.tmpl"))}
    if taken := _in_the_way(folder, set(files) - _OPTIONAL):
        raise BusError(f"{folder} already has {', '.join(taken)}. Nothing was written.")
    words = {"name": _project_name(folder), "requirement": json.dumps(_requirement())}
    try:
        for name, source in files.items():
            if not os.path.lexists(target := folder / name):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("x", encoding="utf-8") as file:
                    file.write(Template(source.read_text("utf-8")).substitute(words))
    except OSError as error:
        raise BusError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    click.echo(_NEXT.format(shown=shlex.quote(str(folder))))


def _in_the_way(folder: Path, names: set[Path]) -> list[str]:
    packages = {name.parent for name in names if name.parent.name}
    hidden = {package.with_suffix(".py") for package in packages}  # `app/` would be imported instead of `app.py`
    blocking = {package for package in packages if not (folder / package).is_dir()}
    return sorted(str(name) for name in names | hidden | blocking if os.path.lexists(folder / name))


def _project_name(folder: Path) -> str:
    name = "-".join(re.findall("[a-z0-9]+", folder.resolve().name.lower()))
    return "app" if name in ("", "celerybus") else name


def _requirement() -> str:
    """From where this copy was installed: the bare name would be looked up in a registry, which does not have it."""
    installed = distribution("celerybus")
    origin = json.loads(installed.read_text("direct_url.json") or "null")
    if origin is None:
        return f"celerybus>={installed.version}"
    if vcs := origin.get("vcs_info"):
        return f"celerybus @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"celerybus @ {origin['url']}"
