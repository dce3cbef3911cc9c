"""The notification log."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Float, Row, bindparam, select, true, union_all, update

from celerybus.store import deliveries, stand_ins
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.sql import among, now, one_of
from celerybus.store.tables import Kind, notifications
from celerybus.store.wake_ups import Lane

n = notifications.c


class NewNotification(NamedTuple):
    id: str
    handler_id: int
    priority: int
    cause: str
    causation_id: str | None
    channel: str
    recipient: str
    template: str
    resource_id: str | None
    data: str
    sealed: str | None
    once_per: float | None
    expires_in: float | None
    tenant: str | None
    locale: str | None
    envelope: str | None


class Keys(NamedTuple):
    replay_key: str | None
    ordinal_key: str | None
    once_key: str | None


_INSERT = upserting(
    notifications,
    lambda insert: (
        insert.values(
            status="pending",
            created_at=now(),
            once_until=now(bindparam("once_per", type_=Float)),
            expires_at=now(bindparam("expires_in", type_=Float)),
        )
        .on_conflict_do_nothing()
        .returning(n.seq)
    ),
    (*NewNotification._fields, *Keys._fields),
)
_END_WINDOW = Statement(
    update(notifications).where(n.once_key == bindparam("key"), n.once_until <= now()).values(once_key=None)
)
HOLDS_ONCE = n.once_key.is_not(None) & (n.once_until.is_(None) | (n.once_until > now()))
_HOLDER = union_all(
    *(
        select(n.seq).where(n.handler_id == bindparam("handler"), one_of(n[name], f"{name}s"), holds)
        for name, holds in zip(Keys._fields, (true(), true(), HOLDS_ONCE), strict=True)
    )
)


def insert(connection: Connection, new: NewNotification, keys: Keys, earlier: Sequence[Keys] = ()) -> Lane | None:
    """Returns the lane to wake, or None if it is a repeat. `earlier` are its keys under former names."""
    if any(map(any, earlier)) and _leave_to_holder(connection, new, earlier):
        return None
    if keys.once_key is not None:
        _END_WINDOW.send(connection, key=keys.once_key)
    seq = _INSERT.scalar(connection, **new._asdict(), **keys._asdict())
    if seq is None:
        _leave_to_holder(connection, new, [keys])
        return None
    return deliveries.add(connection, new.handler_id, seq, new.priority)


def _leave_to_holder(connection: Connection, new: NewNotification, keys: Sequence[Keys]) -> bool:
    """False if no notification has any of the keys."""
    lists = {f"{name}s": [key for each in keys if (key := getattr(each, name))] for name in Keys._fields}
    if seq := connection.scalar(_HOLDER, {"handler": new.handler_id, **lists}):
        stand_ins.add(connection, Kind.CHANNEL, n.seq == seq, new.causation_id)
    return seq is not None


_LOAD = Statement(select(notifications).where(among(n.seq, "seqs")))


def load(connection: Connection, seqs: list[int]) -> Sequence[Any]:
    return _LOAD.rows_later(connection, seqs=seqs)


# A status that is already "sending" means that an earlier attempt never reported back.
_BEGIN = Statement(
    update(notifications)
    .where(n.seq == bindparam("this"), n.expires_at.is_(None) | (n.expires_at > now()))
    .values(status="sending", attempts=n.attempts + 1, doubtful=n.doubtful | (n.status == "sending"))
    .returning(n.doubtful)
)


def begin_sending(connection: Connection, seq: int) -> Sequence[Any]:
    """Returns a row that says whether an earlier attempt is `doubtful`, or none if the notification has expired."""
    return _BEGIN.rows_later(connection, this=seq)


def replace_envelope(connection: Connection, seq: int, old: str, new: str) -> None:
    """Unless it has been erased meanwhile."""
    connection.execute(update(notifications).where(n.seq == seq, n.envelope == old).values(envelope=new))


def search(connection: Connection, limit: int | None, **equal: str | None) -> Sequence[Row[*tuple[Any, ...]]]:
    """Newest first."""
    wanted = [n[column] == value for column, value in equal.items() if value is not None]
    return connection.execute(select(notifications).where(*wanted).order_by(n.seq.desc()).limit(limit)).all()
