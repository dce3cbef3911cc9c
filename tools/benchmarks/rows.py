"""The tables that the handlers fill and read."""

from sqlalchemy import Engine, create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

CREATE = text("CREATE TABLE benchmark_rows (subscriber int, number bigint, PRIMARY KEY (subscriber, number))")
COUNT = text("SELECT count(*) FROM benchmark_rows WHERE number >= :start AND number < :stop")
INSERT_SQL = "INSERT INTO benchmark_rows VALUES ({}, {}) ON CONFLICT DO NOTHING"
INSERT = text(INSERT_SQL.format(":subscriber", ":number"))
INSERT_MANY = text(
    "INSERT INTO benchmark_rows SELECT :subscriber, unnest(CAST(:numbers AS bigint[])) ON CONFLICT DO NOTHING"
)


def connect(url: str, connections: int = 5) -> Engine:
    return create_engine(url.replace("postgresql://", "postgresql+psycopg://"), pool_size=connections)


def insert_and_commit(engine: Engine, subscriber: int, number: int) -> None:
    with Session(engine) as session, session.begin():
        session.execute(INSERT, {"subscriber": subscriber, "number": number})


class Base(DeclarativeBase):
    pass


class Item(Base):
    """What a job walks in pages."""

    __tablename__ = "benchmark_items"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
