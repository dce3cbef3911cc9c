"""The faults. Each strikes one target, lasts a while and mends it; those on different targets overlap."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from chaos.plan import PAUSE, Fault
from chaos.restarts import Claim, Restart, all_claims, claims_by_pid, time_restart
from chaos.stage import Stage, pool_of
from chaos.strikes import Strike
from harness import Postgres, Process, Server, wait_until

_MANY = 6


class Havoc:
    def __init__(self, stage: Stage, tell: Callable[[str], None]) -> None:
        self._stage, self._tell = stage, tell
        self._busy: set[object] = set()
        self._choosing = threading.Lock()
        self._threads = ThreadPoolExecutor(64)
        self._under_way: list[Future[None]] = []
        self._timings: list[Future[Restart | None]] = []
        self.strikes: list[Strike] = []

    def wreak(self, faults: list[Fault]) -> list[Restart]:
        """Returns once all is mended."""
        with self._threads:
            self._tell("fault 1: freeze worker, until its claims are taken over")
            self._try_the_fence(faults[0].lasts)
            for number, fault in enumerate(faults[1:], start=2):
                if fault.action == "restore":
                    self._wait_until_mended()
                target = self._take(partial(self._free_target, fault))
                self._tell(f"fault {number}: {fault.action} {fault.victim}")
                if fault.action == "restore":
                    self._strike(fault, target)  # alone, since a later kill would free the claims that it strands
                else:
                    self._under_way.append(self._threads.submit(self._strike, fault, target))
                    time.sleep(PAUSE)
            self._wait_until_mended()
            return [restart for timing in self._timings if (restart := timing.result())]

    def _wait_until_mended(self) -> None:
        for each in self._under_way:
            each.result()

    def _take(self, choose: Callable[[], Any]) -> Any:
        def take() -> Any:
            with self._choosing:
                if target := choose():
                    self._busy.add(target)
                return target

        return wait_until(take, 300, "a target that no other fault has", interval=0.1)

    def _try_the_fence(self, longest: float) -> None:
        def holds_many(worker: Process) -> bool:
            """More than can be in a transaction, which the rescuer would end before the fence is tried."""
            held = Counter(claims_by_pid(self._stage, worker.children(), "call_partner").values())
            return max(held.values(), default=0) >= _MANY

        def catch() -> Process | None:
            for worker in filter(holds_many, self._stage.workers):
                worker.freeze()
                if holds_many(worker):
                    return worker
                worker.thaw()
            return None

        frozen = wait_until(catch, 120, "a worker with async deliveries under way")
        began = time.time()
        with suppress(TimeoutError):
            wait_until(lambda: not claims_by_pid(self._stage, frozen.children()), longest, interval=0.2)
        frozen.thaw()
        self.strikes.append(Strike("worker", "freeze", began, time.time(), frozenset([frozen.pid])))

    def _free_target(self, fault: Fault) -> Any:
        stage = self._stage
        others: dict[str, list[Any]] = {
            "beat": stage.beats,
            "emitter": stage.emitters,
            "redis": [stage.redis],
            "postgres": [stage.postgres],
            "application": [stage],
        }
        free = list(filter(self._if_free, others.get(fault.victim, stage.workers)))
        if fault.victim not in others:
            free = [worker for worker in free if claims_by_pid(stage, worker.children())] or free
        return free[fault.choice % len(free)] if free else None

    def _strike(self, fault: Fault, target: Any) -> None:
        began, pids = time.time(), set()
        try:
            if fault.action == "deploy":
                self._deploy()
            elif fault.action == "restore":
                self._restore(fault, target)
            elif isinstance(target, Server):
                self._strike_server(fault, target)
            elif fault.victim == "child":
                pids = {self._strike_child(fault, target)}
            else:
                pids = {target.pid, *target.children()}
                self._strike_process(fault, target)
            self.strikes.append(Strike(fault.victim, fault.action, began, time.time(), frozenset(pids)))
        finally:
            self._busy.discard(target)
        if fault.action == "restore":
            self._time("restore", time.time(), all_claims(self._stage)).result()

    def _deploy(self) -> None:
        """A rolling one, so that two releases work side by side."""
        stage = self._stage
        if stage.postgres:
            self._take(lambda: self._if_free(stage.postgres))
        try:
            stage.deploy()
        finally:
            self._busy.discard(stage.postgres)
        groups = {"emitter": stage.emitters, "worker": stage.workers, "beat": stage.beats}
        list(self._threads.map(self._restart_in_turn, groups, groups.values()))

    def _restart_in_turn(self, victim: str, processes: list[Process]) -> None:
        for process in processes:
            self._take(partial(self._if_free, process))
            self._strike(Fault(victim, "restart", 0, 0), process)

    def _if_free(self, target: Any) -> Any:
        workers = self._stage.workers
        is_the_last = target in workers and len(set(workers) - self._busy) < 2  # one is always left alone
        return None if target in self._busy or is_the_last else target

    def _restore(self, fault: Fault, postgres: Postgres) -> None:
        postgres.back_up()
        time.sleep(fault.lasts)
        postgres.restore()

    def _strike_server(self, fault: Fault, server: Any) -> None:
        getattr(server, fault.action)()
        if fault.action in ("kill", "freeze"):
            time.sleep(fault.lasts)
            server.thaw()
            server.start()

    def _strike_child(self, fault: Fault, worker: Process) -> int:
        children = worker.wait_until(lambda: pool_of(worker), 120, "a child")
        pid = next(iter(claims_by_pid(self._stage, children).values()), children[0])
        if fault.action == "kill":
            self._kill("child", [pid], lambda: _send(pid, signal.SIGKILL))
        elif fault.action == "restart":
            _send(pid, signal.SIGTERM)
        else:
            _send(pid, signal.SIGSTOP)
            time.sleep(fault.lasts)
            if pid in worker.children():
                _send(pid, signal.SIGCONT)
        return pid

    def _strike_process(self, fault: Fault, process: Process) -> None:
        if not process.running:
            raise RuntimeError(f"A {fault.victim} ended by itself:\n{process.log[-4000:]}")
        send = process.signal if fault.victim == "parent" else process.signal_group
        if fault.action == "freeze":
            send(signal.SIGSTOP)
            time.sleep(fault.lasts)
            process.thaw()
            return
        if fault.action == "kill":
            self._kill("worker", process.children(), lambda: send(signal.SIGKILL))
            time.sleep(fault.lasts)
        else:
            send(signal.SIGTERM)
            process.wait(120)
        process.start()
        if process in self._stage.workers:
            process.wait_until(lambda: pool_of(process), 120, "the worker to start")

    def _kill(self, victim: str, pids: Collection[int], kill: Callable[[], None]) -> None:
        held, killed_at = claims_by_pid(self._stage, pids), time.time()
        kill()
        self._time(victim, killed_at, held)

    def _time(self, victim: str, since: float, held: Collection[Claim]) -> Future[Restart | None]:
        timing = self._threads.submit(time_restart, self._stage, victim, since, held)
        self._timings.append(timing)
        return timing


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
