"""No command or page reads more as finished work piles up. The databases count the reading, so no clock is involved."""

from contextlib import closing

import pytest
from sqlalchemy import event

from benchmarks import history
from benchmarks.operating import run_command
from celerybus.operations import search
from celerybus.store.operating import listing, paging
from tests.dashboard.visitor import PREFIX, Visitor


def rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return own + plan.get("Shared Hit Blocks", 0) + sum(rows_read(part) for part in plan.get("Plans", ()))


def costs(url, size):
    spent = []

    def count_steps(connection, cursor, *_):
        cursor.connection.set_progress_handler(lambda: spent.append(1), 10)

    def explain(connection, cursor, statement, parameters, *_):
        if "bus_" in statement or "notification_log" in statement:
            cursor.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", parameters)
            spent.append(rows_read(cursor.fetchone()[0][0]["Plan"]))

    with closing((bus := history.shop(url)).runtime):
        history.seed(bus, size)
        database = bus.runtime.database
        event.listen(
            database.engine, "before_cursor_execute", count_steps if database.engine.name == "sqlite" else explain
        )
        found = {}
        for line in history.COMMANDS:
            spent.clear()
            run_command(bus, line)
            found[line] = sum(spent)
        visitor = Visitor(bus)
        for path in history.PAGES:
            spent.clear()
            assert visitor.follow(PREFIX + path).status == 200
            found[path] = sum(spent)
        return found


@pytest.mark.slow
def test_thirty_times_the_events_cost_about_the_same_to_look_at(site, request, monkeypatch):
    for module in (paging, listing):
        monkeypatch.setattr(module, "SCAN", 50)
    monkeypatch.setattr(search, "MOST_MATCHES", 50)
    other = f"{site.database_url}.large" if site.is_sqlite else request.getfixturevalue("postgres").create_database()
    few, many = costs(site.database_url, 1000), costs(other, 30_000)
    assert all(few.values())
    assert {line: (few[line], many[line]) for line in few if many[line] > 2 * few[line] + 500} == {}
