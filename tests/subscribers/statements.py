"""Every kind of handler, running the SQL that its event lists, on each way to reach PostgreSQL."""

import time
from contextlib import ExitStack, closing, contextmanager

from sqlalchemy import Column, Integer, MetaData, Table, create_engine, delete, event, select, text
from sqlalchemy.orm import sessionmaker

from celerybus import database_url
from celerybus.store import tables
from harness import PgBouncer
from tests.conftest import _production_urls, server
from tests.support.scenario import effects, first_time, note
from tests.support.site import Site

_NUMBERS = Table("numbers", MetaData(), Column("n", Integer, primary_key=True))
FORMS = ["sync", "async", "step", "async_step"]


def perform(ctx, session, steps):
    """In an async handler this runs in a greenlet, on the sync face of its session."""
    note("called", attempt=ctx.attempt)
    for step in steps:
        verb, _, rest = step.partition(" ")
        if verb == "see":
            note("saw", value=session.scalar(text(f"SELECT {rest}")))
        elif verb == "try":
            try:
                session.execute(text(rest))
            except Exception:
                session.rollback()
        elif verb == "python":
            exec(rest, {"session": session, "ctx": ctx, "time": time, "note": note})
        elif verb in ("commit", "rollback"):
            getattr(session, verb)()
        else:
            session.execute(text(step))


def plain_step(ctx, steps: list[str]) -> None:
    perform(ctx, ctx.session, steps)


async def async_step(ctx, steps: list[str]) -> None:
    await ctx.session.run_sync(lambda session: perform(ctx, session, steps))


def running_sql(bus):
    @bus.subscriber("sql.sync")
    def in_sync(event, ctx):
        perform(ctx, ctx.session, event.data["steps"])

    @bus.subscriber("sql.async")
    async def in_async(event, ctx):
        await ctx.session.run_sync(lambda session: perform(ctx, session, event.data["steps"]))

    @bus.workflow
    def in_steps(run, form: str, steps: list[str]):
        run.step(plain_step if form == "step" else async_step, steps)

    @bus.workflow
    def charging(run, steps: list[str]):
        run.step(plain_step, steps, on_unknown="hold")

    @bus.job(every=10**8)
    def in_pages(ctx):
        ctx.session.execute(text("SET search_path TO north; SET ROLE tenant"))
        for page in ctx.pages(select(_NUMBERS), size=1):
            ctx.session.execute(text("INSERT INTO seen VALUES (:n || current_user)"), {"n": str(page[0])})
            ctx.session.execute(text("SET LOCAL search_path TO public"))
            if page[0] == 2 and first_time("page"):
                raise ConnectionError

    bus.in_steps, bus.charging = in_steps, charging


def _maker(driver):
    def make(url):
        engine = create_engine(
            database_url(url).set(drivername=f"postgresql+{driver}"),
            connect_args={"application_name": "shop"} | ({"prepare_threshold": None} if driver == "psycopg" else {}),
        )

        @event.listens_for(engine, "connect")
        def set_up(connection, _record):
            with connection.cursor() as cursor:
                cursor.execute("SET app.region = 'eu'; SET work_mem = '5MB'")
                cursor.execute("SELECT set_config(%s, 'gold', false), set_shard()", ["app.plan"])
            connection.commit()

        return sessionmaker(engine, info={"tenant": "none"})

    return make


def on_psycopg(bus):
    running_sql(bus)


def on_psycopg2(bus):
    running_sql(bus)


on_psycopg.session_factory = _maker("psycopg")
on_psycopg2.session_factory = _maker("psycopg2")

ROUTES = {
    "own": running_sql,
    "psycopg": on_psycopg,
    "psycopg2": on_psycopg2,
    "pooled own": running_sql,
    "pooled psycopg2": on_psycopg2,
}
_TENANT = """
DO $$ BEGIN CREATE ROLE tenant; EXCEPTION WHEN duplicate_object THEN END $$;
CREATE SCHEMA north AUTHORIZATION tenant;
CREATE TABLE north.seen (what text);
CREATE TABLE north.numbers AS SELECT generate_series(1, 3) AS n;
GRANT ALL ON north.seen, north.numbers TO tenant;
CREATE FUNCTION set_shard() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.shard', '7', false) $$;
CREATE FUNCTION go_north() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    SET search_path TO north; SET app.tenant TO 'north'; CREATE TEMP TABLE scratch (); PERFORM pg_advisory_lock(7);
END $$;
CREATE TABLE north.watched (what text);
GRANT ALL ON north.watched TO tenant;
CREATE FUNCTION north.look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO seen VALUES (concat_ws(' ', current_user, current_schema(), current_setting('enable_seqscan')));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER looks AFTER INSERT ON north.watched INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION north.look();
"""


@contextmanager
def deployed(route, postgres, redis, folder, scenario=None, **conf):
    with ExitStack() as stack:
        site = stack.enter_context(closing(Site(folder, *_production_urls(postgres, redis))))
        with site.engine.begin() as connection:
            connection.exec_driver_sql(_TENANT)
            if route == "pooled psycopg2":  # a listener's SET reaches only one of the pooler's servers
                for setting in ("work_mem = '5MB'", "app.region = 'eu'", "app.plan = 'gold'", "app.shard = '7'"):
                    connection.exec_driver_sql(f'ALTER DATABASE "{site.engine.url.database}" SET {setting}')
        if route.startswith("pooled"):
            pooler = stack.enter_context(server(PgBouncer, postgres))
            site.conf["bus_database_url"] = pooler.url_for(site.database_url)
        site.route = route
        site.deploy(scenario or ROUTES[route], **{"bus_max_retries": 1, **conf})
        site.worker(concurrency=1)
        yield site


def cleared(site):
    with site.engine.begin() as connection:
        for table in (effects, tables.outbox, tables.deliveries, tables.attempts, tables.packs, tables.events):
            connection.execute(delete(table))
        connection.execute(text("DELETE FROM north.seen"))
    (site.folder / "notes").unlink(missing_ok=True)
    return site


def begin(site, form, *steps):
    if form.endswith("step"):
        site.bus.start(site.bus.in_steps, form, list(steps))
    else:
        site.bus.emit(f"sql.{form}", {"steps": steps})


def run(site, form, *steps):
    """Returns the outcomes of its attempts."""
    before = len(site.attempts())
    begin(site, form, *steps)
    site.settle()
    return " ".join(site.outcomes()[before:])


def seen(site):
    return [each["value"] for each in site.notes("saw")]
