"""SQLite's spellings. Lists travel as JSON."""

from pydantic_core import to_json
from sqlalchemy.dialects.sqlite import insert

from celerybus.store.backends.spelling import Spelling

SPELLING = Spelling(
    upsert=insert,
    numbers=lambda numbers: to_json(numbers).decode(),
    keeps_time_as_seconds=True,
    walks_index_on_equality=True,
    time_in="((julianday('now') - 2440587.5) * 86400.0 + {0})",
    seconds_between="({1} - {0})",
    to_seconds="{0}",
    from_seconds="{0}",
    bytes_of="length(CAST({0} AS blob))",
    among="({0} IN (SELECT value FROM json_each({1})))",
    one_of="({0} IN (SELECT value FROM json_each({1})))",
    address="rowid",
    at_addresses="(rowid IN {0})",
    deliveries_for_each=(
        "(rowid IN (SELECT found.rowid FROM json_each({0}) AS one CROSS JOIN bus_deliveries AS found "
        "WHERE found.rowid IN {1}))"
    ),
    deliveries_of="(handler_id = {0} AND subject IN (SELECT value FROM json_each({1})))",
    entries="json_each({0})",
    texts="json_each({0})",
    arrays="json_each({0})",
    item="json_extract(value, '$[{0}]')",
    number_rows="json_each({0})",
    number="json_extract(value, '$[{0}]')",
    handlers_by_subjects="json_each(:handlers) AS handler CROSS JOIN json_each(:subjects) AS subject",
    transaction_id="NULL",
    snapshot="NULL",
    lineage_in_cause="json_extract(cause, '$[2]')",
    first_event_in_cause="json_extract(cause, '$[3][0][1]')",
)
