"""Habits that application code has with a session, and with threads, lose and double nothing in a handler."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import event, select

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
