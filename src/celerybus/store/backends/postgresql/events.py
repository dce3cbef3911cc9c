"""The one statement that stores events, their references and their rows of the outbox."""

from collections.abc import Sequence
from functools import cache

from pydantic_core import to_json

from celerybus.store.backends.new_event import COLUMNS, INTO_EVENTS, INTO_OUTBOX, NewEvent
from celerybus.store.backends.statements import Statement, spelt

MOST_AT_ONCE = 500


def inserting(new: Sequence[NewEvent], *, may_repeat: bool) -> tuple[Statement, dict[str, object]]:
    """The statement and its parameters. As JSON, any number of events suit every driver alike."""
    given = {"events": to_json(new).decode(), "priority_given": new[0].priority_given, "delay": new[0].delay}
    if references := {event.id: event.references for event in new if event.references}:
        given["references"] = to_json(references).decode()
    return _statement(may_repeat=may_repeat, has_references=bool(references)), given


@cache
def _statement(*, may_repeat: bool, has_references: bool) -> Statement:
    """Each part that is left out saves a tenth of the time."""
    values = ", ".join(f"(e->>{at})" + "::int" * (name == "priority") for name, at in COLUMNS.items())
    source = f"SELECT {values}, {{now}} FROM (SELECT jsonb_array_elements(CAST(:events AS jsonb)) AS e) AS given"
    indexed = (
        ", indexed AS (INSERT INTO bus_references "
        "SELECT jsonb_array_elements_text(CAST(:references AS jsonb) -> id), seq FROM stored)"
    )
    return spelt(
        f"WITH stored AS ({INTO_EVENTS} {source} {'ON CONFLICT DO NOTHING' * may_repeat} "
        f"RETURNING seq, id, name, priority, created_at){indexed * has_references} {INTO_OUTBOX} "
        "SELECT seq, name, priority, :priority_given, created_at + make_interval(secs => :delay) FROM stored"
    )
