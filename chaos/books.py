"""The chaos application's own tables, and the rules that say what each order must lead to."""

from sqlalchemy import BigInteger, Column, Engine, Integer, MetaData, Table, Text, create_engine

from celerybus.store.urls import database_url

metadata = MetaData()

# A row commits with its event, so this table says which events exist.
orders = Table(
    "orders",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("customer", Integer, nullable=False),
)

# No unique key: the database must not hide an effect that is doubled.
effects = Table(
    "effects",
    metadata,
    Column("seq", Integer, primary_key=True),
    Column("what", Text, nullable=False),
    Column("subject", BigInteger, nullable=False),
)

EMITTERS = 2
SUBSCRIBERS = ("sync", "async", "keyed", "batch")
FINISHED = ("reserved", "charged", "shipped", "fulfilled")
UNDONE = ("reserved", "charged", "refunded", "released")


def is_paid(order: int) -> bool:
    """It gets a mail and a workflow's run."""
    return order % 25 == 0


def cannot_ship(order: int) -> bool:
    return order % 75 == 0


def fails_at_first(order: int) -> bool:
    return order % 199 == 0


def connect(url: str) -> Engine:
    patience = {"timeout": 30} if url.startswith("sqlite") else {"connect_timeout": 5}
    return create_engine(database_url(url), connect_args=patience, pool_pre_ping=True, max_overflow=-1)
