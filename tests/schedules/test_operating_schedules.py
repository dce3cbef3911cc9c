"""Schedules and delayed events, from the commands and the dashboard."""

import pytest
from sqlalchemy import select, update

from celerybus.operations import Operations
from celerybus.store import processes, tables
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor
from tests.schedules.test_schedules import Beat, DigestDue, deployed, emitted, hourly, hours, site
from tests.schedules.test_ticks import HOUR, NOON, move_to

__all__ = ["deployed", "site"]


@pytest.fixture
def cli(site):
    return CommandLine(site.bus)


def test_they_are_listed_by_page_prefix_and_state_without_their_secrets(site, cli):
    for name in ("digest:1", "digest:2", "digest_3", "digest:4"):
        site.bus.schedule(name, DigestDue(seller_id="s_1", token="hunter2"), cron="@hourly")
    cli("pause digest:2")

    def names(line):
        return [each["name"] for each in cli.json(f"schedules {line}")]

    assert names("digest:") == names("'digest:*'") == ["digest:4", "digest:2", "digest:1"]
    assert names("--state paused") == ["digest:2"]
    assert names("digest: --state active") == ["digest:4", "digest:1"]
    first = Operations(site.bus).schedules(limit=3)
    assert names(f"--before {first.next}") == ["digest:1"]
    for text in (cli("schedules").output, Visitor(site.bus).open("/schedules").text):
        assert all(word in text for word in ("digest_3", "@hourly UTC", "paused", "s_1"))
        assert "hunter2" not in text


@pytest.mark.parametrize(("catch_up", "made"), [("latest", [14, 15]), ("all", [13, 14, 15]), ("none", [15])])
def test_a_pause_outlasts_the_application_storing_it_again_and_then_catch_up_decides(site, cli, catch_up, made):
    hourly(site, catch_up=catch_up)
    beat = Beat(site)
    assert "now paused" in cli("pause digest").output
    hourly(site, catch_up=catch_up)
    hourly(site, catch_up=catch_up, cron="0 * * * *")
    beat.at(13, 14.5)
    assert "already paused" in cli("pause digest").output
    assert hours(site) == []
    assert "goes on" in cli("resume digest").output
    beat.at(14.6, 15)
    assert hours(site) == made


@pytest.mark.parametrize("cron", ["@hourly", "0 * * * *"])
def test_without_catch_up_a_tick_just_before_the_resume_is_not_emitted(site, cli, cron):
    hourly(site, catch_up="none")
    beat = Beat(site)
    cli("pause digest")
    beat.at(13.001)
    cli("resume digest")
    hourly(site, catch_up="none", cron=cron)
    beat.at(13.002, 14)
    assert hours(site) == [14]


def test_trigger_emits_now_and_leaves_the_timetable_and_unschedule_asks(site, cli):
    hourly(site)
    event_id = cli("trigger digest").stdout.strip()
    Beat(site).at(13)
    assert emitted(site)[0].id == event_id
    assert hours(site) == [pytest.approx(12, abs=0.1), 13]
    cli("unschedule digest", typed="n\n", code=1)
    cli("unschedule digest --yes")
    assert "no schedule named" in cli("unschedule digest --yes", code=4).output
    assert "No schedule has that name" in cli("trigger digest", code=4).output


def test_a_name_that_a_job_has_too_must_be_told_apart(site, cli):
    site.bus.job("@daily", name="twin")(lambda ctx: None)
    site.bus.migrate()
    hourly(site, "twin")
    assert "job:twin or schedule:twin" in cli("pause twin", code=2).output
    cli("pause job:twin")
    assert Operations(site.bus).schedule("twin").state == "active"
    cli("pause schedule:twin")
    assert Operations(site.bus).schedule("twin").state == "paused"


def test_the_dashboards_buttons_work_whatever_the_name(site):
    hourly(site, name := '<i>"a/b"&')
    page = Visitor(site.bus).open("/schedules").press(f"Pause {name}")
    assert Operations(site.bus).schedule(name).state == "paused"
    page = page.press(f"Emit now {name}").press(f"Emit now {name}").press(f"Resume {name}")
    assert (len(hours(site, name)), Operations(site.bus).schedule(name).state) == (1, "active")
    assert "i" not in page.tags


def test_status_says_why_schedules_do_not_tick(site, cli):
    def errors():
        return {each.code for each in Operations(site.bus).status().problems if each.severity == "error"}

    hourly(site)
    assert errors() == {"no-beat"}
    for moment in (NOON, NOON + 1.1 * HOUR):
        move_to(moment)
        with site.engine.begin() as connection:
            processes.beat(connection, processes.Process(1, "beat", "host", 1))
    assert errors() == {"no-tick"}
    with site.engine.begin() as connection:
        connection.execute(update(tables.schedules).values(timetable="@hourly Mars/Olympus"))
    Beat(site)
    assert errors() == {"bad-schedule"}
    assert "no time zone 'Mars/Olympus'" in cli.json("schedules --state failing")[0]["error"]
    hourly(site)
    assert errors() == set()


@pytest.mark.parametrize("way", ["code", "cancel", "discard", "dashboard"])
def test_a_delayed_event_is_cancelled_until_its_time_has_come(site, cli, way):
    first, second = (cli("emit sale.opened id=s --at '2030-01-01 13:00 UTC'").stdout.strip() for _ in range(2))
    visitor = Visitor(site.bus)
    question = visitor.open(f"/show/{second}").press("Cancel sale.opened")
    assert "due 2030-01-01 13:00:00 UTC" in question.text
    match way:
        case "code":
            assert site.bus.cancel(first)
        case "cancel":
            cli(f"cancel {first}")
        case "discard":
            assert "Nothing" in cli(f"discard {first} --state failed --yes").output
            cli(f"discard {first}", typed="y\n")
        case "dashboard":
            visitor.open(f"/show/{first}").press("Cancel sale.opened").press("Cancel the event")

    move_to(NOON + HOUR)
    assert [site.bus.cancel(first), site.bus.cancel(second)] == [True, False]
    assert "its time has come" in cli(f"cancel {second}", code=2).output
    assert "its time has come" in question.press("Cancel the event").text
    assert "Cancelled at" in cli(f"show {first}").output
    assert site.rows(select(tables.outbox.c.event_seq)) == [(emitted(site)[1].seq,)]


def test_a_listing_of_events_says_when_each_is_due_and_which_are_cancelled(site, cli):
    cancelled, delayed = (site.bus.emit("sale.opened", at=NOON + HOUR) for _ in range(2))
    plain = site.bus.emit("sale.opened")
    site.bus.cancel(cancelled)

    due = {each.id: each.due_at for each in Operations(site.bus).events().items}
    assert due == {cancelled: None, delayed: NOON + HOUR, plain: None}
    lines = {line.split()[0]: line for line in cli("events").stdout.splitlines()}
    assert ["cancelled" in lines[each] for each in (cancelled, delayed, plain)] == [True, False, False]
    assert "Due" in cli("events --state delayed").stdout
    page = Visitor(site.bus).open("/events").text
    assert (page.count("sale.opened cancelled"), page.count("sale.opened due")) == (1, 1)
