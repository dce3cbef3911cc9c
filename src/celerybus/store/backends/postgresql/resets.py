"""Returns a PostgreSQL connection to the state in which the application's own listeners first left it."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from sqlalchemy import Dialect, Engine, event

from celerybus.store.backends.postgresql.connections import reported
from celerybus.store.backends.postgresql.spelling import quoted_text
from celerybus.store.backends.statements import is_idle

_BASELINE = "celerybus_baseline"
SETUP = "celerybus_setup"  # in a connection's `info`: the statements with which the application set it up

# An expression whose value differs between servers, and after a restart or a crash, which clears the statistics.
SERVER_LIFE = (
    "concat(extract(epoch FROM pg_postmaster_start_time()), ' ', "
    "(SELECT extract(epoch FROM stats_reset) FROM pg_stat_bgwriter))"
)
_FACTS = (
    f"SELECT {SERVER_LIFE}, pg_backend_pid(), session_user, current_setting('role'), "
    "pg_my_temp_schema() != 0 AND EXISTS (SELECT FROM pg_class WHERE relnamespace = pg_my_temp_schema()), "
    "current_setting('default_transaction_read_only') = 'on'"
)
_SETTINGS = (
    "SELECT name, current_setting(name), source = 'session' FROM pg_settings WHERE source IN ('session', 'client') "
    "AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')"
)
_DOTTED = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+"
_OF_THE_DRIVER = {"application_name", "client_encoding", "DateStyle"}

# Clears state that handlers seldom leave. Closing the connection would do so too, but not behind a pooler.
THOROUGH = ("RESET SESSION AUTHORIZATION", "CLOSE ALL", "UNLISTEN *", "DEALLOCATE ALL")


class Baseline(NamedTuple):
    reset: tuple[str, ...]  # the statements that return the connection to this state
    likeness: object  # equal for two connections on which a statement means the same
    server_life: str
    reported_pid: int | None  # of the server's process, as the driver was told it
    encoding: str | None
    is_pooled: bool
    is_read_only: bool
    has_temporary: bool  # a listener made temporary tables, so the reset drops none


def setting(values: Iterable[tuple[str, str]], *, local: bool) -> list[str]:
    return [f"set_config({quoted_text(name)}, {quoted_text(value)}, {local})" for name, value in values]


def baseline_of(pooled: Any) -> Baseline:
    """Read once for each of a pool's connections."""
    known: Baseline | None = pooled.info.get(_BASELINE)
    if known is None:
        known = pooled.info[_BASELINE] = _read(pooled, pooled.info.pop(SETUP, ()))
    return known


def _read(pooled: Any, setup: Collection[str]) -> Baseline:
    driver, cursor = pooled.driver_connection, pooled.dbapi_connection.cursor()

    def rows(query: str) -> list[Any]:
        cursor.execute(query)
        return list(cursor.fetchall())

    was_idle = is_idle(driver)
    [(life, pid, user, role, has_temporary, is_read_only)] = rows(_FACTS)
    found = rows(_SETTINGS)
    if setup:
        found += rows(_custom_settings(" ".join(setup)))
    cursor.close()
    if was_idle:
        pooled.dbapi_connection.rollback()

    # RESET ALL leaves the role alone, and some settings may be allowed only to the user who logged in.
    values = [("role", "none"), *((name, value) for name, value, is_set in found if is_set)]
    calls = setting(values + [("role", role)] * (role != "none"), local=False)
    calls += ["pg_advisory_unlock_all()"] * (not any("advisory_lock" in each for each in setup))
    reported_pid = getattr(getattr(driver, "info", None), "backend_pid", None)
    return Baseline(
        reset=("RESET ALL", f"SELECT {', '.join(calls)}", *["DISCARD TEMP"] * (not has_temporary)),
        likeness=(user, role, {name: value for name, value, _ in found if name not in _OF_THE_DRIVER}),
        server_life=life,
        reported_pid=reported_pid,
        encoding=reported(driver, "client_encoding"),
        is_pooled=reported_pid not in (None, pid),  # a pooler makes one up
        is_read_only=is_read_only,
        has_temporary=has_temporary,
    )


def _custom_settings(setup: str) -> str:
    """pg_settings omits custom settings like `app.region`, so their names are sought in the setup and its functions."""
    words = quoted_text(" ".join(set(re.findall(r"\w+", setup.lower()))))
    named = quoted_text(" ".join(re.findall(_DOTTED, setup.replace('"', ""))))
    return (
        f"SELECT DISTINCT name[1], current_setting(name[1], true), true FROM (SELECT {named} AS source UNION ALL "
        f"SELECT prosrc FROM pg_proc WHERE proname = ANY(CAST(string_to_array({words}, ' ') AS name[]))) AS sources, "
        f"regexp_matches(source, {quoted_text(_DOTTED)}, 'g') AS name WHERE current_setting(name[1], true) != ''"
    )


class Lasting:
    """What a job has SET for the session, to be set again where a rollback or a reset between pages has undone it."""

    def __init__(self, read: Callable[[Sequence[str]], dict[str, str]]) -> None:
        self._read = read
        self._names: set[str] = set()
        self._values: dict[str, str] = {}
        self._hidden: dict[str, str] = {}  # the values that a SET LOCAL covers in this transaction

    def before(self, settings: Iterable[tuple[str, bool]]) -> None:
        for name, lasts in settings:
            if lasts:
                self._names.add(name)
                self._hidden.pop(name, None)
            elif name in self._names and name not in self._hidden:
                self._hidden |= self._read([name])

    def remember(self) -> None:
        if self._names:
            self._values = self._read(sorted(self._names, key=lambda name: name == "role")) | self._hidden

    def committed(self) -> None:
        """After a commit the server keeps the settings itself."""
        self._values = {}

    def begin(self) -> list[str]:
        """The statement, if any, with which a new transaction must start."""
        self._hidden = {}
        return [f"SELECT {', '.join(setting(self._values.items(), local=False))}"] if self._values else []


_watched: WeakSet[Dialect] = WeakSet()  # an engine shares its dialect with its `execution_options()` variants


def watch(engine: Engine) -> None:
    """Learn what an application's listeners do to each connection that its engine makes from now on."""
    if engine.dialect in _watched:
        return
    _watched.add(engine.dialect)
    options = str(engine.url.query.get("options", "")).replace("-c", " ")

    @event.listens_for(engine, "connect", insert=True)
    def overhear(_connection: object, record: Any) -> None:
        setup = record.info[SETUP] = [options]
        if engine.dialect.driver == "psycopg2" or (engine.dialect.driver == "psycopg" and not engine.dialect.is_async):
            _record_statements(record, setup)

    @event.listens_for(engine, "checkout", insert=True)
    def read_baseline(_connection: object, record: Any, _proxy: object) -> None:
        """After every "connect" listener, and before any that sets the connection up for one use."""
        if _BASELINE not in record.info:
            driver = record.driver_connection
            if isinstance(getattr(driver, "cursor_factory", None), type) and hasattr(driver.cursor_factory, "plain"):
                driver.cursor_factory = driver.cursor_factory.plain
            baseline_of(record)

    if not engine.dialect.is_async:
        engine.dispose()


def _record_statements(record: Any, setup: list[str]) -> None:
    driver = record.driver_connection
    with driver.cursor() as cursor:
        base: Any = type(cursor)

    class Recording(base):  # type: ignore[misc]
        plain = driver.cursor_factory

        def execute(self, query: object, *values: object, **options: object) -> Any:
            setup.append(f"{query} {values} {options}")
            return super().execute(query, *values, **options)

    driver.cursor_factory = Recording
