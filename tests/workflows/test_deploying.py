"""`run.patched`, and `check --runs`."""

import pytest
from sqlalchemy import select

from celerybus import PermanentError
from celerybus.store import tables
from tests.cli.running import CommandLine
from tests.workflows.test_branches import do, undo


def release(inline, body, name="flow", **options):
    bus = inline.redeploy()
    flow = bus.workflow(name=name, **options)(body)
    return lambda: bus.start(flow)


def first(run):
    run.sleep(10)
    run.step(do, "old")
    run.sleep(100)
    run.step(do, "end")


def second(run):
    run.sleep(10)
    run.step(do, "new" if run.patched("new-path") else "old")
    run.sleep(100)
    run.step(do, "new end" if run.patched("new-path") else "end")


def third(run):
    run.sleep(10)
    run.step(do, "new")
    run.sleep(100)
    run.step(do, "new end")


def test_a_run_that_is_past_a_patch_keeps_its_path_and_the_others_take_the_new_one(inline):
    start = release(inline, first)
    past = start()
    inline.advance(20)
    before = start()
    inline.advance(1)

    new = release(inline, second)()
    inline.advance(20)
    assert inline.site.effects() == ["old", "new", "new"]
    assert [inline.operations.story(each).subject.patches for each in (past, before)] == [[], ["new-path"]]

    release(inline, third)
    inline.deploy()
    assert [problem.message.split(":")[0] for problem in inline.operations.check_runs().problems] == [past]

    release(inline, second)
    inline.advance(80)
    assert inline.site.effects()[3:] == ["end"]
    release(inline, third)  # the patch can go, now that every run has taken it
    inline.drain()
    assert {inline.run(each).status for each in (past, before, new)} == {"succeeded"}


def whole(run, last="b"):
    run.step(do, "a", compensate=undo)
    run.map(do, [last])
    run.wait_for("a.b", match={"id": 1})


def gives_up(run):
    raise PermanentError("hush")


CHANGES = {
    None: lambda run: (whole(run), run.step(do, "a step that it has not reached")),
    "step 1 was do, and is now (sleep)": lambda run: (run.sleep(1), whole(run)),
    "(map do), now has other arguments": lambda run: whole(run, "c"),
    "no longer reaches the step (map do)": lambda run: run.step(do, "a"),
    "raises PermanentError before the step do": gives_up,
    "(wait for a.b), now has other arguments": lambda run: (
        run.step(do, "a"),
        run.map(do, ["b"]),
        run.wait_for("a.b", match={"id": 2}),
    ),
}


def check(inline, code):
    return " ".join(CommandLine(inline.bus)("check --runs", code=code).output.split())


def everything(site):
    return [site.rows(select(table)) for table in tables.metadata.sorted_tables if table is not tables.statistics]


def test_the_check_lists_the_runs_that_would_break_and_changes_nothing(inline):
    run_id = release(inline, whole)()
    inline.drain()
    inline.redeploy()
    before = everything(inline.site)
    for complaint, body in CHANGES.items():
        release(inline, body)
        said = check(inline, code=int(complaint is not None))
        assert "2 unfinished runs" in said
        assert complaint is None or (run_id in said and complaint in said)
    release(inline, whole, "renamed")
    assert "No workflow is named flow" in check(inline, code=1)
    release(inline, whole, "renamed", aliases="flow")
    assert "no problems" in check(inline, code=0)
    assert (everything(inline.site), inline.site.effects()) == (before, ["a", "b"])


@pytest.mark.parametrize("mistake", ["emits", "raises"])
def test_the_check_has_no_effects_even_of_a_workflow_that_misbehaves(inline, mistake):
    run_id = release(inline, first)()
    release(inline, lambda run: inline.bus.emit("a.b") if mistake == "emits" else {}["hush"])
    [problem] = inline.operations.check_runs().problems
    assert problem.message.startswith(run_id)
    assert ("only in a step" if mistake == "emits" else "would raise KeyError, in") in problem.message
    assert ("hush" in problem.message, inline.emitted()) == (False, [])


def with_a_branch(inline, items, **names):
    bus = inline.redeploy()
    branch = bus.workflow(**names)(lambda run, what: run.step(do, what))

    @bus.workflow
    def parent(run):
        first = run.spawn(branch, "a")
        rest = run.map(branch, items)
        run.sleep(100)
        return [first.result(), *rest]

    return parent


@pytest.mark.parametrize("items", [[], ["b", "c"]])
def test_old_code_resumes_a_run_whose_branches_newer_code_has_started_under_a_new_name(inline, items):
    with_a_branch(inline, items, name="old")
    inline.deploy()
    parent = with_a_branch(inline, items, name="new", aliases="old")
    run_id = inline.bus.start(parent)
    inline.drain(waiting=False)

    with_a_branch(inline, items, name="another")
    assert "step 1 was (spawn new), and is now (spawn another)" in check(inline, code=1)

    parent = with_a_branch(inline, items, name="old")
    inline.drain()
    assert inline.bus.result(parent, run_id, timeout=0) == sorted(inline.site.effects()) == ["a", *items]


def test_old_code_resumes_and_undoes_steps_that_newer_code_has_moved_and_given_a_parameter(inline):
    def moved(ctx, what, note=""):
        return do(ctx, what)

    moved.__module__ = "elsewhere"

    def newer(run):
        run.step(moved, "a", "", name="do", compensate=lambda ctx, what: 1 / 0)
        run.spawn(moved, "b", "", name="do", compensate=lambda ctx, what: 1 / 0).result()
        run.sleep(100)

    def older(run):
        run.step(do, "a", compensate=undo)
        run.spawn(do, "b", compensate=undo).result()
        run.sleep(100)
        run.step(do, "bad")

    run_id = release(inline, newer)()
    inline.drain(waiting=False)
    release(inline, older)
    inline.drain()
    assert (inline.run(run_id).status, inline.site.effects()) == ("compensated", ["a", "b", "undo b", "undo a"])
