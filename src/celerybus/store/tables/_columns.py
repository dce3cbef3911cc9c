"""What the tables are built from."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

from celerybus.store.sql import Moment

metadata = MetaData()

Word = Text().with_variant(Text(collation="C"), "postgresql")  # compared as bytes, which is quicker


def required(name: str, kind: Any, **more: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **more)


def counter(name: str) -> Column[int]:
    return required(name, Integer, server_default=text("0"))


def partial_index(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, postgresql_where=text(where), sqlite_where=text(where))


def subject_table(name: str, *parts: Column[Any] | Index) -> Table:
    return Table(
        name,
        metadata,
        Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        required("id", Word),
        required("created_at", Moment),
        required("priority", Integer),
        Column("cause", Text),  # a dumped Cause
        Column("causation_id", Word),
        *parts,
        Index(f"{name}_id", "id", unique=True),
        partial_index(f"{name}_causation", "causation_id", where="causation_id IS NOT NULL"),
        sqlite_autoincrement=True,
    )


def progress_columns() -> list[Column[Any]]:
    return [
        required("handler_id", Integer),
        required("status", Text),
        Column("error", Text),
        Column("finished_at", Moment),
    ]
