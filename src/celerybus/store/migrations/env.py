"""Alembic runs this file; `celerybus.store.schema` gives it a connection, or a dialect to print DDL for."""

from alembic import context

from celerybus.store.schema import VERSION_TABLE

given = context.config.attributes
context.configure(connection=given.get("connection"), dialect_name=given.get("dialect"), version_table=VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
