"""A shop with a long past, written straight into the tables. Only the finished work grows with its size."""

from celery import Celery
from sqlalchemy import text

from celerybus import Bus
from celerybus.model.priorities import LEVELS

FAILED = 50


def shop(database_url: str) -> Bus:
    app = Celery("history", set_as_current=False)
    app.conf.update(broker_url="memory://", bus_database_url=database_url)
    bus = Bus(app)
    bus.subscriber("order.*", name="orders")(lambda event, ctx: None)
    bus.subscriber("product.*", name="products")(lambda event, ctx: None)
    bus.channel("email")(lambda notification: None)
    bus.workflow(name="fulfil")(lambda run: None)
    bus.job(every=60, name="tally")(lambda ctx: None)
    return bus


# `numbers` counts from 1, and `moment` spreads over the last six days. The oldest tenth of the events has a name
# that is common enough for the planner to expect it among the newest.
_STATEMENTS = [
    """INSERT INTO bus_events (seq, id, created_at, priority, name, payload)
    SELECT n, 'evt_' || (1000000000 + n), {moment}, 100,
           CASE WHEN n <= {size} / 10 THEN 'order.imported' WHEN n % 2 = 0 THEN 'order.placed' ELSE 'product.made' END,
           '{{"id": "' || n || '", "buyer": "Customer-' || (n % 7) || '", "cart": {{"id": "c-' || n || '"}}}}'
    FROM {numbers}""",
    "INSERT INTO bus_references SELECT CAST(n AS text), n FROM {numbers}",
    """INSERT INTO bus_attempts (handler_id, number, subject, finished_at, duration, outcome)
    SELECT CASE WHEN n <= {size} / 10 OR n % 2 = 0 THEN {orders} ELSE {products} END, 1, n, {moment}, 0.002,
           CASE WHEN n <= {failed} THEN 'failed' ELSE 'done' END FROM {numbers}""",
    """INSERT INTO bus_deliveries (handler_id, subject, priority, state, due_at, failures, error)
    SELECT {orders}, seq, 100, 'failed', created_at, 1, 'KeyError: ' || seq FROM bus_events WHERE seq <= {failed}""",
    """INSERT INTO notification_log (seq, id, created_at, priority, causation_id, handler_id, status, channel,
                                     recipient, template, resource_id, data)
    SELECT n, 'ntf_' || (1000000000 + n), {moment}, 100, 'evt_' || (1000000000 + n), {email}, 'sent', 'email',
           'Ada <' || n || '@Example.com>', 'thanks', CAST(n AS text), '{{}}' FROM {tenths}""",
    """INSERT INTO bus_runs (seq, id, created_at, priority, causation_id, handler_id, status, finished_at, key, once)
    SELECT n, 'run_' || (1000000000 + n), {moment}, 100, 'evt_' || (1000000000 + n), {fulfil}, 'succeeded', {moment},
           CAST(n AS text), false FROM {tenths}""",
    """INSERT INTO bus_steps (run_seq, position, name, fingerprint, status, result, at)
    SELECT n, 1, 'reserve', '', 'done', '7', {moment} FROM {tenths}""",
    """INSERT INTO bus_ticks (seq, id, created_at, priority, handler_id, status, scheduled_for)
    SELECT n, 'tick_' || (1000000000 + n), {moment}, 100, {tally}, 'succeeded', {moment} FROM {tenths}""",
    *(
        f"""INSERT INTO bus_attempts (handler_id, number, subject, finished_at, duration, outcome)
        SELECT {{{handler}}}, 1, n, {{moment}}, 0.002, 'done' FROM {{tenths}}"""
        for handler in ("email", "fulfil", "tally")
    ),
    """INSERT INTO bus_statistics SELECT {minute}, {orders}, 100, 'done', 1, count(*), 0.002 * count(*), 0, NULL
    FROM bus_events WHERE seq % 100 = 0 GROUP BY 1""",
    """INSERT INTO bus_statistics SELECT 0, id, 100, 'done', 1, {size}, 0.002 * {size}, 0, {tomorrow}
    FROM bus_handlers""",
    # A worker and a beat that stay alive, so that health has to judge whether work moves.
    """INSERT INTO bus_processes (id, role, host, pid, queues, started_at, seen_at)
    VALUES (1, 'worker', 'host', 1, '{queues}', {a_while_ago}, {tomorrow}),
           (2, 'beat', 'host', 2, NULL, {a_while_ago}, {tomorrow})""",
    "UPDATE bus_handlers SET seen_at = {tomorrow}, last_tick = {tomorrow}",
    # The search terms that workers would have added.
    "INSERT INTO bus_terms SELECT 's:customer-' || (n % 7), n, 'subscriber' FROM {numbers}",
    "INSERT INTO bus_terms SELECT 's:c-' || n, n, 'subscriber' FROM {numbers}",
    "INSERT INTO bus_terms SELECT 'c:' || n || '@example.com', n, 'channel' FROM {tenths}",
    *(f"INSERT INTO bus_indexed VALUES ('{kind}', {{size}})" for kind in ("subscriber", "channel", "workflow")),
    "UPDATE bus_steps SET status = 'unknown' WHERE run_seq <= {failed}",
    "ANALYZE",
]


def seed(bus: Bus, size: int) -> None:
    """That many events, and a tenth as many notifications, runs and ticks."""
    bus.migrate()
    database = bus.runtime.database
    ago = f"(518400.0 * ({size} - n) / {size})"
    if database.engine.name == "sqlite":
        series = "(WITH RECURSIVE c(n) AS (SELECT {0} UNION ALL SELECT n + {0} FROM c WHERE n < {1}) SELECT n FROM c)"
        moment, minute = f"strftime('%s', 'now') - {ago}", "CAST(created_at / 60 AS integer)"
        from_now = "strftime('%s', 'now') + {}"
    else:
        series = "generate_series({0}, {1}, {0}) AS n"
        moment, minute = f"now() - make_interval(secs => {ago})", "floor(date_part('epoch', created_at) / 60)"
        from_now = "now() + make_interval(secs => {})"
    words = {handler.name: handler.id for handler in bus.runtime.handlers} | {"size": size, "failed": FAILED}
    sql = {"numbers": series.format(1, size), "tenths": series.format(10, size), "moment": moment, "minute": minute}
    sql |= {"tomorrow": from_now.format(86_400), "a_while_ago": from_now.format(-3600)}
    sql |= {"queues": ",".join(level.queue for level in LEVELS)}
    with database.unhurried() as connection:
        if database.engine.name == "sqlite":
            connection.execute(text("PRAGMA cache_size = -200000"))
        # SQLite never analyzes by itself, so a real file has no statistics.
        for statement in _STATEMENTS[:-1] if database.engine.name == "sqlite" else _STATEMENTS:
            connection.execute(text(statement.format(**words, **sql)))
    database.close()


EVENT = "evt_1000000020"

COMMANDS = [
    "status",
    "health --ignore failed",
    "subscribers",
    "failures",
    "jobs",
    "ticks tally",
    "events",
    "events order.imported",
    "events order.*",
    "events --id 20",
    "events order.imported --since 1h",
    "events --since 1m",
    "deliveries",
    "deliveries --state failed",
    "deliveries --state done --subscriber orders",
    "deliveries --state discarded",
    "deliveries --group err_1_00000000",
    "deliveries --since 1m",
    "notifications",
    "notifications --status failed",
    "notifications --to 20@example.com",
    "notifications --template thanks --channel email",
    "runs fulfil",
    "runs --status held",
    "runs --key 20",
    "runs --in-doubt",
    "events --id customer-3",
    "events order",
    "events --state waiting",
    "events --state delayed --subscriber orders",
    "notifications --template thnaks",
    "search #20",
    "search 20@Example.com",
    "search customer-3",
    "search 20",
    "search C-20",
    "notifications --resource #20",
    f"show {EVENT}",
    "retry --all --dry-run",
    "discard --subscriber orders --dry-run",
    f"replay orders {EVENT} --dry-run",
    "replay orders --id 60 --dry-run",
    "prune --dry-run",
]

PAGES = [
    "/",
    "/subscribers",
    "/handlers/subscriber/orders",
    "/events",
    "/events?name=order.imported",
    "/deliveries",
    "/failures",
    "/notifications",
    "/runs",
    "/jobs",
    "/search?q=20",
    f"/show/{EVENT}",
    "/search?q=customer-3",
    "/deliveries?state=waiting",
    "/metrics",
]
