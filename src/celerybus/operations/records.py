"""Stored rows as values."""

from datetime import datetime

from celerybus.model.names import references_in
from celerybus.operations import run_records
from celerybus.operations.directory import Directory
from celerybus.operations.masking import shown, without_password
from celerybus.operations.values import EventRecord, NotificationRecord, Subject, TickRecord
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind


def event(row: AnyRow, due_at: datetime | None = None) -> EventRecord:
    return EventRecord(
        row.id,
        row.name,
        row.created_at,
        row.priority,
        shown(row.payload),
        shown(row.metadata) or {},
        row.correlation_id or row.id,
        row.causation_id,
        row.idempotency_key,
        row.cancelled_at,
        due_at,
    )


def notification(row: AnyRow) -> NotificationRecord:
    return NotificationRecord(
        row.id,
        row.channel,
        without_password(row.recipient),
        row.template,
        row.resource_id,
        row.status,
        row.attempts,
        row.doubtful,
        row.error,
        row.provider_id,
        shown(row.data),
        row.created_at,
        row.finished_at,
        row.causation_id,
        row.tenant,
        row.locale,
        shown(row.envelope),
    )


def tick(directory: Directory, row: AnyRow) -> TickRecord:
    return TickRecord(
        row.id,
        directory.name_of(row.handler_id),
        row.scheduled_for,
        row.status,
        row.error,
        shown(row.summary),
        row.created_at,
        row.finished_at,
        row.causation_id,
    )


def subject(directory: Directory, kind: Kind, row: AnyRow) -> Subject:
    match kind:
        case Kind.SUBSCRIBER:
            return event(row)
        case Kind.CHANNEL:
            return notification(row)
        case Kind.JOB:
            return tick(directory, row)
    return run_records.with_branches(directory, row)


def in_brief(kind: Kind, row: AnyRow) -> str:
    match kind:
        case Kind.SUBSCRIBER:
            return str(row.name)
        case Kind.CHANNEL:
            return f"{row.template} to {without_password(row.recipient)}"
        case Kind.JOB:
            return f"tick of {row.scheduled_for:%Y-%m-%d %H:%M:%S} UTC"
    if row.parent_seq is not None:
        return f"branch {row.step_name or ''}".rstrip()
    return f"run for {row.key}" if row.key else "run"


def in_words(directory: Directory, kind: Kind, row: AnyRow) -> str:
    """Enough to tell it from others like it, for a question."""
    match kind:
        case Kind.SUBSCRIBER:
            data = shown(row.payload)
            ids = (
                [f"{name} {value}" for name, value in data.items() if references_in({name: value})]
                if isinstance(data, dict)
                else []
            )
            return f"{row.name} ({', '.join(ids[:3]) or row.id})"
        case Kind.CHANNEL:
            return in_brief(kind, row)
        case Kind.JOB:
            return f"the {in_brief(kind, row)}"
    return name_of_run(directory, row)


def name_of_run(directory: Directory, row: AnyRow) -> str:
    return f"the run of {directory.name_of(row.handler_id)} {f'for {row.key} ' if row.key else ''}({row.id})"


def doubt(directory: Directory, row: AnyRow) -> str:
    return f"The step {row.step} of {name_of_run(directory, row)} may have taken effect: its outcome is unknown."
