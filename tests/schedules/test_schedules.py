"""Schedules made at run time, with the database's clock moved by hand."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from pydantic import BaseModel, SecretStr
from sqlalchemy import delete, select, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from celerybus import BusError, Priority
from celerybus.model import payloads
from celerybus.schedules import emitter
from celerybus.schedules.emitter import ScheduleEmitter
from celerybus.store import processes, schedules, tables
from celerybus.store.sql import clock
from tests.schedules.test_ticks import HOUR, NOON, move_to


class DigestDue(BaseModel):
    seller_id: str
    token: SecretStr | None = None


def scenario(bus):
    bus.event("digest.due", priority=Priority.LOW)(DigestDue)


@pytest.fixture(scope="module")
def deployed(shared_site):
    shared_site.deploy(scenario)
    return shared_site


@pytest.fixture
def site(deployed):
    move_to(NOON)
    yield deployed
    clock.offset = 0.0
    with deployed.engine.begin() as connection:
        for table in (tables.schedules, tables.events, tables.outbox, tables.references, tables.processes):
            connection.execute(delete(table))


class Beat:
    def __init__(self, site):
        self._emitter = ScheduleEmitter(site.bus.runtime.database, site.bus.runtime.wake_up_sender)
        self.tick()

    def tick(self):
        while self._emitter.tick() == 0:
            pass

    def at(self, *hours):
        for hour in hours:
            move_to(NOON + (hour - 12) * HOUR)
            self.tick()


def hourly(site, name="digest", **options):
    site.bus.schedule(name, DigestDue(seller_id="s_1"), **{"cron": "@hourly", **options})


def emitted(site):
    return site.rows(select(tables.events).order_by(tables.events.c.seq))


def ticks(site, name="digest"):
    found = [payloads.decode(row.metadata) for row in emitted(site)]
    return [each["scheduled_for"] for each in found if each["schedule"] == name]


def hours(site, name="digest"):
    return [12 + (tick - NOON) / HOUR for tick in ticks(site, name)]


def test_it_is_stored_and_removed_with_the_callers_transaction(site):
    beat = Beat(site)
    with site.session() as session:
        hourly(site, "rolled back", session=session)
        session.rollback()
        hourly(site, session=session)
        session.commit()
        assert site.bus.unschedule("digest", session=session)
        session.rollback()
    beat.at(13)
    assert [site.bus.unschedule("digest"), site.bus.unschedule("digest")] == [True, False]
    beat.at(14)
    assert (hours(site), hours(site, "rolled back")) == ([13], [])


def test_the_async_forms_join_an_async_session(site):
    async def main():
        engine = create_async_engine(
            site.engine.url.set(drivername="sqlite+aiosqlite" if site.is_sqlite else "postgresql+asyncpg")
        )
        async with AsyncSession(engine) as session:
            await site.bus.aschedule("rolled back", "digest.due", {"seller_id": "s_1"}, every="1h", session=session)
            await session.rollback()
            await site.bus.aschedule("digest", DigestDue(seller_id="s_1"), every="1h", session=session)
            await site.bus.aemit("sale.opened", at=NOON + HOUR, session=session)
            await session.commit()
        await engine.dispose()
        await site.bus.aschedule(7, DigestDue(seller_id="s_1"), every="1h")
        return await site.bus.aunschedule("7")

    assert asyncio.run(main())
    assert site.rows(select(tables.schedules.c.name)) == [("digest",)]
    assert site.rows(select(tables.outbox.c.due_at)) == [(NOON + HOUR,)]


@pytest.mark.parametrize(("catch_up", "made"), [("latest", [15, 16]), ("all", [13, 14, 15, 16]), ("none", [16])])
def test_catch_up_decides_what_becomes_of_ticks_that_no_beat_was_up_for(site, catch_up, made):
    hourly(site, catch_up=catch_up)
    move_to(NOON + 3 * HOUR)
    Beat(site).at(16)
    assert hours(site) == made


def test_without_catch_up_a_late_tick_is_dropped_but_not_one_that_an_older_beat_was_up_for(site):
    hourly(site, catch_up="none")
    Beat(site).at(13.1)
    older = processes.Process(1, "beat", "host", 1)
    for hour in (1.5, 2):
        move_to(NOON + hour * HOUR)
        with site.engine.begin() as connection:
            processes.beat(connection, older)
    Beat(site)
    assert hours(site) == [14]


def test_a_set_time_follows_its_zone_through_a_change_of_the_clocks(site):
    move_to(datetime(2030, 3, 30, tzinfo=UTC))
    hourly(site, cron="30 2 * * *", timezone="Europe/Paris", catch_up="all")
    move_to(datetime(2030, 4, 1, 12, tzinfo=UTC))
    Beat(site)
    assert [f"{tick:%d %H:%M}" for tick in ticks(site)] == ["30 01:30", "31 01:00", "01 00:30"]


def test_beats_that_race_with_each_other_and_with_repeated_calls_emit_each_tick_once(site, monkeypatch):
    monkeypatch.setattr(emitter, "_BATCH_EVENTS", 3)
    names = [f"digest:{number}" for number in range(10)]

    def schedule_all():
        for name in names:
            hourly(site, name, catch_up="all")

    schedule_all()
    beats = [Beat(site) for _ in range(3)]
    with ThreadPoolExecutor(4) as threads:
        for hour in range(1, 5):
            move_to(NOON + hour * HOUR)
            list(threads.map(lambda work: work(), [schedule_all, *(beat.tick for beat in beats)]))
    beats[0].tick()
    assert [hours(site, name) for name in names] == [[13, 14, 15, 16]] * len(names)


def test_a_beat_that_dies_before_its_commit_has_emitted_nothing(site):
    hourly(site)
    with patch.object(schedules, "move", side_effect=SystemExit), pytest.raises(SystemExit):
        Beat(site).at(13)
    assert not emitted(site)
    Beat(site)
    assert hours(site) == [13]


def test_the_same_timetable_again_keeps_what_is_owed_and_takes_the_new_event(site):
    hourly(site, catch_up="all")
    move_to(NOON + 2.5 * HOUR)
    site.bus.schedule("digest", DigestDue(seller_id="s_2"), cron=" @Hourly", catch_up="all")
    beat = Beat(site)
    hourly(site, catch_up="all")
    beat.at(14.6, 15)
    assert hours(site) == [13, 14, 15]
    assert [payloads.decode(row.payload)["seller_id"] for row in emitted(site)] == ["s_2", "s_2", "s_1"]


@pytest.mark.parametrize(("cron", "made"), [("*/30 * * * *", [13, 13.5]), ("30 * * * *", [13.5])])
def test_a_new_timetable_begins_now_but_keeps_a_due_tick_that_it_shares(site, cron, made):
    beat = Beat(site)
    hourly(site, catch_up="all")
    move_to(NOON + HOUR)
    hourly(site, cron=cron, catch_up="all")
    beat.at(13, 13.5)
    assert hours(site) == made


def test_an_edit_that_read_the_time_just_before_a_tick_does_not_repeat_it(site, monkeypatch):
    hourly(site)
    beat = Beat(site)
    beat.at(13)
    monkeypatch.setattr(schedules, "current_time", lambda _: NOON + HOUR - timedelta(seconds=1))
    hourly(site, cron="*/30 * * * *")
    beat.at(13, 13.5)
    assert hours(site) == [13, 13.5]


@pytest.mark.parametrize("damage", [{"timetable": "@hourly Mars/Olympus"}, {"payload": "{"}, {"catch_up": "some"}])
def test_one_that_cannot_be_read_holds_up_no_other_and_loses_nothing(site, damage):
    for name in ("bad", "digest"):
        hourly(site, name)
    bad = update(tables.schedules).where(tables.schedules.c.name == "bad")
    sound = {name: getattr(site.rows(select(tables.schedules))[0], name) for name in damage}
    with site.engine.begin() as connection:
        connection.execute(bad.values(damage))
    beat = Beat(site)
    beat.at(13)
    assert (hours(site), hours(site, "bad")) == ([13], [])
    assert site.rows(select(tables.schedules.c.name).where(tables.schedules.c.error.is_not(None))) == [("bad",)]
    with site.engine.begin() as connection:
        connection.execute(bad.values(sound))
    beat.at(13.1)
    assert hours(site, "bad") == [13]
    assert not site.count(tables.schedules, tables.schedules.c.error.is_not(None))


def test_one_that_is_far_behind_takes_turns_with_the_others_in_batches_of_a_bounded_size(site, monkeypatch):
    monkeypatch.setattr(emitter, "_BATCH_BYTES", 1000)
    beat = Beat(site)
    site.bus.schedule("behind", "page.stored", {"text": "x" * 400}, every=1, catch_up="all")
    hourly(site)
    move_to(NOON + HOUR)
    beat._emitter.tick()
    assert len(emitted(site)) == 3
    beat._emitter.tick()
    assert hours(site) == [13]


def test_one_that_an_open_transaction_is_changing_holds_up_no_other(site):
    if site.is_sqlite:
        pytest.skip("SQLite has one writer.")
    for name in ("locked", "digest"):
        hourly(site, name)
    beat = Beat(site)
    with closing(site.session()) as session:
        hourly(site, "locked", session=session)
        beat.at(13)
        assert (hours(site), hours(site, "locked")) == ([13], [])
    beat.tick()
    assert hours(site, "locked") == [13]


def test_each_event_has_the_priority_of_its_own_schedule(site):
    hourly(site, "declared")
    hourly(site, "given", priority=Priority.HIGH)
    Beat(site).at(13)
    o = tables.outbox.c
    assert set(site.rows(select(o.priority, o.priority_given))) == {(Priority.LOW, False), (Priority.HIGH, True)}
    assert site.rows(select(tables.references.c.reference)) == [("s_1",)] * 2


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("", {}, "name must have 1 to 500"),
        (DigestDue(seller_id="s_1"), {}, "name must be a string"),
        ("d", {"cron": None}, "A schedule needs either a cron line or every="),
        ("d", {"every": 60}, "was given both"),
        ("d", {"cron": "0 0 30 2 *"}, "never fires"),
        ("d", {"timezone": "Europe/Pari"}, "Did you mean 'Europe/Paris'"),
        ("d", {"cron": None, "every": "1d", "timezone": "Europe/Paris"}, "takes no timezone="),
        ("d", {"catch_up": True}, "catch_up must be"),
        ("d", {"data": "0 8 * * *"}, "given as cron="),
        ("d", {"tz": "UTC"}, "not an option of schedule"),
        ("d", {"metadata": {"scheduled_for": 1}}, "which each tick sets"),
    ],
)
def test_bad_input_is_refused(site, name, options, complaint):
    with pytest.raises(BusError, match=complaint):
        hourly(site, name, **options)
    assert not site.count(tables.schedules)


@pytest.mark.parametrize("form", ["alone", "session", "many", "key"])
def test_at_holds_an_event_back_until_that_very_time_unless_it_has_passed(site, form):
    later = NOON + timedelta(days=3, microseconds=7)
    for at in (later, NOON - HOUR, datetime.min.replace(tzinfo=UTC)):
        with site.session() as session, session.begin():
            if form == "many":
                site.bus.emit_many([("sale.opened", {})], at=at)
            else:
                key = str(at) if form == "key" else None
                site.bus.emit("sale.opened", at=at, idempotency_key=key, session=session if form == "session" else None)
    o = tables.outbox.c
    assert site.rows(select(o.due_at).order_by(o.event_seq)) == [(later,), (None,), (None,)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"at": NOON.replace(tzinfo=None)}, "needs a time zone"),
        ({"at": NOON.date()}, "must be a datetime"),
        ({"at": HOUR}, "use delay="),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "at most 100 years"),
        ({"at": NOON, "delay": 0}, "not both"),
    ],
)
def test_a_bad_at_is_refused(site, options, complaint):
    with pytest.raises(BusError, match=complaint):
        site.bus.emit("sale.opened", **options)
    assert not emitted(site)
