"""Notifications, ticks, and runs with their steps."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text, false, text

from celerybus.store.sql import Moment, construct
from celerybus.store.tables._columns import (
    Word,
    counter,
    metadata,
    partial_index,
    progress_columns,
    required,
    subject_table,
)

# Pruning empties a row that has a `once` key, and then has no need to look at it again.
UNPRUNED_NOTIFICATION = "cause IS NOT NULL OR once_key IS NULL"
UNPRUNED_RUN = "cause IS NOT NULL OR NOT once"

LINEAGE_OF_RUN = construct("lineage_in_cause", Text())()
FIRST_EVENT = construct("first_event_in_cause", Text())()

notifications = subject_table(
    "notification_log",
    *progress_columns(),
    required("channel", Text),
    required("recipient", Text),
    required("template", Text),
    Column("resource_id", Text),
    required("data", Text),  # with its secrets masked
    Column("sealed", Text),  # the data with its secrets, and the attachments; erased when the send is over
    Column("expires_at", Moment),
    counter("attempts"),
    required("doubtful", Boolean, server_default=false()),
    Column("provider_id", Text),
    Column("replay_key", Word),  # the same when its event is delivered again
    Column("once_key", Word),
    Column("once_until", Moment),  # null: for ever
    Column("ordinal_key", Word),  # like the replay key, but the same even if the events on its way had other payloads
    Column("locale", Text),
    Column("tenant", Text),
    Column("envelope", Text),  # a mail's own sender, reply-to, cc, bcc and headers, and the addresses that were refused
    partial_index("notification_log_ordinal_key", "ordinal_key", where="ordinal_key IS NOT NULL", unique=True),
    partial_index(
        "notification_log_of_first_release", FIRST_EVENT, "id", where="ordinal_key IS NULL AND replay_key IS NOT NULL"
    ),
    partial_index("notification_log_unpruned", "seq", where=UNPRUNED_NOTIFICATION),
    partial_index("notification_log_windows", "once_until", where="cause IS NULL AND once_until IS NOT NULL"),
    partial_index("notification_log_expiring", "expires_at", where="expires_at IS NOT NULL AND finished_at IS NULL"),
    partial_index("notification_log_replay_key", "replay_key", where="replay_key IS NOT NULL", unique=True),
    partial_index("notification_log_once_key", "once_key", where="once_key IS NOT NULL", unique=True),
    partial_index("notification_log_resource", "resource_id", "seq", where="resource_id IS NOT NULL"),
    Index("notification_log_recipient", "recipient", "seq"),
    Index("notification_log_template", "template", "seq"),
    partial_index("notification_log_unsent", "status", "seq", where="status != 'sent'"),
)

ticks = subject_table(
    "bus_ticks",
    *progress_columns(),
    required("scheduled_for", Moment),
    Column("bookmark", Text),  # how far `ctx.pages` has come
    Column("summary", Text),
    Index("bus_ticks_job", "handler_id", "seq"),
)

runs = subject_table(
    "bus_runs",
    *progress_columns(),
    Column("arguments", Text),
    Column("key", Word),
    required("once", Boolean),
    Column("undo_reason", Text),  # once this is set, no forward step starts
    Column("unset", Text),  # which fields of the arguments were left to their defaults
    # The parameters that were not given, as they were at the start. Null marks a run that was started by the
    # first release, which has no rows in `bus_run_keys`.
    Column("defaults", Text),
    Column("added_fields", Text),  # the values of those that its arguments and results have gained by a deploy
    Column("result", Text),  # null if the first release finished it
    Column("result_unset", Text),
    Column("result_problem", Text),  # why the result could not be stored
    Column("failure", Text),  # the exception that it is undone for, so that another process can raise it
    Column("is_forced", Boolean),  # an operator has cancelled it, whatever is in doubt
    Column("deadline_at", Moment),
    Column("patches", Text),  # a JSON list of those that it has taken
    Column("last_event", BigInteger),  # with the snapshot, a `Since`. A branch has its root's.
    Column("snapshot", Text),
    # Of a branch:
    Column("root_seq", BigInteger),
    Column("parent_seq", BigInteger),
    Column("fork_position", Integer),  # of the spawn or map, among its parent's steps
    Column("fork_index", Integer),
    Column("fork_limit", Integer),
    Column("step_name", Text),  # if it is a single step, and belongs to its parent's workflow
    Column("held_emits", Text),  # for the root to release
    partial_index("bus_runs_branches", "parent_seq", "fork_position", "fork_index", where="parent_seq IS NOT NULL"),
    partial_index(
        "bus_runs_open_branches",
        text("(parent_seq + 0)"),
        "fork_position",
        "fork_index",
        where="parent_seq IS NOT NULL AND finished_at IS NULL",
    ),
    partial_index(
        "bus_runs_branches_under_way",
        text("(parent_seq * 1)"),
        where="parent_seq IS NOT NULL AND finished_at IS NULL AND status != 'queued'",
    ),
    partial_index("bus_runs_without_keys", "handler_id", LINEAGE_OF_RUN, where="defaults IS NULL"),
    partial_index("bus_runs_of_first_release", FIRST_EVENT, "id", where="defaults IS NULL"),
    partial_index("bus_runs_unpruned", "seq", where=UNPRUNED_RUN),
    partial_index(
        "bus_runs_unique",
        "handler_id",
        "key",
        where="key IS NOT NULL AND (once OR finished_at IS NULL)",
        unique=True,
    ),
    partial_index("bus_runs_key", "key", where="key IS NOT NULL"),
    Index("bus_runs_workflow", "handler_id", "seq"),
    partial_index("bus_runs_unsucceeded", "status", "seq", where="status != 'succeeded'"),
)

# What stops a start from being repeated. A run has several, since a start can be recognized in several ways.
run_keys = Table(
    "bus_run_keys",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("key", Word, primary_key=True),
    required("run_id", Word),
    Column("cause", Text),  # it is kept while this can be replayed; null: for ever
    Column("defaults", Text),  # of a `once` key: what the defaults were that it leaves out
    Column("likenesses", Text),  # digests of the arguments, by which a replay pairs its starts with earlier ones
    required("created_at", Moment),
    partial_index("bus_run_keys_of_replays", "created_at", "key", where="cause IS NOT NULL"),
    partial_index("bus_run_keys_once", "run_id", where="cause IS NULL"),
)

steps = Table(
    "bus_steps",
    metadata,
    Column("run_seq", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    required("name", Text),
    required("fingerprint", Text),  # of its arguments
    required("status", Text),  # a StepStatus
    Column("result", Text),
    required("at", Moment),  # when it reached this status, or when a sleep or a wait ends
    Column("unset", Text),  # which fields of the result were left to their defaults
    Column("identities", Text),  # fingerprints of its arguments that compatible changes to their models leave alone
    Column("began_at", Moment),
    Column("done_at", Moment),
    Column("is_awaited", Boolean),  # of a spawn or map: its run has come to wait for it
)
