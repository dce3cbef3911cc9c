"""Finds the application's bus."""

import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import click
from celery.app.utils import find_app

from celerybus import frameworks
from celerybus.bus import Bus
from celerybus.model.errors import BusError
from celerybus.operations import Operations

P = ParamSpec("P")


def pass_operations(command: Callable[Concatenate[Operations, P], None]) -> Callable[P, None]:
    @wraps(command)
    def with_operations(*args: P.args, **options: P.kwargs) -> None:
        context = click.get_current_context()
        bus = _bus_of(context.find_root())
        if not getattr(context.obj, "keeps_bus", False):  # as a program that calls a command does
            context.call_on_close(bus.runtime.close)
        command(Operations(bus), *args, **options)

    return with_operations


def quiet_imports() -> redirect_stdout[Any]:
    """What the application prints while it is imported must not get into our JSON."""
    return redirect_stdout(sys.stderr)


def _bus_of(root: click.Context) -> Bus:
    # The `celery` command has already loaded the app.
    app = getattr(root.obj, "app", None) or _load(root.params["app"])
    if not isinstance(bus := getattr(app, "celerybus", None), Bus):
        raise BusError(
            "This Celery app has no bus. Name the app with -A, and call Bus(app) in the module that makes it."
        )
    with quiet_imports():
        frameworks.set_up()
    return bus


def _load(name: str) -> Any:
    try:
        with quiet_imports():
            return find_app(name)
    except BusError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name.replace(':', '.')}.".startswith(f"{error.name}."):
            advice = "Run this in the project's folder, and name the Celery app with -A or CELERY_APP."
            raise BusError(f"There is no module {name!r}. {advice}") from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise BusError(f"Cannot load the Celery app {name!r}: {type(error).__name__}: {error}{where}") from None


def command_line(*words: str) -> str:
    """A command for the operator to run next, begun as they began this one."""
    root = click.get_current_context().find_root()
    if program := getattr(root.obj, "program", None):  # Django's manage.py
        return shlex.join([*program, *words])
    app = ["-A", name] if isinstance(name := root.params.get("app"), str) else []
    return shlex.join(["celery", *app, "bus", *words] if root.command.name == "celery" else ["celerybus", *app, *words])
