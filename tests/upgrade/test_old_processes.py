"""A release's processes stay up and busy while the present code migrates their database and joins them."""

from collections import defaultdict
from contextlib import suppress

import pytest
from sqlalchemy import select

from celerybus.store import tables
from tests.cli.running import CommandLine
from tests.upgrade.busy_shop import DONE_FOR_EACH, busy_shop, place, place_until_told
from tests.upgrade.releases import Release

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def effects_by_kind(site):
    found = defaultdict(list)
    for effect in site.effects():
        kind, _, number = effect.partition(" ")
        found[kind].append(int(number))
    return found


def wait_for_more(site, *kinds, by=5):
    before = effects_by_kind(site)
    for kind in kinds:
        site.wait_until(lambda: len(effects_by_kind(site)[kind]) >= len(before[kind]) + by, what=kind)  # noqa: B023


def test_old_processes_work_on_through_the_migration_and_beside_new_ones(site, released_source):
    bus = site.deploy(busy_shop, migrate=False)
    old = Release(site, released_source)
    old_worker, old_beat = old.worker(), old.beat()
    old_emitter = old.begin(place_until_told)
    wait_for_more(site, "shipped", "tick", by=1)

    CommandLine(bus)("migrate")
    wait_for_more(site, "placed", "shipped", "tick", by=3)

    new_beat, _ = site.beat(), site.worker()
    since, last = len(site.notes("ran")), effects_by_kind(site)["placed"][-1]
    repeated = range(last - 5, last + 30)  # the old emitter has placed the first few, and will come to the others
    for number in repeated:
        with site.engine.begin() as connection:
            place(bus, connection, number)
    site.wait_until(lambda: effects_by_kind(site)["placed"][-1] > repeated[-1], what="the old emitter")
    site.wait_until(lambda: len({each["package"] for each in site.notes("ran")[since:]}) == 2, what="both releases")

    site.open("enough")
    assert old_emitter.wait() == 0
    for process in (old_beat, old_worker):
        assert process.running
        with suppress(TimeoutError):  # a release may hang as it stops; it is then killed, which must lose nothing
            process.stop()
    wait_for_more(site, "tick", by=2)
    new_beat.stop()
    site.settle()

    assert site.deliveries() == []
    found = effects_by_kind(site)
    placed = sorted({*found["placed"], *repeated})
    assert {kind: sorted(found[kind]) for kind in DONE_FOR_EACH} == dict.fromkeys(DONE_FOR_EACH, placed)
    assert found["tick"] == list(range(found["tick"][0], found["tick"][-1] + 1))
    mails = [f"{template} {number}" for template in ("receipt", "welcome") for number in placed]
    assert sorted(mail["about"] for mail in site.notes("mail")) == sorted(mails)


def test_an_old_process_that_starts_after_the_migration_refuses_and_says_why(site, released_source):
    site.deploy(busy_shop)
    old = Release(site, released_source)
    for process in (old.worker(ready=False), old.beat()):
        assert process.wait(120) != 0
        assert "made by a newer release" in process.log
    assert "made by a newer release" in old.command("emit", "order.shipped", "id=1", code=2)
    assert site.rows(select(tables.events)) == []
