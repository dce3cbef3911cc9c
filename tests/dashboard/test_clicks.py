"""In Chromium: a change happens once, nothing moves under the pointer, and no page is a dead end."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect
from starlette.responses import HTMLResponse, RedirectResponse

from celerybus import PermanentError
from celerybus.dashboard import dashboard
from celerybus.operations import Selection
from celerybus.store import tables
from tests.dashboard.browser import refresh, serving, stripping
from tests.dashboard.visitor import SECTIONS
from tests.operations.stand_ins import change
from tests.workflows.inline import Inline

pytestmark = pytest.mark.slow


def declare(bus):
    def fail(event, ctx):
        if event.data["id"] != "fine":
            raise PermanentError(f"no {event.data['id']}")

    def remind(run, cart: str):
        run.sleep(86_400)

    for name in ("erp", "index"):
        bus.subscriber("order.*", name=name)(fail)
        bus.job("0 1 * * *", name=f"nightly_{name}")(lambda ctx: None)
    bus.subscriber("price.changed", name="feed", retry_backoff=3600, retry_backoff_max=3600)(lambda event, ctx: 1 / 0)
    bus.channel("email")(lambda notification: None)
    return bus.workflow(key="cart")(remind)


@pytest.fixture
def shop(embedded, browser):
    """Mounted in FastAPI, behind a proxy that strips a prefix. No worker runs, so only a click changes anything."""
    inline = Inline(embedded)
    bus, remind = inline.bus, declare(inline.bus)
    ids = {order: bus.emit("order.placed", {"id": order}) for order in ("fine", "stock", "price")}
    bus.emit("price.changed")
    ids["run"] = bus.start(remind, "cart_9")
    inline.drain(waiting=False)

    shop = SimpleNamespace(inline=inline, site=embedded, bus=bus, ids=ids, refusal=None, remind=remind)
    app = FastAPI()
    app.get("/login")(lambda: HTMLResponse("<main><h1>Sign in</h1></main>"))
    app.mount("/bus", dashboard(bus, authorize=lambda request: shop.refusal() if shop.refusal else True))
    with (
        serving(app, root_path="/shop") as address,
        serving(stripping("/shop", address)) as proxy,
        closing(browser.new_context(base_url=f"{proxy}/shop/bus/")) as context,
    ):
        shop.page, errors = context.new_page(), []
        shop.page.on("pageerror", errors.append)
        yield shop
    assert errors == []


def double_click(page, name, *, slowly):
    """Slowly, the second click comes once the next page is there, on whatever that has under the pointer."""
    button = page.get_by_role("button", name=name, exact=True).first
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    with page.expect_navigation():
        for count in (1,) if slowly else (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
    if slowly:
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)


def snapshot(site):
    return {
        "ticks": sorted(row.name for row in site.deliveries() if row.name.startswith("nightly")),
        "paused": site.count(tables.handlers, tables.handlers.c.paused),
        "failed": [row.state for row in site.deliveries()].count("failed"),
        "ready": [row.state for row in site.deliveries()].count("ready"),
        "discarded": site.outcomes().count("discarded"),
    }


# The page, its button, that of its question, what is said, and what has changed by then.
BUTTONS = [
    ("jobs", "Run now nightly_index", None, "Added a tick of nightly_index", {"ticks": ["nightly_index"], "ready": 1}),
    ("jobs", "Pause nightly_erp", None, "Paused nightly_erp", {"paused": 1}),
    (
        "jobs",
        "Run now nightly_erp",
        None,
        "when you resume it",
        {"ticks": ["nightly_erp", "nightly_index"], "ready": 2},
    ),
    ("jobs", "Resume nightly_erp", None, "Resumed nightly_erp", {"paused": 0}),
    ("show/{fine}", "Replay erp", "Replay", "Replaying 1 event.", {"ready": 3}),
    ("show/{run}", "Cancel remind", "Cancel the run", "Cancelled.", {"ready": 4}),
    ("deliveries?state=retrying", "Retry now feed", None, "Retrying 1 delivery.", {"ready": 5}),
    ("deliveries?state=failed", "Retry index", None, "Retrying 1 delivery.", {"ready": 6, "failed": 3}),
    ("failures", "Retry 1 of erp", "Retry 1 delivery", "Retrying 1 delivery.", {"ready": 7, "failed": 2}),
    (
        "failures",
        "Discard all failed",
        "Discard 2 deliveries",
        "Discarded 2 deliveries.",
        {"failed": 0, "discarded": 2},
    ),
]


@pytest.mark.parametrize("slowly", [False, True])
def test_a_double_click_on_any_button_makes_its_change_once(shop, slowly):
    page, expected = shop.page, snapshot(shop.site)
    for path, button, confirmation, said, changes in BUTTONS:
        page.goto(path.format(**shop.ids))
        page.evaluate("sessionStorage.clear()")  # these clicks follow each other faster than a person's
        double_click(page, button, slowly=slowly)
        if confirmation:
            double_click(page, confirmation, slowly=slowly)
        expect(page.get_by_role("status")).to_contain_text(said)
        expected |= changes
        assert (button, snapshot(shop.site)) == (button, expected)


def test_a_message_moves_nothing_and_the_page_keeps_its_scroll(shop):
    page = shop.page
    page.set_viewport_size({"width": 1200, "height": 260})
    page.goto("jobs")
    button = page.get_by_role("button", name="Run now nightly_index")
    button.scroll_into_view_if_needed()
    before = button.bounding_box()
    button.click()
    expect(page.get_by_role("status")).to_be_visible()
    page.wait_for_load_state()
    assert page.evaluate("scrollY") > 0
    assert button.bounding_box() == before


def test_a_refresh_keeps_a_traceback_with_its_subscriber_and_a_button_under_the_pointer(shop):
    page, operations = shop.page, shop.inline.operations
    page.goto(f"show/{shop.ids['stock']}")
    page.locator("li li", has_text="index").locator("summary").click()
    page.mouse.move(0, 0)
    change(shop.bus, tables.handlers, tables.handlers.c.name == "erp", name="later")
    assert refresh(page) == "Live"
    assert page.locator("li li:has(> details[open]) > .row .name").all_inner_texts() == ["index"]

    page.goto("deliveries?state=failed")
    first = page.get_by_role("button", name="Discard").first
    first.hover()
    shown = first.evaluate("button => button.form.dataset.key")
    operations.discard(Selection(ids=[shop.ids["price"]]))
    assert refresh(page) == "Held"
    assert first.evaluate("button => button.form.dataset.key") == shown
    page.mouse.move(0, 0)
    assert refresh(page) == "Live"
    expect(page.locator("tbody tr")).to_have_count(2)


@pytest.mark.parametrize("by", ["a button", "the refresh"])
def test_an_expired_session_leads_to_the_sign_in(shop, by):
    shop.page.goto("jobs")
    button = shop.page.get_by_role("button", name="Run now nightly_erp")
    button.hover()
    shop.refusal = lambda: RedirectResponse("/shop/login")
    if by == "a button":
        shop.page.mouse.down()
        shop.page.mouse.up()
    expect(shop.page.locator("h1")).to_have_text("Sign in")
    assert shop.page.url.endswith("/shop/login")
    assert shop.site.count(tables.ticks) == 0


def test_a_lost_database_shows_on_the_open_page_until_it_is_back(shop):
    page, database = shop.page, shop.site.folder / "shop.db"
    page.goto("failures")
    away = database.rename(database.with_suffix(".away"))
    assert refresh(page) == "Stale"
    expect(page.get_by_role("alert")).to_contain_text("The database is away")
    expect(page.get_by_text("no stock").first).to_be_visible()
    away.rename(database)
    assert refresh(page) == "Live"
    expect(page.get_by_role("alert")).to_be_hidden()


def test_long_values_push_no_column_out_of_view(shop):
    long, page = "W" * 200, shop.page
    shop.bus.subscriber(long, name=long)(lambda event, ctx: 1 / 0)
    shop.bus.job(every=60, name=long)(lambda ctx: None)
    shop.bus.emit(long, {"id": long})
    shop.bus.notify(to=f"{long}@example.com", channel="email", template=long, resource_id=long * 2)
    shop.bus.start(shop.remind, long * 2)
    shop.inline.deploy()
    shop.inline.operations.trigger(f"job:{long}")
    shop.inline.drain(waiting=False)
    overflowing = "[...document.querySelectorAll('html, .scrolls, .card')].some(e => e.scrollWidth > e.clientWidth + 1)"
    too_wide = []
    for path in (*SECTIONS, f"/search?q={long}", f"/handlers/subscriber/{long}"):
        page.goto(f".{path}")
        for width in (375, 800, 1024, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            too_wide += [(path[:20], width)] * page.evaluate(overflowing)
    assert not too_wide, too_wide
