"""Each library's private parts are used in one module at most, and an upgrade that removes one is told by name."""

import ast
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import aiosqlite
import billiard.pool
import pytest
import sqlalchemy
from celery.concurrency import prefork
from kombu.transport import virtual
from kombu.utils.objects import cached_property
from packaging.version import Version
from sqlalchemy import Connection, Pool, QueuePool, event, log, util
from sqlalchemy.engine.base import OptionEngineMixin
from sqlalchemy.ext.asyncio import result as async_result
from sqlalchemy.orm import Session

import celerybus
from celerybus.store.sqlalchemy_internals import InterceptedConnection, before_each_connection, repoint

PACKAGE = Path(celerybus.__file__).parent

# For each module, the private names that it uses, and the code of the library in which each must still appear.
ALLOWED = {
    "store/sqlalchemy_internals.py": {
        "_begin_impl": Connection,
        "_commit_impl": Connection,
        "_rollback_impl": Connection,
        "_execute_context": Connection,
        "_handle_dbapi_exception": Connection,
        "raw_connection": Connection,
        "dispatch": Session,
        "_dispatch": Pool,
        "for_modify": event.attr,
        "_proxied": OptionEngineMixin,
        "_do_get": QueuePool,
        "_do_return_conn": QueuePool,
        "_sqla_logger_namespace": log,
        "_async_soft_close": async_result,
        "_Session__binds": Session,
        "await_only": util,
        "greenlet_spawn": util,
        "in_greenlet": util.concurrency,
    },
    "celery/internals.py": {
        "_max_workers": ThreadPoolExecutor,
        "_pool": prefork.TaskPool,
        "_processes": billiard.pool.Pool,
        "_putlock": billiard.pool.Pool,
    },
    "model/property_locks.py": {"lock": cached_property},
    "django/internals.py": {"_TestState": "django.test.utils"},
    "celery/embedded.py": dict.fromkeys(
        ["_active_queues", "_deliver", "_get", "_get_many", "_new_queue", "_purge", "_put", "_size"], virtual.base
    ),
    "store/backends/sqlite/handler_connection.py": {"_conn": aiosqlite.Connection},
}
ONLY_IF = {
    "_async_soft_close": Version(sqlalchemy.__version__) >= Version("2.0.44"),
    "_Session__binds": not hasattr(Session(), "binds"),
}
DOCUMENTED = {"_asdict", "_exit", "_fields", "_make", "_mapping", "_meta", "_replace"}
UNDOCUMENTED_MODULES = re.compile(r"sqlalchemy\.util|psycopg\.(generators|waiting)|(?!celerybus).*\._[a-z]")
MODULES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*[^_]|dispatch", name) and name not in DOCUMENTED


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def read_in(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(_, name)
                | ast.keyword(name)
                | ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_])
            ):
                yield name


def imported_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if UNDOCUMENTED_MODULES.match(f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")):
                    yield alias.name


def inherited_in(path, tree):
    """The private names that a module's classes use, and that a base class from a library has too."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.bases and "migrations" not in path:
            module = import_module(f"celerybus.{path.removesuffix('.py').replace('/', '.')}")
            foreign = [base for base in getattr(module, node.name).__mro__ if "celerybus" not in base.__module__]
            for name in filter(is_private, {*defined_in(node), *read_in(node)}):
                if any(name in vars(base) for base in foreign):
                    yield name


# Django has no mark for what is undocumented. These are the names that django/internals.py uses, by their module.
OF_DJANGO = {
    "django.db.backends.base.base": "in_atomic_block atomic_blocks savepoint_ids needs_rollback rollback_exc "
    "autocommit execute_wrappers wrap_database_errors inc_thread_sharing dec_thread_sharing validate_thread_sharing "
    "validate_no_broken_transaction close_if_health_check_failed get_connection_params "
    "close_if_unusable_or_obsolete connect ensure_connection get_autocommit on_commit savepoint savepoint_commit "
    "savepoint_rollback set_rollback create_cursor",
    "django.db.backends.sqlite3.base": "Database transaction_modes",
    "django.db.utils": "load_backend DatabaseErrorWrapper ConnectionHandler",
    "django.utils.asyncio": "async_unsafe",
    "django.db.models.sql.compiler": "has_select_for_update has_select_for_no_key_update for_update_sql",
    "django.db.models.sql.query": "values_select selected distinct_fields group_by annotation_select combinator "
    "is_sliced standard_ordering",
    "django.db.models.sql.where": "leaves",
}


@pytest.mark.parametrize("module", OF_DJANGO)
def test_django_still_has_the_names_of(module):
    source = (Path(pytest.importorskip("django").__file__).parents[1] / f"{module.replace('.', '/')}.py").read_text()
    ours = (PACKAGE / "django/internals.py").read_text()

    for name in OF_DJANGO[module].split():
        assert re.search(rf"\b{name}\b", ours), f"django/internals.py no longer uses {name}"
        assert re.search(rf"\b{name}\b", source), f"django/internals.py needs {name}, which {module} has lost"


def test_private_parts_are_used_only_where_they_are_listed():
    ours = {name for path, tree in MODULES.items() for name in set(defined_in(tree)) - set(ALLOWED.get(path, ()))}
    unlisted = {}
    for path, tree in MODULES.items():
        used = {*filter(is_private, set(read_in(tree)) - ours), *imported_in(tree), *inherited_in(path, tree)}
        if names := used - set(ALLOWED.get(path, ())):
            unlisted[path] = names

    assert unlisted == {}


@pytest.mark.parametrize(("path", "name"), [(path, name) for path, names in ALLOWED.items() for name in names])
def test_the_library_still_has(path, name):
    owner = ALLOWED[path][name]
    if isinstance(owner, str):
        pytest.importorskip(owner.partition(".")[0])
    source = inspect.getsource(import_module(owner) if isinstance(owner, str) else owner)

    assert re.search(rf"\b{name}\b", (PACKAGE / path).read_text()), f"{path} no longer uses {name}"
    if ONLY_IF.get(name, True):
        assert re.search(rf"\b{name.removeprefix('_Session')}\b", source), (
            f"{path} needs {name}, which {owner} has lost"
        )


def test_sqlalchemy_still_lets_an_engine_be_repointed_before_it_connects(tmp_path):
    engine, other = (sqlalchemy.create_engine(f"sqlite:///{tmp_path}/{name}.db") for name in ("own", "other"))

    with before_each_connection(lambda asked: repoint(asked, {"pool": other.pool})), engine.connect():
        assert [path.name for path in tmp_path.iterdir()] == ["other.db"]
    other.dispose()


def test_sqlalchemy_still_lets_the_raw_commit_and_rollback_be_intercepted():
    ended = []
    with InterceptedConnection(sqlalchemy.create_engine("sqlite://")) as connection:
        connection.intercept_raw_endings(lambda: ended.append("commit"), lambda: ended.append("rollback"))
        connection.connection.commit()
        connection.connection.rollback()
        connection.restore_raw_endings()
        connection.connection.commit()

    assert ended == ["commit", "rollback"]
