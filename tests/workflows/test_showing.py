"""Results, waits and branches in the commands and the dashboard."""

import pytest
from pydantic import SecretStr
from sqlalchemy import update

from celerybus.dashboard.run_chart import RunChart
from celerybus.store import tables
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor
from tests.workflows.test_branches import declare_ship, do, undo

HOSTILE = "<script>[bold]x"


@pytest.fixture
def shown(inline):
    """A run that has slept, mapped 25 steps and spawned a workflow, and that now waits for an event."""
    bus, ship = inline.bus, declare_ship(inline.bus)

    @bus.workflow(key="order_id", deadline="30d")
    def order(run, order_id: str) -> dict[str, object]:
        run.step(do, "charge", compensate=undo)
        run.sleep(100)
        run.map(do, [f"line {number}" for number in range(25)])
        run.spawn(ship, HOSTILE).result()
        run.wait_for("parcel.received", match={"order_id": order_id, "code": SecretStr("hush")})
        return {"total": 12, "token": SecretStr("hush")}

    inline.run_id = bus.start(order, "o_1")
    inline.advance(100)
    return inline


def finish(shown):
    shown.advance(100)
    shown.bus.emit("parcel.received", {"order_id": "o_1", "code": SecretStr("hush")})
    shown.drain()


def test_the_commands_tell_what_a_run_waits_for_its_branches_and_its_result(shown):
    command = CommandLine(shown.bus)

    def said(line):
        return " ".join(command(line, env={"COLUMNS": "300"}).output.split())

    story = said(f"show {shown.run_id}")
    for words in (
        "waiting for: parcel.received with order_id o_1 and code **********",
        "25 succeeded",
        f"runs --parent {shown.run_id}",
        f"pack {HOSTILE}",
        "with no timeout",
        "deadline:",
    ):
        assert words in story
    assert [run["workflow"] for run in command.json("runs")] == ["ship", "order"]
    assert len(command.json(f"runs --parent {shown.run_id} --status succeeded")) == 26

    finish(shown)
    assert command.json(f"show {shown.run_id}")["subject"]["result"] == {"total": 12, "token": "**********"}
    assert "hush" not in story + said(f"show {shown.run_id} -v") + said(f"show {shown.run_id} --json")


def test_a_runs_page_draws_its_steps_branches_and_waits_against_time(shown):
    visitor = Visitor(shown.bus)
    page = visitor.open(f"/show/{shown.run_id}")
    assert "Waiting for parcel.received with order_id o_1" in page.text
    assert (page.tags.count("rect") >= 27, page.tags.count("script")) == (True, visitor.open("/").tags.count("script"))
    assert visitor.follow(page.link("and 5 more branches")).text.count("a branch") == 26
    assert shown.run_id in visitor.follow(page.link(f"ship seller: {HOSTILE}")).text

    finish(shown)
    page = visitor.open(f"/show/{shown.run_id}")
    assert ('"total": 12' in page.text, "Waiting for" in page.text, "hush" in page.response.text) == (
        True,
        False,
        False,
    )
    chart = RunChart(shown.operations.story(shown.run_id).subject, shown.operations.now())
    waits = [
        (float(chart.left(row.start)[:-1]), float(chart.width(row)[:-1])) for row in chart.rows if row.kind == "wait"
    ]
    assert waits == [pytest.approx((0, 50), abs=10), pytest.approx((50, 50), abs=10)]


def test_a_cancelled_event_says_so(inline):
    inline.deploy()
    event_id = inline.bus.emit("a.b", delay=60)
    inline.bus.cancel(event_id)
    assert "while it was delayed" in CommandLine(inline.bus)(f"show {event_id}").output
    assert "while it was delayed" in Visitor(inline.bus).open(f"/show/{event_id}").text


@pytest.mark.parametrize(("waiting", "backlog", "is_hinted"), [(0.9, 101, True), (0.5, 101, False), (0.9, 5, False)])
def test_status_suggests_threads_for_a_backlog_that_mostly_waits(inline, waiting, backlog, is_hinted):
    flow = inline.bus.workflow(name="slow")(lambda run: None)
    inline.deploy()
    with inline.transaction() as connection:
        connection.execute(update(tables.handlers).values(waiting=waiting))
        for _ in range(backlog):
            inline.bus.start(flow, session=connection)
    command, hint = CommandLine(inline.bus), "slow has a backlog and mostly waits"
    assert (hint in command("status").output, hint in Visitor(inline.bus).open("/").text) == (is_hinted, is_hinted)
    assert len(command.json("status")["hints"]) == is_hinted
    assert hint not in command("health --strict", code=1).output
