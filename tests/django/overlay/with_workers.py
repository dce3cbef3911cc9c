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
    bus.emit_many([("probe.settings", {})] * 5)

    assert settle() == []
    assert rows(*["north 0"] * 5)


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
            assert trips_of(lambda: note("alone")) == 1
        finally:
            reconnect(port)
    assert settle() == []
