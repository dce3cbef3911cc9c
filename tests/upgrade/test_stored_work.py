"""A release leaves one of everything in its database. The present code migrates that, and finishes it."""

from collections import Counter
from contextlib import suppress

import pytest
from sqlalchemy import text, update

from celerybus import Attachment
from celerybus.store import tables
from celerybus.store.sql import now
from tests.cli.running import CommandLine
from tests.erasure.dumps import places
from tests.upgrade import shop
from tests.upgrade.releases import Release

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# As SQL, since the present tables have columns that a release's lack.
STANDING = text(
    "SELECT name, CASE WHEN claim IS NULL THEN state ELSE 'running' END "
    "FROM bus_deliveries JOIN bus_handlers ON id = handler_id "
    "UNION ALL SELECT name, CASE WHEN due_at IS NULL THEN 'emitted' ELSE 'delayed' END FROM bus_outbox"
)
NOT_DUE = {
    ("order.placed", "delayed"): 1,
    ("track", "scheduled"): 1,
    ("track", "blocked"): 2,
    ("refresh", "scheduled"): 2,
    ("email", "scheduled"): 1,
    ("follow_up", "scheduled"): 1,
}
FAILED = {("invoice", "failed"): 1, ("email", "failed"): 1, ("pay_or_hold", "failed"): 2}
RUNNING = {("export", "running"): 1, ("email", "running"): 1, ("expire", "running"): 1}

PAID = [1, 2, 3, 10, 11, 20, 21, 30, 40]
ORDERS = ["received 1 {'by': 'ada'}", "received 2 {}", "received 3 {}"]
TRACKED = ["tracked 0 at attempt 2", "tracked 1 at attempt 1", "tracked 2 at attempt 1"]
EFFECTS = [
    *ORDERS,
    *TRACKED,
    *(f"posted {n}" for n in (1, 2, 3)),
    *(f"charged {n}" for n in PAID),
    *(f"reserved {n}" for n in (30, 40, 41)),
    *(f"expired {n}" for n in range(1, 9)),
    *("began to expire", "expired all 8", "released 41", "surveyed 30 30"),
    *("refreshed a 2", "refreshed b 1", "invoiced", "exported"),
]
MAILS = [
    *(f"receipt {n}" for n in PAID),
    *(f"{template} {n}" for template in ("confirmation", "thanks") for n in (1, 2, 3)),
    *(f"{template} {n}" for template in ("welcome", "reminder") for n in (10, 20)),
    *(f"{template} 1" for template in ("keyed", "deferred", "refused", "stalled", "waiting")),
]


def wait_for_standing(site, wanted):
    def standing():
        return dict(Counter(map(tuple, site.rows(STANDING))))

    def is_decided():
        found = standing()
        return found == wanted or any(n > wanted.get(each, 0) for each, n in found.items() if "failed" in each)

    with suppress(TimeoutError):
        site.wait_until(is_decided)
    assert standing() == wanted, site.rows(text("SELECT error FROM bus_deliveries WHERE error IS NOT NULL"))


def leave_one_of_everything(site, old):
    worker = old.worker(concurrency=5)
    old.call(shop.do_what_is_pruned)
    wait_for_standing(site, {})
    old.command("pause", "books")

    def only_keys_are_left():
        old.command("prune", "--older-than", "1s", "--yes")
        return site.rows(text("SELECT arguments FROM bus_runs")) == [(None,), (None,)]

    site.wait_until(only_keys_are_left)

    old.call(shop.leave_unfinished)
    old.command("trigger", "expire")
    wait_for_standing(site, NOT_DUE | FAILED | RUNNING | {("books", "ready"): 1})
    for stalled in ("export", "stalled", "page"):
        site.wait_for_notes(stalled)
    worker.kill()
    old.call(shop.emit_with_no_worker)

    assert site.rows(text("SELECT 1 FROM bus_packs"))
    assert all(note["package"].startswith(str(old.source)) for note in site.notes("viewed"))


def let_a_day_pass(site):
    with site.engine.begin() as connection:
        for moment in (tables.steps.c.at, tables.outbox.c.due_at, tables.deliveries.c.due_at):
            connection.execute(update(moment.table).where(moment > now()).values({moment: now(-1)}))


def assert_all_was_done_once(site, *, also=()):
    assert sorted(site.effects()) == sorted([*EFFECTS, *also])
    assert sorted(mail["about"] for mail in site.notes("mail")) == sorted(MAILS)
    assert sorted(note["n"] for note in site.notes("viewed")) == [-30, *range(200)]
    assert site.deliveries() == []


@pytest.mark.parametrize("next_shop", [shop.next_shop, shop.wider_shop], ids=["same models", "a field more"])
def test_what_a_release_left_is_finished_once_and_its_keys_hold(site, released_source, next_shop):
    site.deploy(shop.shop, migrate=False)
    leave_one_of_everything(site, Release(site, released_source))

    site.open("upgraded")
    bus = site.deploy(next_shop, migrate=False)
    command = CommandLine(bus)
    command("migrate")
    site.worker()
    # The killed worker's claims run again. What is paused, failed or not yet due stays so.
    wait_for_standing(site, NOT_DUE | FAILED | {("ledger", "ready"): 2})

    shop.do_what_is_pruned(bus)
    shop.do_what_is_kept(bus)
    for kind in ("pruned", "kept"):
        before, after = site.notes(f"ids of the {kind}")
        assert after["ids"] == before["ids"]

    bus.emit("product.changed", {"id": "a", "n": 2})  # takes the place of the one that the release debounced
    site.wait_until(lambda: site.outcomes("refresh").count("skipped") == 3)
    assert len(command.json("runs --status held")) == 2
    *_, retried, cancelled = after["ids"]
    command(f"cancel {cancelled} --yes")
    command(f"retry {retried} --yes")
    command("retry --all --yes")
    command("resume ledger")
    let_a_day_pass(site)
    site.settle()
    assert_all_was_done_once(site)
    assert [effect for effect in site.effects() if effect.startswith("tracked")] == TRACKED

    for call in ("track 0", "invoice", "export", "page", "charge 40", "deferred", "refused", "stalled"):
        before, after = site.notes(call)
        assert after["key"] == before["key"], f"{call} gave its provider another key"
    sealed = [(mail["token"], mail["files"]) for mail in site.notes("mail") if mail["token"]]
    assert sealed == 3 * [("a3f9", repr((Attachment("label.txt", b"\x00\xff"),)))]
    assert [mail.template for mail in bus.notifications() if mail.doubtful] == ["stalled"]

    # The history can be read, and tells a replay what has been done.
    assert len(command.json("deliveries -s count --state done --all")) == 201
    assert len(command.json("events order.placed --id 1")) == 1
    command("replay count --missed --yes")
    for subscriber in ("receive", "confirm", "thank", "collect"):
        command(f"replay {subscriber} --yes")
    site.settle()
    assert_all_was_done_once(site, also=ORDERS)


def test_what_a_release_left_is_erased_and_its_keys_hold(site, released_source):
    site.deploy(shop.shop, migrate=False)
    leave_one_of_everything(site, Release(site, released_source))
    site.open("upgraded")
    bus = site.deploy(shop.next_shop, migrate=False)
    CommandLine(bus)("migrate")
    CommandLine(bus)("resume ledger")
    site.worker()
    wait_for_standing(site, NOT_DUE | FAILED)

    report = bus.erase("ada@example.com", "placed_id=20", "placed_id=21", end_unfinished=True, wait=30)
    assert (report.runs, report.unfinished) == (2, [])
    assert places(site, "ada@example", 'a3f9"') - {"shop.db", "shop.db-wal"} == set()

    mails = len(site.notes("mail"))
    shop.do_what_is_pruned(bus)
    shop.do_what_is_kept(bus)
    for kind in ("pruned", "kept"):
        before, after = site.notes(f"ids of the {kind}")
        assert after["ids"] == before["ids"]
    assert [mail.status for mail in bus.notifications(to="Ada <ada@example.com>")] == []
    assert len(site.notes("mail")) == mails
