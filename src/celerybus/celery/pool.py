"""What a pool process needs of its worker, whether it was forked or spawned."""

import inspect
import json
import os
import sys
from importlib import import_module
from typing import Any, NamedTuple

import billiard
import click
from celery.app.utils import find_app
from celery.concurrency.prefork import TaskPool

from celerybus.engine.shared_memory import Layout, SharedMemory
from celerybus.store.tables import Kind

_VARIABLE = "CELERYBUS_WORKER"
_MORE_PROCESSES = 32  # spare ones, and those that `celery control pool_grow` adds
_MORE_THREADS = 16
_MOST_WATCHED_THREADS = 4000  # calls on further ones are still interrupted at their time limit, from inside


class Parent(NamedTuple):
    """The worker's main process."""

    process_id: int
    pid: int
    handlers: list[tuple[Kind, str]]  # in the order of their ids in the shared memory
    memory: SharedMemory


def is_prefork(worker: Any) -> bool:
    return bool(issubclass(worker.pool_cls, TaskPool))


def share_memory(worker: Any, handlers: int, *, most: int, threads: int) -> SharedMemory:
    """`most` is the pool's largest size, and `threads` is how many the handlers may make in each process."""
    threads = min(threads, _MOST_WATCHED_THREADS)
    if not is_prefork(worker):
        return SharedMemory.create(Layout(1, most + _MORE_THREADS + threads, handlers), inherited=False)
    # On macOS billiard spawns, whatever Celery's setting says.
    forks = worker.pool_start_method == "fork" and billiard.get_start_method() == "fork"
    return SharedMemory.create(Layout(most + _MORE_PROCESSES, 1 + threads, handlers), inherited=forks)


def modules_being_imported() -> list[str]:
    """Outermost first. A spawned process imports them again, and so makes the same Bus."""
    names, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name in sys.modules and name not in ("__main__", "__mp_main__"):
            names.append(name)
    return names[::-1]


def prepare_spawning(app: Any, parent: Parent, modules: list[str]) -> None:
    """A spawned process gets a bare copy of the app, which imports only what `include` names."""
    command = click.get_current_context(silent=True)
    named = command.find_root().params.get("app") if command else None
    given = {
        "app": named if isinstance(named, str) else None,
        "modules": modules,
        "include": list(app.conf.include),
        "parent": [*parent[:-1], parent.memory.layout],
    }
    os.environ[_VARIABLE] = json.dumps(given)
    app.conf.include = ("celerybus.celery.spawned", *app.conf.include)


def import_application() -> Parent:
    """In a spawned process: import what the worker did."""
    given = json.loads(os.environ[_VARIABLE])
    if given["app"]:
        find_app(given["app"])
    for name in (*given["modules"], *given["include"]):
        import_module(name)
    process_id, pid, handlers, layout = given["parent"]
    return Parent(process_id, pid, [(Kind(kind), name) for kind, name in handlers], SharedMemory(Layout(*layout)))
