"""What a real worker left behind, seen and then mended through the dashboard. The module's tests share it, in order."""

import pytest

from celerybus.store import tables
from tests.dashboard.shop import MARKUP, SECRET
from tests.dashboard.visitor import PREFIX, Visitor


def test_every_link_leads_to_a_page_under_the_prefix_that_keeps_secrets_and_shows_markup_as_text(visitor):
    seen, pending, texts = set(), {f"{PREFIX}/"}, []
    while pending:
        seen.add(link := pending.pop())
        page = visitor.follow(link)
        assert (link, page.status) == (link, 200)
        assert SECRET not in page.response.text
        if "/static/" not in link:
            assert (page.tags.count("script"), page.tags.count("img")) == (1, 1)
            pending |= {each for each in page.links if each != "#main"} - seen
            texts.append(page.text)
    assert all(link.startswith(f"{PREFIX}/") for link in seen)
    assert len(seen) > 50
    assert any(MARKUP in text for text in texts)


def test_one_search_says_whether_an_order_got_its_mail_and_why_not(visitor):
    assert "to buyer1041@example.com sent by email" in visitor.open("/search", q=" 1041 ").text
    unlucky = visitor.open("/search", q="1042").text
    assert "to buyer1042@example.com failed" in unlucky
    assert "550 the mailbox is full" in unlucky
    assert "550 the mailbox is full" in visitor.open("/search", q="buyer1042@example.com").text
    assert "None has been created. The loose ends may say why. Loose ends send_reset failed" in (
        visitor.open("/search", q="c_7").text
    )
    assert "No subscriber wanted it" in visitor.open("/search", q="b_1").text
    assert "Nothing was found" in visitor.open("/search", q="9999").text


def test_a_story_has_attempts_tracebacks_mails_and_steps(visitor, traded):
    story = visitor.open(f"/show/{traded['1043']}").text
    for part in ("Attempt 1 retrying", "Attempt 2 failed", "in sync_erp", "buyer1043@example.com sent"):
        assert part in story
    for part in ("reserve_stock compensated", "capture_payment failed", "the card was declined"):
        assert part in story
    assert "event order.fulfilled" in visitor.open(f"/show/{traded['1041']}").text


def test_the_overview_counts_what_is_wrong_and_charts_the_attempts(visitor):
    page = visitor.open("/")
    for part in ("needs attention", "Failed 5", "brand.craeted", "No beat is running"):
        assert part in page.text
    for mark in ("bars ink-done", "bars ink-failed", "line ink-critical"):
        assert mark in page.response.text


@pytest.mark.parametrize(
    ("path", "query", "shown", "hidden"),
    [
        ("/events", {"name": "order.*", "id": "1043"}, "id: 1043", "1042"),
        ("/deliveries", {"handler": "sync_erp", "state": "failed"}, "the ERP is down", "mailbox"),
        ("/notifications", {"status": "failed", "to": ""}, "buyer1042", "buyer1041"),
        ("/runs", {"status": "compensated"}, "1043", "1041"),
    ],
)
def test_listings_filter(visitor, path, query, shown, hidden):
    text = visitor.open(path, **query).text
    assert shown in text
    assert hidden not in text


def test_a_read_only_dashboard_has_no_buttons_and_refuses_their_forms(visitor, shared_site, traded):
    reader = Visitor(shared_site.bus, read_only=True)
    for path in ("/failures", "/jobs", "/subscribers", "/deliveries", f"/show/{traded['cart_9']}"):
        assert 'method="post"' not in reader.open(path).response.text
    page = visitor.open("/jobs")
    page.client, reader.client.cookies = reader.client, visitor.client.cookies
    assert "read-only." in page.press("Run now tally").text
    assert shared_site.count(tables.ticks) == 0


def test_a_bulk_discard_says_how_many_and_spares_what_fails_meanwhile(visitor, shared_site):
    def failed():
        return [row.state for row in shared_site.deliveries("send_reset")].count("failed")

    question = visitor.open("/failures").press("Discard 1 of send_reset")
    assert "Discard 1 delivery?" in question.text
    assert failed() == 1
    shared_site.bus.emit("reset.asked", {"customer_id": "c_8", "token": SECRET})
    shared_site.wait_until(lambda: failed() == 2)
    assert "Discarded 1 delivery." in question.press("Discard 1 delivery").text
    assert failed() == 1
    assert "Discarded 1" not in visitor.open("/failures").text


def test_a_retry_from_the_search_sends_the_mail_and_a_bulk_retry_takes_one_group(visitor, shared_site):
    shared_site.open("mended")
    after = visitor.open("/search", q="1042").press("Retry email")
    assert str(after.response.url).endswith(f"{PREFIX}/search?q=1042")
    shared_site.wait_until(lambda: "buyer1042@example.com sent" in visitor.open("/search", q="1042").text)

    question = visitor.open("/failures").press("Retry 2 of sync_erp")
    assert len(shared_site.deliveries("sync_erp")) == 3
    assert "Retrying 2 deliveries." in question.press("Retry 2 deliveries").text
    shared_site.wait_until(lambda: len(shared_site.deliveries("sync_erp")) == 1)
    assert MARKUP in shared_site.deliveries("sync_erp")[0].error
    assert "Retrying 2 deliveries." in question.press("Retry 2 deliveries").text


def test_a_paused_job_holds_a_run_now_until_it_is_resumed(visitor, shared_site):
    page = visitor.open("/jobs").press("Pause tally").press("Run now tally")
    assert "tally pending" in page.text
    page.press("Resume tally")
    shared_site.wait_until(lambda: "succeeded" in visitor.open("/jobs").text)
    assert "orders: 3" in visitor.open("/handlers/job/tally").text


def test_a_cancelled_run_undoes_its_steps(visitor, shared_site, traded):
    visitor.open(f"/show/{traded['cart_9']}").press("Cancel remind").press("Cancel the run")
    shared_site.wait_until(lambda: "reservation-cart_9" in [n["reservation"] for n in shared_site.notes("released")])


def test_an_event_is_replayed_to_one_subscriber(visitor, shared_site, traded):
    before = len(shared_site.attempts("send_confirmation"))
    visitor.open(f"/show/{traded['1041']}").press("Replay send_confirmation").press("Replay")
    shared_site.wait_until(lambda: len(shared_site.attempts("send_confirmation")) == before + 1)
