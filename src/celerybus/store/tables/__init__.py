"""The tables.

A *handler* is a subscriber, channel, job or workflow. Its *subjects* are, in that order, events, notifications,
ticks and runs, each known by its `seq`. A *delivery* is a handler's unfinished work on one subject; once it is
over, only its *attempts* remain, some of them in *packs*.
"""

from celerybus.store.tables._columns import metadata
from celerybus.store.tables._deliveries import State, attempts, deliveries, packs, processes, slots, wake_ups
from celerybus.store.tables._events import events, outbox, unwanted
from celerybus.store.tables._handlers import Kind, handlers, names, subscriptions
from celerybus.store.tables._operating import erasure_marks, indexed, references, requests, statistics, terms
from celerybus.store.tables._partitions import partition_windows, shared_limits, turns
from celerybus.store.tables._schedules import schedules
from celerybus.store.tables._subjects import notifications, run_keys, runs, steps, ticks
from celerybus.store.tables._waiting import run_signals, taken_events, waits, watches

__all__ = [
    "SUBJECTS",
    "Kind",
    "State",
    "attempts",
    "deliveries",
    "erasure_marks",
    "events",
    "handlers",
    "indexed",
    "metadata",
    "names",
    "notifications",
    "outbox",
    "packs",
    "partition_windows",
    "processes",
    "references",
    "requests",
    "run_keys",
    "run_signals",
    "runs",
    "schedules",
    "shared_limits",
    "slots",
    "statistics",
    "steps",
    "subscriptions",
    "taken_events",
    "terms",
    "ticks",
    "turns",
    "unwanted",
    "waits",
    "wake_ups",
    "watches",
]

SUBJECTS = {Kind.SUBSCRIBER: events, Kind.CHANNEL: notifications, Kind.JOB: ticks, Kind.WORKFLOW: runs}
