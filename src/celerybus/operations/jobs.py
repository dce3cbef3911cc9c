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


def tick_after(job: AnyRow, moment: datetime) -> datetime | None:
    """None after the last of `max_runs`."""
    spent = job.max_runs is not None and job.ticks >= job.max_runs
    return None if spent else timetable.parse(job.timetable).after(moment)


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
        coming = tick_after(row, row.last_tick or present.at)  # in the past if no beat has made it
        found.append(JobStatus(job.name, job.timetable, job.paused, job.live, coming, last, job.backlog))
    return found
