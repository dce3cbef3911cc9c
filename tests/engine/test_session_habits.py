"""Habits that application code has with a session, and with threads, lose and double nothing in a handler."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import event, literal, select, text
from sqlalchemy.exc import DBAPIError

from tests.support.scenario import effects, write
from tests.workflows.inline import inline

__all__ = ["inline"]


def run(inline, handler, **options):
    inline.bus.subscriber("go", name="handler", **{"max_retries": 0} | options)(handler)
    inline.deploy()
    inline.bus.emit("go", {})
    inline.drain()
    return inline.site.attempts("handler")


def closes(event, ctx):
    ctx.emit("out")
    with ctx.session as session:
        session.execute(select(effects))


async def closes_async(event, ctx):
    ctx.emit("out")
    async with ctx.session as session:
        await session.execute(select(effects))


@pytest.mark.parametrize("handler", [closes, closes_async])
def test_closing_the_session_over_an_emit_fails_the_attempt(inline, handler):
    (attempt,) = run(inline, handler)
    assert (attempt.outcome, inline.emitted()) == ("failed", ["go"])
    assert "Closing ctx.session" in attempt.detail


def test_closing_it_after_a_commit_or_on_an_error_is_as_usual(inline):
    def handler(event, ctx):
        with ctx.session as session:
            ctx.emit("kept")
            session.commit()
        with suppress(KeyError), ctx.session:
            ctx.emit("dropped")
            raise KeyError

    assert ([each.outcome for each in run(inline, handler)], inline.emitted()) == (["done"], ["go", "kept"])


def test_after_commit_listeners_fire_once_when_the_work_is_really_there(inline):
    seen = []

    def handler(_, ctx):
        with ctx.session.begin():
            write(ctx, "first")
        event.listen(ctx.session, "after_commit", lambda session: seen.append(inline.site.effects()))
        with ctx.session.begin_nested():
            write(ctx, "second")
        ctx.session.commit()
        if ctx.attempt == 1:
            raise ConnectionError

    assert [each.outcome for each in run(inline, handler, max_retries=1)] == ["retrying", "done"]
    assert seen == [["first", "second"]]


def test_a_handlers_threads_emit_in_its_transaction(inline):
    def handler(event, ctx):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda n: ctx.emit("out", {"n": n}), range(40)))
        if ctx.attempt == 1:
            raise ConnectionError

    attempts = run(inline, handler, max_retries=1)
    assert [(each.outcome, each.detail) for each in attempts] == [("retrying", "ConnectionError"), ("done", None)]
    assert inline.emitted() == ["go", *["out"] * 40]


on_postgresql = pytest.mark.parametrize("site", ["production"], indirect=True)


@on_postgresql
def test_an_open_cursor_goes_on_with_the_handlers_settings_after_an_emit(inline):
    schemas = []

    def handler(event, ctx):
        ctx.session.execute(text("SET LOCAL search_path TO information_schema"))
        query = text("SELECT current_schema() FROM generate_series(1, 3)").execution_options(yield_per=1)
        for (schema,) in ctx.session.execute(query):
            schemas.append(schema)
            ctx.emit("out")

    run(inline, handler)
    assert (schemas, inline.emitted()) == (["information_schema"] * 3, ["go", *["out"] * 3])


@on_postgresql
def test_threads_that_share_the_connection_each_get_their_own_rows(inline):
    answers = []

    def handler(event, ctx):
        connection = ctx.session.connection()
        with ThreadPoolExecutor(4) as threads:
            answers.extend(threads.map(lambda n: connection.scalar(select(literal(n))), range(300)))

    run(inline, handler, time_limit=30)
    assert answers == list(range(300))


@on_postgresql
def test_a_statement_with_too_many_parameters_costs_only_its_savepoint(inline):
    def handler(event, ctx):
        write(ctx, "before")
        with suppress(DBAPIError), ctx.session.begin_nested():
            ctx.session.execute(select(effects).where(effects.c.id.in_(range(70_000))))
        write(ctx, "after")

    run(inline, handler)
    assert inline.site.effects() == ["before", "after"]


@on_postgresql
def test_a_reset_that_fails_after_the_commit_does_not_undo_the_success(inline, monkeypatch):
    heard = []

    def handler(_, ctx):
        write(ctx, "done")
        event.listen(ctx.session, "after_commit", heard.append)
        monkeypatch.setattr(ctx.session.connection(), "_reset", lambda: ("SELECT 1 / 0",))

    assert [each.outcome for each in run(inline, handler)] == ["done"]
    assert (inline.site.effects(), len(heard)) == (["done"], 1)


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("a, savepoint x, b, rollback to x, c", "ac"),
        ('a, SAVEPOINT "x", b, savepoint y, c, release y, ROLLBACK TO SAVEPOINT X, d, rollback to x, e', "ae"),
        ("savepoint x, a, savepoint x, b, rollback to x, c, release savepoint x, d", "acd"),
        ("savepoint x, a, savepoint x, b, release x, rollback to x, c", "c"),
        ("a, begin nested, b, undo nested, c", "ac"),
        ("a, commit, savepoint x, b, undo on the driver, c", "ac"),
    ],
)
def test_an_async_handlers_emits_go_with_a_rollback_that_the_session_does_not_see(inline, script, kept):
    async def handler(event, ctx):
        for step in script.split(", "):
            if len(step) == 1:
                ctx.emit(step)
            elif step == "commit":
                await ctx.session.commit()
            elif step == "begin nested":
                nested = await (await ctx.session.connection()).begin_nested()
            elif step == "undo nested":
                await nested.rollback()
            elif step == "undo on the driver":
                await ctx.session.run_sync(lambda session: session.connection().connection.rollback())
            else:
                await ctx.session.execute(text(step))

    assert [attempt.outcome for attempt in run(inline, handler)] == ["done"]
    assert inline.emitted() == ["go", *kept]


def rolls_back_the_connection(event, ctx):
    ctx.emit("out")
    ctx.session.connection().rollback()


async def rolls_back_the_connection_async(event, ctx):
    ctx.emit("out")
    await (await ctx.session.connection()).rollback()


@pytest.mark.parametrize("handler", [rolls_back_the_connection, rolls_back_the_connection_async])
def test_rolling_back_the_connection_behind_the_session_fails_the_attempt(inline, handler):
    (attempt,) = run(inline, handler)
    assert (attempt.outcome, inline.emitted()) == ("failed", ["go"])
    assert "but not the session" in attempt.detail


@pytest.mark.parametrize("commits", [False, True])
def test_a_statement_cancelled_by_the_time_limit_leaves_no_lock_behind(inline, commits):
    endless = "with recursive c(x) as (select 1 union all select x + 1 from c) select count(*) from c"
    errors = []  # they keep the cancelled statement's cursor in memory

    async def handler(event, ctx):
        await ctx.aemit("out")
        if commits:
            await ctx.session.commit()
        try:
            await ctx.session.execute(text(endless))
        except BaseException as error:
            errors.append(error)
            raise

    (attempt,) = run(inline, handler, time_limit=0.5)
    assert "time limit" in attempt.detail
    inline.bus.emit("after", {})
    assert inline.emitted() == ["go", "after"]
