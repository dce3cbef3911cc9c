"""What runs wait for, and what wakes them."""

from sqlalchemy import BigInteger, Column, Index, Integer, Table, Text

from celerybus.store.sql import Moment
from celerybus.store.tables._columns import Word, metadata, required

# The events that a workflow's runs may wait for, once for each set of fields that they match on.
watches = Table(
    "bus_watches",
    metadata,
    Column("name", Word, primary_key=True),
    Column("shape", Word, primary_key=True),  # a digest of the name and the fields; see also `waits.declare_cancels`
    Column("handler_id", Integer, primary_key=True),
    Column("fields", Text),  # a JSON list; null if the name was only seen in the workflow's code
)

# The runs that are waiting now, by what an event must hold.
waits = Table(
    "bus_waits",
    metadata,
    Column("shape", Word, primary_key=True),
    Column("match", Word, primary_key=True),  # a digest of the fields' values
    Column("run_seq", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),  # of the wait among the run's steps; 0 for `cancel_on`
    Index("bus_waits_run", "run_seq"),
    sqlite_with_rowid=False,
)

# The events that waits have taken, in a run and its branches.
taken_events = Table(
    "bus_taken_events",
    metadata,
    Column("root_seq", BigInteger, primary_key=True),
    Column("event_seq", BigInteger, primary_key=True),
    Column("run_seq", BigInteger, primary_key=True),
    required("last_run", BigInteger),  # the newest run at the time: branches that begin later pass the event over
    sqlite_with_rowid=False,
)

# A run is to be woken or stopped later: at its deadline, or because another transaction had it locked.
run_signals = Table(
    "bus_run_signals",
    metadata,
    required("run_seq", BigInteger),
    required("due_at", Moment),
    Column("reason", Text),  # to undo it for; null only wakes it
    Index("bus_run_signals_due", "due_at"),
    Index("bus_run_signals_run", "run_seq"),
)
