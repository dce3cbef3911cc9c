"""ctx.pages: every row once, whatever the key, and wherever the job is cut short."""

import tracemalloc
from datetime import UTC, datetime
from itertools import count

import pytest
from sqlalchemy import func, insert, select
from sqlalchemy.orm import aliased, joinedload, selectinload

from tests.schedules.catalogue import Brand, Product, Stock, fill
from tests.support.scenario import effects, write
from tests.workflows.inline import crash

Other = aliased(Brand)
QUERIES = {
    "objects": (select(Brand), None),
    "alias": (select(Other).where(Other.id > 2), None),
    "core table": (select(Brand.__table__), None),
    "uuid": (select(Product.id), None),
    "composite with an enum": (select(Stock), None),
    "datetime that is not unique": (select(Product), Product.sold_at),
    "datetime from the server, and id": (select(Product), [Product.added_at, Product.id]),
    "expression": (select(Brand).where(Brand.code.is_not(None)), func.upper(Brand.code)),
    "join of two": (select(Brand, Product).join(Brand.products), None),
    "join that repeats its key": (select(Brand.code).join(Brand.products), None),
    "join that repeats its objects": (select(Brand).join(Brand.products), None),
    "outer join": (select(Brand.id, Product.id).outerjoin(Brand.products), Brand.id),
    "eager join": (select(Brand).options(joinedload(Brand.products)), None),
    "eager select": (select(Brand).options(selectinload(Brand.products)).with_for_update(), None),
    "groups": (select(Product.brand_id, func.count()).group_by(Product.brand_id), Product.brand_id),
    "distinct": (select(Product.sold_at).distinct(), Product.sold_at),
    "nothing": (select(Brand).where(Brand.id < 0), None),
}


@pytest.fixture(autouse=True)
def _catalogue(site):
    fill(site)


def shown(item):
    if hasattr(item, "_fields"):
        return str([shown(part) for part in item])
    return str(item._sa_instance_state.identity if hasattr(item, "_sa_instance_state") else item)


def test_every_kind_of_query_gives_each_row_once_though_every_third_page_crashes(inline):
    pages = count(1)

    @inline.bus.job("@daily")
    def walk(ctx):
        for name, (query, key) in QUERIES.items():
            write(ctx, f"before {name}")
            for page in ctx.pages(query, size=2, key=key):
                for item in page:
                    write(ctx, f"{name}: {shown(item)}")
                if next(pages) % 3 == 0:
                    crash()
        write(ctx, "after")

    tick = inline.run_job("walk")
    assert (tick.status, tick.error) == ("succeeded", None)
    wanted = ["after"]
    with inline.site.session() as session:
        for name, (query, _) in QUERIES.items():
            result = session.execute(query)
            rows = result.unique() if name in ("eager join", "join that repeats its objects") else result
            wanted += [f"before {name}", *(f"{name}: {shown(row[0] if len(row) == 1 else row)}" for row in rows)]
    assert sorted(inline.site.effects()) == sorted(wanted)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_job_that_changes_what_it_filters_on_skips_no_row_and_each_page_renews_its_retries(inline, is_async):
    query = select(Brand).where(Brand.active)

    def deactivate(ctx, page):
        for brand in page:
            brand.active, brand.visits = False, brand.visits + 1
            ctx.emit("brand.deactivated")
        assert ctx.attempt == 2

    def job(ctx):
        for page in ctx.pages(query, size=3):
            deactivate(ctx, page)

    async def async_job(ctx):
        async for page in ctx.pages(query, size=3):
            deactivate(ctx, page)

    inline.bus.job("@daily", name="job", max_retries=1)(async_job if is_async else job)
    inline.run_job("job")
    assert inline.site.outcomes() == [*["retrying"] * 4, "done"]
    assert (inline.site.rows(select(Brand.active, Brand.visits)), len(inline.emitted())) == ([(False, 1)] * 10, 10)


def test_leaving_a_loop_early_keeps_its_last_page_and_rows_are_counted_across_attempts(inline):
    @inline.bus.job("@daily")
    def job(ctx):
        first, second = ctx.pages(select(Brand.id), size=2), ctx.pages(select(Brand.id), size=6)
        for page in first:
            write(ctx, page)
            if 3 in page:
                break
        for page in second:
            write(ctx, len(page))
            assert ctx.attempt == 2
        return {"first": first.rows, "second": second.rows}

    assert inline.run_job("job").summary == '{"first":4,"second":10}'
    assert inline.site.effects() == ["[1, 2]", "[3, 4]", "6", "4"]


def test_a_query_that_is_built_anew_with_another_cut_off_resumes(inline):
    @inline.bus.job("@daily")
    def job(ctx):
        sold = select(Product.brand_id, func.max(Product.sold_at)).group_by(Product.brand_id).subquery()
        for page in ctx.pages(
            select(Brand.id).join(sold).where(sold.c[1] > datetime.now(UTC).replace(year=2000)), size=4
        ):
            write(ctx, page)
            assert ctx.attempt == 2

    inline.run_job("job")
    assert inline.site.effects() == ["[1, 2, 3, 4]", "[5, 6, 7]"]


def test_a_resumed_job_that_finds_nothing_left_does_not_repeat_its_opening_writes(inline):
    @inline.bus.job("@daily")
    def job(ctx):
        write(ctx, "began")
        if ctx.session.scalar(select(Brand.id).where(Brand.active)):
            for page in ctx.pages(select(Brand)):
                for brand in page:
                    brand.active = False
            crash()

    assert (inline.run_job("job").status, inline.site.effects()) == ("succeeded", ["began"])


@pytest.mark.parametrize("crashes_at", [2, 7])
def test_loops_that_differ_after_a_resume_fail_the_tick_and_do_not_skip_rows_silently(inline, crashes_at):
    @inline.bus.job("@daily")
    def job(ctx):
        for brand in ctx.session.scalars(select(Brand).where(Brand.active).order_by(Brand.id)).all():
            for _ in ctx.pages(select(Product).where(Product.brand_id == brand.id)):
                if brand.id == crashes_at:
                    crash()
            brand.active = False

    tick = inline.run_job("job")
    assert (tick.status, "would skip rows" in tick.error) == ("failed", True)


def test_a_query_that_cannot_be_walked_is_refused_with_the_reason(inline):
    mistakes = {
        "takes a select": lambda ctx: ctx.pages("SELECT 1"),
        "pass size=": lambda ctx: ctx.pages(select(Brand).limit(3)),
        "Remove order_by": lambda ctx: ctx.pages(select(Brand).order_by(Brand.id.desc())),
        "by a primary key": lambda ctx: ctx.pages(select(func.count())),
        "key= takes a column": lambda ctx: ctx.pages(select(Brand), key="id"),
        "key is NULL": lambda ctx: next(iter(ctx.pages(select(Brand), key=Brand.code, size=2))),
        "inside another": lambda ctx: [list(ctx.pages(select(Stock))) for _ in ctx.pages(select(Brand))],
    }
    for number, (message, mistake) in enumerate(mistakes.items()):
        inline.bus.job("@daily", name=f"job{number}")(mistake)
        tick = inline.run_job(f"job{number}")
        assert (tick.status, message in tick.error) == ("failed", True)
    assert set(inline.site.outcomes()) == {"failed"}


@pytest.mark.slow
def test_memory_stays_flat(inline):
    with inline.site.engine.begin() as connection:
        connection.execute(insert(Brand), [{"id": number, "code": "x" * 200} for number in range(11, 30_001)])
    in_use = []

    @inline.bus.job("@daily")
    def job(ctx):
        for page in ctx.pages(select(Brand), size=500):
            page[0].visits += 1
            write(ctx, len(page))
            in_use.append(tracemalloc.get_traced_memory()[0])

    inline.deploy()
    tracemalloc.start()
    try:
        inline.run_job("job")
    finally:
        tracemalloc.stop()
    assert inline.site.count(effects, effects.c.what == "500") == 60
    assert max(in_use[30:]) < max(in_use[:10]) + 2_000_000
