"""For the pytest plugin: a database that is a test's PostgreSQL connection."""

from sqlalchemy import Engine

from celerybus.store.backends.borrowed import Lender
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.postgresql.borrowed import BorrowedHandlerConnection
from celerybus.store.backends.postgresql.database import PostgresDatabase


class BorrowedPostgres(BorrowedDatabase, PostgresDatabase):
    def __init__(self, lender: Lender, schema: str | None) -> None:
        super().__init__(lender, commits_each_statement=lender.driver.autocommit)
        self.schema = schema

    def handler_connection(self, engine: Engine) -> HandlerConnection:
        return BorrowedHandlerConnection(engine, self, self.home)
