"""Subscribers that do to `ctx` what an event's `steps` say, so that one table covers sync and async handlers."""

from inspect import isawaitable

from sqlalchemy import insert, select, text

from celerybus import PermanentError, Skip
from celerybus.store import tables
from tests.support.scenario import effects

RAW = "INSERT INTO effects (what) VALUES (:what)"


def fail(error):
    raise error


def act(bus, ctx, savepoints, step, session, connection):
    """`session` and `connection` are the sync or the async ones, and then the result is awaited."""
    verb, _, what = step.partition(" ")
    row = insert(effects).values(what=what)
    return {
        "write": lambda: session.execute(row),
        "raw": lambda: session.execute(text(f"/* first */ {RAW}"), {"what": what}),
        "cte": lambda: session.execute(
            text("WITH one AS (SELECT CAST(:what AS text) AS w) INSERT INTO effects (what) SELECT w FROM one"),
            {"what": what},
        ),
        "sql": lambda: session.execute(text(what)),
        "read": lambda: session.execute(select(effects)),
        "connection.write": lambda: connection.execute(row),
        "connection.commit": lambda: connection.commit(),
        "emit": lambda: ctx.emit(f"out.{what}"),
        "bus.emit": lambda: bus.emit(f"out.{what}"),
        "session.emit": lambda: bus.emit(f"out.{what}", session=session),
        "commit": session.commit,
        "rollback": session.rollback,
        "close": session.close,
        "begin": session.begin,
        "savepoint": session.begin_nested,
        "release": lambda: savepoints.pop().commit(),
        "undo": lambda: savepoints.pop().rollback(),
        "fail": lambda: fail(PermanentError("told to")),
        "skip": lambda: fail(Skip("told to")),
        "fail-once": lambda: ctx.attempt > 1 or fail(ConnectionError()),
    }[verb]()


def scripted(bus):
    @bus.subscriber("script.sync")
    def in_sync(event, ctx):
        savepoints = []
        for step in event.data["steps"]:
            connection = ctx.session.connection() if step.startswith("connection") else None
            result = act(bus, ctx, savepoints, step, ctx.session, connection)
            if step == "savepoint":
                savepoints.append(result)

    @bus.subscriber(["script.plain", "script.awaited"])
    async def in_async(event, ctx):
        savepoints = []
        awaited = {
            "emit": ctx.aemit,
            "bus.emit": bus.aemit,
            "session.emit": lambda name: bus.aemit(name, session=ctx.session),
        }
        for step in event.data["steps"]:
            verb, _, what = step.partition(" ")
            connection = await ctx.session.connection() if step.startswith("connection") else None
            if event.name == "script.awaited" and verb in awaited:
                result = awaited[verb](f"out.{what}")
            else:
                result = act(bus, ctx, savepoints, step, ctx.session, connection)
            result = await result if isawaitable(result) else result
            if step == "savepoint":
                savepoints.append(result)


def play(site, form, script):
    """Returns the attempts' outcomes, and the rows and events that were committed."""
    site.bus.emit(f"script.{form}", {"steps": script.split(", ")})
    site.settle()
    emitted = [row.name[4:] for row in site.rows(select(tables.events)) if row.name.startswith("out.")]
    return " ".join(site.outcomes()), "".join(sorted(site.effects() + emitted))
