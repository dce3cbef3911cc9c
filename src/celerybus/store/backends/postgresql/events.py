"""The one statement that stores events, their references and their rows of the outbox."""

from collections.abc import Sequence
from functools import cache

from pydantic_core import to_json

from celerybus.store.backends.new_event import COLUMNS, INTO_EVENTS, INTO_OUTBOX, NewEvent
from celerybus.store.backends.statements import Statement, spelt

MOST_AT_ONCE = 500


def inserting(
    new: Sequence[NewEvent], *, may_repeat: bool, as_json: bool = True
) -> tuple[Statement, dict[str, object]]:
    """The statement and its parameters.

    As JSON, any number of events suit every driver alike. A single event on the bus's own driver can go as plain
    parameters instead, which is a fifth quicker.
    """
    given: dict[str, object] = new[0]._asdict()
    if as_json:
        given["events"] = to_json(new).decode()
    if references := {event.id: event.references for event in new if event.references}:
        given["references"] = to_json(references).decode()
    has_at = new[0].at is not None
    return _statement(as_json=as_json, may_repeat=may_repeat, has_references=bool(references), has_at=has_at), given


@cache
def _statement(*, as_json: bool, may_repeat: bool, has_references: bool, has_at: bool) -> Statement:
    """Each part that is left out saves a tenth of the time."""
    if as_json:
        values = ", ".join(f"(e->>{at})" + "::int" * (name == "priority") for name, at in COLUMNS.items())
        source = f"SELECT {values}, {{now}} FROM (SELECT jsonb_array_elements(CAST(:events AS jsonb)) AS e) AS given"
    else:
        source = f"VALUES ({', '.join(f':{name}' for name in COLUMNS)}, {{now}})"
    indexed = (
        ", indexed AS (INSERT INTO bus_references "
        "SELECT jsonb_array_elements_text(CAST(:references AS jsonb) -> id), seq FROM stored)"
    )
    due_at = "created_at + make_interval(secs => :delay)"
    if has_at:
        due_at = "nullif(greatest(to_timestamp(CAST(:at AS float)), created_at), created_at)"
    return spelt(
        f"WITH stored AS ({INTO_EVENTS} {source} {'ON CONFLICT DO NOTHING' * may_repeat} "
        f"RETURNING seq, id, name, priority, created_at){indexed * has_references} {INTO_OUTBOX} "
        f"SELECT seq, name, priority, :priority_given, {due_at} FROM stored"
    )
