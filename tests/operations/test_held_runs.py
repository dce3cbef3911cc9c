"""A step that may have taken effect is never run again, or passed over, without a word."""

import pytest

from celerybus import BusError, OutcomeUnknown, PermanentError
from celerybus.operations import Selection
from celerybus.store import tables
from celerybus.store.sql import now
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor
from tests.operations.stand_ins import change
from tests.workflows.inline import Inline


@pytest.fixture
def shop(site):
    """The run for "held" is held, and the run for "failed" cannot be undone."""
    charges = []

    def reserve(ctx, order): ...

    def release(ctx, _):
        if charges[-1] == "failed":
            raise PermanentError("the warehouse is away")

    def charge(ctx, order):
        charges.append(order)
        raise OutcomeUnknown("no answer") if order == "held" else PermanentError("declined")

    def pay(run, order: str):
        run.step(reserve, order, compensate=release)
        run.step(charge, order, on_unknown="hold")

    inline = Inline(site)
    inline.bus.workflow(key="order", max_retries=0)(pay)
    inline.charges, inline.cli = charges, CommandLine(inline.bus)
    for order in ("held", "failed"):
        setattr(inline, order, inline.bus.start(pay, order))
        inline.drain()
    return inline


def problems(shop):
    return {each.code: each.message for each in shop.operations.status().problems}


def test_a_held_run_has_its_own_line_and_is_left_out_of_every_bulk_change(shop):
    assert f"1 run held, because a step may have taken effect: charge in pay ({shop.held})" in problems(shop)["held"]
    assert sorted((group.failed, group.held) for group in shop.operations.failures()) == [(1, 0), (1, 1)]
    assert [run["id"] for run in shop.cli.json("runs pay --in-doubt")] == [shop.held]

    assert "leaves out 1 run with a step in doubt" in shop.cli("retry --all --yes").output
    shop.drain()
    question = Visitor(shop.bus).open("/failures").press("Discard all failed")
    assert "leaves out 1 run with a step in doubt" in question.text
    assert "Discarded 1 delivery." in question.press("Discard 1 delivery").text
    for selection in (Selection(handler="pay"), *(Selection(group=each.id) for each in shop.operations.failures())):
        assert shop.operations.retry(selection) == shop.operations.discard(selection) == 0
    assert (shop.run(shop.held).status, shop.charges) == ("held", ["held", "failed"])


def test_a_single_retry_or_cancel_says_what_is_in_doubt_and_asks(shop):
    doubt = f"The step charge of the run of pay for held ({shop.held}) may have taken effect"
    story = Visitor(shop.bus).open(f"/show/{shop.held}")
    assert "charge failed: OutcomeUnknown" in story.text
    for verb in ("Retry", "Cancel", "Discard"):
        assert doubt in shop.cli(f"{verb.lower()} {shop.held}", code=1).output
        assert doubt in story.press(f"{verb} pay").text
    assert shop.run(shop.held).status == "held"
    shop.cli(f"retry {shop.held} --yes")
    shop.drain()
    assert shop.charges.count("held") == 2


def test_an_open_question_does_not_touch_a_run_that_has_been_retried_since(shop):
    story = Visitor(shop.bus).open(f"/show/{shop.held}")
    discarding, cancelling = story.press("Discard pay"), story.press("Cancel pay")
    shop.operations.retry(Selection(ids=[shop.held]))
    for _ in ("while it waits", "when it is held again"):
        assert "Nothing was changed" in discarding.press("Discard 1 delivery", nonce=_).text
        assert "has moved on since it was shown" in cancelling.press("Cancel the run").text
        shop.drain()
    assert (shop.run(shop.held).status, shop.run(shop.held).undo_reason) == ("held", None)


def test_a_run_that_was_undone_around_a_step_in_doubt_is_named(shop):
    shop.charges.append("held")
    shop.operations.cancel(shop.held)
    shop.drain()
    assert "held" not in problems(shop)
    assert f"charge in pay ({shop.held})" in problems(shop)["unknown-outcome"]
    with pytest.raises(BusError, match="already over"):
        shop.operations.cancel(shop.held)


def test_a_step_that_is_running_is_in_no_doubt(shop):
    change(shop.bus, tables.deliveries, state="ready", claim=1, process_id=1)
    assert not problems(shop).keys() & {"held", "unknown-outcome"}
    assert shop.operations.preview_cancel(shop.held).doubts == []


def test_only_a_run_that_is_listed_as_held_is_counted_as_held(shop):
    change(shop.bus, tables.steps, tables.steps.c.name == "charge", status="unknown")
    found = problems(shop)
    assert [run.id for run in shop.operations.runs(status="held").items] == [shop.held]
    assert found["held"].startswith("1 run held")
    assert shop.failed in found["unknown-outcome"]
    assert found["failed"] == "2 deliveries failed for good: pay (2). That includes 1 held run."


def test_a_retrying_run_in_doubt_is_not_counted_on_its_groups_buttons(shop):
    change(shop.bus, tables.deliveries, state="scheduled", failures=1, due_at=now(3600))
    told = Visitor(shop.bus).open("/failures").text
    assert (told.count("Retry 1 early"), told.count("1 with a step in doubt")) == (1, 1)
