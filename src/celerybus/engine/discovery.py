"""Imports the packages that hold an application's handlers."""

import os
import sys
from collections.abc import Container, Iterable, Iterator
from importlib import import_module
from pathlib import Path

from celerybus.model.errors import BusError


def import_packages(names: Iterable[str]) -> None:
    # The celery command has this on the path only while it imports the app; handlers may import later.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for name in names:
        import_tree(name, "which bus_packages covers")


def import_tree(name: str, which: str, *, skipping: Container[str] = ()) -> None:
    """`which` tells, in an error, why the module is imported."""
    try:
        module = import_module(name)
    except BusError as error:
        raise BusError(f"In {name}: {error}") from error.__cause__
    except Exception as error:
        raise BusError(f"Cannot import {name}, {which}: {type(error).__name__}: {error}") from error
    for folder in getattr(module, "__path__", ()):
        for child in _children(Path(folder)):
            if child not in skipping:
                import_tree(f"{name}.{child}", which, skipping=skipping)


def _children(folder: Path) -> Iterator[str]:
    """Unlike pkgutil, this finds folders that have no `__init__.py`. Files may be named like `send-mail.py`."""
    for path in sorted(folder.iterdir()):
        importable = path.is_dir() or path.suffix == ".py"
        if importable and not path.name.startswith((".", "__")) and "." not in path.name.removesuffix(".py"):
            yield path.name.removesuffix(".py")
