"""An operator finds out what went wrong and mends it, beside a real worker."""

import pytest

from celerybus.operations import Operations
from tests.cli.running import CommandLine
from tests.operations.shop import SECRET, shop


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(shop)
    shared_site.worker()
    return shared_site


@pytest.fixture
def cli(site):
    return CommandLine(site.bus)


@pytest.fixture
def reaches(site, cli):
    def wait(any_id, state):
        def states():
            return {delivery["state"] for delivery in cli.json(f"show {any_id}")["deliveries"]}

        site.wait_until(lambda: states() == {state}, what=f"{any_id} to be {state}")

    return wait


def emit(cli, words):
    return cli(f"emit {words}").stdout.strip()


def test_an_orders_missing_message_is_found_explained_and_sent_once(site, cli, reaches):
    event_id = emit(cli, f"order.placed id=bad-1042 token={SECRET}")
    site.settle()
    found = cli.json("search bad-1042")
    assert [each["kind"] for each in found] == ["event", "event", "notification", "run"]
    assert [each["to"] for each in cli.json("search +bad-1042")] == ["+bad-1042"]

    assert cli.json("show bad-1042")["subject"]["id"] == event_id
    story = cli(f"show {event_id}").output
    for told in ("order.confirmed", "Run of fulfil", "step 1: reserve", "550 no such number", "Traceback"):
        assert told in story
    assert "in send_sms" in story
    assert "celerybus/delivery/" not in story
    [failed] = cli.json("deliveries --state failed --subscriber sms --since 1h")
    assert f"retry {failed['id']}" in story
    assert "sms (1)" in cli("health --ignore no-beat", code=1).output

    for line in ("events", "notifications", "runs", "deliveries", "failures", "search bad-1042", f"show -v {event_id}"):
        assert SECRET not in cli(line).output + cli(f"{line} --json").output
    assert found[3]["steps"][0]["result"] == {"token": "**********"}

    site.open("mended")
    cli(f"retry {failed['id']}")
    reaches(failed["id"], "done")
    assert "handled 1 of them before" in cli("replay confirm --id bad-1042 --yes").output
    site.settle()
    assert [each["status"] for each in cli.json("notifications --id bad-1042")] == ["sent"]
    assert len(cli.json(f"show {event_id}")["deliveries"][0]["history"]) == 2
    assert [note["order"] for note in site.notes("sms")].count("bad-1042") == 1


def test_a_bulk_retry_asks_first_and_starts_the_attempts_afresh(site, cli):
    for number in range(3):
        emit(cli, f"stock.low id=s{number} 'error=no item s{number}' gate=restocked")
    site.settle()
    [group] = cli.json("failures --subscriber sync")
    assert "retry 3 deliveries of sync" in cli(f"retry {group['id']}", typed="n\n", code=1).output
    cli("retry --subscriber sync", code=1)
    cli("discard --subscriber sync --dry-run --yes")
    assert cli.json("failures --subscriber sync") == [group]

    site.open("restocked")
    assert "Retried 3 deliveries" in cli("retry --subscriber sync", typed="y\n").output
    assert [note["attempt"] for note in site.wait_for_notes("synced", 3)] == [1, 1, 1]


def test_a_delivery_in_backoff_is_brought_forward(site, cli, reaches):
    event_id = emit(cli, "price.changed")
    reaches(event_id, "retrying")
    assert "the feed is away" in cli("deliveries --state retrying").output
    assert "--state retrying" in cli("retry --subscriber reprice").output
    cli("retry --subscriber reprice --state retrying --yes")
    assert site.wait_for_notes("repriced")[0]["attempt"] == 2
    reaches(event_id, "done")


def test_a_running_delivery_is_shown_and_cannot_be_discarded(site, cli, reaches):
    event_id = emit(cli, "report.wanted")
    site.wait_for_notes("reporting")
    assert [each["subject_id"] for each in cli.json("deliveries -s report --state running")] == [event_id]
    assert "Nothing to discard" in cli(f"discard {event_id} --yes").output
    site.open("reported")
    reaches(event_id, "done")


def test_a_paused_subscriber_collects_deliveries_until_it_is_resumed(site, cli, reaches):
    cli("pause sync")
    held = emit(cli, "stock.low id=p error=skip")
    reaches(held, "waiting")
    reaches(emit(cli, "order.placed id=meanwhile"), "done")
    assert "with 1 delivery due" in cli("resume sync").output
    reaches(held, "skipped")
    assert cli.json("deliveries --state skipped")[0]["error"] == "not ours"


def test_a_triggered_job_runs_without_a_beat_and_its_result_is_kept(site, cli, reaches):
    tick_id = cli("trigger tally").stdout.strip()
    reaches(tick_id, "done")
    [job] = cli.json("jobs")
    assert (job["last"]["id"], job["last"]["summary"]) == (tick_id, {"orders": 3})
    assert job["next_tick"].endswith(("T00:00:00Z", "T23:00:00Z"))
    assert all('{"orders": 3}' in cli(line).output for line in ("jobs", "ticks tally", f"show {tick_id}"))

    def counted(sums):
        return sum(each.attempts for each in sums if each.handler in ("tally", None))

    operations = Operations(site.bus)
    site.wait_until(lambda: counted(operations.totals()))
    assert counted(operations.series(handler="tally")) == counted(operations.recent()) == 1


def test_a_cancelled_run_is_undone_and_discarding_one_warns_that_it_is_not(site, cli, reaches):
    emit(cli, "order.placed id=slow-1")
    [run] = site.wait_until(lambda: cli.json("runs fulfil --key slow-1"))
    reaches(run["id"], "scheduled")
    assert "will not be undone, in 1 run" in cli(f"discard {run['id']}", code=1).output
    cli(f"cancel {run['id']}")
    reaches(run["id"], "undone")
    assert site.effects() == ["released"]
    assert "already over" in cli(f"cancel {run['id']}", code=2).output


def test_health_follows_the_beat(site, cli):
    assert "No beat is running" in cli("health", code=1).output
    site.beat()
    site.wait_until(lambda: len(cli.json("status")["processes"]) == 2)
    assert cli.json("health --ignore failed")["healthy"]
    assert all(each["live"] for each in cli.json("subscribers"))
