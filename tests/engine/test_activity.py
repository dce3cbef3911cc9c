"""What a supervisor concludes from a pool process's shared memory."""

import json

import pytest
from sqlalchemy import update

from celerybus.engine.activity import Activity
from celerybus.engine.shared_memory import Layout, SharedMemory
from celerybus.model.options import Retry
from celerybus.store import fan_out
from celerybus.store.crashes import LastActivity, rescue
from celerybus.store.cursors import START
from celerybus.store.settling import Claim
from celerybus.store.tables import Kind, deliveries

PAST, FUTURE = 1e-9, 1e12


def show(display, subject, deadline=FUTURE, **retry):
    display.show(deadline, subject, Claim(Kind.SUBSCRIBER, 1, token=2**52 - subject), Retry(**retry))


def process(*, sync=None, on_loop=None, waiting=None, async_calls=0, other_tasks=0):
    """The calls have the subjects 1, 2 and 3, and are given by their deadlines."""
    activity = Activity.private()
    activity.open(7)
    displays = sync and activity.take_display(), activity.event_loop, activity.first_due
    for subject, (display, deadline) in enumerate(zip(displays, (sync, on_loop, waiting), strict=True), 1):
        if deadline:
            show(display, subject, deadline)
    activity.count_async_calls(async_calls)
    activity.note_other_tasks(other_tasks)
    return activity


def blamed(activity):
    call = activity.last().call
    return call and call.subject


@pytest.mark.parametrize(
    ("doing", "subject"),
    [
        ({"sync": FUTURE}, 1),
        ({"on_loop": FUTURE, "async_calls": 50}, 2),
        ({"waiting": FUTURE, "async_calls": 1}, 3),
        ({}, None),
        ({"waiting": FUTURE, "async_calls": 2}, None),
        ({"sync": FUTURE, "waiting": FUTURE, "async_calls": 1}, None),
        ({"waiting": FUTURE, "async_calls": 1, "other_tasks": 1}, None),
    ],
)
def test_a_crash_is_blamed_on_a_call_only_if_nothing_else_could_have_caused_it(doing, subject):
    assert blamed(process(**doing)) == subject


def test_when_several_things_ran_the_sync_calls_are_named_so_that_their_slices_are_spared():
    last = process(sync=FUTURE, waiting=FUTURE, async_calls=1).last()
    assert [call.subject for call in last.under_way] == [1]
    assert LastActivity.load(json.dumps(last)) == last


def test_a_quarantined_call_is_blamed_though_older_async_calls_wait_beside_it():
    activity = process(sync=FUTURE, waiting=FUTURE, async_calls=90)
    activity.note_suspect(2**52 - 1)
    assert blamed(activity) == 1


@pytest.mark.parametrize(("rivals_strikes", "is_charged"), [(0, True), (1, True), (2, False)])
def test_a_quarantined_call_is_charged_beside_a_running_one_that_was_at_fewer_deaths(
    embedded, rivals_strikes, is_charged
):
    embedded.deploy(one_subscriber).emit_many([("work", {})] * 2)
    activity = process(sync=FUTURE, on_loop=FUTURE, async_calls=1)
    activity.note_suspect(2**52 - 1)
    with embedded.engine.begin() as connection:
        fan_out.next_batch(connection, START)
        for subject, strikes in (1, 2), (2, rivals_strikes):
            claimed = {"claim": 2**52 - subject, "process_id": 7, "strikes": strikes}
            connection.execute(update(deliveries).where(deliveries.c.subject == subject).values(claimed))
        freed, charged = rescue(connection, 7, activity.last())
    assert (freed, charged and charged.subject) == (2, 1 if is_charged else None)


def one_subscriber(bus):
    bus.subscriber("work", name="one")(lambda event, ctx: None)


def test_a_kill_is_charged_to_the_call_that_was_overdue_with_its_own_retry_options():
    activity = process(waiting=FUTURE, async_calls=1)
    show(activity.take_display(), 9, PAST, max_retries=1, retry_backoff=8, time_limit=5)
    activity.note_killed()
    call, timed_out, _ = activity.last()
    assert (call.subject, call.token, call.time_limit, timed_out) == (9, 2**52 - 9, 5, True)
    assert 4 <= call.delay_after(1) <= 8
    assert call.delay_after(2) is None


def test_a_call_that_ended_just_before_the_kill_leaves_the_next_one_unblamed():
    activity = process(sync=FUTURE)
    activity.note_killed()
    assert activity.last() == LastActivity()


def test_a_waiting_call_is_not_overdue_while_another_keeps_the_gil():
    activity = process(sync=FUTURE, waiting=PAST, async_calls=1)
    assert activity.overdue(activity.opened_at + 0.1).call.subject == 3
    assert activity.overdue(activity.opened_at + 60) is None


def test_a_spawned_process_and_its_worker_see_the_same_memory_and_a_successor_keeps_the_evidence():
    worker = SharedMemory.create(Layout(processes=2, threads=1, handlers=2), inherited=False)
    spawned = SharedMemory(worker.layout)
    worker.remove()
    worker.publish_ids([4, 9])
    for process_id in (11, 12):
        activity = spawned.activity_for(1)
        activity.open(process_id)
        show(activity.take_display(), process_id)
    assert spawned.ids == [4, 9]
    assert [blamed(worker.activity_of(process_id)) for process_id in (11, 12)] == [11, 12]
    assert spawned.activity_for(2) is None
