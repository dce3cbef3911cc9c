"""Django's ORM in handlers, and sending from a transaction: celerybus beside plain Celery and Procrastinate."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

import psycopg

from benchmarks import hardware
from benchmarks.lab import CLOUD, LOOPBACK, Lab, Sizes, open_lab
from benchmarks.rig import OPEN_TRANSACTIONS, ROOT
from harness import Process, wait_until

PACKAGE = "benchmarks.django_orm"
_CELERY = ["-m", "celery", "-A", f"{PACKAGE}.tasks", "worker", "--without-mingle", "--without-gossip"]
_redis_databases = count()


class System(NamedTuple):
    """Each has two processes that run handlers."""

    library: str
    threads: int = 1  # in each process
    keeps_connections: bool = False  # by CELERY_DB_REUSE_MAX; otherwise Celery closes them around each task
    events: int = 2000

    def workers(self) -> list[list[str]]:
        if self.library == "procrastinate":
            return [["-m", "django", "procrastinate", "-v", "0", "worker", f"--concurrency={self.threads}"]] * 2
        if self.library == "celery" and self.threads > 1:
            return [[*_CELERY, "-P", "threads", "-c", str(self.threads), "-n", f"{name}@%h"] for name in "ab"]
        return [[*_CELERY, "-c", "2"]]


SYSTEMS = {
    "celerybus": System("celerybus"),
    "celerybus-threads": System("celerybus", threads=8),
    "celery": System("celery", events=400),
    "celery-reuse": System("celery", keeps_connections=True),
    "celery-reuse-threads": System("celery", threads=8, keeps_connections=True),
    "procrastinate": System("procrastinate", threads=8, events=600),
}


class Site:
    def __init__(self, lab: Lab, system: System, stack: ExitStack) -> None:
        self._system, self._stack, self._sent = system, stack, 0
        url = lab.postgres.create_database()
        broker = f"{lab.redis.url.rpartition('/')[0]}/{next(_redis_databases) % 16}"
        given = {**system._asdict(), "database_url": lab.from_afar(url), "broker_url": lab.from_afar(broker)}
        self._environment = {
            "DJANGO_SETTINGS_MODULE": f"{PACKAGE}.settings",
            "DJANGO_BENCHMARK": json.dumps(given),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tools")]),
        }
        self._database = stack.enter_context(psycopg.connect(url, autocommit=True))
        program = f"import django; django.setup(); from {PACKAGE}.tasks import serve; serve()"
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._producer: Any = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", program], env=os.environ | self._environment, **pipes)
        )
        self._send(1)

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._producer.stdin, flush=True)
        return json.loads(self._producer.stdout.readline())

    def _send(self, events: int) -> None:
        self.ask("send", self._sent, self._sent + events)
        self._sent += events

    def _row(self, query: Any) -> Any:
        return self._database.execute(query).fetchone()

    def start_workers(self) -> None:
        self._workers = [
            self._stack.enter_context(Process([sys.executable, *words], env=self._environment))
            for words in self._system.workers()
        ]
        for _ in range(3):
            self._send(self._system.events // 10)
            self._wait_for_rows()

    def _wait_for_rows(self) -> None:
        def are_all_there() -> bool:
            time.sleep(0.1)
            return bool(self._row("SELECT count(*) FROM django_orm_row")[0] >= self._sent)

        self._workers[0].wait_until(are_all_there, timeout=90, what="every row")
        counts = self._row("SELECT count(*), count(DISTINCT number) FROM django_orm_row")
        if counts != (self._sent, self._sent):
            raise SystemExit(f"{self._sent} rows were wanted, and there are {counts[0]}, with {counts[1]} numbers.")

    def _freeze(self) -> bool:
        for worker in self._workers:
            worker.freeze()
        if is_busy := self._row(OPEN_TRANSACTIONS.text)[0]:
            self._thaw()
        return not is_busy

    def _thaw(self) -> None:
        for worker in self._workers:
            worker.thaw()

    def rate(self, scale: float) -> float:
        """Handlers a second, from the moment that warm workers are let at a backlog until its last insert."""
        events = round(self._system.events * scale)
        wait_until(self._freeze, what="the workers to hold no lock")
        self._send(events)
        [began] = self._row("SELECT clock_timestamp()")
        self._thaw()
        self._wait_for_rows()
        return float(events / (self._row("SELECT max(at) FROM django_orm_row")[0] - began).total_seconds())


@contextmanager
def site_of(lab: Lab, name: str) -> Iterator[Site]:
    with ExitStack() as stack:
        yield Site(lab, SYSTEMS[name], stack)


def measure(lab: Lab, names: list[str], workloads: list[str]) -> None:
    print(hardware.describe(lab), hardware.distances(lab), sep="\n")
    for name in names if "insert" in workloads else ():
        with site_of(lab, name) as site:
            site.start_workers()
            rates = [site.rate(lab.scale) for _ in range(lab.repeats)]
        print(f"insert {name:22} {statistics.median(rates):6.0f} a second ({min(rates):.0f} to {max(rates):.0f})")
    for name in names if "send" in workloads else ():
        if name == SYSTEMS[name].library:
            with site_of(lab, name) as site:
                times = site.ask("time", round(500 * lab.scale))
            print(f"send   {name:22} adds {times['added_us']:5.0f} µs to {times['transaction_us']:.0f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=f"python -m {PACKAGE}", description=__doc__)
    parser.add_argument("--cloud", action="store_true", help="with a managed host's round trips and disk")
    parser.add_argument("-s", "--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("-w", "--workloads", nargs="+", choices=["insert", "send"], default=["insert", "send"])
    parser.add_argument("-r", "--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of events")
    arguments = parser.parse_args()
    with open_lab(CLOUD if arguments.cloud else LOOPBACK, arguments.scale, arguments.repeats, Sizes()) as opened:
        measure(opened, arguments.systems, arguments.workloads)
