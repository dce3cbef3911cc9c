"""In a beat: makes the delivery of each job's tick, once however many beats are up."""

from collections.abc import Callable, Iterable
from datetime import datetime

from sqlalchemy import Connection

from celerybus.engine.background import BackgroundLoop, log
from celerybus.engine.handler import Handler
from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.schedules.catch_up import counted_from, due_ticks
from celerybus.schedules.emitter import ScheduleEmitter
from celerybus.schedules.job import Job
from celerybus.store import ticks, wake_ups
from celerybus.store.database import Database
from celerybus.store.wake_ups import Lane

_LONGEST_SLEEP = 5.0


def start_ticking(database: Database, handlers: Iterable[Handler], wake_up_sender: WakeUpSender) -> Callable[[], None]:
    """Returns how to stop."""
    heartbeat = Heartbeat(database, this_process("beat"))
    heartbeat.background.start()
    loops = [
        BackgroundLoop("ticker", Ticker(database, handlers, wake_up_sender).tick).start(),
        BackgroundLoop("schedule emitter", ScheduleEmitter(database, wake_up_sender).tick).start(),
    ]

    def stop() -> None:
        for loop in loops:
            loop.stop()
        heartbeat.leave()

    return stop


class Ticker:
    def __init__(self, database: Database, handlers: Iterable[Handler], wake_up_sender: WakeUpSender) -> None:
        self._database, self._wake_up_sender = database, wake_up_sender
        self._jobs = {handler.id: handler for handler in handlers if isinstance(handler, Job)}
        self._began: datetime | None = None

    def tick(self) -> float:
        """Make whatever is due, and return the seconds until more is."""
        with self._database.transaction(writes=False) as connection:
            standings = ticks.standing(connection, self._jobs)
        wait = _LONGEST_SLEEP
        for job_id, last_tick, made, now in standings:
            job = self._jobs[job_id]
            self._began = self._began or now
            if job.max_runs is not None and made >= job.max_runs:
                continue
            if last_tick is not None:
                last_tick = counted_from(job.catch_up, last_tick, self._began)
            due_in = 0.0 if last_tick is None else (job.timetable.after(last_tick) - now).total_seconds()
            if due_in <= 0:
                with self._database.transaction() as connection:
                    reserved = wake_ups.reserve(connection, self._make_due(connection, job))
                self._wake_up_sender.publish(reserved)
            wait = min(wait, max(due_in, 0.0))
        return wait

    def _make_due(self, connection: Connection, job: Job) -> set[Lane]:
        _, last_tick, made, now = ticks.lock_standing(connection, job.id)
        if last_tick is None:  # a new job, or a new timetable, begins with the next tick
            ticks.advance(connection, job.id, now, 0)
            return set()
        due, latest = due_ticks(job.timetable, job.catch_up, last_tick, now)
        if latest == last_tick or (job.max_runs is not None and made >= job.max_runs):
            return set()

        superseded = 0
        if due and job.catch_up != "all":
            superseded = ticks.supersede_unstarted(connection, job.id)
        if job.catch_up == "none" and not job.overlap and ticks.has_unfinished(connection, job.id):
            due = []
        if job.max_runs is not None:
            due = due[: job.max_runs - made + superseded]
        ticks.advance(connection, job.id, latest, len(due) - superseded)
        for moment in due:
            log.info("Tick of job %s for %s.", job.name, moment.isoformat())
        return {ticks.add(connection, job.id, moment, job.priority, overlap=job.overlap)[1] for moment in due}
