"""The timetables that an application stores as it runs, each with the event that it emits."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text

from celerybus.store.sql import Moment
from celerybus.store.tables._columns import Word, metadata, partial_index, required

schedules = Table(
    "bus_schedules",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    required("name", Word),
    required("created_at", Moment),
    required("timetable", Text),
    required("catch_up", Text),
    required("event_name", Text),
    required("payload", Text),
    Column("unset", Text),
    Column("metadata", Text),
    required("priority", Integer),
    required("priority_given", Boolean),
    required("ticks_after", Moment),  # every tick up to this time has been emitted or passed over
    required("next_tick", Moment),
    required("due_at", Moment),  # when a beat next takes it up: at the next tick, unless it is behind or failing
    Column("last_tick", Moment),  # the latest that was emitted
    Column("paused_at", Moment),
    Column("error", Text),  # why a beat could not emit its tick
    Index("bus_schedules_name", "name", unique=True),
    partial_index("bus_schedules_due", "due_at", where="paused_at IS NULL"),
    partial_index("bus_schedules_failing", "seq", where="error IS NOT NULL"),
    sqlite_autoincrement=True,
)
