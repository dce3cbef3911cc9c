"""The chaos application's own tables, and the rules that say what each order must lead to."""

from dataclasses import dataclass

from sqlalchemy import BigInteger, Column, Engine, Integer, MetaData, Table, Text, create_engine

from celerybus.store.crashes import MAX_CRASHES, SUSPECT
from celerybus.store.urls import database_url

metadata = MetaData()

# A row commits with its event, so this table says which events exist.
orders = Table(
    "orders",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("customer", Integer, nullable=False),
    Column("rogue", Text),  # the misbehaving handler that it also goes to
)

# No unique key: the database must not hide an effect that is doubled.
effects = Table(
    "effects",
    metadata,
    Column("seq", Integer, primary_key=True),
    Column("what", Text, nullable=False),
    Column("subject", BigInteger, nullable=False),
    Column("tenant", Text),  # what its handler found of another's context, setting or role
)

EMITTERS = 2
SUBSCRIBERS = ("sync", "async", "keyed", "batch")
FINISHED = ("reserved", "charged", "shipped", "fulfilled")
UNDONE = ("reserved", "charged", "refunded", "released")
PARCELS = 3
SPLIT_STEPS = ("opened", "received", *(f"packed {number}" for number in range(PARCELS)))


@dataclass(frozen=True)
class Fate:
    """How a misbehaving handler's delivery must end, and after how many calls if no fault strikes it."""

    ending: str
    calls: int = 1
    has_effect: bool = False
    unrecorded: int = 0  # further calls that may end their process while it is not known who did


_DONE, _FAILS_TWICE = Fate("done", has_effect=True), Fate("failed", 2)
KILLED_TOO_OFTEN = Fate("failed", MAX_CRASHES)

# Orders go to these in turn. Those that hold a process up for long stand apart.
ROGUES = {
    "holds_the_gil": _DONE,
    "sets_a_tenant": _DONE,
    "exits": _FAILS_TWICE,
    "raises_odd_attributes": _FAILS_TWICE,
    "sets_a_tenant_async": _DONE,
    "idles_in_a_transaction": _DONE,
    "fails_in_a_group": Fate("failed"),
    "raises_odd_text": _FAILS_TWICE,
    "hangs_in_c": _FAILS_TWICE,
    "exits_async": _FAILS_TWICE,
    "turns_read_only": Fate("done"),
    "skips_in_a_group": Fate("skipped"),
    "runs_a_slow_statement": _DONE,
    "raises_its_own_cause": _FAILS_TWICE,
    "ends_its_process": Fate("failed", MAX_CRASHES, unrecorded=SUSPECT),
    "raises_cancelled": _FAILS_TWICE,
    "sets_a_local_schema": _DONE,
    "raises_no_exception": _FAILS_TWICE,
    "hangs_on_a_thread": _FAILS_TWICE,
}
OUTLAST_A_TIMEOUT = ("idles_in_a_transaction", "runs_a_slow_statement")
END_THEIR_PROCESS = ("hangs_in_c", "ends_its_process")
GIL_SECONDS = 10  # past the lease on a claim


def fate_of(rogue: str, *, managed: bool) -> Fate:
    return _FAILS_TWICE if managed and rogue in OUTLAST_A_TIMEOUT else ROGUES[rogue]


def is_paid(order: int) -> bool:
    """It gets a mail and a workflow's run."""
    return order % 25 == 0


def cannot_ship(order: int) -> bool:
    return order % 75 == 0


def fate_of_split(order: int) -> str:
    return ("succeeds", "fails", "succeeds", "is withdrawn", "is cancelled")[order // 25 % 5]


def is_run_by_its_emitter(order: int) -> bool:
    """With `bus.run`, which races with the subscriber that starts the same run."""
    return order % 75 == 0


def fails_at_first(order: int) -> bool:
    return order % 199 == 0


def notes_on(order: int) -> str:
    """Now and then, almost as much as a payload may hold."""
    return f"{order:9}" * 100_000 if order % 251 == 0 else ""


def connect(url: str) -> Engine:
    patience = {"timeout": 30} if url.startswith("sqlite") else {"connect_timeout": 5}
    return create_engine(database_url(url), connect_args=patience, pool_pre_ping=True, max_overflow=-1)
