"""The command line itself: its entry points, its errors, and what it prints."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import inspect

from celerybus.cli import parameters
from celerybus.cli.text import printable
from harness import Process
from tests.cli.running import CommandLine
from tests.operations.shop import quiet, shop
from tests.operations.stand_ins import fail_all


@pytest.fixture
def cli(embedded):
    return CommandLine(embedded.deploy(shop))


def run(site, *words, **env):
    environment = {**os.environ, **{name: value for name, value in site.env.items() if value}, **env}
    return subprocess.run(
        [sys.executable, "-m", *words], cwd=site.folder, env=environment, capture_output=True, text=True
    )


def test_celery_has_the_commands_too_with_their_exit_codes(embedded, cli):
    cli("emit order.placed id=1")
    result = run(embedded, "celery", "-A", "tests.support.app", "bus", "health")
    assert result.returncode == 1
    assert "No worker is running, and 1 event waits" in result.stdout


def test_an_app_that_cannot_be_loaded_is_explained_without_a_traceback(embedded, cli):
    (embedded.folder / "broken.py").write_text("import no_such_library")
    result = run(embedded, "celerybus", "status", CELERY_APP="broken")
    assert result.returncode == 2
    assert "no_such_library" in result.stderr
    assert "Traceback" not in result.stderr


def test_tail_prints_events_as_they_happen(embedded, cli):
    command = [sys.executable, "-m", "celerybus", "-A", "tests.support.app", "tail", "stock.*", "--json", "--count=1"]
    tail = embedded.keep(Process(command, cwd=embedded.folder, env=embedded.env).start())
    tail.wait_for_log("Waiting for stock.*", 90)
    cli("emit order.placed id=1")
    cli("emit stock.low id=2")
    assert tail.wait() == 0
    assert json.loads(tail.log.splitlines()[-1])["data"] == {"id": "2"}


@pytest.mark.parametrize(
    ("line", "code", "told"),
    [
        ("stauts", 2, "Did you mean 'status'"),
        ("show evt_unknown", 4, "may have been pruned"),
        ("show dlv_1_99999999999999999999", 4, "No event"),
        ("search nothing", 4, "Nothing has the id"),
        ("pause snyc", 4, "Did you mean 'sync'"),
        ("trigger sync", 4, "no job named"),
        ("replay snyc", 4, "Did you mean 'sync'"),
        ("retry sync", 4, "give it with --subscriber"),
        ("status -A app", 2, "-A goes first"),
        ("retry", 2, "--subscriber NAME or --all"),
        ("events --since lunch", 2, "such as 15m"),
        ("events order*", 2, "'order.*'"),
        ("emit order.placed", 2, "id: Field required"),
        ("emit order.placed '{id: 1}'", 2, "not valid JSON"),
        ("emit order.placed 1042", 2, "FIELD=TEXT"),
        ("emit stock.low --priority 3", 2, "priority must be"),
        ("migrate --from 0001", 2, "goes with --sql"),
        ("check", 1, "nothing declares"),
    ],
)
def test_a_mistake_gets_a_sentence_and_an_exit_code(cli, line, code, told):
    assert told in cli(line, code=code).output
    assert cli.json("events") == []


def test_emit_takes_data_as_people_type_it(cli):
    cli("""emit stock.low '{"a": [1]}' id=007 url=x?y=1 left:=3 - --priority high --delay 1h""", typed='{"b": null}')
    [event] = cli.json("events")
    assert (event["data"], event["priority"]) == ({"a": [1], "id": "007", "url": "x?y=1", "left": 3, "b": None}, 50)
    assert "Delayed until" in cli(f"show {event['id']}").output
    assert "Did you mean 'order.placed'" in cli("emit order.plcaed").stderr


def test_users_text_is_neither_markup_nor_a_terminal_escape(embedded, cli):
    text = "[/bold][red]:smile:\x1b]0;title\x07\x9b2J\r"
    event_id = embedded.bus.emit("stock.low", {"id": text})
    embedded.bus.notify(to=text.strip(), channel="sms", template="thanks", resource_id=text)
    fail_all(embedded.bus, text)
    for line in ("events", "deliveries", "failures", "notifications", f"show {event_id}"):
        printed = cli(line).output
        assert "[/bold][red]:smile:" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("width", [60, 80, 120, 200])
def test_a_terminal_of_any_width_shows_ids_and_statuses_whole(embedded, cli, width):
    embedded.bus.notify(to="someone.with.a.long.name@example.com", channel="sms", template="order-confirmation")
    [notification] = embedded.bus.notifications()
    printed = click.unstyle(
        cli("notifications", env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(width)}).output
    )
    assert {notification.id, notification.to, "pending"} <= set(printed.split())
    assert max(map(len, printed.splitlines())) <= width


def test_a_listing_says_how_to_go_on_and_keeps_that_out_of_its_json(embedded, cli):
    ids = embedded.bus.emit_many([("stock.low", {"id": number}) for number in range(3)])
    first = cli("events -n 2 --json")
    assert [event["id"] for event in json.loads(first.stdout)] == [ids[2], ids[1]]
    assert "--before 2" in first.stderr
    assert [event["id"] for event in cli.json("events --before 2")] == [ids[0]]
    assert len(cli.json("events -n 1 --all")) == 3


def test_prune_and_retire_ask_first(embedded, cli):
    embedded.bus.emit_many([("nobody.cares", {}), ("price.changed", {})])
    fail_all(embedded.bus)
    assert "discard 1 delivery" in cli("retire reprice", code=1).output
    assert "up to 2 events" in cli("prune --older-than 0", code=1).output
    assert "Deleted 1 event" in cli("prune --older-than 0 --yes").output
    cli("retire reprice --yes")
    assert "reprice" not in cli("status").output


def test_the_catalog_and_the_ddl_need_no_database_and_migrate_makes_one(site):
    cli = CommandLine(site.deploy(shop, migrate=False))
    assert "id: string, token?: secret | null" in cli("catalog order.*").output
    assert json.loads(cli("catalog --asyncapi").stdout)["asyncapi"] == "3.0.0"
    assert "CREATE TABLE bus_events" in cli("migrate --sql").output
    assert "CREATE TABLE bus_events" not in (upgrade := cli("migrate --sql --from 0001").output)
    assert "CREATE TABLE bus_terms" in upgrade
    assert cli.json("health", code=3)["problems"][0]["code"] == "database"
    assert not inspect(site.engine).has_table("bus_events")
    assert "4 subscribers, 1 channel, 1 job, 1 workflow" in cli("migrate").output
    assert len(cli.json("subscribers")) == 4


@pytest.mark.parametrize("extra", ["dashboard", "metrics"])
def test_a_missing_extra_is_named(embedded, monkeypatch, extra):
    monkeypatch.setitem(sys.modules, f"celerybus.{extra}", None)
    assert f"celerybus[{extra}]" in CommandLine(embedded.deploy(quiet))(extra, code=2).output


@given(st.integers(0, 999), st.integers(0, 999), st.sampled_from(["{}h{}m", "{} hours {} min", " {}H {}Min ago"]))
def test_lengths_of_time_add_up(hours, minutes, form):
    assert parameters.time(form.format(hours, minutes)) == hours * 3600 + minutes * 60


@pytest.mark.parametrize("text", ["2030-01-31T14:00Z", "2030-01-31 15:00+01:00", "2030-01-31 14:00:00 UTC"])
def test_times_are_read_with_their_zone(text):
    assert parameters.time(text) == datetime(2030, 1, 31, 14, tzinfo=UTC)


@given(st.text())
def test_any_text_can_be_made_printable(text):
    assert printable(text).isprintable()
