"""The systems, and how each is started. Their own files are imported only by their own processes."""

import importlib.metadata
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks.settings import PROCESSES, Settings
from benchmarks.systems import node

Command = list[str]


@dataclass(frozen=True)
class System:
    label: str
    version: Callable[[], str]
    producer: Callable[[], Command]
    workers: Callable[[Settings], list[Command]]
    options: dict[str, object] = field(default_factory=dict)
    environment: Callable[[Settings], dict[str, str]] = lambda settings: {}
    marks_work: bool = False
    """Whether its producer answers `is_settled()`."""


def _python(*arguments: object) -> Command:
    return [sys.executable, "-m", *map(str, arguments)]


def _version(package: str) -> Callable[[], str]:
    return lambda: importlib.metadata.version(package)


def _producer(module: str) -> Callable[[], Command]:
    return lambda: _python("benchmarks.producer", module)


def on_celery(label: str, package: str, module: str, *flags: str, **options: object) -> System:
    def workers(settings: Settings) -> list[Command]:
        pool = settings.options.get("pool", ["-c", PROCESSES])
        return [_python("celery", "-A", f"{module}:app", "worker", *pool, *flags)]

    return System(label, _version(package), _producer(module), workers, options, marks_work=package == "celerybus")


def _dramatiq(label: str, *, one_job: bool) -> System:
    module = "benchmarks.systems.dramatiq"

    def workers(settings: Settings) -> list[Command]:
        return [
            _python(
                "dramatiq", module, "-p", PROCESSES, "-t", settings.threads or (1 if settings.tuning == "urgent" else 2)
            )
        ]

    def prefetch(settings: Settings) -> int:
        if settings.threads:  # With more, one process is left with the backlog's end to itself.
            return max(100, settings.threads * (2 if one_job else 6))
        return 1 if settings.tuning == "urgent" else 1000

    def environment(settings: Settings) -> dict[str, str]:
        return {
            "dramatiq_queue_prefetch": str(prefetch(settings)),
            "dramatiq_worker_timeout": "100" if settings.tuning == "throughput" else "10",  # The longest poll, in ms.
        }

    return System(label, _version("dramatiq"), _producer(module), workers, {"one_job": one_job}, environment)


def _taskiq_workers(settings: Settings) -> list[Command]:
    slots = 1 if settings.tuning == "urgent" else 100
    flags = ["--workers", PROCESSES, "--max-async-tasks", slots, "--log-level", "WARNING"]
    return [_python("taskiq", "worker", "benchmarks.systems.taskiq:broker", *flags)]


def _run_as_module(label: str, package: str, **options: object) -> System:
    module = f"benchmarks.systems.{package}"
    return System(label, _version(package), _producer(module), lambda settings: [_python(module)] * PROCESSES, options)


def _on_node(label: str, package: str, script: str) -> System:
    return System(
        label,
        partial(node.installed_version, package),
        partial(node.command, script, "producer"),
        lambda settings: [node.command(script, "worker")] * PROCESSES,
        environment=lambda settings: node.ENVIRONMENT,
    )


SYSTEMS = {
    "celerybus": on_celery("celerybus", "celerybus", "benchmarks.systems.celerybus"),
    "celerybus-aemit": on_celery("celerybus with aemit", "celerybus", "benchmarks.systems.celerybus", via="aemit"),
    "celerybus-info": on_celery("celerybus at INFO", "celerybus", "benchmarks.systems.celerybus", "-l", "INFO"),
    "celery": on_celery("Celery", "celery", "benchmarks.systems.celery"),
    "dramatiq": _dramatiq("Dramatiq", one_job=False),
    "dramatiq-one-job": _dramatiq("Dramatiq (one job)", one_job=True),
    "taskiq": System("Taskiq", _version("taskiq"), _producer("benchmarks.systems.taskiq"), _taskiq_workers),
    "procrastinate": _run_as_module("Procrastinate", "procrastinate"),
    "pgqueuer": _run_as_module("PgQueuer", "pgqueuer"),
    "dbos": _run_as_module("DBOS", "dbos", transactions=False),
    "dbos-transactions": _run_as_module("DBOS (transactions)", "dbos", transactions=True),
    "graphile": _on_node("Graphile Worker", "graphile-worker", "graphile.js"),
    "medusa": _on_node("Medusa", "@medusajs/event-bus-redis", "medusa.js"),
}
