"""PostgreSQL's spellings."""

from pydantic_core import to_json
from sqlalchemy.dialects.postgresql import insert

from celerybus.store.backends.spelling import Spelling


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quoted_text(value: str) -> str:
    """A literal, for statements that must go without parameters. It suits any setting of the server."""
    return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"


SPELLING = Spelling(
    upsert=insert,
    numbers=lambda numbers: f"{{{to_json(numbers).decode()[1:-1]}}}",  # several times faster than the driver's arrays
    keeps_time_as_seconds=False,
    walks_index_on_equality=False,  # it may walk the primary key instead, in the hope of meeting the value soon
    time_in="(statement_timestamp() + make_interval(secs => {0}))",
    seconds_between="date_part('epoch', {1} - {0})",
    to_seconds="date_part('epoch', {0})",
    from_seconds="to_timestamp({0})",
    bytes_of="octet_length({0})",  # which it knows of a large value without reading it
    # Without the subquery it would parse the list again for each row that it filters.
    among="({0} = ANY(CAST((SELECT CAST({1} AS bigint[])) AS bigint[])))",
    one_of="({0} = ANY(ARRAY(SELECT json_array_elements_text(CAST({1} AS json)))))",
    address="ctid",
    at_addresses="(ctid = ANY(ARRAY{0}))",
    deliveries_for_each=(
        "(ctid = ANY(ARRAY(SELECT unnest(ARRAY{1}) FROM unnest(CAST({0} AS bigint[])) AS one (value))))"
    ),
    # Each is looked up by itself. Given a plain list, and stale statistics, it would read all of the handler's rows.
    deliveries_of=(
        "(ctid = ANY(ARRAY(SELECT (SELECT ctid FROM bus_deliveries WHERE handler_id = {0} AND subject = one) "
        "FROM unnest(CAST({1} AS bigint[])) AS one)))"
    ),
    entries="json_each_text(CAST({0} AS json))",
    texts="json_array_elements_text(CAST({0} AS json))",
    arrays="json_array_elements(CAST({0} AS json))",
    item="(value->>{0})",
    number_rows=(  # OFFSET keeps it from parsing the text again for each use
        "(SELECT CAST(replace(replace({0}, '[', '{{'), ']', '}}') AS bigint[]) OFFSET 0) AS given (numbers) "
        "CROSS JOIN generate_subscripts(numbers, 1) AS nth"
    ),
    number="numbers[nth][{0} + 1]",
    # Lateral, so that each handler's rows lie together.
    handlers_by_subjects=(
        "unnest(CAST(translate(:handlers, '[]', '{{}}') AS int[])) AS handler (value) CROSS JOIN LATERAL "
        "(SELECT unnest(CAST(translate(:subjects, '[]', '{{}}') AS bigint[])), handler.value) AS subject (value, _)"
    ),
    transaction_id="txid_current()",
    snapshot="concat(txid_current(), ':', txid_current_snapshot())",
    lineage_in_cause="(CAST(cause AS json) ->> 2)",
    first_event_in_cause="(CAST(cause AS json) #>> '{{3,0,1}}')",
)
