"""The search for the events that make a batch fail."""

import os
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from celerybus import PermanentError
from celerybus.engine.executor.sizing import ClaimSizer
from celerybus.engine.executor.slice import HandlerState, Slice, drain
from celerybus.engine.preemption import PreemptionFlags
from celerybus.model.flow import Flow
from celerybus.model.options import Retry
from celerybus.store.tables import Kind


class Row(tuple):
    subject = property(lambda row: row[2])


def search(size, bad, error=ConnectionError, **retry):
    """Returns each event's outcome, and the number of calls."""

    def run(attempt):
        if any(each.subject in bad for each in attempt.batch):
            raise error

    flow = Flow(batch_size=size)
    handler = SimpleNamespace(id=1, kind=Kind.SUBSCRIBER, flow=flow, retry=Retry(**retry), run=run)
    vars(handler).update(is_async=False, records_each=False, stored_texts=lambda work: ())
    host = SimpleNamespace(pid=os.getpid(), is_shutdown=lambda error: False)
    claimed = Slice(host, handler, 100, HandlerState(ClaimSizer(flow), side_by_side=False), PreemptionFlags(), 0.0)
    claimed.fill([Row((100, 0, n, 0, 0, 0, None, 0.0)) for n in range(size)], dict.fromkeys(range(size), "work"))
    for attempt in drain(claimed.waiting):
        claimed.execute(attempt)
    assert sorted(each.subject for each in claimed.ended) == list(range(size))
    return {each.subject: each.outcome for each in claimed.ended}, claimed.calls


@given(st.integers(1, 300), st.data())
def test_one_or_two_bad_events_fail_alone_in_a_few_calls(size, data):
    bad = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=2))
    outcomes, calls = search(size, bad)
    assert {subject for subject, outcome in outcomes.items() if outcome != "done"} == bad
    assert calls <= 1 + 6 * size.bit_length()


@given(st.integers(1, 60), st.data())
def test_permanent_errors_are_traced_to_their_own_events_however_many(size, data):
    bad = data.draw(st.sets(st.integers(0, size - 1)))
    outcomes, _ = search(size, bad, PermanentError)
    assert outcomes == {subject: "failed" if subject in bad else "done" for subject in range(size)}


@given(st.integers(1, 300), st.sampled_from([(71, "retrying", 6), (0, "failed", 19)]))
def test_a_batch_that_fails_throughout_is_given_up_after_a_few_calls(size, case):
    max_retries, outcome, most_calls = case
    outcomes, calls = search(size, range(size), max_retries=max_retries)
    assert set(outcomes.values()) == {outcome}
    assert calls <= most_calls
