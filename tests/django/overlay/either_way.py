"""What holds with real workers, and under `testbus` too."""

import asyncio
import time
from contextlib import suppress
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import IntegrityError, transaction
from django.test import Client

from celerybus import BusError, RunFailed
from orders.models import Invoice, Order
from probes.models import Row
from probes.workflows import between_steps, here_and_now, rolls_a_step_back, saga
from shop.celery import bus


def rows(*expected):
    """A callback or a hook runs a moment after its delivery has ended."""
    deadline = time.monotonic() + 10
    while (found := sorted(Row.objects.values_list("what", flat=True))) != sorted(expected):
        assert time.monotonic() < deadline, found
        time.sleep(0.02)
    return True


def note(what, **options):
    return bus.emit("probe.note", {"what": what}, **options)


def test_an_emit_joins_atomic_and_its_savepoints(settle):
    note("alone")
    with suppress(KeyError), transaction.atomic():
        note("rolled back")
        note("rolled back, with a key", idempotency_key="k")
        raise KeyError
    with transaction.atomic():
        note("outer")
        with suppress(KeyError), transaction.atomic():
            bus.emit_many([("probe.note", {"what": "inner"})] * 2)
            raise KeyError
        assert note("keyed", idempotency_key="k") == note("repeated", idempotency_key="k")

    assert settle() == []
    assert rows("alone", "outer", "keyed")


def test_an_erasure_joins_it_too(settle):
    person = f"c_{time.time_ns()}"
    first = note(person, idempotency_key=person)
    bus.notify(to=f"{person}@example.com", channel="email", template="receipt")
    assert settle() == []
    with transaction.atomic():
        assert bus.erase(person).events == 1
        transaction.set_rollback(True)
    said = StringIO()
    call_command("bus", "erase", person, "--yes", stdout=said)

    assert "Erased 1 event, 1 notification" in said.getvalue()
    assert async_to_sync(bus.aerase)(person).by_name == {}
    assert note(person, idempotency_key=person) == first


def test_a_notification_a_start_and_an_async_emit_join_it_too(settle):
    with transaction.atomic():
        bus.notify(to="undone@example.com", channel="email", template="receipt")
        assert bus.notifications(to="undone@example.com")[0].created_at.utcoffset() is not None
        bus.start(saga)
        async_to_sync(bus.aemit)("probe.note", {"what": "undone"})
        transaction.set_rollback(True)
    async_to_sync(bus.aemit)("probe.note", {"what": "kept"})

    assert settle() == []
    assert rows("kept")
    assert bus.notifications(to="undone@example.com") == []


def test_an_emit_is_refused_in_a_broken_transaction_and_on_an_event_loop(settle):
    async def view():
        note("lost")

    with transaction.atomic():
        with suppress(IntegrityError):
            Row.objects.create(what=None)
        with pytest.raises(transaction.TransactionManagementError):
            note("lost")
    with pytest.raises(BusError, match="aemit"):
        asyncio.run(view())

    assert settle() == []
    assert rows()


def test_an_emit_joins_the_transaction_of_a_request(settle):
    client = Client(headers={"host": "localhost"})
    answers = [client.post("/orders/", {"email": "ada@example.com", "total": total}) for total in (5000, 40)]

    assert [each.status_code for each in answers] == [400, 201]
    assert settle() == []
    assert (Order.objects.get().status, Invoice.objects.get().amount) == ("shipped", 40)
    assert [each.status for each in bus.notifications(to="ada@example.com")] == ["sent"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("retried", ["attempt 3", "emit 3", "callback 3"]),
        ("async_retried", ["attempt 3", "emit 3", "callback 3"]),
        ("nested", ["kept", "kept emit", "kept callback"]),
        ("async_nested", ["kept", "kept emit", "kept callback"]),
        ("unawaited_emits", ["kept"]),
        ("beside_a_block", ["kept", "kept emit"]),
        ("sync_beside_a_block", ["kept", "kept emit"]),
        ("creates_side_by_side", ["0", "1", "2", "3", "4"]),
        ("reads_and_emits_side_by_side", ["a", "b", "c"]),
        ("only_a_callback", ["callback"]),
        ("rolls_back", []),
        ("untouched", []),
        ("round_trip", ["checked"]),
    ],
)
def test_a_handlers_work_commits_once(settle, name, expected):
    bus.emit(f"probe.{name}", {})

    assert settle() == []
    assert rows(*expected)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("swallows", "caught an error"),
        ("swallows_as_sql", "caught an error"),
        ("commits_on_the_driver", "cannot end them itself"),
        ("commits_as_sql", "cannot run COMMIT"),
        ("commits", "forbidden when an 'atomic' block is active"),
        ("durable", "durable atomic block"),
        ("uses_session", "there is no ctx.session"),
        ("blocks_the_loop", "SynchronousOnlyOperation"),
    ],
)
def test_a_handler_that_cannot_commit_whole_fails(settle, name, error):
    bus.emit(f"probe.{name}", {})

    [found] = settle()
    assert error in found
    assert rows()


def test_a_failure_hook_can_use_the_orm(settle):
    bus.emit("probe.fails", {})

    assert len(settle()) == 1
    assert rows("hook")


def test_each_step_commits_with_its_record(settle):
    bus.start(saga)

    assert settle() == []
    assert rows("first, undone", "second 2")


def test_a_workflow_runs_in_the_caller_but_not_inside_atomic(settle):
    with transaction.atomic(), pytest.raises(BusError, match="inside atomic"):
        bus.run(here_and_now)

    assert Row.objects.get(pk=bus.run(here_and_now)).what == "first"
    assert rows("first", "second 2")


def test_the_result_of_a_run_is_read_once_its_start_has_committed(settle):
    with transaction.atomic():
        run_id = bus.start(here_and_now)

    assert settle() == []
    assert Row.objects.get(pk=bus.result(here_and_now, run_id)).what == "first"
    with transaction.atomic():
        assert bus.result(here_and_now, run_id) == async_to_sync(bus.aresult)(here_and_now, run_id)
    with pytest.raises(BusError, match="There is no run"):
        bus.result(here_and_now, "run_unknown")


def test_a_cancel_joins_atomic(settle):
    kept, cancelled = (note(what, delay=2) for what in ("kept", "cancelled"))
    with transaction.atomic():
        assert bus.cancel(cancelled)
        with transaction.atomic():
            assert bus.cancel(kept)
            transaction.set_rollback(True)

    assert settle() == []
    assert rows("kept")


def test_a_step_cannot_be_done_and_rolled_back(settle):
    with pytest.raises(RunFailed, match="would still count as done"):
        bus.run(rolls_a_step_back)

    assert rows()


def test_a_workflow_cannot_use_the_orm_between_steps(settle):
    bus.start(between_steps)

    [error] = settle()
    assert "only in a step" in error
    assert rows()


@pytest.mark.parametrize("job", ["walk", "async_walk"])
def test_a_job_resumes_after_the_last_page_that_committed(settle, job):
    names = [Row.objects.create(what=f"row {number}", number=0).what for number in range(8)]
    call_command("bus", "trigger", job, stdout=StringIO())

    assert settle() == []
    assert rows(*names, "page", "page", "page")
    assert list(Row.objects.filter(what__in=names).values_list("number", flat=True)) == [1] * 8


def test_pages_cannot_commit_a_part_of_a_block(settle):
    call_command("bus", "trigger", "walk_in_a_block", stdout=StringIO())

    [error] = settle()
    assert "still open" in error
    assert rows()
