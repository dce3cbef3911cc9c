"""On PostgreSQL, a handler's connection is its own: in what it sets there, and in how it loses it."""

import pytest
from sqlalchemy import select, text

from celerybus.operations import Operations
from celerybus.store import tables
from celerybus.store.backends.postgresql import terminating
from tests.subscribers.statements import FORMS, ROUTES, begin, cleared, deployed, run, seen

WRITE = "INSERT INTO public.effects (what) VALUES ('written')"
EMIT = "python ctx.emit('out.emitted')"
STATE = (
    "see concat_ws(' ', session_user, current_user, current_setting('search_path'), current_setting('TimeZone'), "
    "current_setting('work_mem'), current_setting('DateStyle'), current_setting('statement_timeout'), "
    "current_setting('application_name'), current_setting('client_encoding'), "
    "current_setting('transaction_isolation'), current_setting('transaction_read_only'), "
    "nullif(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch'), "
    "(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7), "
    "(SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors WHERE is_holdable), "
    "(SELECT count(*) FROM pg_prepared_statements WHERE from_sql))"
)


@pytest.fixture(scope="module", params=ROUTES)
def running(request, postgres, redis, tmp_path_factory):
    with deployed(request.param, postgres, redis, tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def site(running):
    return cleared(running)


@pytest.fixture
def forms(site):
    """Async handlers never use the application's engine."""
    return FORMS if site.route.endswith("own") else ["sync", "step"]


@pytest.fixture
def subscribers(forms):
    return [form for form in forms if "step" not in form]


def errors(site):
    return [attempt.detail for attempt in site.attempts() if attempt.detail]


def test_a_role_and_search_path_hold_for_all_of_the_handlers_work_and_none_of_the_buss(site, forms):
    for form in forms:
        scoped = ("SET LOCAL search_path TO north", "SET LOCAL ROLE tenant", "INSERT INTO watched VALUES ('x')")
        assert run(site, form, *scoped, EMIT, "see current_user || ' ' || current_schema()") == "done", errors(site)
    assert seen(site) == ["tenant north"] * len(forms)
    assert site.rows(text("SELECT * FROM north.seen")) == [("tenant north on",)] * len(forms)  # a deferred trigger's
    assert site.count(tables.events, tables.events.c.name == "out.emitted") == len(forms)


def test_a_before_commit_listener_sees_the_handlers_settings(site, subscribers):
    listen = (
        "python from sqlalchemy import event, text; event.listen(session, 'before_commit', lambda s: note('saw', "
        "value=s.scalar(text(\"SELECT current_user || current_setting('enable_seqscan')\"))))"
    )
    for form in subscribers:
        assert run(site, form, "SET LOCAL ROLE tenant", listen) == "done"
    assert seen(site) == ["tenanton"] * len(subscribers)


@pytest.mark.parametrize(
    "steps",
    [
        [
            "SELECT go_north()",
            "SET TIME ZONE 'Asia/Tokyo'; SET work_mem = '9MB'; SET DateStyle = 'German'; SET statement_timeout = '9s'",
            "SET application_name = 'mine'; SET default_transaction_read_only = on",
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE; SET ROLE tenant",
        ],
        [
            "LISTEN news; PREPARE mine AS SELECT 1; DECLARE kept CURSOR WITH HOLD FOR SELECT 1",
            "SET client_encoding = 'LATIN1'",
            "SET SESSION AUTHORIZATION tenant",
            "python ctx.emit('out.emitted', {'name': 'Zoë 🙂'})",
        ],
        ["python session.connection(None, {'isolation_level': 'SERIALIZABLE', 'postgresql_readonly': True})"],
        ["SELECT go_north()", "commit", "python 1 / (ctx.attempt - 1)"],
    ],
    ids=["common", "rare", "options", "failing"],
)
def test_the_next_handler_starts_clean(site, forms, steps):
    for form in forms:
        run(site, form, STATE)
        assert run(site, form, *steps).endswith("done"), errors(site)
        run(site, form, STATE)
        assert seen(site)[-1] == seen(site)[-2]
    assert all("Zoë 🙂" in row.payload for row in site.rows(tables.events.select()) if row.name == "out.emitted")


def test_what_a_job_sets_holds_for_all_its_pages_after_a_retry_too_and_for_no_other_handler(site):
    run(site, "sync", STATE)
    Operations(site.bus).trigger("in_pages")
    site.settle()
    run(site, "sync", STATE)
    assert site.outcomes("in_pages") == ["retrying", "done"], errors(site)
    assert site.rows(text("SELECT * FROM north.seen")) == [(f"{n}tenant",) for n in (1, 2, 3)]
    assert seen(site)[0] == seen(site)[1]


def test_what_the_applications_listeners_set_outlasts_each_handler(site):
    if site.route.endswith("own"):
        pytest.skip("the bus's own engine has no such listeners")
    look = "see concat_ws(' ', " + ", ".join(
        f"current_setting('{name}')" for name in ("app.region", "app.plan", "app.shard", "work_mem")
    )
    for _ in range(2):
        assert run(site, "sync", f"{look})", "SET app.region = 'us'; RESET work_mem; SET app.shard = 1") == "done"
    assert seen(site) == ["eu gold 7 5MB"] * 2


def test_the_info_of_a_session_and_a_connection_is_not_handed_on(site, subscribers):
    look = "python note('saw', value=[session.info.get('user'), session.connection().info.get('user')])"
    for form in subscribers * 2:
        run(site, form, look, "python session.info['user'] = session.connection().info['user'] = 'ada'")
    assert seen(site) == [[None, None]] * len(subscribers) * 2


@pytest.mark.parametrize(
    "steps",
    [
        ["SET TRANSACTION READ ONLY", "SELECT 1"],
        ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY", "SELECT 1", "commit"],
        [
            "SELECT set_config('transaction_read_only', 'on', true)",
            "python session.begin_nested(); session.connection()",
        ],
        [WRITE, "commit", "SET TRANSACTION READ ONLY"],
        ["SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", WRITE],
        [WRITE, "commit", WRITE, "python session.connection().connection.rollback()"],
    ],
)
def test_a_handler_may_choose_its_kind_of_transaction(site, forms, steps):
    assert [run(site, form, *steps) for form in forms] == ["done"] * len(forms), errors(site)
    assert (len(site.notes("called")), len(site.effects())) == (len(forms), len(forms) * (WRITE in steps))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (["SET LOCAL idle_in_transaction_session_timeout = 30", "python time.sleep(0.15)"], "idle-in-transaction"),
        (["SET LOCAL idle_in_transaction_session_timeout = 30", "python time.sleep(0.15)", WRITE], "idle-in-trans"),
        (["SELECT pg_terminate_backend(pg_backend_pid())"], "administrator command"),
        ([WRITE, "commit", "try SELECT pg_terminate_backend(pg_backend_pid())"], "administrator command"),
        ([WRITE, "commit", "python session.connection().invalidate(); session.rollback()"], "was lost"),
        (["SET TRANSACTION READ ONLY", WRITE], "read-only transaction"),
        (["DO $$ BEGIN RAISE EXCEPTION 'made up' USING ERRCODE = '57P01'; END $$"], "made up"),
        ([f"{WRITE}; COMMIT"], "cannot run COMMIT"),
        (["python session.connection(execution_options={'isolation_level': 'AUTOCOMMIT'})", WRITE], "AUTOCOMMIT"),
        ([WRITE, "python session.connection().connection.commit(); 1 / 0"], "division"),
        ([WRITE, "commit", "python session.connection().close()"], "cannot close"),
        ([WRITE, "python with session.connection(): pass"], "cannot close"),
        ([WRITE, "commit", "python with session.connection(): 1 / 0"], "division"),
    ],
)
def test_what_befalls_one_transaction_spends_a_retry_and_names_its_cause(site, subscribers, steps, cause):
    for form in subscribers:
        assert run(site, form, *steps) == "retrying failed"
        assert cause in errors(site)[-1]
        assert run(site, form, "SELECT 1") == "done"
    assert site.effects() == []


def test_a_step_whose_transaction_the_server_ends_is_called_a_bounded_number_of_times_and_held(site):
    steps = ["SET LOCAL idle_in_transaction_session_timeout = 30", "python time.sleep(0.15)"]
    run_id = site.bus.start(site.bus.charging, steps)
    site.settle()
    assert len(site.notes("called")) <= 2
    assert site.rows(select(tables.runs.c.status).where(tables.runs.c.id == run_id)) == [("held",)]


def test_a_connection_that_died_in_the_pool_is_never_given_to_a_handler(site, subscribers):
    if site.route.startswith("pooled"):
        pytest.skip("the pooler's connections are its own to check")
    for form in subscribers:
        run(site, form, "see pg_backend_pid()")
        assert site.rows(text(f"SELECT pg_terminate_backend({seen(site)[-1]}, 10000)")) == [(True,)]
        assert run(site, form, WRITE) == "done"


def test_commits_in_a_loop_hold_no_more_locks_than_one(site):
    held = "see count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid'"
    assert run(site, "sync", *[WRITE, "commit"] * 100, WRITE, "rollback", held) == "done"
    assert (len(site.effects()), seen(site)) == (100, [1])


@pytest.mark.parametrize("naming", ["SELECT 1", "SET application_name = 'user 7'"])
def test_a_transaction_can_be_ended_by_its_process_whatever_its_connection_is_called(site, subscribers, naming):
    waiting = "python from tests.support.scenario import wait_at; ctx.attempt > 1 or note('waits') or wait_at('{}')"
    for number, form in enumerate(subscribers, 1):
        gate = f"{form}-{len(naming)}"
        begin(site, form, naming, WRITE, waiting.format(gate))
        site.wait_for_notes("waits", number)
        with site.engine.begin() as connection:
            terminating.end_transactions(connection, site.deliveries()[0].process_id)
        site.wait_until(lambda: not site.rows(text("SELECT 1 FROM pg_locks WHERE relation = 'effects'::regclass")), 10)
        site.open(gate)
        site.settle()
    assert site.outcomes() == ["retrying", "done"] * len(subscribers)
