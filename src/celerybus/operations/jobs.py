"""Each job, with its last result and its next tick."""

from datetime import datetime

from celerybus.operations import records
from celerybus.operations.census import Census
from celerybus.operations.directory import Directory
from celerybus.operations.values import JobStatus
from celerybus.schedules import timetable
from celerybus.store.operating import subjects
from celerybus.store.operating.paging import AnyRow, Window
from celerybus.store.tables import Kind


def next_tick(job: AnyRow, now: datetime) -> datetime | None:
    """In the past if no beat has made it, and None after the last of `max_runs`."""
    spent = job.max_runs is not None and job.ticks >= job.max_runs
    return None if spent else timetable.parse(job.timetable).after(job.last_tick or now)


def jobs(directory: Directory) -> list[JobStatus]:
    present = Census(directory)
    rows = {row.name: row for row in directory.by_id.values() if row.kind == Kind.JOB}
    found = []
    for job in present.handlers.values():
        if job.kind is not Kind.JOB or job.timetable is None:
            continue
        row = rows[job.name]
        tried = subjects.find_ticks(directory.connection, Window(1), row.id, tried=True).rows
        last = records.tick(directory, tried[0]) if tried else None
        found.append(
            JobStatus(job.name, job.timetable, job.paused, job.live, next_tick(row, present.at), last, job.backlog)
        )
    return found
