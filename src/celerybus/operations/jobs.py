"""Each job, with its last result and its next tick."""

from celerybus.engine.handler import Registry
from celerybus.operations import records
from celerybus.operations.census import Census
from celerybus.operations.directory import Directory
from celerybus.operations.values import JobStatus
from celerybus.schedules import timetable
from celerybus.store.operating import subjects
from celerybus.store.operating.paging import Window
from celerybus.store.tables import Kind


def jobs(directory: Directory, imported: Registry) -> list[JobStatus]:
    """Only the code knows a job's `max_runs`, so that counts where the job is imported."""
    present = Census(directory)
    rows = {row.name: row for row in directory.by_id.values() if row.kind == Kind.JOB}
    found = []
    for job in present.handlers.values():
        if job.kind is not Kind.JOB or job.timetable is None:
            continue
        row = rows[job.name]
        max_runs = getattr(imported.get(Kind.JOB, job.name), "max_runs", None)
        spent = max_runs is not None and row.ticks >= max_runs
        next_tick = None if spent else timetable.parse(job.timetable).after(row.last_tick or present.at)
        tried = subjects.find_ticks(directory.connection, Window(1), row.id, tried=True).rows
        last = records.tick(directory, tried[0]) if tried else None
        found.append(JobStatus(job.name, job.timetable, job.paused, job.live, next_tick, last, job.backlog))
    return found
