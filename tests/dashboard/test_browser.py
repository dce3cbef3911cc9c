"""`serve` in a process of its own, and Chromium in front of it."""

import re
import sys
from contextlib import closing
from signal import SIGINT

import httpx
import pytest
from playwright.sync_api import expect

from harness import Process
from tests.dashboard.browser import serving, stripping
from tests.dashboard.shop import MARKUP, shop, trade, wait_for_trouble
from tests.dashboard.visitor import SECTIONS
from tests.support.site import Site

pytestmark = pytest.mark.slow

SERVE = "from celerybus.dashboard import serve; from tests.support.app import bus; serve(bus, port=0)"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browsed")
    with closing(Site(folder, f"sqlite:///{folder}/shop.db", f"sqla+sqlite:///{folder}/broker.db")) as site:
        site.ids = trade(site.deploy(shop))
        site.server = site.keep(Process([sys.executable, "-c", SERVE], folder, site.env).start())
        site.worker()
        wait_for_trouble(site)
        link = site.server.wait_until(lambda: re.search(r"(http://\S+)/login\?token=(\S+)", site.server.log), 60)
        site.link, site.address, site.token = link[0], link[1], link[2]
        yield site


@pytest.fixture
def page(browser, store):
    """Signed in. A script error, or anything that the content security policy blocks, fails the test."""
    errors = []
    with closing(browser.new_context(base_url=store.address)) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(store.link)
        yield page
    assert errors == []


def test_it_listens_on_loopback_and_lets_in_only_the_token(store):
    assert store.address.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=store.address, follow_redirects=True, trust_env=False, timeout=60) as client:
        assert [client.get(path).status_code for path in ("/", "/metrics", "/login", "/login?token=no")] == [403] * 4
        assert client.get("/metrics", headers={"authorization": f"Bearer {store.token}"}).status_code == 200
        assert client.get(store.link).url == f"{store.address}/"
        assert client.get("/events").status_code == 200
        assert client.get("/events", headers={"host": "shop.example"}).status_code == 400
        assert store.token not in str(dict(client.cookies))


def test_every_page_fits_a_phone_and_markup_stays_text(page, store):
    page.set_viewport_size({"width": 375, "height": 700})
    for path in (*SECTIONS, "/search?q=1042", "/handlers/subscriber/sync_erp", f"/show/{store.ids['1044']}"):
        page.goto(path)
        overflowing = (
            "[...document.querySelectorAll('html, .scrolls, .card')].some(e => e.scrollWidth > e.clientWidth + 1)"
        )
        assert not page.evaluate(overflowing), path
    expect(page.locator("pre.error")).to_have_text(f"ConnectionError: {MARKUP}")
    assert page.title() == "order.placed · celerybus"


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 50

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert not is_dark()


def test_the_refresh_shows_news_but_leaves_typing_focus_and_selection_alone(page, store):
    page.goto("/events")
    page.get_by_label("Payload id").fill("half a wo")
    store.bus.emit("first.news", {})
    expect(page.get_by_text("first.news")).to_be_visible()
    expect(page.get_by_label("Payload id")).to_be_focused()
    expect(page.get_by_label("Payload id")).to_have_value("half a wo")

    page.reload()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('tbody a'))")
    store.bus.emit("second.news", {})
    expect(page.locator("#live")).to_have_text("Held")
    assert page.evaluate("getSelection().toString()") == "first.news"
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.get_by_text("second.news")).to_be_visible()


def test_an_order_is_found_and_mended_by_keyboard_alone(page, store):
    store.open("mended")
    page.keyboard.type("/1042\n")
    answer = page.locator("#notifications")
    expect(answer).to_contain_text("550 the mailbox is full")
    page.wait_for_load_state()
    for key in ("Tab", "Enter", "Tab", "Tab"):  # the skip link, the mail, its button
        page.keyboard.press(key)
    expect(answer.get_by_role("button", name="Retry")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Retrying 1 delivery.")
    expect(answer.locator(".badge")).to_have_text("sent")


def test_a_bulk_discard_asks_first(page, store):
    page.goto("/failures")
    page.get_by_role("button", name="Discard 2 of sync_erp").click()
    page.get_by_role("button", name="Discard 2 deliveries").click()
    expect(page.get_by_role("status")).to_have_text("Discarded 2 deliveries.")
    assert len(store.deliveries("sync_erp")) == 1
    page.go_back()
    expect(page.get_by_role("heading", name="Failures")).to_be_visible()


def test_it_works_behind_a_proxy_that_strips_a_prefix(browser, store):
    with serving(stripping("/ops/bus", store.address)) as proxy, closing(browser.new_context()) as context:
        page, answers = context.new_page(), []
        page.on("response", lambda response: answers.append((response.url, response.status)))
        page.goto(f"{proxy}/ops/bus/login?token={store.token}")
        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_role("link", name="tally").click()
        page.get_by_role("button", name="Run now").click()
        expect(page.get_by_role("status")).to_contain_text("Added a tick of tally")
        assert page.url == f"{proxy}/ops/bus/handlers/job/tally"
        page.get_by_label("Search").fill("cart_9")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Cancel remind").click()
        page.get_by_role("link", name="Go back").click()
        expect(page).to_have_url(f"{proxy}/ops/bus/search?q=cart_9")
    assert [(url, status) for url, status in answers if status >= 400 or "/ops/bus/" not in url] == []


def test_an_interrupt_ends_it_quietly(store):
    assert store.server.stop(number=SIGINT) == 0
    assert store.server.log.splitlines() == [f"Dashboard: {store.link}"]
