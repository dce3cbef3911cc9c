"""All that we use of Django's undocumented parts, under names of our own. Each is here for want of a public way.

Besides, `wrapper.py` subclasses the project's database backend. It overrides connect, ensure_connection,
create_cursor, close_if_unusable_or_obsolete, get_autocommit, set_rollback, on_commit, savepoint, savepoint_commit and
savepoint_rollback.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from django.db import connections, transaction
from django.db.utils import ConnectionHandler, DatabaseErrorWrapper, load_backend
from django.utils.asyncio import async_unsafe

__all__ = ["async_unsafe"]

Wrapper = Any  # a DatabaseWrapper. Each backend's has members of its own, which the stubs do not know


def is_testing() -> bool:
    """Whether a test runner has set up its environment. `mail.outbox` is no sign: a mail backend makes it too."""
    runner = sys.modules.get("django.test.utils")
    return hasattr(getattr(runner, "_TestState", None), "saved_data")


def intercept_connections(find: Callable[[str], Wrapper | None]) -> None:
    """Have `connections[alias]` ask `find` first. Django would go by the thread alone."""

    class Intercepted(ConnectionHandler):
        def __getitem__(self, alias: str) -> Any:
            return find(alias) or super().__getitem__(alias)

    connections.__class__ = Intercepted


# Making a connection


def wrapper_class_of(engine: str) -> Any:
    return load_backend(engine).DatabaseWrapper


def driver_of(wrapper_class: Any) -> Any:
    return getattr(wrapper_class, "Database", None)


def use_driver(wrapper: Wrapper, driver: object) -> None:
    wrapper.Database = driver


def driver_arguments(wrapper: Wrapper) -> dict[str, Any]:
    return dict(wrapper.get_connection_params())


def has_transaction_modes(wrapper_class: Any) -> bool:
    return hasattr(wrapper_class, "transaction_modes")


def share_between_threads(wrapper: Wrapper, *, is_shared: bool = True) -> None:
    (wrapper.inc_thread_sharing if is_shared else wrapper.dec_thread_sharing)()


def always_wrap(wrapper: Wrapper) -> list[Callable[..., Any]]:
    """The list that `connection.execute_wrapper()` adds to for the length of a block."""
    wrappers: list[Callable[..., Any]] = wrapper.execute_wrappers
    return wrappers


def after_connecting(wrapper: Wrapper, action: Callable[[], None]) -> None:
    """Unlike a receiver of `connection_created`, it is sure to come after all of those."""
    connect = wrapper.connect

    def connect_and_act() -> None:
        connect()
        action()

    wrapper.connect = connect_and_act


def report_errors(wrapper: Wrapper, report: Callable[[BaseException], None]) -> None:
    """Each error of the driver's, also one in fetching rows, which no execute wrapper sees."""
    wrapper.wrap_database_errors = _Reporting(wrapper, report)


class _Reporting(DatabaseErrorWrapper):
    def __init__(self, wrapper: Wrapper, report: Callable[[BaseException], None]) -> None:
        super().__init__(wrapper)
        self._kind, self._report = wrapper.Database.Error, report

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, self._kind):
            self._report(error)
        super().__exit__(kind, error, traceback)


def spell_row_locks(wrapper: Wrapper, sql: str) -> None:
    """Where the database has no FOR UPDATE, Django would leave no trace of `select_for_update()` in the statement."""
    if not wrapper.features.has_select_for_update:
        for option in ("", "_nowait", "_skip_locked", "_of"):
            setattr(wrapper.features, f"has_select_for_update{option}", True)
        wrapper.features.has_select_for_no_key_update = True
        wrapper.ops.for_update_sql = lambda **_: sql


# Its transaction


def driver_connection(wrapper: Wrapper) -> Any:
    """As a query would get it, or the error that a query would meet."""
    wrapper.ensure_connection()
    wrapper.close_if_health_check_failed()
    wrapper.ensure_connection()
    wrapper.validate_thread_sharing()
    wrapper.validate_no_broken_transaction()
    return wrapper.connection


def raise_as_django(wrapper: Wrapper, error: BaseException) -> None:
    with wrapper.wrap_database_errors:
        raise error from None


def is_in_atomic(wrapper: Wrapper) -> bool:
    return bool(wrapper.in_atomic_block)


def commits_each_statement(wrapper: Wrapper) -> bool:
    """Unlike `get_autocommit`, it may be asked on an event loop."""
    return bool(wrapper.autocommit and not wrapper.in_atomic_block)


def seem_in_atomic(wrapper: Wrapper) -> None:
    """Without connecting. The block in the list is what refuses `durable=True`."""
    wrapper.in_atomic_block = True
    wrapper.atomic_blocks = [transaction.atomic(wrapper.alias)]


def has_inner_block(wrapper: Wrapper) -> bool:
    return bool(wrapper.savepoint_ids)


def must_roll_back(wrapper: Wrapper) -> bool:
    return bool(wrapper.needs_rollback)


def cause_of_rollback(wrapper: Wrapper) -> BaseException | None:
    cause: BaseException | None = wrapper.rollback_exc
    return cause


def require_unbroken(wrapper: Wrapper) -> None:
    wrapper.validate_no_broken_transaction()


def note_broken(wrapper: Wrapper, error: BaseException) -> None:
    if wrapper.in_atomic_block:
        wrapper.needs_rollback, wrapper.rollback_exc = True, error


# A QuerySet


class Shape(NamedTuple):
    is_sliced: bool
    combined_by: str | None  # such as "union"
    ordering: tuple[object, ...]
    is_reversed: bool
    annotations: list[str]
    merged_by: list[str] | None  # if one result may stand for several rows, the names of what those rows share


def shape_of(rows: Any) -> Shape:
    query, merged_by = rows.query, None
    is_of_values = query.values_select or query.selected
    if query.distinct_fields:
        merged_by = list(query.distinct_fields)
    elif is_of_values and (query.distinct or isinstance(query.group_by, tuple)):
        merged_by = [*query.values_select, *query.annotation_select]
    ordering = tuple(query.order_by)
    return Shape(
        query.is_sliced, query.combinator, ordering, not query.standard_ordering, [*query.annotations], merged_by
    )


def filters_of(rows: Any) -> Iterator[tuple[str, object]]:
    """The field and the value of each."""
    for each in rows.query.where.leaves():
        yield str(getattr(getattr(each, "lhs", None), "target", "")), getattr(each, "rhs", None)
