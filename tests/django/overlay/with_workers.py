"""What only real workers can show."""

import socket
import time
from pathlib import Path

import pytest
from django.db import connection, transaction

from either_way import note, rows
from probes.models import Row
from shop.celery import bus

on_postgresql = pytest.mark.skipif(connection.vendor != "postgresql", reason="it needs a server")


def test_a_constraint_that_is_checked_at_the_commit_fails_the_attempt(settle):
    bus.emit("probe.dangling", {})

    [error] = settle()
    assert error.startswith("IntegrityError")
    assert rows()


def test_a_second_database_is_outside_the_transaction(settle):
    bus.emit("probe.elsewhere", {})

    assert settle() == []
    assert Row.objects.using("other").count() == 3


def test_async_calls_that_wait_for_one_row_all_commit(settle):
    Row.objects.create(what="counter", number=0)
    bus.emit_many([("probe.counts", {})] * 30)

    assert settle() == []
    assert Row.objects.get().number == 60


def test_calls_on_threads_each_have_a_transaction_and_share_few_connections(settle):
    bus.emit_many(("probe.threaded", {"what": number}) for number in range(60))

    assert settle() == []
    assert rows(*(f"{number} 3" for number in range(60)))
    if connection.vendor == "postgresql":
        assert 1 < max(Row.objects.values_list("number", flat=True)) <= 10


def test_select_for_update_loses_no_update(settle):
    Row.objects.create(what="counter", number=0)
    bus.emit_many([("probe.increments", {})] * 20)

    assert settle() == []
    assert Row.objects.get().number == 20


def test_only_the_wake_up_waits_for_the_commit(settle, monkeypatch):
    woken = []
    monkeypatch.setattr(bus.runtime.wake_up_sender, "later", woken.append)
    with transaction.atomic():
        note("undone")
        transaction.set_rollback(True)
    with transaction.atomic():
        note("kept")
        assert woken == []

    assert len(woken) == 1
    assert settle() == []


@pytest.mark.skipif(connection.vendor != "sqlite", reason="it has one write lock")
def test_a_block_that_reads_and_then_writes_is_not_refused_beside_workers(settle):
    bus.emit_many([("probe.note", {"what": "busy"})] * 100)
    for _ in range(10):
        with transaction.atomic():
            Row.objects.count()
            time.sleep(0.03)
            Row.objects.create(what="mine")

    assert settle() == []
    assert Row.objects.count() == 110


@on_postgresql
def test_connections_to_a_second_database_are_bounded_and_freed(settle):
    bus.emit("probe.slow_elsewhere", {})
    bus.emit_many([("probe.reads_elsewhere", {})] * 60)

    assert len(settle()) == 1
    assert max(Row.objects.values_list("number", flat=True)) <= 20
    with connection.cursor() as cursor:
        deadline = time.monotonic() + 10
        while cursor.rowcount:
            assert time.monotonic() < deadline
            cursor.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'")


def test_a_thread_that_outlives_its_call_writes_nothing(settle):
    bus.emit("probe.leaves_a_thread", {})

    [error] = settle()
    deadline = time.monotonic() + 20
    while not Path("thread.ended").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert "TimeLimitExceeded" in error
    assert rows()


@on_postgresql
def test_a_time_limit_ends_a_statement(settle):
    bus.emit("probe.slow_statement", {})
    [error] = settle()
    note("next")
    settle()

    assert "TimeLimitExceeded" in error
    assert rows("next")


@on_postgresql
def test_a_handler_starts_with_the_connection_as_the_project_sets_it_up(settle):
    bus.emit_many([("probe.settings", {}), ("probe.settings_elsewhere", {})] * 5)

    assert settle() == []
    assert rows(*["north 0", "north"] * 5)


@on_postgresql
def test_connections_last_from_one_task_to_the_next(settle):
    for _ in range(8):
        bus.emit("probe.backend", {})
        settle()

    assert len(set(Row.objects.values_list("number"))) == len(set(Row.objects.values_list("what")))


@on_postgresql
def test_an_emit_adds_one_round_trip(settle):
    from harness import Proxy

    class Counting(Proxy):
        """Holds each answer back for a moment, so that all that is sent without waiting arrives before it."""

        trips, is_answered = 0, True

        def _pump(self, link, source, sink):
            while data := source.recv(65536):
                if source is link.client:
                    self.trips += self.is_answered
                else:
                    time.sleep(0.05)
                self.is_answered = source is not link.client
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def trips_of(work):
        before = proxy.trips
        work()
        return proxy.trips - before

    def reconnect(port):
        connection.close()
        connection.close_pool()
        connection.settings_dict["PORT"] = port

    port = connection.settings_dict["PORT"]
    with Counting(port) as proxy:
        reconnect(proxy.port)
        try:
            with transaction.atomic():
                note("first")
                assert trips_of(lambda: note("in a transaction")) == 1
                assert trips_of(lambda: note("keyed", idempotency_key="once")) == 3
            assert trips_of(lambda: note("alone")) == 1
        finally:
            reconnect(port)
    assert settle() == []
